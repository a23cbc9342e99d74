"""The decoder, its attention and head, its weights, and where they live on the mesh."""
