"""A run directory: its lock, its checkpoints, its history and its status."""
