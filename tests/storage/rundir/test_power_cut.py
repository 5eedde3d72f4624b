"""A power cut loses what was not synced, and in any order."""

import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import typer.testing

import treadle
from treadle.cli.main import app
from treadle.storage.checkpoint.reader import StoredCheckpoint

from tests.storage.rundir import recorder
from tests.storage.rundir.recorder import LAST_STEP, OWN, RUN
from tests.support import compare
from tests.support.models import noisy
from tests.support.stores import summing


def latest_change_only(possible):
    """A file system need not keep the order of the changes to one folder."""
    if isinstance(possible[0], bytes) or len(possible) == 1:
        return possible[-1]
    before, after = possible[-2:]
    kept = {name: inode for name, inode in possible[0].items() if name not in before.keys() - after}
    return kept | dict(after.items() - before.items())


_draw = random.Random(0)
SURVIVORS = {
    "only what was synced": lambda possible: possible[0],
    "all names, and only synced bytes": lambda possible: possible[-isinstance(possible[0], dict)],
    "everything, as a kill does": lambda possible: possible[-1],
    "only the latest change to each folder": latest_change_only,
    "anything": _draw.choice,
}


def image(inode, possible, survivor):
    content = survivor(possible[inode])
    if isinstance(content, bytes):
        return content
    return tuple((name, image(content[name], possible, survivor)) for name in sorted(content))


def write(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.mkdir()
        for name, inner in content:
            write(path / name, inner)


def test_whatever_a_power_cut_leaves_resumes_with_all_that_was_saved(tmp_path, in_memory, launch):
    (tmp_path / "disk").mkdir()
    launch(Path(recorder.__file__), tmp_path / "disk", tmp_path / "record").succeeds()
    root, moments = pickle.loads((tmp_path / "record").read_bytes())
    recorder.launch(tmp_path / "whole")[0].train(LAST_STEP)
    cuts = {
        (image(root, possible, survivor), *promised.items()): (what, how, promised)
        for what, possible, promised in moments
        for how, survivor in SURVIVORS.items()
    }
    steps, disk = set(), in_memory / "after"
    for (content, *_), (what, how, promised) in cuts.items():
        print(f"The power was cut before {what}, and left {how}.")
        write(disk, content)
        for checkpoint in compare.checkpoints(disk / RUN):
            StoredCheckpoint(checkpoint).verify()
        run, model = recorder.launch(disk)
        assert (run.step, run.resumed) >= (promised.get(RUN, 0), RUN in promised)
        assert model.base[0] == 1 + (run.step == 3)
        steps.add(run.step)
        run.train(LAST_STEP - run.step)
        assert compare.rows(disk / RUN) == compare.rows(tmp_path / "whole" / RUN)
        # Between the two renames of a replacement, it is whole under its hidden name.
        if OWN in promised and not list((disk / OWN).parent.glob(".*.replaced")):
            assert recorder.launch(disk, directory=None, start_from=disk / OWN)[0].step == 3
        shutil.rmtree(disk)
    assert steps == {0, 1, 2, 3}


def test_steps_do_not_wait_for_the_disk(tmp_path, monkeypatch):
    run, _ = summing(tmp_path)
    run.fit(steps=1)
    synced, so_far = [], []
    monkeypatch.setattr(os, "fsync", synced.append)
    run.on("step")(lambda run: so_far.append(len(synced)))
    run.train(300)
    assert so_far == [1] * 300  # That of `run.json`, which says that the run is at work.


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    noisy(directory)[0].fit(steps=8)
    return directory


@pytest.mark.parametrize(
    "tail",
    [
        b'{"step": 5, "epo',
        b"\0" * 4096,
        b'{"step": 5, "epoch": 1, "train/lo' + b"\0" * 100,
        '{"step": 5, "epoch": 1, "train/é'.encode()[:-1],
        b'{"step": 5, "epoch": 1, "train/loss": 0.12',
    ],
    ids=["cut", "zeros", "cut and zeros", "within a character", "within a number"],
)
def test_a_half_written_last_line_of_history_is_harmless(tmp_path, whole, tail):
    sound, cut = tmp_path / "sound", tmp_path / "cut"
    noisy(sound)[0].fit(steps=4)
    with (shutil.copytree(sound, cut) / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert treadle.history(cut) == treadle.history(sound)
    for words in (
        ["status", cut],
        ["verify", cut],
        ["diff", cut, sound],
        *(["export", each, "-o", each.with_suffix(".csv")] for each in (sound, cut)),
        ["report", cut, "-o", tmp_path / "report.html"],
    ):
        result = typer.testing.CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0 and "damaged" not in result.output, result.output
    assert (tmp_path / "cut.csv").read_text() == (tmp_path / "sound.csv").read_text()
    noisy(cut)[0].fit(steps=8)
    compare.assert_same_run(cut, whole)
