"""Reading and working a report in a browser, as a user does."""

import json
import re

MARKUP = '</script><b id="bold">%{x}&amp;<a href="#">$a$'


def data_of(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


def rewrite(directory, rows):
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def table(page):
    """The table of runs, as a dict for each row. A run's cell is only its name."""
    return page.locator("#runs tbody tr").evaluate_all(
        """rows => rows.map(row => Object.fromEntries([...row.cells].map(
            td => [td.dataset.title, (td.querySelector('span.name') ?? td).textContent])))"""
    )


class Chart:
    """Places come from Plotly's own axes, so they check the page's arithmetic."""

    def __init__(self, page, title):
        self.page = page
        self.card = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))
        self.node = self.card.locator(".chart")

    def drawn(self, expression):
        """Once it is up to date, the value of an expression over Plotly's element `plot`."""
        self.node.evaluate("node => node.scrollIntoView({block: 'center'})")
        self.card.locator(".chart[aria-busy=false]").wait_for()
        return self.node.locator(".plot").evaluate(f"plot => {expression}")

    def traces(self, kind):
        every = self.drawn("plot.data.map(({meta, x, y}) => ({meta, x, y}))")
        return [trace for trace in every if trace["meta"] == kind]

    def place(self, step, value=None):
        """Without a value, it is halfway up."""
        height = "y._length / 2" if value is None else f"y.d2p({value})"
        return self.drawn(f"""{{
            const [{{xaxis: x, yaxis: y}}, box] = [plot._fullLayout, plot.getBoundingClientRect()];
            return [box.x + x._offset + x.d2p({step}), box.y + y._offset + {height}];
        }}""")

    def hover(self, step, value=None):
        self.page.mouse.move(*self.place(step, value))
        return self.tip()

    def tip(self):
        return " ".join(self.page.inner_text("#tip").split())

    def zoom(self, first, last):
        start, end = self.place(first), self.place(last)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end)
        self.page.mouse.up()

    def press(self, *keys):
        for key in keys:
            self.node.press(key)
            self.drawn("null")
        return self.tip()
