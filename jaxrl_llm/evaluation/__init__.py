"""Scoring a model on held-out rows: by rewards, against a rival, or by a method's loss."""
