"""Killing runs at random moments: `make soak`."""
