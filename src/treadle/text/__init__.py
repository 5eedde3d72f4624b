"""Padding, and the dictionaries and token files of fairseq and NaturalCC."""

from treadle.text.dictionary import Dictionary
from treadle.text.padding import pad, truncate
from treadle.text.token_file import TokenFile
from treadle.text.token_writer import write_tokens

__all__ = ["Dictionary", "TokenFile", "pad", "truncate", "write_tokens"]
