import itertools
import multiprocessing
import os
import threading

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import treadle
from treadle import Stream, UsageError
from treadle.core.seeds import Seeds
from treadle.data.source import Position, ReadContext

from tests.support.models import Recorder


class Counting:
    """An iterator with a state, which records what it is asked for."""

    def __init__(self, stop=None):
        self.next, self.stop, self.read = 0, stop, []

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == self.stop:
            raise StopIteration
        self.read.append(self.next)
        self.next += 1
        return self.read[-1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Restarting:
    """Its own iterator, with no state to save."""

    def __iter__(self):
        self.numbers = iter(range(10))
        return self

    def __next__(self):
        return next(self.numbers)


def steps(source, epoch=0, seed=0, **reading):
    read = source.read(Position(epoch), ReadContext(Seeds(seed), **reading))
    return [[each.data.tolist() for each in drawn.micro_batches] for drawn in read]


def samples(source, epoch=0, **options):
    return [number for step in steps(source, epoch, **options) for each in step for number in each]


def collect(batch):
    return {"seen": treadle.Collect(batch["x"] if isinstance(batch, dict) else batch)}


def make_run(source, directory=None, learner=collect, **options):
    return treadle.Run(learner, source, directory=directory, **{"sinks": [], **options})


def trained(run, count):
    return run.train(count).metrics["train/seen"].tolist()


def save_after(count, source, directory):
    run = make_run(source, directory)
    seen = trained(run, count)
    run.checkpoint()
    return seen


def test_a_step_is_cut_into_micro_batches_and_the_last_is_short():
    source = Stream(range(8), batch_size=5, micro_batch_size=2)
    assert steps(source) == [[[0, 1], [2, 3], [4]], [[5, 6], [7]]]


def test_shards_take_turns_by_item_until_all_have_ended():
    source = Stream(range(3), [], range(10, 18), batch_size=4, micro_batch_size=2)
    assert steps(source) == [[[0, 10], [1, 11]], [[2, 12], [13, 14]], [[15, 16], [17]]]


@pytest.mark.parametrize("count", [7, 8])
def test_the_last_step_ends_the_epoch(count):
    run = make_run(Stream(range(count), batch_size=4))
    assert run.fit(epochs=3).step == 6


def test_batch_size_and_shards_may_follow_the_epoch():
    source = Stream(lambda epoch: range(epoch, epoch + 3), batch_size=[1, 2])
    assert [steps(source, epoch) for epoch in range(3)] == [
        [[[0]], [[1]], [[2]]],
        [[[1, 2]], [[3]]],
        [[[2, 3]], [[4]]],
    ]


def test_ready_made_batches_count_their_samples():
    run = make_run(Stream([np.arange(3), np.arange(2)], batch_size=None))
    assert [row["train/samples"] for row in run.train(2).per_step] == [3, 2]
    assert run.epoch == 1


@settings(max_examples=60)
@given(
    counts=st.lists(st.integers(1, 15), min_size=1, max_size=4),
    batch_size=st.integers(1, 7),
    micro_batch_size=st.none() | st.integers(1, 4),
    shuffle_buffer=st.integers(0, 9),
)
def test_each_sample_comes_once_and_validation_keeps_the_order(counts, **options):
    shards = [range(100 * shard, 100 * shard + count) for shard, count in enumerate(counts)]
    source, everything = Stream(*shards, **options), list(itertools.chain(*shards))
    assert sorted(samples(source)) == everything
    assert samples(source, training=False) == everything
    reading = ReadContext(Seeds(0))
    whole = list(source.read(Position(), reading))
    for done, drawn in enumerate(whole[:-1], start=1):
        rest = source.read(drawn.after, reading)
        assert [(d.indices, d.after) for d in rest] == [(d.indices, d.after) for d in whole[done:]]


def test_the_buffer_shuffles_within_blocks_by_epoch_and_seed():
    source = Stream(range(25), batch_size=4, shuffle_buffer=10)
    orders = [samples(source), samples(source, 1), samples(source, seed=1)]
    assert len({tuple(each) for each in [*orders, range(25)]}) == 4
    for each in orders:
        assert [number // 10 for number in each] == [0] * 10 + [1] * 10 + [2] * 5
        assert each[:10] != [number - 10 for number in each[10:20]]


def test_the_order_and_the_cursor_are_part_of_the_stored_format():
    source = Stream(Counting(), range(100, 103), batch_size=3, shuffle_buffer=4)
    drawn = list(itertools.islice(source.read(Position(), ReadContext(Seeds(0))), 3))
    batches = [each.micro_batches[0].data.tolist() for each in drawn]
    assert batches == [[102, 2, 101], [0, 100, 1], [3, 5, 6]]
    counting, ended = drawn[-1].after.cursor["shards"]
    assert drawn[-1].after.cursor["step"] == 3
    assert {**counting, "head": len(counting["head"]), "near": len(counting["near"])} == {
        "used": 6,
        "start": 4,
        "state": {"next": 4},
        "begin": {"next": 0},
        "block": [4, True],
        "head": 4,
        "near": 2,
    }
    assert (ended["used"], ended["ended"]) == (3, True)


@pytest.mark.parametrize(("buffer", "first"), [(0, 15), (10, 10), (20, 0)])
def test_an_iterator_with_a_state_resumes_at_once(buffer, first, tmp_path):
    options = {"batch_size": 3, "shuffle_buffer": buffer}
    seen = save_after(5, Stream(Counting(), **options), tmp_path)
    shard, sink = Counting(), Recorder()
    seen += trained(make_run(Stream(shard, **options), tmp_path, sinks=[sink]), 15)
    assert shard.read[0] == first
    assert sorted(seen) == list(range(60))
    assert not any("forward" in note for note in sink.notes)


def test_a_state_outlives_an_iterator_that_restarts_in_iter(tmp_path):
    class Rewinding(Counting):
        def __iter__(self):
            self.next = 0
            return self

    seen = save_after(2, Stream(Rewinding(), batch_size=2), tmp_path)
    seen += trained(make_run(Stream(Rewinding(), batch_size=2), tmp_path), 2)
    assert seen == list(range(8))


def test_unshuffled_shards_read_only_their_last_block_again(tmp_path):
    options = {"batch_size": 6, "micro_batch_size": 4}
    save_after(5, Stream(Counting(), Counting(), Counting(), **options), tmp_path)
    shards = [Counting(), Counting(), Counting()]
    make_run(Stream(*shards, **options), tmp_path).train(2)
    assert [shard.read[0] for shard in shards] == [10 // 4 * 4] * 3


def test_any_other_iterator_is_read_forward_with_one_notice(tmp_path):
    save_after(2, Stream(itertools.count(), batch_size=3), tmp_path)
    sink = Recorder()
    run = make_run(Stream(itertools.count(), batch_size=3), tmp_path, sinks=[sink])
    assert trained(run, 1) + trained(run, 1) == [6, 7, 8, 9, 10, 11]
    assert sum("forward, past 6 items" in note for note in sink.notes) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_goes_on_across_workloads_and_failed_steps(workers):
    failures = {2, 4}

    def learn(batch):
        if batch[0] in failures:
            failures.remove(batch[0])
            raise KeyError("unlucky")
        return collect(batch)

    run = make_run(Stream(iter(range(6)), batch_size=2, workers=workers), learner=learn)
    assert trained(run, 1) == [0, 1]
    for expected in ([2, 3], [4, 5]):
        with pytest.raises(KeyError):
            run.train(1)
        assert trained(run, 1) == expected
    assert run.epoch == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_cannot_serve_a_second_epoch_or_validation(workers):
    train, valid = (Stream((n for n in range(4)), batch_size=4, workers=workers) for _ in range(2))
    run = make_run(train, valid=valid)
    for work in (lambda: run.train(1), run.validate):
        work()
        with pytest.raises(UsageError, match="generator, which can be read once.*lambda epoch"):
            work()


def test_a_function_that_returns_one_generator_is_caught_among_other_shards():
    numbers = iter(range(2))
    run = make_run(Stream(range(2), lambda epoch: numbers, batch_size=2))
    with pytest.raises(UsageError, match="can be read once"):
        run.fit(epochs=2)


@pytest.mark.parametrize("make", [lambda: Counting(10), Restarting])
def test_validating_on_the_object_being_trained_on_changes_nothing(make):
    shard = make()
    run = make_run(Stream(shard, batch_size=2))
    seen = []
    for _ in range(10):
        seen += trained(run, 1)
        assert run.evaluate(Stream(shard, batch_size=3))["test/seen"].tolist() == list(range(10))
    assert seen == list(range(10)) * 2


def test_a_process_collates_only_its_own_micro_batches():
    collated = []

    def collate(items):
        collated.append(items)
        return np.array(items)

    steps(Stream(range(8), batch_size=4, collate=collate), rank=1, processes=2, split=2)
    assert collated == [[2, 3], [6, 7]]


def test_iterators_run_on_the_loop_thread_or_in_at_most_one_worker_each():
    def where(epoch):
        yield np.array([os.getpid(), threading.current_thread() is threading.main_thread()])

    assert samples(Stream(where, where, batch_size=1)) == [[os.getpid(), 1]] * 2
    before = set(multiprocessing.active_children())
    pids, on_main = zip(*samples(Stream(where, where, batch_size=1, workers=5)), strict=True)
    assert len({os.getpid(), *pids}) == 3
    assert all(on_main)
    assert set(multiprocessing.active_children()) <= before


def test_workers_send_rows_of_a_tensor_without_the_rest_of_it():
    table = torch.arange(3000.0).reshape(-1, 2)
    source = Stream(table, batch_size=1500, shuffle_buffer=1500, collate=list, workers=1)
    (drawn,) = source.read(Position(), ReadContext(Seeds(0)))
    rows = drawn.micro_batches[0].data
    assert torch.equal(torch.stack(rows), table[drawn.indices[0]])
    assert {row.untyped_storage().nbytes() for row in rows} == {8}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterators_error_reaches_the_caller(workers):
    with pytest.raises(ZeroDivisionError):
        steps(Stream(lambda epoch: (1 // n for n in (1, 0)), batch_size=1, workers=workers))


def test_run_samples_reads_the_stream_to_find_any_step():
    run = make_run(Stream(range(0, 14, 2), range(1, 9, 2), batch_size=3, shuffle_buffer=4))
    future = [run.samples(step) for step in range(1, 9)]
    assert [[trained(run, 1)] for _ in range(8)] == future
    assert [run.samples(step) for step in range(1, 9)] == future
    with pytest.raises(UsageError, match="would use up"):
        make_run(Stream(iter(range(3)), batch_size=1)).samples(1)


def test_starting_from_a_run_with_another_batch_size_keeps_the_place(tmp_path):
    save_after(3, Stream(Counting(), batch_size=3), tmp_path)
    shard = Counting()
    run = make_run(Stream(shard, batch_size=4), start_from=tmp_path)
    assert trained(run, 2) == list(range(9, 17))
    assert shard.read[0] == 9


@pytest.mark.parametrize(("count", "expected"), [(10, [6, 7]), (5, [0, 1])])
def test_starting_from_indexed_data_passes_the_samples_consumed(count, expected, tmp_path):
    save_after(2, treadle.Batches(np.arange(10), 3), tmp_path)
    run = make_run(Stream(range(count), batch_size=2), start_from=tmp_path)
    assert trained(run, 1) == expected


def test_resuming_on_other_settings_or_less_data_is_refused(tmp_path):
    save_after(2, Stream(range(10), batch_size=3), tmp_path)
    with pytest.raises(UsageError, match="shuffle_buffer was 0 and is now 5"):
        make_run(Stream(range(10), batch_size=3, shuffle_buffer=5), tmp_path)
    with pytest.raises(UsageError, match="shard 0 ends within 6 items"):
        make_run(Stream(range(4), batch_size=3), tmp_path).train(1)


class SelfSharding(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(10) if info is None else range(info.id, 10, info.num_workers))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_loader_over_a_dataset_that_shards_itself_gives_each_sample_once(workers):
    run = make_run(DataLoader(SelfSharding(), 4, num_workers=workers))
    assert (sorted(trained(run, 3 + workers // 2)), run.epoch) == (list(range(10)), 1)


def test_a_loaders_drop_last_holds_for_training_only():
    loader = DataLoader(SelfSharding(), 4, drop_last=True)
    run = make_run(loader, valid=loader)
    assert (trained(run, 2), run.epoch) == (list(range(8)), 1)
    assert run.validate().metrics["valid/seen"].tolist() == list(range(10))


def hugging_face(start=0, stop=12):
    table = datasets.Dataset.from_dict({"x": list(range(start, stop))})
    return table.to_iterable_dataset(num_shards=4)


PIPELINES = {
    "plain": hugging_face,
    "formatted": lambda: hugging_face().with_format("numpy"),
    "mapped": lambda: hugging_face().map(lambda row: {"x": -row["x"]}),
    "skipped and taken": lambda: hugging_face().skip(2).take(9),
    "repeated": lambda: hugging_face(0, 4).repeat(3),
    "shuffled": lambda: hugging_face().shuffle(seed=1, buffer_size=5),
    "joined": lambda: datasets.concatenate_datasets([hugging_face().take(5), hugging_face(20, 26)]),
    "interleaved": lambda: datasets.interleave_datasets(
        [hugging_face(), hugging_face(20, 28)], probabilities=[0.5, 0.5], seed=0
    ),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=list(PIPELINES))
def test_a_hugging_face_pipeline_gives_its_own_order_from_any_position(make):
    source = Stream(make(), batch_size=2, collate=lambda rows: [int(row["x"]) for row in rows])
    reading = ReadContext(Seeds(0))
    for epoch in (0, 1):
        dataset = make()
        dataset.set_epoch(epoch)
        expected, position = [int(row["x"]) for row in dataset], Position(epoch)
        while position.epoch == epoch:
            rest = list(source.read(position, reading))
            seen = [x for drawn in rest for x in drawn.micro_batches[0].data]
            assert seen == expected[position.offset :]
            position = rest[0].after


@pytest.mark.parametrize(("name", "forward"), [("plain", False), ("shuffled", True)])
def test_a_hugging_face_state_is_used_unless_it_would_lose_a_buffer(name, forward, tmp_path):
    seen = save_after(2, Stream(PIPELINES[name](), batch_size=3), tmp_path)
    sink = Recorder()
    seen += trained(make_run(Stream(PIPELINES[name](), batch_size=3), tmp_path, sinks=[sink]), 2)
    assert sorted(seen) == list(range(12))
    assert any("forward" in note for note in sink.notes) == forward


def test_other_readers_of_a_hugging_face_dataset_do_not_move_the_stream(tmp_path):
    dataset = hugging_face().map(lambda row: row)
    next(iter(dataset))
    run = make_run(Stream(dataset, batch_size=2), tmp_path, valid=Stream(dataset, batch_size=5))
    seen = trained(run, 1)
    assert run.validate().metrics["valid/seen"].tolist() == list(range(12))
    list(dataset.take(7))
    seen += trained(run, 3)
    run.checkpoint()
    seen += trained(make_run(Stream(dataset, batch_size=2), tmp_path), 2)
    assert seen == [row["x"] for row in dataset] == list(range(12))


@pytest.mark.parametrize(
    ("shards", "options", "message"),
    [
        ([], {}, "needs a shard"),
        ([3], {}, "not a int"),
        (["train.txt"], {}, "not a str"),
        ([{"train": [1]}], {}, "If these are splits"),
        ([[]], {}, "gave nothing for epoch 0"),
        ([lambda epoch: None], {}, "returned a NoneType"),
        ([[1]], {"batch_size": 0}, "batch_size must be a whole number"),
        ([[1]], {"batch_size": None, "micro_batch_size": 1}, "drop micro_batch_size"),
        ([[1]], {"shuffle_buffer": True}, "shuffle_buffer must be a whole number"),
        ([[1]], {"collate": "pad"}, "collate must be a function"),
        ([split_dataset_by_node(hugging_face(), 0, 2)], {}, "Drop split_dataset_by_node"),
    ],
)
def test_wrong_arguments_are_named(shards, options, message):
    with pytest.raises(UsageError, match=message):
        make_run(Stream(*shards, **{"batch_size": 2, **options})).train(1)
