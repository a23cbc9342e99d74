"""The generate-score-update loop, its state and its run folder. It knows no method by name."""
