"""Data sources: which samples form each step, and how they are loaded."""
