"""Cross-validation: one run for each fold."""
