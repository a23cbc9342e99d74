"""Attention over a paged KV cache: one interface, with a TPU kernel, a GPU kernel and plain XLA behind it."""
