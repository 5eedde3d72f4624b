"""`cross_validate`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from treadle.callbacks.dry_run import Rehearsal
from treadle.core import frameworks
from treadle.core.arguments import check_callable, whole_number
from treadle.core.distributed import Group, launched_size, under_torchrun
from treadle.crossval.attempt import TrainFold, attempt
from treadle.crossval.description import describe_function
from treadle.crossval.folds import Fold, Split, describe, read_splits, seed_of
from treadle.crossval.results import CrossValidated
from treadle.crossval.shared import Shared
from treadle.crossval.store import Logbook
from treadle.engine.settings import Allowed
from treadle.errors import UsageError
from treadle.storage.fs.locations import as_location


def cross_validate(
    train_fold: TrainFold,
    splits: Iterable[Any],
    *,
    directory: str | os.PathLike[str],
    jobs: int = 1,
    seed: int = 0,
    allow_changes: bool | Sequence[str] = False,
) -> CrossValidated:
    """Call `train_fold(fold)` for each (train, test) pair of indices, and gather its dicts.

    Each result is stored in `directory`, so a finished fold is not run again, and one whose `Run`
    is in `fold.directory` resumes. With `jobs=1` folds run in order in this process. With more
    they run in that many processes, and give the same results. `seed` decides each `fold.seed`.

    Every fold gets a model or an optimizer from outside `train_fold` as it is at this call. Once
    a fold is stored, a change to the function's code, or to a number or a string that it uses, is
    refused. `allow_changes`, True or a list of the names in that error, keeps the stored folds.
    """
    check_callable(
        train_fold, 1, f"train_fold must be a function of one argument, the fold: {train_fold!r}."
    )
    path, pairs = as_location("directory", directory), read_splits(splits)
    jobs, seed = whole_number("jobs", jobs), whole_number("seed", seed, least=0)
    allowed = Allowed(allow_changes)
    if (rehearsal := Rehearsal.ordered()) is not None:
        path, jobs = rehearsal.directory, 1
    group, book = frameworks.group(), Logbook(path)
    _check_company(group, jobs, pairs)
    folds = [
        Fold(i, *pair, seed_of(seed, i), book.fold_directory(i)) for i, pair in enumerate(pairs)
    ]

    def keep(fold: Fold, packed: bytes) -> None:
        results[fold.index] = group.from_main(lambda: book.keep(fold.index, packed))

    with ExitStack() as stack:
        group.from_main(lambda: stack.enter_context(book.claimed(pairs, seed)))
        results = group.from_main(lambda: book.results(len(folds)))
        group.from_main(lambda: book.agree_on(describe_function(train_fold), [*results], allowed))
        left = [fold for fold in folds if fold.index not in results]
        if left and jobs == 1:
            shared = Shared(train_fold)
            for fold in left:
                keep(fold, attempt(train_fold, fold, shared, group))
        elif left:
            from treadle.crossval.pool import run_folds  # Most programs never need it.

            run_folds(train_fold, left, jobs, keep)
    return CrossValidated([results[fold.index] for fold in folds], [fold.test for fold in folds])


def _check_company(group: Group, jobs: int, pairs: Sequence[Split]) -> None:
    """Under a launcher, all its processes train each fold together."""
    launched = launched_size()
    if jobs > 1 and (max(group.size, launched) > 1 or under_torchrun()):
        raise UsageError(
            f"jobs={jobs} cannot be used under a launcher such as torchrun, whose processes train "
            "each fold together. Pass jobs=1, or start the script with plain python."
        )
    if launched > 1 and group.size == 1:
        raise UsageError(
            f"WORLD_SIZE is {launched}, and this process has joined no others. Call "
            "treadle.torch.setup() or treadle.jax.setup() before cross_validate."
        )
    if group.size > 1:
        first, *others = group.gather([describe(pair) for pair in pairs])
        if any(other != first for other in others):
            raise UsageError(
                "The processes have different splits. A splitter that shuffles needs a fixed "
                "random_state."
            )
