"""The pass over the data, on any number of processes."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from treadle.core.distributed import Group, advance
from treadle.core.isolation import isolated
from treadle.data.indexed import MapSource
from treadle.data.source import DROPPED, LoadedStep, Position, ReadContext, Source
from treadle.errors import StepError, UsageError, counted
from treadle.learners.protocol import MicroBatch, is_dropped
from treadle.metrics.aggregation import aggregate
from treadle.prediction.columns import INDEX, as_table, is_close
from treadle.prediction.job import OTHER_SAMPLES, another_job
from treadle.prediction.parts import Parts, Progress

_STEPS_PROBED = 4

_Tables = dict[int, pa.Table]
"""By their micro-batches' places in the step."""


@dataclass
class PredictionPass:
    """The processes meet after each step, and the main one writes, so files follow data order."""

    call: Callable[[MicroBatch], Any]
    source: Source
    context: ReadContext
    group: Group
    parts: Parts
    done: Progress
    """What earlier launches have stored."""
    doubt: str | None
    """How the function differs from theirs. Its values for the first steps are then compared."""

    def __post_init__(self) -> None:
        self._by_index = isinstance(self.source, MapSource) and not self.source.batched

    def run(self, *, seek: bool) -> None:
        """Unless it may `seek`, it reads the data forward, past what is done."""
        at, done = self.done if seek else Progress(), self.done
        start = Position(0, at.items, at.micro_batches)
        with closing(self.source.read(start, self.context)) as steps:
            number = 0
            while not at.finished:
                number += 1
                loaded, tables = self._together(functools.partial(self._next, steps, at, number))
                at = self._take(loaded, tables, at)
                if dropped := (loaded.counts or {}).get(DROPPED):
                    raise UsageError(
                        f"even=True leaves out the last {counted(dropped, 'sample')}. Predict "
                        "again without it, which adds them."
                    )
        if at.items < done.items:
            raise another_job(self.parts.directory, "the data has fewer samples than it had")

    def _together(
        self, work: Callable[[], tuple[LoadedStep, _Tables]]
    ) -> tuple[LoadedStep, _Tables]:
        """Everyone's tables. If one process fails all do, so that the main one keeps the work."""
        advance(self.group)
        try:
            loaded, own = work()
        except Exception as error:
            # In lockstep the others wait inside the model, and would never answer.
            if not self.context.lockstep and self.context.sharers == 1:
                self.group.gather(f"{type(error).__name__}: {error}")
            raise
        tables: _Tables = {}
        everyone: list[_Tables | str] = self.group.gather(own if self.context.reports else {})
        for rank, each in enumerate(everyone):
            if isinstance(each, str):
                raise StepError(f"Predicting failed on process {rank}. {each}")
            tables |= each
        return loaded, tables

    def _next(
        self, steps: Iterator[LoadedStep], at: Progress, number: int
    ) -> tuple[LoadedStep, _Tables]:
        loaded = next(steps)
        if at.items + sum(map(len, loaded.indices)) > self.done.items:
            return loaded, self._tables(loaded)
        if self.doubt is None or number > _STEPS_PROBED:
            return loaded, {}
        # In a fork, where that works, so that the script does not see these samples twice.
        alone = not self.context.lockstep and self.context.sharers == 1
        found = isolated(lambda: [self._tables(loaded)]) if alone else []
        return loaded, found[0] if found else self._tables(loaded)

    def _tables(self, loaded: LoadedStep) -> _Tables:
        own, fillers = self.context.own_and_fillers(loaded)
        tables = {}
        for micro_batch in own:
            indices = loaded.indices[micro_batch.index]
            if is_dropped(micro_batch) or (
                not self.source.batched and micro_batch.samples != len(indices)
            ):
                raise UsageError(
                    f"collate kept {micro_batch.samples} of {counted(len(indices), 'sample')}, so "
                    "the predictions cannot be matched to them. Keep every sample, with a "
                    "stand-in for a bad one."
                )
            try:
                tables[micro_batch.index] = as_table(self._call(micro_batch), micro_batch.samples)
            except Exception as error:
                if self._by_index:
                    error.add_note(f"It was raised on the samples {indices[0]} to {indices[-1]}.")
                raise
        for filler in fillers:
            self._call(filler)
        return tables

    def _call(self, micro_batch: MicroBatch) -> Any:
        self.context.seeds.apply("forward", micro_batch.position)
        with aggregate(isolated=True):
            return self.call(micro_batch)

    def _take(self, loaded: LoadedStep, tables: _Tables, at: Progress) -> Progress:
        """Hand a step's new rows to the main process, and say how far the pass has come."""
        done, directory = self.done, self.parts.directory
        indices = np.concatenate(loaded.indices).astype(np.int64)
        items, old = at.items + len(indices), max(done.items - at.items, 0)
        order, finished = at.order, loaded.after.epoch > 0
        if self._by_index:
            if 0 < old <= len(indices) and zlib.crc32(indices[:old].tobytes(), order) != done.order:
                raise another_job(directory, f"{OTHER_SAMPLES}, or has them in another order")
            order = zlib.crc32(indices.tobytes(), order)
        if done.finished and items > done.items:
            raise another_job(directory, "the data has more samples than it had")
        # With another batch size, a step may begin among the samples that are done.
        is_new = items > done.items
        first = max(at.samples, done.samples - old) if is_new else at.samples
        rows, samples = [], first
        for _, table in sorted(tables.items()):
            places = np.arange(samples, samples + table.num_rows)
            index = indices[places - first] if self._by_index else places
            rows.append(table.add_column(0, INDEX, pa.array(index)))
            samples += table.num_rows
        after = Progress(items, samples, loaded.after.micro_batches, order, finished)
        if is_new:
            rows = [row.slice(cut) for row, cut in zip(rows, _cuts(rows, old), strict=True)]
            self.group.from_main(lambda: self.parts.add(rows, after))
        elif rows:
            self.group.from_main(lambda: self._compare(rows, first, samples))
        return after

    def _compare(self, tables: list[pa.Table], start: int, stop: int) -> None:
        rows = [row for table in tables for row in table.to_pylist()]
        if not is_close(self.parts.first_rows(stop)[start:], rows):
            raise another_job(self.parts.directory, f"{self.doubt}, and the predictions differ")


def _cuts(tables: list[pa.Table], rows: int) -> Iterator[int]:
    """For each table, how many of the first `rows` it holds."""
    for table in tables:
        yield (cut := min(rows, table.num_rows))
        rows -= cut
