"""Training from a YAML file: the file, the built-in tasks, and the search for settings."""
