"""Running one fold, in whichever process."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle import seeds
from treadle.errors import TreadleError
from treadle.experiments import packing
from treadle.experiments.folds import Fold
from treadle.group import Group
from treadle.storage import files
from treadle.storage.directory import STATUS, RunDirectory

TrainFold = Callable[[Fold], Any]


def attempt(train_fold: TrainFold, fold: Fold, group: Group) -> bytes:
    """The fold's packed result. Raises unless the fold has finished."""
    with files.explained(f"make {fold.directory}"):
        fold.directory.mkdir(parents=True, exist_ok=True)
    # What a fold draws must not depend on the folds that this process ran before it.
    with seeds.generators_kept():
        seeds.seed(fold.seed)
        try:
            # Copies, since shuffling them in place would misplace the predictions.
            result = train_fold(replace(fold, train=fold.train.copy(), test=fold.test.copy()))
        except Exception as error:
            error.add_note(f"It was raised in fold {fold.index}, in {fold.directory}.")
            raise
    group.from_main(lambda: _check_not_paused(fold))
    return packing.pack(fold.index, result)


def _check_not_paused(fold: Fold) -> None:
    """`fit` returns at a pause, and what the fold measures after it is of a half-trained model."""
    for path in sorted(fold.directory.rglob(STATUS)):
        status = RunDirectory(path.parent).status()
        if status.get("status") == "paused":
            raise TreadleError(
                f"Fold {fold.index} has not finished: the run in {path.parent} paused at step "
                f"{status.get('step')}. Run the same command again to go on. To end a fold early "
                "for good, call run.stop()."
            )
