"""The report in Chromium, worked as a user works it."""

import itertools
import math
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import treadle
from treadle.cli.html import page_data
from treadle.storage.rundir import journal

from tests.cli.pages import MARKUP, Chart, rewrite, table
from tests.support.models import classify, network, noisy, one_variable

RATES = [0.001 * 1.5**power for power in range(12)]
NAMES = [f"a-baseline-with-a-rather-long-name-and-rate-number-{n:02}" for n in range(12)]
LR = "learning rate (lr)"


@pytest.fixture(scope="module")
def tabs():
    """Pages with no network. Any request or error that one makes is a failure."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("There is no `chromium` on PATH.")
    trouble = []

    def tab(width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http") and trouble.append(sent.url))
        page.set_default_timeout(120_000)
        return page

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield tab
        browser.close()
    assert trouble == []


@pytest.fixture(scope="module")
def visit(cli, tabs):
    """Opens the report of the runs in a folder."""

    def visit(folder, **options):
        cli("report", folder, "-o", folder / "r.html")
        (page := tabs(**options)).goto((folder / "r.html").as_uri())
        page.wait_for_selector("#runs")
        return page

    return visit


# Twelve learning rates


def loss_after(steps, lr):
    return (1 - 2 * lr) ** (2 * steps)


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    """Five epochs of two steps. The last rate is the best."""
    folder = tmp_path_factory.mktemp("rates")
    data = treadle.Batches((np.ones((2, 1), "float32"),) * 2, batch_size=1)
    for name, lr in zip(NAMES, RATES, strict=True):
        one_variable(lr=lr, train=data, valid=data, directory=folder / name)[0].fit(epochs=5)
    return folder


@pytest.fixture(scope="module")
def sweep(visit, rates):
    return visit(rates)


def test_the_first_screen_names_the_tables_winner_and_its_settings(cli, rates, sweep):
    assert cli.json("table", rates)[0]["run"].endswith(NAMES[-1])
    said, box = sweep.inner_text("#winner"), sweep.locator("#runs").bounding_box()
    assert NAMES[-1] in said and f"{loss_after(10, RATES[-1]):.4g}" in said
    assert f"{LR}\n{RATES[-1]:.4g}" in said and box["y"] + box["height"] < 800
    rows = table(sweep)
    assert [row["Run"] for row in rows] == NAMES[::-1] and rows[0]["Rank"] == "★ 1"
    scores = [float(row["valid/loss"]) for row in rows]
    assert scores == pytest.approx([loss_after(10, lr) for lr in RATES[::-1]], rel=1e-3)
    for names in (NAMES, NAMES[::-1]):
        sweep.get_by_role("button", name=LR).click()
        assert [row["Run"] for row in table(sweep)] == names


def test_hovering_lists_every_run_and_stresses_the_one_under_the_pointer(sweep):
    said = Chart(sweep, "valid/loss").hover(8, loss_after(8, RATES[9]))
    assert "at step 8" in said and all(name in said for name in NAMES)
    name, value = sweep.inner_text("#tip .chosen").split()
    assert name == NAMES[9] and float(value) == pytest.approx(loss_after(8, RATES[9]), rel=1e-4)


def test_a_hidden_run_leaves_the_tables_and_charts_and_can_come_back(sweep):
    def shown():
        lines = len(Chart(sweep, "valid/loss").traces("values"))
        return len(table(sweep)), sweep.locator("#time .bar").count(), lines

    sweep.get_by_label(f"Show only {NAMES[3]}").click()
    assert shown() == (1, 1, 1) and table(sweep)[0]["Run"] == NAMES[3]
    sweep.get_by_role("button", name=NAMES[5], exact=True).click()
    assert shown() == (2, 2, 2) and NAMES[5] in sweep.inner_text("#winner")
    sweep.get_by_label(f"Show {NAMES[5]}").click()
    assert shown() == (1, 1, 1)
    sweep.get_by_role("button", name="Show all runs").click()
    assert shown() == (12, 12, 12)


def test_both_themes_follow_the_system_and_keep_the_runs_colours_apart(sweep):
    for theme, page_is in (("dark", "rgb(15, 19, 25)"), ("light", "rgb(245, 246, 248)")):
        sweep.emulate_media(color_scheme=theme)
        expect(sweep.locator("body")).to_have_css("background-color", page_is)
        chart = Chart(sweep, "valid/loss")
        card = chart.card.evaluate("node => getComputedStyle(node).backgroundColor")
        expect(chart.node.locator(".main-svg").first).to_have_css("background-color", card)
        colors = [bytes.fromhex(c[1:]) for c in chart.drawn("plot.data.map(t => t.line.color)")]
        assert min(math.dist(*pair) for pair in itertools.combinations(colors, 2)) > 55


def test_a_saved_picture_names_its_metric_and_its_runs(sweep):
    sweep.evaluate("""() => {
        const save = Plotly.downloadImage;
        Plotly.downloadImage = (figure, options) => save(window.saved = figure, options);
    }""")
    with sweep.expect_download() as download:
        sweep.get_by_label("Save a picture of valid/loss").click()
    assert download.value.suggested_filename == "valid-loss.png"
    assert Image.open(download.value.path()).width == 2200
    drawn = sweep.evaluate("Plotly.toImage(saved, {format: 'svg', imageDataOnly: true})")
    assert all(f">{text}<" in drawn for text in ("valid/loss", *NAMES))


def test_the_log_scale_is_still_there_after_leaving_and_going_back(sweep):
    sweep.check("#log")
    sweep.goto("about:blank")
    sweep.go_back()
    assert Chart(sweep, "valid/loss").drawn("plot.layout.yaxis.type") == "log"
    sweep.uncheck("#log")
    assert Chart(sweep, "valid/loss").drawn("plot.layout.yaxis.type") == "linear"


def test_on_a_phone_nothing_is_cut_off_and_a_swipe_scrolls(visit, rates):
    page = visit(rates, width=390, has_touch=True, is_mobile=True)
    cells = "all => all.map(n => [n.getBoundingClientRect().right, n.scrollWidth - n.clientWidth])"
    assert all(a <= 390 and b <= 0 for a, b in page.locator("td, th, html").evaluate_all(cells))
    assert page.locator("td.name").first.bounding_box()["width"] > 300
    chart = Chart(page, "valid/loss")
    page.touchscreen.tap(*chart.place(8, loss_after(8, RATES[9])))
    expect(page.locator("#tip .chosen")).to_contain_text(NAMES[9])
    (x, y), top = chart.place(5), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, far in (
        ("touchStart", 0),
        *(("touchMove", n) for n in (20, 50, 90)),
        ("touchEnd", 0),
    ):
        points = [] if kind == "touchEnd" else [{"x": x + far / 3, "y": y - far}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function("top => scrollY > top", arg=top)
    assert page.is_disabled("#reset")
    page.close()


def test_of_fifty_runs_the_setting_that_decides_comes_first_and_all_are_in_reach(visit, tmp_path):
    """The loss is least at a depth of 31, and one run blows up. The colour changes nothing.

    The decay is the depth over again, on a scale that has a zero and many powers of ten.
    """
    for depth in range(50):
        loss = 1e6 if depth == 3 else 1 + abs(depth - 31.2) / 10
        config = {"colour": "rgb"[depth % 3], "depth": depth, "decay": depth and 2.0**-depth}
        options = {"directory": tmp_path / f"run-{depth}", "config": config, "sinks": []}
        run = treadle.Run(lambda _, v=loss: {"loss": v}, treadle.Batches([1], 1), **options)
        run.fit(steps=2)
    page = visit(tmp_path)
    tiles = page.locator(".tile").all_inner_texts()
    assert tiles[0].split()[:7] == ["depth", "31", "Best", "10:", "27", "to", "36"]
    assert tiles[1].startswith("decay") and "explains about" in tiles[1]
    assert tiles[2].startswith("colour") and "explains little" in tiles[2]
    assert page.locator("#winner h2").inner_text() == "run-31" and len(table(page)) == 8
    chart = Chart(page, "train/loss")
    assert "run-31 1.02 Other runs here: 0 lower, 49 higher" in chart.hover(1, 0.95)
    assert chart.drawn("plot.layout.yaxis.range[1]") < 5
    assert "cut off in 1 run" in chart.card.inner_text()
    page.get_by_role("button", name="List all 50 runs").click()
    assert len(table(page)) == 50
    page.get_by_label("Show only run-3", exact=True).click()
    page.get_by_label("Show run-3", exact=True).click()
    assert table(page) == chart.traces("values") == [] and page.is_hidden("#winner")
    page.close()


# One spike in a long run

LOSSES = np.random.default_rng(0).uniform(0.1, 0.2, 3001)
LOSSES[693] = 321.5


@pytest.fixture(scope="module")
def spiky(visit, _finished, tmp_path_factory):
    """The gradient of layer 2 has the spike, and that of layer 10 is infinite at step 2,000."""
    run = shutil.copytree(_finished, tmp_path_factory.mktemp("spiky") / "run")
    layers = [f"diagnostics/grad_norm/{n}.weight" for n in (1, 2, 10)]
    rows = [
        {"step": step, "train/loss": loss, **dict(zip(layers, (1, loss, 0.01), strict=True))}
        for step, loss in enumerate(LOSSES)
    ]
    rows[2000][layers[2]] = "Infinity"
    rewrite(run, rows[1:])
    return visit(run.parent)


def test_a_spike_is_read_from_afar_and_leaves_no_trace_in_the_steps_after_it(spiky):
    chart = Chart(spiky, "train/loss")
    for step, height in ((693, 321), (680, 150), (705, 40), (693, 0)):
        assert chart.hover(step, height) == "train/loss at step 693 run 321.5"
    chart.zoom(650, 1100)
    chart.zoom(695, 1000)
    (values,), (trend,) = chart.traces("values"), chart.traces("trend")
    assert values["y"] == pytest.approx(LOSSES[values["x"]]) and min(values["x"]) < 698
    assert max(*values["y"], *trend["y"], *chart.drawn("plot.layout.yaxis.range")) < 0.25
    spiky.click("#reset")


def test_a_cell_of_the_layer_map_lies_over_its_steps_and_zooming_refines_it(spiky):
    chart = Chart(spiky, "Each layer")
    assert chart.hover(693, 1).startswith("2.weight 321.5 at step 693 The peak of steps 6")
    chart.zoom(650, 750)
    for step in (692, 693, 694):
        for off in (-0.35, 0.35):
            assert chart.hover(step + off, 1) == f"2.weight {LOSSES[step]:.6g} at step {step}"
    edges, shades = chart.drawn("[plot.data[0].x, plot.data[0].z[1]]")
    assert edges[np.nanargmax(np.array(shades, float)) :][:2] == [692.5, 693.5]
    spiky.click("#reset")


def test_layers_can_be_ranked_and_an_infinite_norm_is_marked(spiky):
    chart = Chart(spiky, "Each layer")
    orders = {"Highest peak first": (10, 2, 1), "By name": (1, 2, 10)}
    for order, layers in orders.items():
        spiky.get_by_label("Order of layers").select_option(order)
        assert chart.drawn("plot.layout.yaxis.ticktext") == [f"{n}.weight" for n in layers]
    assert [(each["x"], each["y"]) for each in chart.traces("not finite")] == [([2000], [2])]
    assert "Infinity at step 2,000" in chart.hover(2000, 2)


def test_the_keyboard_zooms_and_reads_values(spiky):
    spiky.mouse.move(0, 0)
    chart = Chart(spiky, "train/loss")
    assert chart.press("End") == f"train/loss at step 3,000 run {LOSSES[3000]:.6g}"
    said = chart.press("Home", *"+++++", "ArrowRight", "Shift+ArrowRight")
    assert said == f"train/loss at step 12 run {LOSSES[12]:.6g}"
    assert chart.drawn("plot.layout.xaxis.range[1]") < 100
    chart.press("0")
    assert chart.drawn("plot.layout.xaxis.range[1]") > 3000
    assert Chart(spiky, "Each layer").press("Home", "ArrowDown").startswith("2.weight")


def test_a_run_past_the_pages_limit_keeps_its_spike_and_says_so(visit, finished, monkeypatch):
    monkeypatch.setattr(page_data, "_POINTS", 600)
    rewrite(finished, ({"step": n, "train/loss": 1e60 * loss} for n, loss in enumerate(LOSSES)))
    (finished / "run.json").unlink()
    chart = Chart(page := visit(finished.parent), "train/loss")
    assert chart.hover(693).endswith("step 693 finished 3.215e+62")
    (values,) = chart.traces("values")
    assert values["y"] == pytest.approx(1e60 * LOSSES[values["x"]])
    assert "The page keeps 19%" in chart.card.inner_text()
    assert "run.json is missing" in page.inner_text("#runs")
    page.close()


def test_a_chart_moves_cuts_and_drops_no_value_in_silence(visit, finished):
    def row(step):
        rate, tokens = 0.5 if step > 250 else 1, 123_456_000 + step
        return {"step": step, "train/lr": rate, "train/tokens": tokens, "train/gain": step - 9}

    rewrite(finished, map(row, range(1, 401)))
    page = visit(finished.parent)
    assert Chart(page, "train/lr").traces("trend") == []
    tokens = Chart(page, "train/tokens")
    assert tokens.press("Home").endswith("123456001")
    lefts = "[plot, ...plot.querySelectorAll('.ytick text')].map(n => n.getBoundingClientRect().x)"
    edge, *labels = tokens.drawn(lefts)
    assert min(labels) >= edge
    page.check("#log")
    gain = Chart(page, "train/gain")
    assert gain.drawn("plot.layout.yaxis.type") == "log"
    assert "leaves out values of 0 or less in 1 run" in gain.card.inner_text()
    page.close()


# Runs that differ, fail and have things happen to them

ODD = "<i>wide&amp;%{y}"


@pytest.fixture(scope="module")
def mixed(visit, tmp_path_factory):
    """A run that resumed after step 4, a wider one that skipped step 3, and one that failed."""

    def loss_fn(model, batch):
        if name == "failed":
            raise ValueError(MARKUP)
        treadle.log(MARKUP, 1.0)
        if model.training and run.step % 4 == 3:
            treadle.log("said", treadle.Text(f"{MARKUP}\nafter {run.step + 1}"))
            treadle.log("drawn", treadle.Image(np.zeros((2, run.step + 1))))
        spoilt = model.training and name == ODD and run.step == 2
        return classify(model, batch).value * (math.nan if spoilt else 1)

    folder = tmp_path_factory.mktemp("mixed")
    for name, width, steps in (("narrow", 8, 4), ("narrow", 8, 8), (ODD, 64, 8), ("failed", 8, 8)):
        options = {"loss_fn": loss_fn, "config": {MARKUP: MARKUP}}
        run, _ = noisy(folder / name, model=network(width=width), **options)
        if name != "failed":
            run.fit(steps=steps)
    with pytest.raises(ValueError, match="bold"):
        run.fit(steps=8)
    decisions = [
        journal.Skip(step=6, last=7, by="rollback", reason=MARKUP),
        journal.ScaleLr(step=2, factor=0.5, by="command"),
    ]
    journal.write(folder / "narrow", journal.JournalFile(decisions))
    return visit(folder)


def test_models_that_differ_show_how_and_a_failed_run_shows_only_why(mixed):
    rows = {row["Run"]: row for row in table(mixed)}
    counts = [rows[name]["parameters"].replace(",", "") for name in ("narrow", ODD)]
    assert counts == [str(9 * width + 2) for width in (8, 64)]
    assert any("64" in rows[ODD][name] and "8" in rows["narrow"][name] for name in rows[ODD])
    assert f"ValueError: {MARKUP}" in mixed.inner_text("#runs .problem")
    mixed.get_by_label(f"Show {ODD}").click()
    assert [row["Status"] for row in table(mixed)] == ["finished", "failed"]
    assert mixed.locator("#runs th.setting").count() == 0
    mixed.get_by_role("button", name="Show all runs").click()


def test_settings_read_as_words_and_users_text_stays_text(mixed):
    names, values = (mixed.locator(f"#settings {tag}").all_text_contents() for tag in ("dt", "dd"))
    settings = dict(zip(names, values, strict=True))
    assert (settings["optimizer"], settings[MARKUP]) == ("AdamW", MARKUP)
    said = Chart(mixed, f"train/{MARKUP}").hover(6)
    assert f"train/{MARKUP} at step 6" in said and ODD in said
    assert mixed.locator("#bold, body b, body a, i:not(:empty)").count() == 0


def test_restarts_skips_decisions_and_rollbacks_are_marked_on_the_curves(mixed):
    chart = Chart(mixed, "train/loss")
    marked = {"resumed": 5, "skipped": 3, "not finite": 3, "decision": 2, "rollback": 6}
    for kind, step in marked.items():
        assert [each["x"] for each in chart.traces(kind)] == [[step]]
    assert f"narrow: Steps 6 to 7 skipped by Rollback: {MARKUP}" in chart.hover(7)
    assert "multiplied by 0.5" in mixed.inner_text("#decisions")


def test_images_and_texts_are_shown_by_step(mixed):
    image = mixed.locator("#samples img").first
    for key, step in (("End", 8), ("Home", 4)):
        for name in ("said", "drawn"):
            mixed.get_by_label(f"Step of train/{name}").press(key)
        assert mixed.locator("#samples pre").all_inner_texts() == [f"{MARKUP}\nafter {step}"] * 2
        expect(image).to_have_js_property("naturalWidth", step)
