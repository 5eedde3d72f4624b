"""The live bar in a Jupyter notebook."""

import html
import math
import sys
import time
from typing import Any, TextIO

# Each drawing is a message to the browser, and Jupyter's server cuts off a cell that sends many.
_SECONDS_BETWEEN = 0.25


def shell_of(file: TextIO) -> Any:
    """The kernel's shell if `file` is the output of a notebook's cell, or else None."""
    streams = sys.modules.get("ipykernel.iostream")
    if streams is None or not isinstance(file, streams.OutStream):
        return None
    return sys.modules["IPython"].get_ipython()


class NotebookBar:
    """One output per cell, updated in place by every stretch of work, and plain lines below it."""

    def __init__(self, shell: Any, file: TextIO) -> None:
        self._shell = shell
        self._file = file
        self._output: Any = None
        self._waiting: dict[str, str] | None = None
        self._drawn = -math.inf

    def draw(self, step: int, last_step: int | None, head: str, tail: str) -> None:
        bar = "" if last_step is None else f'<progress value="{step}" max="{last_step}"></progress>'
        self._waiting = {
            "text/plain": f"{head}  {tail}",
            "text/html": f"<pre><b>{html.escape(head)}</b>  {bar}  {html.escape(tail)}</pre>",
        }
        if self._output is None or time.perf_counter() - self._drawn >= _SECONDS_BETWEEN:
            self._show()

    def print(self, head: str, pairs: list[tuple[str, str]]) -> None:
        # Not flushed: the kernel gathers what is written into a few messages a second.
        line = "".join([head, *(f"  {name} {value}" for name, value in pairs)])
        self._file.write(line.rstrip() + "\n")

    def _show(self) -> None:
        content, self._waiting = self._waiting, None
        self._drawn = time.perf_counter()
        if self._output is None:
            display = sys.modules["IPython.display"].display
            self._output = display(content, raw=True, display_id=True)
            self._shell.events.register("post_run_cell", self._leave_cell)
        else:
            self._output.update(content, raw=True)

    def _leave_cell(self, result: object) -> None:
        self._shell.events.unregister("post_run_cell", self._leave_cell)
        if self._waiting is not None:
            self._show()
        self._output = None
