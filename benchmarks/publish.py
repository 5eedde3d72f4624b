"""Put the stored results into docs/speed.md, between its markers, and draw its chart.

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


def replaced(page, marker, text):
    start, end = f"<!-- {marker} -->\n", f"<!-- end of {marker} -->"
    page, count = re.subn(f"{start}.*?{end}", lambda _: f"{start}{text}\n{end}", page, flags=re.S)
    if count != 1:
        sys.exit(f"{PAGE} must have the lines {start.strip()} and {end}, once each.")
    return page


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
    if stored := complete("speed-quick" if quick else "speed", ROWS):
        rows = {name: results.decode(stored[name]["findings"]) for name in ROWS}
        draw(rows["digits"][0], target.with_suffix(".svg"))
        chart = "![Each trainer's time on the digits, as a ratio to a bare loop's](speed.svg)"
        findings = [each for own in rows.values() for each in own]
        text = "\n\n".join([chart, measured_on(stored), tables.speed(findings)])
        page = replaced(page, "speed", text)
    if stored := complete("correctness", TRAINERS):
        page = replaced(
            page, "correctness", f"{tables.correctness(stored)}\n\n{measured_on(stored)}"
        )
    target.write_text(page)


if __name__ == "__main__":
    main()
