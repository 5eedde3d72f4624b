"""Helpers and files for text."""

from treadle.text.padding import pad, truncate

__all__ = ["pad", "truncate"]
