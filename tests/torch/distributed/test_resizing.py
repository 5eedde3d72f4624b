"""The same result on any number of processes."""

import ast
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.core.distributed import PairwiseSum, share_of, subtrees

from tests.support import compare


def test_exact_gives_the_same_bits_on_1_to_4_processes(tmp_path, launch):
    printed = [
        launch.job(size, "resizable.py", tmp_path / str(size), "exact", 0) for size in (1, 2, 3, 4)
    ]
    assert len({text for texts in printed for text in texts}) == 1
    for size in "234":
        compare.assert_same_run(tmp_path / "1", tmp_path / size)


@pytest.mark.parametrize("mode", ["exact", "plain"])
def test_killed_and_resized_twice(tmp_path, launch, mode):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, step in ((2, 5), (3, 9)):
        children = launch.group(size, "resizable.py", resized, mode, step)
        assert [child.wait() for child in children] == [-signal.SIGKILL] * size
    launch.job(1, "resizable.py", resized, mode, 0)
    launch.job(1, "resizable.py", whole, mode, 0)
    if mode == "exact":
        compare.assert_same_run(resized, whole)
    compare.assert_close_runs(resized, whole)
    torch.testing.assert_close(compare.newest_weights(resized), compare.newest_weights(whole))


@pytest.mark.parametrize("source", ["batches", "tokens", "stream"])
def test_every_step_has_the_same_samples_after_resizing(tmp_path, launch, source):
    steps = []
    for size, count in ((2, 3), (3, 4), (1, 5)):
        (printed,) = set(launch.job(size, "print_samples.py", source, tmp_path / "resized", count))
        steps += ast.literal_eval(printed)
    (whole,) = launch.job(1, "print_samples.py", source, tmp_path / "whole", 12)
    assert steps == ast.literal_eval(whole)
    assert sorted([sample for step in steps for sample in step][:23]) == list(range(23))


@given(st.integers(1, 300), st.integers(1, 20))
def test_the_order_of_adding_ignores_the_processes_and_needs_few_sums(count, size):
    def bracketed(nodes):
        tree = PairwiseSum(lambda left, right: (left, right))
        for node in nodes:
            tree.push(*node)
        return tree

    def leaves(indices):
        return [(index, 1, index) for index in indices]

    shares = [share_of(count, rank, size) for rank in range(size)]
    nodes = [node for share in shares for node in bracketed(leaves(share)).nodes]
    assert bracketed(nodes).total() == bracketed(leaves(range(count))).total()
    assert max(len(subtrees(share)) for share in shares) <= 2 * len(shares[0]).bit_length()


def test_exact_says_what_it_needs(launch):
    children = launch.group(2, "mistakes.py", "exact without micro-batches")
    assert all(c.wait() == 1 and "a micro_batch_size" in c.stderr for c in children)


def test_a_seed_that_differs_between_processes_is_refused(launch):
    children = launch.group(2, "mistakes.py", "seed by rank")
    assert all(c.wait() == 1 and "seed was 0 and is now 1" in c.stderr for c in children)
