"""One program over a mesh of two processes with two devices each."""

import jax
import pytest

import treadle

from tests.jax.jobs import run_job
from tests.jax.problems import one_variable, points
from tests.support.compiling import QUICK_ENVIRONMENT

LABELS = points(19)[1].tolist()
ROUNDING = 1e-5


@pytest.fixture(scope="module")
def found(compiled, tmp_path_factory):
    """What each of the two processes found."""
    calls = ("layouts", "resumed", "sources", "explicit", "specs", "frozen")
    folder, settings = tmp_path_factory.mktemp("meshes"), compiled | QUICK_ENVIRONMENT
    findings, errors = run_job("meshes.py", settings, 2, folder, *calls, devices=2)
    assert all(isinstance(each, dict) for each in findings), "\n".join(errors)
    return findings


@pytest.mark.parametrize(
    ("layout", "part"),
    [("data", [4, 8]), ("fully sharded", [1, 8]), ("tensor", [4, 2]), ("both", [2, 4])],
)
def test_each_layout_gives_a_plain_loops_result_and_counts_samples_once(found, layout, part):
    for own in (each["layouts"][layout] for each in found):
        assert own["error"] < ROUNDING
        assert (own["part"], own["samples"], own["labels"]) == (part, 19, LABELS)


def test_a_run_resumes_to_the_bit_and_goes_on_under_another_mesh(found):
    for own in (each["resumed"] for each in found):
        assert own["same"] == 0
        assert own["on another mesh"] == [4, pytest.approx(0, abs=ROUNDING)]
        assert own["validated"] == [19, LABELS]


@pytest.mark.parametrize(
    "source", ["rows", "named", "together", "workers", "stream", "accumulated"]
)
def test_any_source_gives_a_plain_loops_result(found, source):
    assert max(each["sources"][source] for each in found) < ROUNDING


def test_each_process_stores_its_part_of_a_frozen_parameter_once(found):
    assert found[0]["frozen"] == [["frozen", "frozen"], (1 << 15) - 1]


def test_a_process_reads_only_its_own_rows_and_texts_stay_whole(found):
    read = [each["sources"]["read"] for each in found]
    assert read == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert found[1]["sources"]["names"] == [f"n{index}" for index in range(16)]


def test_a_loss_may_name_the_axes_of_a_mesh_that_is_set_even_if_exact(found):
    assert found[0]["explicit"] == [pytest.approx([1 - 0.9**2] * 2)] * 2


def test_each_part_of_a_batch_follows_its_spec(found):
    assert (found[1]["specs"]["x"], found[1]["specs"]["y"]) == ([2, 1], [4])


def test_learners_that_take_turns_share_the_mesh(found):
    assert found[1]["specs"]["peer"] == pytest.approx([0.01, 0.01])
    assert "'a' and 'b' deal a step's data" in found[1]["specs"]["refusal"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "data"}, "mesh must be a jax.sharding.Mesh"),
        ({"batch_spec": "data"}, "batch_spec must be a PartitionSpec"),
        ({"batch_spec": jax.P("rows")}, "names the axis 'rows', and there is only 'data'"),
        ({"batch_spec": (jax.P("data"),) * 3}, "must have the batch's form"),
    ],
)
def test_a_mesh_or_spec_that_cannot_serve_is_refused(options, message):
    with pytest.raises(treadle.UsageError, match=message):
        one_variable(learner=options)[0].train(1)
