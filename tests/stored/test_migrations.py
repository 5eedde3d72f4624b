"""What a manifest of an older format becomes."""

import copy
import json
import shutil
from pathlib import Path

import pytest

import treadle
from treadle.storage.checkpoint import migrations
from treadle.storage.checkpoint.reader import StoredCheckpoint

from tests.stored import kinds
from tests.support import compare
from tests.support.forging import forged

HERE = Path(__file__).parent


def newest(name):
    return StoredCheckpoint(compare.checkpoints(HERE / name)[-1])


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("torch", {"clip_norm": 1.0, "precision": "None"}),
        ("jax", {"clip_norm": None}),
        ("store/run", {"a.clip_norm": 3.0, "b.clip_norm": None, "b.precision": "torch.bfloat16"}),
    ],
)
def test_arguments_that_move_a_weight_become_settings(name, moved):
    stored = newest(name)
    assert moved.items() <= stored.read("settings")["learner"].items()
    assert moved.keys().isdisjoint(stored.read("environment"))


def test_a_migration_changes_nothing_in_place_and_leaves_the_newest_format_alone():
    fields = json.loads((newest("stream").path / "manifest.json").read_text())
    before = copy.deepcopy(fields)
    new = migrations.migrated(fields)
    assert fields == before
    assert (new["format"], new["launch"], new["inventory"]) == (2, {}, {})
    assert migrations.migrated(new) == new


def test_a_stored_run_goes_on_in_the_newest_format_beside_its_old_files(tmp_path):
    directory = shutil.copytree(HERE / "loader", tmp_path / "run")
    old = compare.contents(directory / "checkpoints")
    kinds.fit(kinds.loader(directory)[0])
    assert old.items() <= compare.contents(directory / "checkpoints").items()
    files = [path / "manifest.json" for path in compare.checkpoints(directory)]
    versions = [json.loads(path.read_text())["format"] for path in (*files, directory / "run.json")]
    assert versions == [1, 2, 2]


@pytest.mark.parametrize("field", ["settings", "environment", "events", "step"])
@pytest.mark.parametrize("value", [None, [], {"owed": [1], "counts": {}, "learner": 1, "$": 1}])
def test_an_old_manifest_of_the_wrong_form_counts_as_damaged(tmp_path, field, value):
    directory = shutil.copytree(HERE / "stream", tmp_path / "run")
    with forged(compare.checkpoints(directory)[-1]) as fields:
        fields[field] = value
    with pytest.warns(treadle.TreadleWarning, match="not as Treadle writes it"):
        assert kinds.stream(directory)[0].step == 4


def test_a_stream_goes_on_in_the_blocks_that_it_was_read_in():
    fields = json.loads((HERE / "stream/checkpoints/step-000000003/manifest.json").read_text())
    fields["settings"]["data"] |= {"batch_size": [6, 5], "micro_batch_size": 4, "shuffle_buffer": 0}
    assert migrations.migrated(fields)["progress"]["position"]["cursor"]["shards"] == [
        {"used": 4, "block": [2, False], "start": 4, "state": {"next": 8}},
        {"used": 2, "block": [2, False]},
    ]
