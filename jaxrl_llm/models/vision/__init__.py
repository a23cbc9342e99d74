"""Images: reading them, the vision towers that encode them, and the inputs that they give the decoder."""
