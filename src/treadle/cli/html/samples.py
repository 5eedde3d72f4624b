"""As many of the runs' images and texts as the page has room for."""

import base64
import itertools
from collections.abc import Sequence
from typing import Any

from treadle.errors.redaction import clean, clean_line
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import media

_MOST_BYTES = 20_000_000
_MOST_STEPS = 200
_MOST_CHARACTERS = 20_000


def chosen(runs: Sequence[Location]) -> list[list[dict[str, Any]]]:
    """For each run, its samples by name. All take turns, so that one cannot crowd out the rest."""
    logged = [media.samples(run) for run in runs]
    kept: list[dict[str, dict[int, Any]]] = [{name: {} for name in own} for own in logged]
    series = [
        [(at, name, step) for step in _last_then_spread(sorted(steps))[:_MOST_STEPS]]
        for at, own in enumerate(logged)
        for name, steps in own.items()
    ]
    room, too_large = _MOST_BYTES, set()
    for at, name, step in filter(None, itertools.chain(*itertools.zip_longest(*series))):
        if (at, name) in too_large:
            continue
        items = [item for file in logged[at][name][step] if (item := _item(runs[at], file))]
        if (size := sum(len(text) for item in items for text in item.values())) > room:
            too_large.add((at, name))
        elif items:
            kept[at][name][step], room = items, room - size
    return [
        [
            {"name": clean_line(name), "steps": sorted(steps.items()), "total": len(every[name])}
            for name, steps in own.items()
        ]
        for own, every in zip(kept, logged, strict=True)
    ]


def _last_then_spread(steps: list[int]) -> list[int]:
    """In an order of which any beginning is spread evenly: the last, the first, the middle..."""
    places = sorted(range(len(steps) - 1), key=lambda at: -(at & -at) if at else -len(steps))
    return [steps[-1], *(steps[at] for at in places)]


def _item(run: Location, file: str) -> dict[str, str] | None:
    if (content := media.read(run, file)) is None:
        return None
    if file.endswith(".png"):
        return {"png": base64.b64encode(content).decode()}
    text = clean(content.decode(errors="replace").replace("\r\n", "\n"))
    if (more := len(text) - _MOST_CHARACTERS) > 0:
        text = f"{text[:_MOST_CHARACTERS]}\n… and {more:,} more characters, in the run's {file}"
    return {"text": text}
