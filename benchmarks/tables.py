"""Results as Markdown."""

import statistics

from benchmarks.correctness import TRAINERS
from benchmarks.timing import Target, Times

TARGET_HEADER = ("Work", "Target", "Measured", "Met")


def table(header, rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def times_table(times):
    rows = [
        (
            name,
            duration(statistics.median(times.taken(name))),
            times.ratio(name) if place else "1×",
            len(times.taken(name)),
        )
        for place, name in enumerate(times.seconds)
    ]
    return table((times.title, "Time", "Ratio (quartiles)", "Rounds"), rows)


def target_cells(findings):
    verdicts = {True: "yes", False: "**no**", None: ""}
    targets = [each for each in findings if isinstance(each, Target)]
    return [(t.work, t.wanted, t.measured, verdicts[t.met]) for t in targets]


def times_tables(findings):
    return [times_table(each) for each in findings if isinstance(each, Times)]


def speed(findings):
    """The targets in one table, and then the times behind them."""
    return "\n\n".join([table(TARGET_HEADER, target_cells(findings)), *times_tables(findings)])


def correctness(stored):
    """A table without opt-ins and one with them, and then what those were."""
    cells = {label: stored[name]["cells"] for name, label in TRAINERS.items() if name in stored}
    titles = list(next(iter(cells.values())))

    def row(title, setup):
        outcomes = [own[title][setup] for own in cells.values()]
        return [title, *(f"✓ {text}" if passed else f"✗ {text}" for passed, text in outcomes)]

    grids = [
        table((heading, *cells), [row(title, setup) for title in titles])
        for setup, heading in (("plain", "Without opt-ins"), ("careful", "With opt-ins"))
    ]
    opt_ins = [
        (label, title, cell["opt_in"])
        for label, own in cells.items()
        for title, cell in own.items()
        if cell["opt_in"]
    ]
    return "\n\n".join([*grids, table(("Trainer", "Check", "Opt-in"), opt_ins)])
