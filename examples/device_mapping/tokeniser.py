"""OpenCL source as symbols, and those as padded rows of ids."""

import functools
import re
from collections import Counter

from treadle.text import Dictionary, pad, truncate

LENGTH = 1024

_C = """auto break case char const continue default do double else enum extern float for goto if
inline int long register restrict return short signed sizeof static struct switch typedef union
unsigned void volatile while"""
_QUALIFIERS = "constant global kernel local private read_only read_write write_only"
_OPENCL = """__attribute__ bool false half image1d_t image2d_t image3d_t sampler_t size_t true
get_global_id get_global_offset get_global_size get_group_id get_local_id get_local_size
get_num_groups get_work_dim barrier"""
_OPERATORS = "++ -- -> << >> <= >= == != && || += -= *= /= %= &= |= ^= <<= >>= /* */ //"
_INDENT = "  "

_WORDS = [
    *f"{_C} {_QUALIFIERS} {_OPENCL} {_OPERATORS}".split(),
    *(f"__{word}" for word in _QUALIFIERS.split()),
    _INDENT,
]
# The first alternative that fits wins, so the longest come first.
_SYMBOL = re.compile(
    "|".join([*map(re.escape, sorted(_WORDS, key=len, reverse=True)), "."]), re.DOTALL
)


@functools.cache
def tokenise(source):
    """The longest keyword or operator at each place, or else one character."""
    return tuple(_SYMBOL.findall(source))


def make_dictionary(sources):
    counts = Counter(symbol for source in sources for symbol in tokenise(source))
    # NaturalCC's format can store symbols that are white space.
    return Dictionary(dict(counts.most_common()), project="naturalcc")


def encode(sources, dictionary):
    """A row for each source: its last 1,024 ids, padded on the left."""
    ids = [dictionary.encode(truncate(tokenise(each), LENGTH, cut="head")) for each in sources]
    return pad(ids, dictionary.pad, side="left", multiple_of=LENGTH)
