"""`Mix`: several datasets, drawn from by weight."""
