"""Gradients and metrics over several processes."""

import ast

import pytest
import torch

from treadle.torch.distributed import message

from tests.support import compare


@pytest.mark.parametrize(("samples", "size"), [(101, 1), (101, 2), (101, 3), (101, 4), (2, 3)])
def test_every_sample_counts_once_and_in_order(launch, samples, size):
    order = list(range(samples))
    expected = {"mean": (samples - 1) / 2, "sum": 2 * sum(order), "samples": samples}
    expected |= {"collected": order, "reduced": order, "class": order}
    for printed in launch.job(size, "every_kind_of_metric.py", samples):
        for metrics in ast.literal_eval(printed):
            assert {name: metrics[name] for name in expected} == expected


def test_a_metric_of_one_process_can_be_read_on_another_alone(launch):
    assert launch.job(2, "metric_of_one_process.py") == ["2.5\n6.5\n4.5\n75.0\n", "4.5\n75.0\n"]


@pytest.mark.parametrize("mode", ["plain", "exact"])
def test_idle_processes_unused_parameters_and_weight_0_give_the_right_update(
    tmp_path, launch, mode
):
    launch.job(1, "awkward_model.py", tmp_path / "1", mode)
    for size in (2, 4):
        (printed,) = set(launch.job(size, "awkward_model.py", tmp_path / str(size), mode))
        assert printed.startswith("True None [6.0, 6.0, 6.0]\n")
        one, many = tmp_path / "1", tmp_path / str(size)
        # Unless the run is exact, a buffer holds only what the first process saw.
        weights = [compare.newest_weights(each) | {"running_list": 0} for each in (many, one)]
        torch.testing.assert_close(*weights)
        (compare.assert_same_run if mode == "exact" else compare.assert_close_runs)(one, many)


def test_the_weights_are_those_of_a_ddp_loop_whether_or_not_ddp_wraps_the_model(tmp_path, launch):
    launch.job(2, "against_ddp.py", tmp_path / "run")
    assert "0.weight" in compare.newest_weights(tmp_path / "run")


def test_gradients_are_reduced_once_a_step_beginning_during_the_backward_pass(launch):
    (printed,) = set(launch.job(2, "watch_reductions.py"))
    *earlier, last = ast.literal_eval(printed)
    assert earlier == ["first layer", 360000, "first layer"]
    assert 1200 < last < 4000  # The step's weights and counts go with it.


def test_a_buffer_is_broadcast_only_once_something_has_changed_it(launch):
    sent = [65536 + 40 + 8, 0, 0, 8, 8, 65536 + 40 + 8]
    assert set(launch.job(2, "watch_buffers.py")) == {f"{sent} 1.0 7.0 False\n"}


def test_alternating_learners_and_fp16_stay_the_same_on_every_process(tmp_path, launch):
    printed = [launch.job(size, "alternating_fp16.py", tmp_path / str(size)) for size in (1, 2)]
    assert len({text for texts in printed for text in texts}) == 1
    compare.assert_same_run(tmp_path / "1", tmp_path / "2")


@pytest.mark.parametrize("way", ["plain", "exact", "sharded"])
def test_weights_sums_buffers_and_unused_parameters_are_those_of_one_pass(launch, way):
    launch.job(2, "against_one_pass.py", way)


def test_a_step_makes_one_collective_besides_those_of_the_gradient_and_its_norm(launch):
    (printed,) = set(launch.job(4, "count_collectives.py"))
    found = ast.literal_eval(printed)
    # One carries the stops. Under a data mesh the gradient and the norm have one each.
    assert found == dict.fromkeys(found, 2) | {"data_mesh": 3}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_and_flags_that_go_with_a_gradient_lose_nothing_in_its_type(dtype):
    weights = [1 / 3, 1e-9, 12345678.123456789, 2.0**50 + 1]
    total = message.encoded(weights, [[False], [True, False, False]]).to(dtype)
    for _ in range(1024):
        total += message.encoded([0.0] * 4, [[False], [False, True, False]]).to(dtype)
    assert message.decoded(total, [1, 3]) == (weights, [[False], [True, True, False]])
