"""Padding, packing, dictionaries and token files."""

from treadle.text.dictionary import Dictionary
from treadle.text.packed import Packed
from treadle.text.padding import pad, truncate
from treadle.text.token_file import TokenFile, write_tokens

__all__ = ["Dictionary", "Packed", "TokenFile", "pad", "truncate", "write_tokens"]
