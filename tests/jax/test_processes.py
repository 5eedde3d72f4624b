"""Several devices and several processes, on the CPU and the loopback address."""

import functools
import sys

import pytest

import treadle

from tests.jax.jobs import run_job
from tests.jax.problems import one_variable
from tests.support.compare import assert_close_runs, assert_same_run, checkpoints, saved_steps


@pytest.fixture(scope="module")
def start(compiled):
    return functools.partial(run_job, "scenarios.py", compiled)


@pytest.fixture(scope="module")
def alone(start, tmp_path_factory):
    """Nine steps on one device of one process."""
    folder = tmp_path_factory.mktemp("alone")
    (found,), errors = start(1, folder, "numbers:9", "large")
    assert found != 1, errors
    return folder


@pytest.fixture(scope="module")
def resized(start, tmp_path_factory):
    """The same nine steps: three on three processes, and the rest on two devices of one."""
    folder = tmp_path_factory.mktemp("resized")
    first, errors = start(3, folder, "numbers:3", "reducers", "sharded:3", "handed_on")
    assert all(isinstance(each, dict) for each in first), "\n".join(errors)
    calls = ("numbers:9", "large", "rows_on_devices", "sharded:9", "explicit", "handed_on")
    (second,), errors = start(1, folder, *calls, devices=2)
    assert isinstance(second, dict), errors[0]
    return folder, first, second


def test_exact_runs_have_the_same_bits_on_any_processes_and_devices(alone, resized):
    assert_same_run(alone / "exact", resized[0] / "exact")
    assert_same_run(alone / "large", resized[0] / "large")


def test_other_runs_differ_by_rounding(alone, resized):
    assert_close_runs(alone / "rounded", resized[0] / "rounded", 1e-3)


def test_the_first_processs_state_is_kept(resized):
    assert [found["handed_on"] for found in resized[1]] == [12] * 3
    assert resized[2]["handed_on"] == 123456


def test_rows_are_split_over_the_devices_where_they_divide(resized):
    # Batches of 8 and of 3.
    assert resized[2]["rows_on_devices"] == [4, 3]


def test_metrics_merge_in_data_order_and_all_processes_skip_together(resized):
    weight = 0.001 * (1 / 8 + 5 / 6 + 9 / 4) / 6
    for found in resized[1]:
        assert found["reducers"]["labels"] == list(range(10))
        assert found["reducers"]["mean"] == 9
        assert found["reducers"]["steps"] == [
            [0, pytest.approx(weight)],
            [1, pytest.approx(weight)],
        ]


def test_sharded_parameters_stay_so_through_a_checkpoint_on_other_devices(alone, resized):
    folder, first, second = resized
    assert [found["sharded:3"]["part"] for found in first] == [[4, 2]] * 3
    assert (second["sharded:9"]["begun"], second["sharded:9"]["part"]) == (3, [4, 3])
    written = [path.name for path in checkpoints(folder / "sharded")[0].glob("*.safetensors")]
    assert sum("shard" in name for name in written) == 3
    assert_close_runs(alone / "rounded", folder / "sharded", 1e-3)
    for found in first:
        assert "exact=True needs the whole model" in found["sharded:3"]["refusal"]


def test_a_mesh_with_explicit_axes_works(resized):
    assert resized[2]["explicit"] == [[1], pytest.approx([1 - 0.9**3] * 2)]


def test_sigterm_on_one_process_saves_and_ends_all_with_143(start, tmp_path):
    statuses, errors = start(2, tmp_path, "terminated")
    assert statuses == [143, 143], errors
    assert saved_steps(tmp_path / "run") == [3]
    # Two devices each, so that the parameter is sharded both within and between processes.
    found, errors = start(2, tmp_path, "terminated", devices=2)
    assert found == [{"terminated": [3, [1], pytest.approx([1 - 0.95**20] * 4)]}] * 2, errors


def test_an_error_on_one_process_ends_all_and_shows_its_cause(start, tmp_path):
    statuses, errors = start(2, tmp_path, "failing")
    assert all(statuses)
    assert "Only here." in errors[1]


def test_processes_that_have_not_joined_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(treadle.UsageError, match=r"2 processes.*treadle.jax.setup\(\)"):
        one_variable()
    with pytest.raises(treadle.UsageError, match="RANK and MASTER_ADDR and MASTER_PORT not"):
        treadle.jax.setup()
