"""What a run stores and reads back: its folder, settings, state, checkpoints and logs."""
