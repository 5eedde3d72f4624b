"""`treadle report`: the data in the page. test_report_page.py has the page in a browser."""

import math
import shutil
import sys
import time

import numpy as np

import treadle
from treadle.cli.html import curves, samples
from treadle.cli.html.curves import Curve

from tests.cli.pages import data_of, rewrite
from tests.support.models import one_variable


def test_thinning_keeps_spikes_dips_gaps_and_both_ends_of_a_million_points():
    values = np.random.default_rng(0).uniform(1, 2, 1_000_000)
    values[[123_456, 123_457, 123_458, 900_001]] = 50, -50, math.nan, 3
    thin = curves.thinned(Curve(np.arange(len(values)), values), 1000)
    assert {0, 123_456, 123_457, 123_458, 900_001, 999_999} <= set(thin.steps) and len(thin) < 1010
    np.testing.assert_array_equal(thin.values, values[thin.steps])
    by_sixes = curves.thinned(Curve(np.arange(60_000), values[:60_000]), 30_000)
    assert abs(np.median(by_sixes.values) - 1.5) < 0.01


def test_a_cluster_of_marks_thins_out_and_a_lone_one_stays():
    assert curves.spaced(np.array([*range(100), 9000]), 10).tolist() == [0, 9000]


def test_points_that_a_short_curve_cannot_use_go_to_the_others_by_weight():
    assert curves.shares([9000, 100, 9000], [1, 1, 3], 4100) == [1000, 100, 3000]


def test_a_diagnostic_that_is_thinned_while_it_is_read_keeps_its_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_DIAGNOSTIC_POINTS", 20)
    monkeypatch.setattr(curves, "_VALUES_PER_BATCH", 20)
    rewrite(tmp_path, ({"step": n, "diagnostics/x": int(n == 77)} for n in range(20_000)))
    found = curves.read(tmp_path)
    curve = found.by_name["diagnostics/x"]
    assert len(curve) < 50 and curve.steps[curve.values == 1].tolist() == [77]
    assert found.totals["diagnostics/x"] == 20_000


def test_time_is_split_by_use_and_damage_is_told(cli, finished, tmp_path):
    step = {"train/samples": 1, "time/steps_per_second": 0.5, "time/data_seconds": 0.25}
    rows = [{"step": 1, **step}, "damage", {"step": 2, **step, "time/saving_seconds": 7}]
    last = {"step": 2, "time/validation_seconds": 5, "time/other_handler_seconds": 3}
    rewrite(finished, [*rows, last])
    (finished / "journal.json").write_text("{")
    said = cli("report", finished, "-o", tmp_path / "r.html").stderr
    assert "Left out: 1 line" in said and "journal is damaged" in said
    (run,) = data_of(tmp_path / "r.html")["runs"]
    assert run["time"] == {"data": 0.5, "compute": 3.5, "handlers": 3, "validation": 5, "saving": 7}


def test_a_handler_is_no_compute_and_a_launch_with_nothing_to_do_no_restart(
    cli, tmp_path, monkeypatch
):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    for steps, restarts in ((4, 0), (4, 0), (4, 0), (6, 1), (6, 1)):
        run, _ = one_variable(directory=tmp_path / "run")
        run.on("step", once=2)(lambda run: now.__setitem__(0, now[0] + 2))
        run.fit(steps=steps)
        cli("report", tmp_path / "run", "-o", tmp_path / "r.html")
        (shown,) = data_of(tmp_path / "r.html")["runs"]
        assert shown["restarts"] == cli.json("status", tmp_path / "run")["restarts"] == restarts
    assert run.restarts == 4 and shown["time"]["handlers"] == 2 and shown["time"]["compute"] < 1e-9


def test_samples_that_do_not_fit_are_thinned_evenly_for_every_run(tmp_path, monkeypatch):
    def learner(batch):
        return {"said": treadle.Text(f"{run.step + 1:10}")}

    for name in "ab":
        run = treadle.Run(learner, treadle.Batches([1], 1), directory=tmp_path / name, sinks=[])
        run.fit(steps=9)
    monkeypatch.setattr(samples, "_MOST_BYTES", 65)
    for (shown,) in samples.chosen([tmp_path / "a", tmp_path / "b"]):
        assert shown["steps"] == [(step, [{"text": f"{step:10}"}]) for step in (1, 5, 9)]
        assert shown["total"] == 9


def test_runs_get_the_shortest_names_that_differ(cli, finished, tmp_path):
    other, file = shutil.copytree(finished, tmp_path / "b/finished"), tmp_path / "r.html"
    names = cli.json("report", finished, other, other.parent, "-o", file)["runs"]
    assert names == [f"{tmp_path.name}/finished", "b/finished"]
    assert str(tmp_path) not in file.read_text() and file.read_text().count("* plotly.js v") == 1


def test_it_refuses_a_runs_own_file_and_explains_a_missing_library(cli, finished, monkeypatch):
    assert "own files" in cli("report", finished, "-o", finished / "run.json", status=2).stderr
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "`report` extra" in cli("report", finished, "-o", finished / "r.html", status=2).stderr
    assert not (finished / "r.html").exists()
