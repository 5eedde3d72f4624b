"""Telling another stream, or another order, from the same items under random augmentation."""

import contextlib
import hashlib
import itertools
import re
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from treadle.core import frameworks, trees
from treadle.core.fingerprints import Sketch, differing, sketch
from treadle.core.walk import SCALARS
from treadle.data.streaming.shard import Shard

_MOST_ELEMENTS = 256
_ASKS_FOR_RANK = re.compile(r"get_rank|\bRANK|_RANK|PROCID|process_index|split_by_node")


def sketch_item(item: Any) -> Sketch:
    """A sketch that is cheap enough to make for every block."""
    try:
        return sketch(_thinned(item, 3))
    except Exception:  # An item may be anything, and what cannot be read is not compared.
        return {}


def _thinned(value: Any, depth: int) -> Any:
    if isinstance(value, PurePath) or (isinstance(value, str) and " " not in value):
        # A file may have moved, but its name says which sample it is.
        return re.split(r"[/\\]", str(value))[-1]
    if isinstance(value, SCALARS) or not depth:
        return value
    if frameworks.is_array(value):
        with contextlib.suppress(TypeError, RuntimeError, ValueError):  # It is sparse or ragged.
            flat = frameworks.to_numpy(value).reshape(-1)
            return flat[:: flat.size // _MOST_ELEMENTS | 1]
    if isinstance(value, Mapping):
        return {key: _thinned(part, depth - 1) for key, part in itertools.islice(value.items(), 16)}
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return value[:_MOST_ELEMENTS]
    if isinstance(value, list | tuple):
        return tuple(_thinned(part, depth - 1) for part in value[:16])
    return value


def differences(old: Sequence[Sketch], new: Sequence[Sketch]) -> set[str]:
    return {path for pair in zip(old, new, strict=False) for path in differing(*pair)}


def without(paths: Container[str], items: Sequence[Sketch]) -> list[Sketch]:
    return [{path: leaf for path, leaf in each.items() if path not in paths} for each in items]


def identifies(old: Sequence[Sketch], new: Sequence[Sketch]) -> bool:
    """Whether some leaf, such as a label, varies from item to item and is as it was."""
    return bool(differences(old, old[1:]) - differences(old, new))


def reordered(read: Callable[[], Iterable[Any]], *, batched: bool) -> bool:
    """Whether two readings give the same samples at other places."""
    first = _by_leaf(read(), batched)
    # A few files can come in the same order twice.
    others = (_by_leaf(read(), batched) for _ in range(8))
    second = next((each for each in others if each != first), first)
    # An endless shard repeats itself in the end, so shorter stretches are compared too.
    return any(
        _moved(old[: 4**power], second[leaf][: 4**power])
        for leaf, old in first.items()
        for power in range(4, max(5, len(old).bit_length() // 2 + 2))
    )


def _moved(old: list[int], new: list[int]) -> bool:
    """Values drawn at random meet too, but then as often within one reading as across the two."""
    if sorted(old) == sorted(new):
        return old != new and len({*old}) >= 6
    twice = {value for value, count in Counter(old + new).items() if count == 2}
    across = twice & {*old} & {*new}
    # Neighbours that stay together, such as a document's parts, were drawn as one.
    kept = {b for _, b in {*itertools.pairwise(old)} & {*itertools.pairwise(new)}}
    kept |= {a for a, b in zip(old, new, strict=False) if a == b}
    return len(across - kept) >= 20 + 4 * len(twice - across)


def _by_leaf(items: Iterable[Any], batched: bool) -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    for item in items:
        for number, leaf in enumerate(trees.leaves(item)):
            if isinstance(leaf, SCALARS):
                found[number].append(hash(leaf))
            elif frameworks.is_array(leaf):
                with contextlib.suppress(TypeError, RuntimeError, ValueError):
                    array = frameworks.to_numpy(leaf)
                    rows = array if batched and array.ndim else [array]
                    found[number] += [hash(np.asarray(row).tobytes()) for row in rows]
    return found


def turned_up(old: Sequence[Sketch], paths: Iterable[str], passed: Sequence[Sketch]) -> bool:
    """Whether items that were stored came at other places, among values that never repeat."""
    for path in paths if len(passed) >= 16 else ():
        counts = Counter(repr(each.get(path)) for each in passed)
        found = len({repr(each[path]) for each in old if path in each} & counts.keys())
        if len(counts) == len(passed) and found >= (2 if len(passed) >= 64 else 3):
            return True
    return False


def outline(shard: Shard) -> str | None:
    """A digest of what a shard was made from. None if that is hidden, or it asks for the rank."""
    if shard.is_iterator:
        return None
    digest = hashlib.sha256()
    for each in itertools.islice(shard.parts(), 512):
        if isinstance(each.value, types.FunctionType):
            code = each.value.__code__
            texts = [code.co_name, *code.co_names, *(c for c in code.co_consts if type(c) is str)]
            if any(_ASKS_FOR_RANK.search(text) for text in texts if " " not in text):
                return None
        elif isinstance(each.value, (*SCALARS, range)):
            digest.update(ascii(each.value).encode()[-256:])
        elif frameworks.is_array(each.value):
            digest.update(repr(sketch_item(each.value)).encode())
    return digest.hexdigest()[:8]
