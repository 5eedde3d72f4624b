"""`treadle report`: the data in the page, and the page in a browser."""

import json
import math
import os
import re
import shutil
import sys

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import treadle
from treadle.cli.html import curves
from treadle.cli.html.curves import Curve

from tests.support.models import classify, noisy

MARKUP = '</script><b id="bold">%{x}&amp;<a href="#">$a$'


def data_of(file):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', file.read_text())[1])


def rewrite(directory, rows):
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_thinning_keeps_spikes_dips_gaps_and_both_ends_of_a_million_points():
    values = np.random.default_rng(0).uniform(1, 2, 1_000_000)
    values[[123_456, 123_457, 123_458, 900_001]] = 50, -50, math.nan, 3
    thin = curves.extremes(Curve(np.arange(len(values)), values), 1000)
    assert {0, 123_456, 123_457, 123_458, 900_001, 999_999} <= set(thin.steps) and len(thin) < 1010
    np.testing.assert_array_equal(thin.values, values[thin.steps])


def test_means_peaks_and_marks_are_those_of_their_stretches():
    curve = Curve(np.arange(6), np.array([1, 2, 6, 4, math.nan, 8]))
    assert curves.means(curve, 2).values.tolist() == [3, 6]
    assert curves.peaks(curve, np.array([0, 3])).tolist() == [6, 8]
    assert curves.spaced(np.array([*range(100), 9000]), 10).tolist() == [0, 9000]


def test_a_diagnostic_that_is_thinned_while_it_is_read_keeps_its_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_DIAGNOSTIC_POINTS", 20)
    monkeypatch.setattr(curves, "_VALUES_PER_BATCH", 1)
    rewrite(tmp_path, ({"step": n, "diagnostics/x": int(n == 77)} for n in range(20_000)))
    curve = curves.read(tmp_path)[0]["diagnostics/x"]
    assert len(curve) < 50 and curve.steps[curve.values == 1].tolist() == [77]


def test_time_is_split_by_use_and_damaged_lines_are_counted(cli, finished, tmp_path):
    step = {"train/samples": 1, "time/steps_per_second": 0.5, "time/data_seconds": 0.25}
    rows = [{"step": 1, **step}, "damage", {"step": 2, **step, "time/saving_seconds": 7}]
    rewrite(finished, [*rows, {"step": 2, "time/validation_seconds": 5}])
    assert "Left out: 1 line" in cli("report", finished, "-o", tmp_path / "r.html").stderr
    (run,) = data_of(tmp_path / "r.html")
    assert run["time"] == {"data": 0.5, "compute": 3.5, "validation": 5, "saving": 7}


def test_runs_get_the_shortest_names_that_differ(cli, finished, tmp_path):
    other, file = shutil.copytree(finished, tmp_path / "b/finished"), tmp_path / "r.html"
    names = cli.json("report", finished, other, other, "-o", file)["runs"]
    assert names == [f"{tmp_path.name}/finished", "b/finished"]
    assert str(tmp_path) not in file.read_text() and file.read_text().count("* plotly.js v") == 1


def test_it_refuses_a_runs_own_file_and_explains_a_missing_library(cli, finished, monkeypatch):
    assert "own files" in cli("report", finished, "-o", finished / "run.json", status=2).stderr
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "`report` extra" in cli("report", finished, "-o", finished / "r.html", status=2).stderr
    assert not (finished / "r.html").exists()


@pytest.fixture(scope="module")
def visit():
    """Opens a file with no network, and fails on any request or error that a page makes."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("There is no `chromium` on PATH.")
    trouble = []

    def visit(file):
        page = browser.new_page(viewport={"width": 900, "height": 800}, offline=True)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http") and trouble.append(sent.url))
        page.set_default_timeout(120_000)
        page.goto(file.as_uri())
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield visit
        browser.close()
    assert trouble == []


@pytest.fixture(scope="module")
def two_runs(cli, visit, tmp_path_factory):
    """The page of a run that resumed after step 4, and of one that skipped step 3."""

    def loss_fn(model, batch):
        treadle.log(MARKUP, 1.0)
        spoilt = model.training and lr == 0.5 and run.step == 2
        return classify(model, batch).value * (math.nan if spoilt else 1)

    folder, learner = tmp_path_factory.mktemp("two"), {"diagnostics": treadle.Diagnostics()}
    resumed, skipping = folder / "first", folder / "<i>second&amp;%{y}"
    for directory, lr, steps in ((resumed, 0.01, 4), (resumed, 0.01, 8), (skipping, 0.5, 8)):
        run, _ = noisy(directory, loss_fn=loss_fn, lr=lr, learner=learner)
        run.fit(steps=steps)
    cli("report", resumed, skipping, "-o", folder / "r.html")
    return visit(folder / "r.html"), resumed, skipping


def first_chart(page):
    chart = page.locator("#metrics .chart").first
    chart.scroll_into_view_if_needed()
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return chart


def traces(chart, kind):
    every = chart.evaluate("node => node.data.map(({meta, x, y}) => ({meta, x, y}))")
    return [trace for trace in every if trace["meta"] == kind]


def point_at(page, chart, share):
    box = chart.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=2)


def test_runs_lie_over_each_other_with_their_marks_and_differing_settings(two_runs):
    page, *directories = two_runs
    chart = first_chart(page)
    for trace, directory in zip(traces(chart, "values"), directories, strict=True):
        losses = [row["train/loss"] for row in treadle.history(directory) if "train/loss" in row]
        assert trace["y"] == pytest.approx([None if math.isnan(x) else x for x in losses])
    marks = [[t["x"] for t in traces(chart, k)] for k in ("resumed", "skipped", "not finite")]
    assert marks == [[[5]], [[3]], [[3]]]
    assert page.locator("#differing td").all_inner_texts() == ["learning rate (lr)", "0.01", "0.5"]
    assert page.locator("#time .bar").count() == 2


def test_names_stay_text_in_headings_and_under_the_pointer(two_runs):
    page, _, skipping = two_runs
    assert f"train/{MARKUP}" in page.locator("h3").all_text_contents()
    point_at(page, first_chart(page), 0.83)
    page.wait_for_selector(".hovertext")
    labels = page.locator(".hovertext").all_text_contents()
    assert any(skipping.name in label and "at step 7" in label for label in labels)
    assert page.locator("#bold, main i, main b").count() == 0


def test_a_run_can_be_hidden_and_the_scale_made_logarithmic(two_runs):
    page = two_runs[0]
    chart = first_chart(page)
    for count, scale in ((1, "log"), (2, "linear")):
        page.locator("#legend button").first.click()
        page.click("#log")
        drawn = "([node, scale]) => node.layout.yaxis.type == scale"
        page.wait_for_function(drawn, arg=[chart.element_handle(), scale])
        assert len(traces(chart, "values")) == count


def test_each_layer_has_a_row_of_the_chosen_diagnostic(two_runs):
    page, resumed, _ = two_runs
    page.locator("#layers").scroll_into_view_if_needed()
    page.get_by_label("Diagnostic").select_option("param_norm")
    page.wait_for_function("() => !stale.has(document.querySelector('#layers > div'))")
    drawn = page.locator("#layers > div").evaluate("node => node.data[0].customdata")
    names = [f"diagnostics/param_norm/{n}.{kind}" for n in (0, 1, 4) for kind in ("bias", "weight")]
    rows = [row for row in treadle.history(resumed) if names[0] in row]
    np.testing.assert_allclose(drawn, [[row[name] for row in rows] for name in names], rtol=1e-3)


def test_a_long_run_shows_its_spike_and_more_points_once_zoomed(cli, visit, finished, tmp_path):
    losses = np.random.default_rng(0).uniform(1, 2, 60_000)
    losses[31_337] = 9
    rewrite(finished, ({"step": n, "train/loss": loss} for n, loss in enumerate(losses)))
    os.remove(finished / "run.json")
    cli("report", finished, "-o", tmp_path / "r.html")
    chart = first_chart(page := visit(tmp_path / "r.html"))
    (far,) = traces(chart, "values")
    assert len(far["x"]) < 1100 and far["y"][far["x"].index(31_337)] == 9
    point_at(page, chart, 0.45)
    page.mouse.down()
    point_at(page, chart, 0.6)
    page.mouse.up()
    page.wait_for_function("node => node.data[0].x[0] > 0", arg=chart.element_handle())
    (near,) = traces(chart, "values")
    assert 31_337 in near["x"] and len(near["x"]) > 3 * sum(26_000 < x < 37_000 for x in far["x"])
    page.click("#reset")
    page.wait_for_function("node => node.data[0].x[0] == 0", arg=chart.element_handle())
    assert "run.json is missing" in page.inner_text("#summary")
