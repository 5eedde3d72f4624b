"""The live bar on a terminal. Importing this imports Rich, which is slow."""

from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class Bar:
    """One line at the foot of the terminal, with finished lines scrolling above it."""

    def __init__(self, file: TextIO, *, shares_stdout: bool) -> None:
        self._console = Console(file=file, force_terminal=True, highlight=False)
        # Drawn from the loop's thread: loader workers are forked, and would inherit held locks.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=shares_stdout,
            redirect_stderr=True,
        )

    def draw(self, step: int, last_step: int | None, head: str, tail: str) -> None:
        line = Table.grid(padding=(0, 1))
        room = self._console.width - len(head) - len(tail) - 3
        cells: list[Text | ProgressBar] = [Text(head, "bold", no_wrap=True)]
        if last_step is not None and room >= 5:
            cells.append(ProgressBar(total=last_step, completed=step, width=min(room, 40)))
        cells.append(Text(tail, no_wrap=True, overflow="ellipsis"))
        line.add_row(*cells)
        if not self._live.is_started:
            self._live.start()
            # A killed run could not bring the cursor back.
            self._console.show_cursor(True)
        self._live.update(line, refresh=True)

    def print(self, head: str, pairs: list[tuple[str, str]]) -> None:
        """A finished line. One too long for the terminal breaks between its metrics."""
        lines = [Text(head)]
        for name, value in pairs:
            cell = Text.assemble((f"  {name} ", "dim"), (value, "cyan"))
            if lines[-1].cell_len + cell.cell_len > self._console.width:
                lines.append(Text(" " * len(head)))
            lines[-1].append(cell)
        self._console.print(*lines, sep="\n", soft_wrap=True)

    def close(self) -> None:
        self._live.stop()
