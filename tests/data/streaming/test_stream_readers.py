"""How a stream's shards are shared among readers, processes and workers."""

import itertools
import json
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import Stream, UsageError
from treadle.core.seeds import Seeds
from treadle.data.source import Position, ReadContext

from tests.support import compare

IDS = [100 * number + place for number in range(8) for place in range(1 + number % 4 * 2)]


def batches(source, epoch=0, most=None):
    read = itertools.islice(source.read(Position(epoch), ReadContext(Seeds(0))), most)
    return [[n for each in drawn.micro_batches for n in each.data.tolist()] for drawn in read]


def labelled(shards, length):
    return [[label] * length for label in range(shards)]


@pytest.mark.parametrize(
    ("shards", "batch_size", "readers"),
    [(7, 64, 1), (23, 64, 2), (80, 64, 10), (80, 4, 4), (80, [8, 3], 3), (80, None, 1)],
)
def test_the_default_leaves_each_reader_eight_shards_and_a_row(shards, batch_size, readers):
    source = Stream(*labelled(shards, 1), batch_size=batch_size)
    assert source.settings(Position(), ReadContext(Seeds(0)))["readers"] == readers


@pytest.mark.parametrize(("shards", "batch_size"), [(2, 8), (8, 2)])
def test_a_reader_without_a_shard_or_a_row_is_refused(shards, batch_size):
    with pytest.raises(UsageError, match="readers=2 or fewer"):
        Stream(*labelled(shards, 1), batch_size=batch_size, readers=3)


def test_each_reader_fills_its_own_rows_which_stay_empty_once_it_is_dry():
    source = Stream(range(3), range(10, 17), batch_size=4, readers=2)
    assert batches(source) == [[0, 1, 10, 11], [2, 12, 13], [14, 15], [16]]


def test_readers_with_more_rows_own_more_shards_so_steps_stay_whole():
    source = Stream(*labelled(24, 4), batch_size=3, readers=2)
    assert [len(batch) for batch in batches(source)] == [3] * 32


def test_a_shuffled_stream_mixes_its_shards_and_takes_them_in_another_order_each_epoch():
    source = Stream(*labelled(40, 4), batch_size=16, shuffle_buffer=4, readers=1)
    first, second = (batches(source, epoch)[0] for epoch in (0, 1))
    assert len({*first}) == len({*second}) == 16
    assert {*first} != {*second}


@pytest.mark.parametrize("count", [100, 400])
def test_few_shards_are_open_however_many_there_are(count):
    now, most = 0, 0

    def shard(epoch):
        nonlocal now, most
        now += 1
        most = max(most, now)
        yield from range(5)
        now -= 1

    source = Stream(*[shard] * count, batch_size=2)
    assert sum(map(len, batches(source))) == 5 * count
    assert most == 2 * 16


def test_shards_that_wait_behind_endless_ones_get_their_turn():
    source = Stream(*map(itertools.repeat, range(20)), batch_size=16, readers=1)
    assert {label for batch in batches(source, most=100) for label in batch} == {*range(20)}


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(0, 6), min_size=3, max_size=40).filter(any),
    batch_size=st.integers(3, 9),
    readers=st.integers(1, 3),
    shuffle_buffer=st.integers(0, 4),
)
def test_each_sample_comes_once_from_any_position(counts, **options):
    shards = [range(100 * shard, 100 * shard + count) for shard, count in enumerate(counts)]
    source, reading = Stream(*shards, **options), ReadContext(Seeds(0))
    assert sorted(itertools.chain(*batches(source))) == [*itertools.chain(*shards)]
    whole = list(source.read(Position(), reading))
    for before, expected in itertools.pairwise(whole):
        drawn = next(Stream(*shards, **options).read(before.after, reading))
        assert (drawn.indices, drawn.after) == (expected.indices, expected.after)


def test_workers_collate_large_items_from_each_others_shards():
    def shard(first):
        return lambda epoch: (
            {"image": np.full((40, 40), n), "mask": torch.full((900,), n)}
            for n in range(first, first + 40)
        )

    def collate(items):
        assert all((item["image"] == int(item["mask"][-1])).all() for item in items)
        return np.array([(item["image"][-1, -1], os.getpid()) for item in items])

    options = {"batch_size": 4, "shuffle_buffer": 3, "collate": collate}
    alone, helped = (
        np.concatenate(batches(Stream(shard(0), shard(40), shard(80), workers=n, **options)))
        for n in (0, 2)
    )
    assert helped[:, 0].tolist() == alone[:, 0].tolist()
    assert len({os.getpid(), *helped[:, 1]}) == 3


def test_other_readers_are_refused_until_allowed_and_then_lose_nothing(tmp_path):
    seen = []

    def launch(readers, limits, **options):
        data = Stream(*np.arange(24).reshape(4, 6), batch_size=4, readers=readers)
        learn = lambda batch: seen.extend(batch)  # noqa: E731
        treadle.Run(learn, data, directory=tmp_path, sinks=[], **options).fit(**limits)

    launch(1, {"steps": 2})
    with pytest.raises(UsageError, match="readers was 1 and is now 4"):
        launch(4, {"epochs": 1})
    launch(4, {"epochs": 1}, allow_changes=["readers"])
    assert sorted(seen) == [*range(24)]


def test_a_new_shuffle_buffer_repeats_and_loses_nothing(tmp_path):
    seen = []
    for buffer, steps in ((10, 2), (4, 3), (4, 8)):
        data = Stream(range(24), batch_size=3, shuffle_buffer=buffer)
        options = {"directory": tmp_path, "sinks": [], "allow_changes": True}
        treadle.Run(lambda batch: seen.extend(batch), data, **options).fit(steps=steps)
    assert sorted(seen) == [*range(24)]


def samples_trained(directory):
    return sum(row["train/samples"] for row in compare.step_rows(directory))


def test_processes_read_their_own_shards_and_keep_the_bits_through_resizing(tmp_path, launch):
    launch.job(1, "uneven_shards.py", tmp_path / "whole", "plain", 0)
    printed = [*map(json.loads, launch.job(2, "uneven_shards.py", tmp_path / "two", "plain", 0))]
    assert [each["read"] for each in printed] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [each["validated"] for each in printed] == [IDS, IDS]
    for size, variant, step in ((3, "plain", 3), (2, "workers", 6)):
        children = launch.group(size, "uneven_shards.py", tmp_path / "resized", variant, step)
        assert [child.wait() for child in children] == [-signal.SIGKILL] * size
    launch.job(1, "uneven_shards.py", tmp_path / "resized", "plain", 0)
    assert samples_trained(tmp_path / "whole") == 2 * len(IDS)
    for name in ("two", "resized"):
        compare.assert_same_run(tmp_path / "whole", tmp_path / name)


def test_a_sharded_model_trains_on_while_one_process_has_run_dry(tmp_path, launch):
    launch.job(2, "uneven_shards.py", tmp_path / "run", "sharded", 0)
    assert samples_trained(tmp_path / "run") == 2 * len(IDS)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("reversed", "Shard 0 gives different items"),
        ("split", "do not split it by rank"),
        ("failing", "item 0 of shard 3"),
    ],
)
def test_every_process_is_told_of_a_fault_in_one_process(tmp_path, launch, variant, message):
    for child in launch.group(2, "uneven_shards.py", tmp_path / "run", variant, 0):
        assert child.wait() == 1
        assert message in child.stderr
