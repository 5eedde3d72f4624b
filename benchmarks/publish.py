"""Put the stored results into docs/speed.md, between its markers, and draw its chart.

A row of the speed tables that has no stored results stays as it is.

python -m benchmarks.publish
python -m benchmarks.publish --quick    the quick results, into a copy in benchmarks/results
"""

import argparse
import re
import sys

from benchmarks import RESULTS, ROOT, results, tables
from benchmarks.correctness import TRAINERS
from benchmarks.speed import ROWS

PAGE = ROOT / "docs/speed.md"


def marked(page, marker):
    """The match of what stands between two markers."""
    start, end = f"<!-- {marker} -->", f"<!-- end of {marker} -->"
    if found := re.search(f"(?<={start}\n).*?(?={end})", page, flags=re.S):
        return found
    sys.exit(f"{PAGE} must have the lines {start} and {end}.")


def replaced(page, marker, text):
    old = marked(page, marker)
    return f"{page[: old.start()]}{text}\n{page[old.end() :]}"


def cells(page, marker):
    """The rows of the table between two markers."""
    return [line[2:-2].split(" | ") for line in marked(page, marker)[0].splitlines()[2:]]


def with_row(page, name, findings, machine):
    """The page with one row's targets, times and machine in the place of those that it has."""
    label, order = f"`{name}`", [f"`{each}`" for each in ROWS]
    targets = [each for each in cells(page, "targets") if each[0] != label]
    targets += [(label, *each) for each in tables.target_cells(findings)]
    targets.sort(key=lambda each: order.index(each[0]))
    page = replaced(page, "targets", tables.table(("Row", *tables.TARGET_HEADER), targets))
    machines = {row: on for rows, on in cells(page, "machines") for row in rows.split(", ")}
    machines[label] = machine
    shared = [
        (", ".join(row for row in order if machines.get(row) == on), on)
        for on in sorted(set(machines.values()))
    ]
    page = replaced(page, "machines", tables.table(("Rows", "Measured on"), shared))
    times = tables.times_tables(findings)
    return replaced(page, name, "\n\n".join(times)) if times else page


def measured_on(stored):
    return f"Measured on {'; and on '.join(sorted({each['machine'] for each in stored.values()}))}."


def draw(times, path):
    import matplotlib
    from matplotlib.figure import Figure

    ratios = [(times.ratio(name), name) for name in times.seconds if "again" not in name]
    ratios.sort(key=lambda pair: pair[0].median)
    # The salt and the missing date keep the file the same for the same results.
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "treadle", "font.size": 10}
    ):
        figure = Figure(figsize=(7, 0.9 + 0.27 * len(ratios)), layout="constrained")
        axes = figure.subplots()
        for place, ((low, median, high), name) in enumerate(ratios):
            colour = "#0b6bcb" if name == "Treadle" else "#b4bcc6"
            axes.barh(place, median, 0.7, color=colour)
            axes.hlines(place, low, high, color="black", linewidth=1)
            beside = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
            axes.annotate(f"{median:.2f}×", (high, place), **beside)
        axes.set_yticks(range(len(ratios)), [name.replace("`", "") for _, name in ratios])
        axes.set_xlabel(f"{times.title}: time against a bare loop's, with quartiles")
        axes.margins(x=0.16)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def complete(name, wanted):
    """The stored results, if none is missing. Part of a table must not replace the whole."""
    stored = results.read(name)
    if missing := [each for each in wanted if each not in stored]:
        print(f"Left the {name} tables as they are. There are no results for {', '.join(missing)}.")
        return None
    print(f"Wrote the {name} tables.")
    return stored


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="leave the docs as they are")
    quick = parser.parse_args().quick
    page, target = PAGE.read_text(), RESULTS / PAGE.name if quick else PAGE
    target.parent.mkdir(exist_ok=True)
    for name, stored in results.read("speed-quick" if quick else "speed").items():
        findings = results.decode(stored["findings"])
        page = with_row(page, name, findings, stored["machine"])
        if name == "digits":
            draw(findings[0], target.with_suffix(".svg"))
        print(f"Wrote the row {name}.")
    if stored := complete("correctness", TRAINERS):
        page = replaced(
            page, "correctness", f"{tables.correctness(stored)}\n\n{measured_on(stored)}"
        )
    target.write_text(page)


if __name__ == "__main__":
    main()
