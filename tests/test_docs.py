"""The manual's code runs, its links lead somewhere, and it lists every public name and warning."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import treadle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def script_of(page, folder):
    (script := folder / "page.py").write_text(code_of(page))
    return script


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, launch, tmp_path):
    child = launch(script_of(page, tmp_path), env={"KERAS_BACKEND": "jax"})
    assert child.wait() == 0, child.stderr


def test_the_readmes_program_learns_and_then_has_nothing_left_to_do_on_two_processes(
    launch, tmp_path
):
    script = script_of(PAGES[0], tmp_path)
    first = launch(script).succeeds().stdout
    again = launch.group(2, script)[0].succeeds()
    accuracies = [float(re.search(r"accuracy': ([\d.]+)", t)[1]) for t in (first, again.stdout)]
    assert accuracies[0] == pytest.approx(accuracies[1]) and accuracies[0] > 0.95
    assert "Nothing left to do" in again.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", h) for h in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []


def test_the_warnings_page_has_exactly_the_codes_that_the_source_gives():
    given = {
        ast.literal_eval(node.args[0])
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warn", "errors.warn")
    }
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/warnings.md").read_text(), re.M)
    assert given and listed == sorted(given)


@pytest.mark.parametrize("module", ["treadle", "treadle.protocol", "treadle.text", "treadle.torch"])
def test_the_api_page_has_every_public_name(module):
    names = [
        *importlib.import_module(module).__all__,
        *(n for n in vars(treadle.Run) if n[0] != "_"),
    ]
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
