"""Which checkpoints stay, when a launch does not say."""

import shutil
from pathlib import Path

import pytest

import treadle
from treadle.group import Group
from treadle.storage import snapshot
from treadle.storage.directory import RunDirectory

from support import compare
from support.stores import summing

EACH_STEP = treadle.every(steps=1)


def save_more(path, count, **options):
    """As a launch that saves the newest state again at each of the next steps."""
    directory = RunDirectory(path, **options)
    with directory.locked():
        found, rejected = directory.open()
        directory.go_back_to(found, rejected)
        names = found.fields.keys() - {"format", "keep", "files", "shards", "weights", "checksum"}
        fields = {name: found.read(name) for name in names}
        for step in range(fields["step"] + 1, fields["step"] + 1 + count):
            taken = snapshot.take(fields | {"step": step}, {}, {}, {}, (), Group())
            directory.write(taken, step, Group(), lambda: None)
            directory.clean_up(None)
    return compare.saved_steps(path)


@pytest.mark.parametrize(("keep", "first"), [(None, 1), (1, 8), (5, 4)])
def test_the_stored_policy_holds_from_launch_to_launch(tmp_path, keep, first):
    summing(tmp_path, keep=keep)[0].fit(steps=6, checkpoint=EACH_STEP)
    save_more(tmp_path, 1)
    assert save_more(tmp_path, 1) == list(range(first, 9))


def test_a_policy_that_is_given_replaces_the_stored_one(tmp_path):
    summing(tmp_path, keep=None)[0].fit(steps=6, checkpoint=EACH_STEP)
    assert save_more(tmp_path, 1, keep=2) == [6, 7]
    assert save_more(tmp_path, 1) == [7, 8]


def test_with_no_stored_policy_three_are_kept(tmp_path):
    summing(None)[0].checkpoint(tmp_path / "checkpoints/step-000000000")
    assert save_more(tmp_path, 5) == [3, 4, 5]


def test_a_run_of_the_first_format_keeps_what_it_holds_until_it_is_told(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "stored/stream", tmp_path / "run")
    assert save_more(path, 4) == [1, 2, 3, 4, 5, 7, 8, 9]
    assert save_more(path, 2) == [1, 2, 3, 4, 5, 9, 10, 11]
    assert save_more(path, 1, keep=2) == [11, 12]
