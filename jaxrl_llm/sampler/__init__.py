"""Generation on the device, from the learner's own weights."""
