"""`treadle verify`."""

import os
import shutil

import pytest

import treadle
from treadle.storage.checkpoint import commit
from treadle.storage.fs import files

from tests.support.compare import checkpoints
from tests.support.models import network, noisy


def flip(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


def soundness(found):
    return [checkpoint["sound"] for checkpoint in found["checkpoints"]]


def test_a_sound_run_passes_and_so_does_one_checkpoint(cli, finished):
    assert cli("verify", finished).stdout.splitlines() == [
        *(f"step-{step:09d}  sound" for step in (4, 8, 12)),
        "No damage in 3 checkpoints.",
    ]
    assert soundness(cli.json("verify", checkpoints(finished)[0])) == [True]


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors", "state.safetensors"])
@pytest.mark.parametrize("harm", [flip, os.remove, lambda path: os.truncate(path, 9)])
def test_damage_to_any_file_of_an_older_checkpoint_is_named(cli, finished, name, harm):
    harm(path := checkpoints(finished)[1] / name)
    found = cli.json("verify", finished, status=1)
    assert soundness(found) == [True, False, True] and not found["sound"]
    assert str(path) in found["checkpoints"][1]["damage"]
    assert "The newest sound one is step-000000012" in cli("verify", finished, status=1).stdout


def test_shards_are_checked(cli, sharded, tmp_path):
    run = shutil.copytree(sharded[0], tmp_path / "run")
    cli("verify", run)
    flip(checkpoints(run)[-1] / "shard-00001.safetensors")
    assert "shard-00001.safetensors does not match" in cli("verify", run, status=1).stdout


def test_frozen_weights_are_read_once_and_their_damage_is_everyones(cli, tmp_path, monkeypatch):
    model = network(width=5000)
    model[0].requires_grad_(False)
    noisy(tmp_path, model=model)[0].fit(steps=2, checkpoint=treadle.every(steps=1))
    (frozen,) = (tmp_path / "frozen").iterdir()
    read, describe = [], files.describe
    monkeypatch.setattr(files, "describe", lambda path: read.append(path) or describe(path))
    assert soundness(cli.json("verify", tmp_path)) == [True, True] and read.count(frozen) == 1
    flip(frozen)
    assert soundness(cli.json("verify", tmp_path, status=1)) == [False, False]


def test_a_checkpoint_that_the_run_deletes_meanwhile_is_not_damage(cli, finished, monkeypatch):
    oldest, describe = checkpoints(finished)[0], files.describe

    def deleting(path):
        if oldest.exists():
            commit.remove(oldest)
        return describe(path)

    monkeypatch.setattr(files, "describe", deleting)
    assert soundness(cli.json("verify", finished)) == [True, True]


def test_one_that_a_launch_set_aside_is_listed_and_does_not_count(cli, finished):
    flip(checkpoints(finished)[-1] / "model.safetensors")
    with pytest.warns(treadle.TreadleWarning, match="set aside"):
        noisy(finished)[0].fit(steps=12)
    assert cli.json("verify", finished)["set_aside"] == ["damaged-step-000000012"]


def test_lost_history_and_lost_checkpoints_fail(cli, finished):
    os.truncate(finished / "metrics.jsonl", 100)
    assert "rows are missing" in cli("verify", finished, status=1).stdout
    shutil.rmtree(finished / "checkpoints")
    assert "they are gone" in cli("verify", finished, status=1).stdout


def test_a_newer_format_is_not_called_damage(cli, finished):
    path = checkpoints(finished)[0] / "manifest.json"
    path.write_text(path.read_text().replace('"format": 2', '"format": 99'))
    assert "Upgrade Treadle" in cli("verify", finished, status=2).stderr
