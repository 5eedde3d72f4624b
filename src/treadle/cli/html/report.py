"""`treadle report`: one HTML file that needs no network."""

import importlib.resources
import math
import re
import string
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from treadle.cli import output
from treadle.cli.html import curves
from treadle.cli.html.curves import Curve
from treadle.cli.overview import overview
from treadle.cli.runs import newest_state, open_run
from treadle.errors import UsageError, counted
from treadle.errors.redaction import clean_line
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import output_file
from treadle.storage.rundir.directory import RunDirectory

# At about 16 bytes a point, this keeps a page of many runs quick to open.
_POINTS = 600_000
_POINTS_PER_CURVE = (1_000, 20_000)
_TREND_POINTS = 120
_LEAST_POINTS_FOR_A_TREND = 200
_MOST_MARKS = 500
_MOST_COLUMNS = 300

_PER_LAYER = re.compile(
    r"diagnostics/((?:[^/]+/)?(?:param_norm|grad_norm|update_(?:norm|var|ratio)|grad_var))/(.+)",
    re.DOTALL,
)
_SHOWN_OTHERWISE = ("train/skipped", "time/restarts")
_NONE = Curve(np.zeros(0, np.int64), np.zeros(0))


def write(directories: list[Location], file: Path, *, as_json: bool) -> None:
    """Write one page that lays the runs over each other."""
    real = output_file.checked(file, ".html")
    runs = {Path(file_io.resolve(directory)): open_run(directory) for directory in directories}
    library = _library()
    names = _names(list(runs))
    shown = [
        _page_data(run, name, _POINTS // len(runs))
        for run, name in zip(runs.values(), names, strict=True)
    ]
    page = string.Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        library=library,
        # With no `<` in it, no name can end the element that holds it.
        runs=output.to_json(output.each_string(shown, clean_line)).replace("<", "\\u003c"),
        script=_asset("charts.js") + _asset("report.js"),
    )
    with output_file.writing(real) as partial:
        partial.write_text(page, encoding="utf-8")
    problems = [f"{run['name']}: {problem}" for run in shown for problem in run["problems"]]
    for problem in problems:
        output.remark(problem)
    data = {"file": str(file), "runs": names, "problems": problems}
    output.result(data, [f"Wrote a report on {counted(len(runs), 'run')} to {file}."], as_json)


def _library() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UsageError("The report needs Plotly: install the `report` extra.") from None
    return str(get_plotlyjs())


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart. A report is made to be passed on."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return [Path(*path.parts[-length:]).as_posix() for path in paths]


def _page_data(run: RunDirectory, name: str, points: int) -> dict[str, Any]:
    """What the page's script shows of a run, with its curves thinned to about `points` in all."""
    facts = asdict(overview(run))
    found, damaged = curves.read(run.path)
    if damaged:
        facts["problems"].append(f"Left out: {counted(damaged, 'line')} of the history.")
    layers: dict[str, dict[str, Curve]] = defaultdict(dict)
    plain = {}
    for metric, curve in found.items():
        if match := _PER_LAYER.fullmatch(metric):
            layers[match[1]][match[2]] = curve
        elif metric not in _SHOWN_OTHERWISE:
            plain[metric] = curve
    each = int(np.clip(points // max(1, len(plain)), *_POINTS_PER_CURVE))
    return {
        **{key: facts[key] for key in ("status", "step", "epoch", "restarts", "best", "problems")},
        "name": name,
        "settings": _settings(run),
        "resumed": _marks(found.get("time/restarts", _NONE)),
        "skipped": _marks(found.get("train/skipped", _NONE)),
        "time": _time(found),
        "curves": [{"name": metric, **_drawn(curve, each)} for metric, curve in plain.items()],
        "layers": [{"name": group, **_grid(members)} for group, members in layers.items()],
    }


def _settings(run: RunDirectory) -> list[tuple[str, str]]:
    said = run.status().get("settings")
    environment = newest_state(run, "environment").get("environment", {})
    both = (said if isinstance(said, dict) else {}) | environment
    return [(name, str(value)) for name, value in both.items()]


def _marks(curve: Curve) -> dict[str, Any]:
    steps = curve.steps[curve.values > 0]
    return {"count": len(steps), "steps": curves.spaced(steps, _MOST_MARKS).tolist()}


def _time(found: dict[str, Curve]) -> dict[str, float]:
    """Seconds by use. Loading is part of a step's time, and the rest of that is compute."""
    rates, data, validation, saving = (
        (values := found.get(f"time/{name}", _NONE).values)[np.isfinite(values) & (values > 0)]
        for name in ("steps_per_second", "data_seconds", "validation_seconds", "saving_seconds")
    )
    return {
        "data": float(data.sum()),
        "compute": max(0.0, float((1 / rates).sum() - data.sum())),
        "validation": float(validation.sum()),
        "saving": float(saving.sum()),
    }


def _drawn(curve: Curve, most: int) -> dict[str, Any]:
    long = len(curve) >= _LEAST_POINTS_FOR_A_TREND
    trend = curves.means(curve, min(_TREND_POINTS, len(curve) // 8)) if long else None
    return {
        **_points(curves.extremes(curve, most)),
        "trend": _points(trend) if trend else None,
        "gaps": curves.spaced(curve.steps[~np.isfinite(curve.values)], _MOST_MARKS).tolist(),
    }


def _grid(layers: dict[str, Curve]) -> dict[str, Any]:
    """A row per layer and a column per stretch of steps, with the stretch's peak."""
    names = sorted(layers, key=_with_numbers)
    steps = np.unique(np.concatenate([curve.steps for curve in layers.values()]))
    edges = curves.spaced(steps, _MOST_COLUMNS)
    rows = [_short(curves.peaks(layers[name], edges), digits=4) for name in names]
    return {"layers": names, "x": edges.tolist(), "z": rows}


def _with_numbers(name: str) -> list[str]:
    """A key that puts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _points(curve: Curve) -> dict[str, Any]:
    return {"x": curve.steps.tolist(), "y": _short(curve.values, digits=7)}


def _short(values: NDArray[np.float64], digits: int) -> list[float | None]:
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in values.tolist()]
