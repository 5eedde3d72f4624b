"""Results as Markdown."""

import statistics

from benchmarks.timing import Target, Times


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


def targets_table(targets):
    rows = [(t.work, t.wanted, t.measured, "yes" if t.met else "**no**") for t in targets]
    return table(("Work", "Target", "Measured", "Met"), rows)


def markdown(findings):
    """The targets in one table, and then the times behind them."""
    targets = [each for each in findings if isinstance(each, Target)]
    times = [each for each in findings if isinstance(each, Times)]
    return "\n\n".join([targets_table(targets), *map(times_table, times)])
