"""Symbolic links in someone else's run directory, where they stand for folders or for mail."""

import pytest

import treadle

from tests.support import compare
from tests.support.models import network, noisy
from tests.support.stores import summing


def adapted(directory):
    model = network(width=5000)
    model[0].requires_grad_(False)
    return noisy(directory, model=model, valid=None)[0]


@pytest.mark.parametrize("name", ["frozen", "checkpoints/step-000000000", "checkpoints"])
def test_a_folder_that_is_a_link_into_another_run_is_refused(tmp_path, name):
    for run in ("mine", "theirs"):
        adapted(tmp_path / run).checkpoint()
    (tmp_path / "theirs" / name).rename(tmp_path / "away")
    (tmp_path / "theirs" / name).symlink_to(tmp_path / "mine" / name)
    before = compare.contents(tmp_path / "mine")
    with pytest.raises(treadle.StorageError, match="symbolic link"):
        adapted(tmp_path / "theirs")
    with pytest.raises(treadle.StorageError, match="symbolic link"):
        summing(None, start_from=tmp_path / "theirs")
    assert compare.contents(tmp_path / "mine") == before


def test_a_request_that_is_a_link_is_not_answered_through_it(tmp_path):
    (tmp_path / "mine").write_text("kept")
    run, _ = summing(tmp_path / "run")
    (tmp_path / "run/requests").mkdir()
    (tmp_path / f"run/requests/{'0' * 32}.checkpoint").symlink_to(tmp_path / "mine")
    run.train(1)
    assert compare.saved_steps(tmp_path / "run") == [0]
    assert (tmp_path / "mine").read_text() == "kept"
