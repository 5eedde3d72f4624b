"""Metrics: values that merge over micro-batches, steps and processes."""
