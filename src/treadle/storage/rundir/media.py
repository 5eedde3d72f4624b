"""Reading the images and texts that a run has logged.

Only the history says which there are, so whatever cuts rows out of it takes their samples along.
"""

from collections.abc import Iterator

from treadle.metrics.media import FOLDER, MediaFile, files_in
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history

_PNG_START = b"\x89PNG\r\n\x1a\n"
_MOST_BYTES = 1 << 28


def samples(run: Location) -> dict[str, dict[int, list[str]]]:
    """By name and then by step, the files that were logged, as paths inside the run.

    Each ends in `.png` or `.txt`. No file is opened: `read` gives the content of one.
    """
    found: dict[str, dict[int, list[str]]] = {}
    for step, name, files in _logged(run):
        held = found.setdefault(name, {}).setdefault(step, [])
        # A step may be validated twice.
        if files != held[-len(files) :]:
            held += files
    return found


def _logged(run: Location) -> Iterator[tuple[int, str, list[str]]]:
    with history.opened(run) as file:
        for row in history.rows_with(FOLDER.encode(), file, run):
            yield from ((row["step"], name, each) for name, each in files_in(row).items() if each)


def read(run: Location | None, file: str) -> bytes | None:
    """A PNG file or text in UTF-8, for a path from a row. None if it is missing or no such thing.

    Text is as the script gave it, so clean it before showing it.
    """
    if isinstance(file, MediaFile) and file.content is not None:
        return file.content
    if run is None or file_io.is_link(run / FOLDER) or file_io.is_link(run / file):
        return None
    if (size := file_io.size(run / file)) is None or size > _MOST_BYTES:
        return None
    content = file_io.read(run / file, size)
    return (
        None if file.endswith(".png") and not (content or b"").startswith(_PNG_START) else content
    )
