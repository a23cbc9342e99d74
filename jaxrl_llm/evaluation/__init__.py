"""Scores a model on held-out rows by rewards, against a baseline model or by a loss. Tree search is here too."""
