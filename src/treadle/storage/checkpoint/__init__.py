"""One checkpoint: its format, and writing and reading it."""
