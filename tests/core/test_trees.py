"""Trees of data keep their classes when their leaves are mapped."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest

from treadle.core import trees

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    left: object
    right: object


@pytest.mark.parametrize(
    "make",
    [
        Pair,
        Box,
        lambda a, b: [a, (b,)],
        lambda a, b: OrderedDict(z=a, y=b),
        lambda a, b: defaultdict(list, z=a, y={"x": b}),
    ],
)
def test_mapping_gives_a_new_tree_of_the_same_class(make):
    tree = make(1, 2)
    doubled = trees.map_leaves(lambda leaf: 2 * leaf, tree)
    assert (doubled, type(doubled), trees.leaves(tree)) == (make(2, 4), type(tree), [1, 2])


def test_a_mapping_that_cannot_be_written_becomes_a_dict():
    mapped = trees.map_leaves(str, MappingProxyType({"a": 1}))
    assert (mapped, type(mapped)) == ({"a": "1"}, dict)


def test_atoms_are_leaves():
    assert trees.leaves({"a": Box(1, 2), "b": Pair(3, 4)}, Box) == [Box(1, 2), 3, 4]
