"""What a resume takes out of the history, after whatever else has been at the file."""

import json
import os
import re

import numpy as np
import pytest
import typer.testing

import treadle
from treadle import Checkpoint, Train, Validate
from treadle.cli.main import app
from treadle.storage.fs import file_io
from treadle.storage.rundir.directory import RunDirectory

from tests.support import compare


def measured(directory, metrics=1):
    def step(batch):
        return {f"value {i}": float(batch.sum()) for i in range(metrics)}

    data = treadle.Batches(np.arange(4.0), 1)
    return treadle.Run(step, data, data, directory=directory, sinks=[])


def killed(directory, metrics=1):
    """Saved between two validations of step 30, and stopped at step 33."""
    plan = [Train(30), Validate(), Checkpoint(), Validate(), Train(3)]
    measured(directory, metrics).execute(plan)
    return compare.rows(directory)


def go_on(directory, metrics=1):
    measured(directory, metrics).execute([Validate(), Train(3)])
    return compare.rows(directory)


def reformatted(content, **options):
    return "".join(json.dumps(json.loads(line), **options) + "\n" for line in content.splitlines())


RESAVED = {
    "as it was": lambda content: content,
    "CRLF": lambda content: content.replace(b"\n", b"\r\n"),
    "BOM": lambda content: b"\xef\xbb\xbf" + content,
    "blank lines": lambda content: content.replace(b"\n", b"\n\n"),
    "compact": lambda content: reformatted(content, separators=",:").encode(),
    "sorted keys": lambda content: reformatted(content, sort_keys=True).encode(),
    "floats": lambda content: re.sub(rb'("step": \d+)', rb"\1.0", content),
    "no last line end": lambda content: b"\n".join(content.splitlines()[:32]),
}


@pytest.mark.parametrize("metrics", [1, 600], ids=["short", "long"])
@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_history_that_was_saved_again_is_cut_at_the_same_row(tmp_path, resave, metrics):
    whole, path = killed(tmp_path, metrics), tmp_path / "metrics.jsonl"
    path.write_bytes(resave(path.read_bytes()))
    assert typer.testing.CliRunner().invoke(app, ["verify", str(tmp_path)]).exit_code == 0
    assert go_on(tmp_path, metrics) == whole


@pytest.mark.parametrize("place", ["disk", "memory://history"])
def test_the_rows_that_are_taken_out_are_set_aside(tmp_path, place):
    directory = tmp_path if place == "disk" else f"{place}/{tmp_path.name}"
    killed(directory)
    before, run = treadle.history(directory), measured(directory)
    run.train(0)
    assert treadle.history(directory) == before[:31]
    (name,) = file_io.names(run.directory / "dropped")
    assert [
        *map(json.loads, file_io.read(run.directory / "dropped" / name).splitlines())
    ] == before[31:]


def test_a_run_that_never_saved_does_not_lose_its_rows_to_the_next(tmp_path):
    measured(tmp_path).train(5)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    measured(tmp_path).train(1)
    assert [file.read_bytes() for file in (tmp_path / "dropped").iterdir()] == [before]


def test_a_row_of_an_earlier_step_stays_wherever_it_was_added(tmp_path):
    killed(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "epoch": 1, "by hand": 1}\n')
    assert [row["step"] for row in go_on(tmp_path)[30:]] == [30, 7, 30, 31, 32, 33]


@pytest.mark.parametrize("gone", [slice(3, 9), slice(20, None), slice(30, None), slice(None)])
def test_missing_rows_are_reported_once_and_the_rest_stay(tmp_path, gone):
    whole, path = killed(tmp_path), tmp_path / "metrics.jsonl"
    lines, kept = path.read_bytes().splitlines(keepends=True), whole[:31]
    del lines[gone], kept[gone]
    path.write_bytes(b"".join(lines))
    assert typer.testing.CliRunner().invoke(app, ["verify", str(tmp_path)]).exit_code == 1
    with pytest.warns(treadle.TreadleWarning, match="rows are missing"):
        run = measured(tmp_path)
        run.execute([Validate(), Train(3), Checkpoint()])
    measured(tmp_path).train(0)
    assert compare.rows(tmp_path) == kept + whole[31:]


def during_training(directory, change):
    run = measured(directory)
    run.on("step", once=10)(lambda run: (run.checkpoint(), change(directory / "metrics.jsonl")))
    run.train(20)
    return [row["step"] for row in treadle.history(directory)]


@pytest.mark.parametrize("how", ["CRLF", "compact", "BOM"])
def test_a_history_that_is_saved_again_during_training_keeps_its_rows(tmp_path, how):
    steps = during_training(
        tmp_path, lambda path: path.write_bytes(RESAVED[how](path.read_bytes()))
    )
    assert steps == [*range(1, 21)]


def test_a_history_that_is_saved_again_between_two_calls_is_no_other_launchs_work(tmp_path):
    run, path = measured(tmp_path), tmp_path / "metrics.jsonl"
    run.train(2)
    path.write_bytes(RESAVED["CRLF"](path.read_bytes()))
    run.train(2)
    assert [row["step"] for row in treadle.history(tmp_path)] == [1, 2, 3, 4]


def test_rows_behind_a_stray_line_are_never_out_of_the_history(tmp_path, monkeypatch):
    whole, path = killed(tmp_path), tmp_path / "metrics.jsonl"
    path.write_bytes(b"# my best run\n" + path.read_bytes())
    monkeypatch.delattr(os, "truncate")
    assert go_on(tmp_path) == whole


@pytest.mark.parametrize("cut", [os.unlink, lambda path: os.truncate(path, 50)])
def test_a_history_that_is_cut_during_training_stays_readable(tmp_path, cut):
    with pytest.warns(treadle.TreadleWarning, match="rows are missing"):
        assert during_training(tmp_path, cut) == [*range(11, 21)]


def test_a_line_past_the_limit_is_refused_at_once_and_nothing_is_lost(tmp_path):
    whole, path = killed(run := tmp_path / "run"), tmp_path / "run/metrics.jsonl"
    size = path.stat().st_size
    # It takes no room on the disk, and reading it all would take hours.
    os.truncate(path, 1 << 40)
    for use in (treadle.history, go_on):
        with pytest.raises(treadle.StorageError, match="limit of 16 MiB.*Delete that line"):
            use(run)
    for words in (
        ["export", run, "-o", tmp_path / "x.csv"],
        ["report", run, "-o", tmp_path / "x.html"],
        ["diff", run, run],
        ["verify", run],
    ):
        result = typer.testing.CliRunner().invoke(app, [*map(str, words)])
        assert result.exit_code and "16 MiB" in " ".join(result.output.split())
    os.truncate(path, size)
    assert go_on(run) == whole


def test_a_row_has_the_text_that_pythons_own_json_gives_it(tmp_path):
    draw = np.random.default_rng(0)
    floats = draw.standard_normal(3000) * 10.0 ** draw.integers(-9, 20, 3000)
    edges = [0.0, -0.0, 1e-4, 9.999e-5, 1e15, 1e16, 9999999999999998.0, 5e-324, 1 << 70, True]
    rows = [{"step": 1, "x": value} for value in (*floats.tolist(), *edges, np.float64(0.5))]
    rows += [{"step": 1, name: 0.5} for name in ('"a",\\b: ', "\n\x1f", "\x7f", "é😀", "\ud800")]
    expected = "".join(json.dumps(row) + "\n" for row in rows)
    RunDirectory(tmp_path).append([*rows, {"step": 1, "x": np.nan, "y": -np.inf}])
    expected += '{"step": 1, "x": "NaN", "y": "-Infinity"}\n'
    assert (tmp_path / "metrics.jsonl").read_text() == expected
