"""The same result on any number of processes."""

import ast
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.core.distributed import PairwiseSum, share_of, subtrees

from tests.support import compare

# BatchNorm, dropout, augmentation, clipping, an average, and a short last step of 2 micro-batches.
SCRIPT = """
    import os, signal, sys, torch, treadle
    from tests.support.models import Augmented, network, noisy

    directory, exact, kill_at = sys.argv[1], sys.argv[2] == "exact", int(sys.argv[3])
    # Each process starts otherwise: the main one's weights and one thread must win.
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1 + rank % 2 * exact)
    model = network(seed=rank)
    model[0].bias.requires_grad_(False)  # BatchNorm makes its gradient mere rounding error.
    if not exact:  # The running statistics would be the first process's.
        model[1] = torch.nn.BatchNorm1d(8, track_running_stats=False)
    run, _ = noisy(
        directory,
        model=model,
        train=treadle.Batches(Augmented(48), 21, micro_batch_size=3),
        valid=treadle.Batches(Augmented(11, seed=1), 4, micro_batch_size=None if exact else 4),
        learner={"clip_norm": 0.5, "ema": 0.9},
        exact=exact,
    )
    run.on("checkpoint")(lambda run: None)
    if kill_at:
        run.on("step", once=kill_at)(lambda run: os.kill(os.getpid(), signal.SIGKILL))
    goal = treadle.minimize("valid/loss")
    result = run.fit(epochs=4, checkpoint=treadle.every(steps=2), best=goal)
    with run.best_weights():
        print(result.best.value, run.validate().metrics)
"""


def test_exact_gives_the_same_bits_on_1_to_4_processes(tmp_path, launch):
    printed = [launch.job(size, SCRIPT, tmp_path / str(size), "exact", 0) for size in (1, 2, 3, 4)]
    assert len({text for texts in printed for text in texts}) == 1
    for size in "234":
        compare.assert_same_run(tmp_path / "1", tmp_path / size)


@pytest.mark.parametrize("mode", ["exact", "plain"])
def test_killed_and_resized_twice(tmp_path, launch, mode):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, step in ((2, 5), (3, 9)):
        children = launch.group(size, SCRIPT, resized, mode, step)
        assert [child.wait() for child in children] == [-signal.SIGKILL] * size
    launch.job(1, SCRIPT, resized, mode, 0)
    launch.job(1, SCRIPT, whole, mode, 0)
    if mode == "exact":
        compare.assert_same_run(resized, whole)
    compare.assert_close_runs(resized, whole)
    torch.testing.assert_close(compare.newest_weights(resized), compare.newest_weights(whole))


@pytest.mark.parametrize(
    "source",
    [
        "Batches(np.arange(23), 5, workers=1)",
        "TokenBatches(np.arange(23), np.arange(23) % 4 + 1, 6, accumulate=3)",
        "Stream(range(12), range(12, 23), batch_size=5, shuffle_buffer=4)",
    ],
)
def test_every_step_has_the_same_samples_after_resizing(tmp_path, launch, source):
    script = f"""
        import sys, numpy as np, torch, treadle
        run = treadle.Run(lambda batch: {{"seen": batch}}, treadle.{source}, directory=sys.argv[1])
        print([step["train/seen"].tolist() for step in run.train(int(sys.argv[2])).per_step])
        run.checkpoint()
    """
    steps = []
    for size, count in ((2, 3), (3, 4), (1, 5)):
        (printed,) = set(launch.job(size, script, tmp_path / "resized", count))
        steps += ast.literal_eval(printed)
    assert steps == ast.literal_eval(launch.job(1, script, tmp_path / "whole", 12)[0])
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
    children = launch.group(2, "from tests.support.models import noisy; noisy(exact=True)")
    assert all(c.wait() == 1 and "a micro_batch_size" in c.stderr for c in children)


def test_a_seed_that_differs_between_processes_is_refused(launch):
    script = (
        "import os; from tests.support.models import noisy; noisy(seed=int(os.environ['RANK']))"
    )
    assert all(
        c.wait() == 1 and "seed was 0 and is now 1" in c.stderr for c in launch.group(2, script)
    )
