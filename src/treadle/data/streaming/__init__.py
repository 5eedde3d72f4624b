"""Reading iterables, with a position that can be stored."""
