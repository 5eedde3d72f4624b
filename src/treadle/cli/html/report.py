"""`treadle report`: one HTML file that needs no network."""

import importlib.resources
import string
from pathlib import Path

from treadle.cli import output, target
from treadle.cli.html.page_data import page_data
from treadle.cli.runs import open_run
from treadle.errors import UsageError, counted
from treadle.errors.redaction import clean_line
from treadle.storage.fs.locations import Location

# At about 16 bytes a point, this keeps a page of many runs quick to open.
_POINTS = 600_000


def write(directories: list[Location], file: Path, *, as_json: bool) -> None:
    """Write one page that lays the runs over each other."""
    real = target.checked(file, ".html")
    runs = {_full_name(directory): open_run(directory) for directory in directories}
    library = _library()
    names = _names(list(runs))
    shown = [
        page_data(run, name, _POINTS // len(runs))
        for run, name in zip(runs.values(), names, strict=True)
    ]
    page = string.Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        library=library,
        # With no `<` in it, no name can end the element that holds it.
        runs=output.as_json(output.each_string(shown, clean_line)).replace("<", "\\u003c"),
        script=_asset("charts.js") + _asset("report.js"),
    )
    with target.writing(real) as partial:
        partial.write_text(page, encoding="utf-8")
    problems = [f"{run['name']}: {problem}" for run in shown for problem in run["problems"]]
    for problem in problems:
        output.remark(problem)
    if as_json:
        output.print_json({"file": str(file), "runs": names, "problems": problems})
    else:
        output.say([f"Wrote a report on {counted(len(runs), 'run')} to {file}."])


def _full_name(directory: Location) -> Path:
    return directory.resolve() if isinstance(directory, Path) else Path(directory)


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
