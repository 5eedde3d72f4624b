import functools
import json

import numpy as np
import pytest
import torch
from torch import nn

import treadle
import treadle.text
from treadle.errors import is_out_of_memory

from tests.support import compare
from tests.support.models import Augmented, Counter, classify, network, noisy


class Counting(nn.Module):
    """It has state that only the inventory knows of."""

    def __init__(self):
        super().__init__()
        self.inner, self.calls = network(), 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x) * (1 + 0.01 * self.calls)


def limited(most, error=torch.OutOfMemoryError):
    """A loss that runs out after its forward pass, given more samples than `most(model)`."""

    def loss(model, batch):
        result = classify(model, batch)
        treadle.log("passes", treadle.Sum(1))
        if len(batch[0]) > most(model):
            raise error("CUDA out of memory")
        return result

    return loss


def sizes(directory):
    file = directory / "journal.json"
    decisions = json.loads(file.read_text())["decisions"] if file.exists() else []
    return [(each["data"], each["step"], each["size"]) for each in decisions]


def items(epoch):
    data = Augmented(48)
    return (data[index] for index in range(48))


SOURCES = {
    "batches": lambda size: treadle.Batches(Augmented(48), 16, micro_batch_size=size, workers=1),
    "stream": lambda size: treadle.Stream(items, batch_size=16, micro_batch_size=size),
    "mix": lambda size: treadle.Mix(
        {"a": Augmented(48), "b": items}, {"a": 1, "b": 1}, 16, micro_batch_size=size
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_steps_and_validations_that_run_out_leave_the_bits_of_the_size_that_fits(tmp_path, kind):
    for name, size, valid_size in [("auto", "auto", "auto"), ("fixed", 4, 6)]:
        run, _ = noisy(
            tmp_path / name,
            model=Counting(),
            loss_fn=limited(lambda model: 5 if model.training else 7),
            train=SOURCES[kind](size),
            valid=treadle.Batches(Augmented(11, seed=1), 11, micro_batch_size=valid_size),
        )
        run.fit(steps=4, validate=treadle.every(steps=2))
    compare.assert_same_run(tmp_path / "auto", tmp_path / "fixed")
    assert sizes(tmp_path / "auto") == [("train", 1, 4), ("valid", 2, 6)]


@pytest.mark.parametrize("kind", SOURCES)
def test_a_replay_with_more_memory_changes_the_size_at_the_same_step(tmp_path, kind):
    def fit(name, most, **options):
        loss = limited(lambda model: most if run.step >= 4 and model.training else 16)
        options |= {"train": SOURCES[kind]("auto"), "valid": None, "keep": None}
        run, _ = noisy(tmp_path / name, loss_fn=loss, **options)
        run.fit(steps=7, checkpoint=treadle.every(steps=2))
        return run

    run = fit("small", 8)
    assert sizes(tmp_path / "small") == [("train", 5, 8)]
    assert [[*map(len, run.samples(step))] for step in (4, 5)] == [[16], [8, 8]]
    fit("large", 16, start_from=compare.checkpoints(tmp_path / "small")[0])
    weights = (compare.newest_weights(tmp_path / name) for name in ("small", "large"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_token_batches_keep_their_steps_and_the_gradient():
    texts = [[1 + length % 5] * length for length in (3, 9, 3, 4, 8, 3, 2, 5, 5, 6, 1, 7)]

    def train(most):
        def loss(model, batch):
            if batch.numel() > most:
                raise MemoryError
            return treadle.Loss(model(batch)[batch > 0].square().mean(), weight=(batch > 0).sum())

        torch.manual_seed(0)
        model, pad = nn.Embedding(6, 2), functools.partial(treadle.text.pad, value=0)
        data = treadle.TokenBatches(
            texts, [*map(len, texts)], 32, micro_batch_size="auto", collate=pad
        )
        learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        run = treadle.Run(learner, data, data, sinks=[])
        result = run.fit(epochs=2)
        steps = [np.concatenate(run.samples(n + 1)).tolist() for n in range(result.step)]
        return steps, [result.metrics["valid/loss"], *model.weight.flatten().tolist()]

    (steps, numbers), (cut_steps, cut_numbers) = train(32), train(10)
    assert cut_steps == steps
    assert cut_numbers == pytest.approx(numbers, rel=1e-5)


def linear(directory, most, data=None, **learner):
    data = data or treadle.Batches(Augmented(48), 12, micro_batch_size="auto")
    options = {"model": nn.Linear(4, 2), "loss_fn": limited(most), "learner": learner}
    return noisy(directory, train=data, **options)[0]


def test_a_single_sample_that_runs_out_is_an_error_and_decides_nothing(tmp_path):
    with pytest.raises(treadle.StepError, match="at step 1, with micro-batches of one sample"):
        linear(tmp_path, lambda model: 0).train(1)
    assert sizes(tmp_path) == []


def test_a_step_is_skipped_only_if_no_size_helps(tmp_path):
    run = linear(tmp_path, lambda model: {1: 0, 3: 6}.get(run.step, 12), skip=["out_of_memory"])
    assert [row["train/skipped"] for row in run.train(4).per_step] == [0, 1, 0, 0]
    assert sizes(tmp_path) == [("train", 4, 6)]


def test_even_steps_get_a_size_that_divides_them():
    data = treadle.Batches(Augmented(48), 15, micro_batch_size="auto", even=True)
    run = linear(None, lambda model: 8, data)
    run.train(1)
    assert [*map(len, run.samples(1))] == [5, 5, 5]


def test_batch_norm_is_left_no_lone_sample_and_the_dropped_loads_do_not_count():
    reads = Counter()

    class Counted(Augmented):
        def __getitem__(self, index):
            reads.value += 1
            return super().__getitem__(index)

    data = treadle.Batches(Counted(20), 10, micro_batch_size="auto")
    run, _ = noisy(loss_fn=limited(lambda model: 3), train=data)
    run.track("reads", reads)
    run.train(1)
    assert (reads.value, [*map(len, run.samples(1))]) == (10, [2] * 5)


def test_a_whole_batch_loss_still_sees_the_whole_batch():
    def encode(model, batch):
        if len(batch[0]) > 3:
            raise MemoryError
        return model(batch[0])

    data = treadle.Batches(Augmented(12), 12, micro_batch_size="auto")
    run, _ = noisy(
        loss_fn=lambda model, rows: treadle.Loss(rows.std(), metrics={"rows": len(rows)}),
        learner={"encode": encode},
        train=data,
        valid=data,
    )
    metrics = run.fit(steps=1).metrics
    assert (metrics["train/rows"], metrics["valid/rows"]) == (12, 12)


def test_a_step_that_may_have_changed_the_state_is_left_to_the_next_launch(tmp_path):
    def step(batch):
        if len(batch) > 4:
            raise RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate")
        return {"passes": treadle.Sum(1)}

    def launch(directory=tmp_path):
        data = treadle.Batches(np.arange(16.0), 16, micro_batch_size="auto")
        return treadle.Run(step, data, directory=directory, sinks=[]).fit(steps=2)

    for size in (8, 4):
        with pytest.raises(treadle.StepError, match=f"it will use micro-batches of {size}"):
            launch()
    assert launch().metrics["train/passes"] == 4
    with pytest.raises(treadle.StepError, match=r"Pass Run\(directory=\)"):
        launch(None)


@pytest.mark.parametrize("handle", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_pass_that_changed_a_parameter_is_not_done_again(tmp_path, handle):
    def most(model):
        handle(model.weight).mul_(0.99)
        return 6

    with pytest.raises(treadle.StepError, match="cannot do that work again"):
        linear(tmp_path, most).train(1)
    assert sizes(tmp_path) == [("train", 1, 6)]


def test_the_real_allocators_errors_are_known():
    for allocate in (torch.empty, np.empty):
        with pytest.raises((RuntimeError, MemoryError)) as raised:
            allocate(1 << 58)
        assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("An illegal memory access was encountered"))


def test_all_processes_follow_the_one_that_ran_out(tmp_path, launch):
    launch.job(2, "short_of_memory.py", tmp_path / "auto", "auto")
    launch.job(2, "short_of_memory.py", tmp_path / "fixed", "4")
    compare.assert_same_run(tmp_path / "auto", tmp_path / "fixed")
    assert sizes(tmp_path / "auto") == [("train", 1, 4), ("valid", 3, 4)]

    sharded = launch.group(2, "short_of_memory.py", tmp_path / "sharded", "auto", "fsdp")
    assert all(child.wait() for child in sharded)
    assert "Process 1 ran out of memory" in sharded[1].stderr
    launch.job(2, "short_of_memory.py", tmp_path / "sharded", "auto", "fsdp")
    assert sizes(tmp_path / "sharded") == [("train", 1, 4)]
    assert not [*(tmp_path / "sharded").glob(".micro*")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: treadle.Batches([1], 1, micro_batch_size="Auto"), 'whole number or "auto"'),
        (lambda: treadle.Batches([1], None, micro_batch_size="auto"), "each item is a batch"),
        (lambda: treadle.Stream(iter([1]), batch_size=1, micro_batch_size="auto"), "used up"),
        (lambda: treadle.TokenBatches([1], [1], 4, micro_batch_size=2), "max_tokens"),
        (lambda: treadle.TokenBatches([1], [1], 4, micro_batch_size="auto", even=True), "even"),
    ],
)
def test_sources_that_cannot_be_cut_again_are_refused(make, message):
    with pytest.raises(treadle.UsageError, match=message):
        make()
