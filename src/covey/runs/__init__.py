"""What a run leaves: its folder, settings, checkpoints, history and clients' states."""
