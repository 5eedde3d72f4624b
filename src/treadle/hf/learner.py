"""The learner for models of Transformers and PEFT."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from treadle.errors import UsageError
from treadle.hf.models import base_of, own_loss
from treadle.hf.pretrained import FolderPlanner
from treadle.hf.schedule import NamedSchedule
from treadle.learners.protocol import State, Work
from treadle.storage.rundir.exporting import PRETRAINED
from treadle.torch import learner
from treadle.torch.forward import LossFn


class Learner(learner.Learner):
    """A `treadle.torch.Learner` for a model of Transformers or PEFT, with the model's own loss.

    Batches are dicts of the model's arguments. The model's config and the tokenizer are stored with
    the run, so that `run.export` and `treadle export` can write a folder for `from_pretrained`.

    Args:
        model: The model. If it is as `from_pretrained` left it, it is switched to training mode.
        optimizer: One optimizer, or a list.
        tokenizer: A tokenizer or a processor, to be stored and exported with the model.
        loss_fn: `loss_fn(model, batch)`, in place of the model's own loss.
        scheduler: "constant", "linear" or "cosine", which give the Trainer's rates, or a scheduler.
        warmup: Steps over which the rate rises from 0 or, if below 1, their share of the run.
        total_steps: The schedule's length. By default it is what `fit`'s limits allow.
        **options: Those of `treadle.torch.Learner`, such as `clip_norm`, `precision` and `eval_fn`.

    Example:
        learner = treadle.hf.Learner(
            model, optimizer, tokenizer=tokenizer, scheduler="linear", warmup=0.1, clip_norm=1.0
        )
        treadle.Run(learner, batches, directory="runs/a").fit(epochs=3)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        tokenizer: Any = None,
        loss_fn: LossFn | None = None,
        scheduler: Any = None,
        warmup: float = 0,
        total_steps: int | None = None,
        **options: Any,
    ) -> None:
        base = base_of(model)
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UsageError(
                f"tokenizer must be one of Transformers, not a {type(tokenizer).__name__}. Write "
                "tokenizer=transformers.AutoTokenizer.from_pretrained(name)."
            )
        self.tokenizer = tokenizer
        # An adapter or a new head is in training mode, and the model around it as it was loaded.
        mixed = not base.training and any(module.training for module in model.modules())
        if mixed and not options.get("keep_modes"):
            model.train()
        self._named: NamedSchedule | None = None
        if isinstance(scheduler, str) or (scheduler is None and warmup):
            listed = optimizer if isinstance(optimizer, Sequence) else [optimizer]
            if all(isinstance(each, Optimizer) for each in listed):
                self._named = NamedSchedule(listed, scheduler or "constant", warmup, total_steps)
            else:
                raise UsageError("A named scheduler needs a torch.optim.Optimizer. Pass your own.")
            scheduler = self._named.schedulers
        elif scheduler is not None and (warmup or total_steps):
            raise UsageError(
                "warmup and total_steps shape a scheduler that is given by name. Write "
                "scheduler='linear', or leave them out."
            )
        super().__init__(model, optimizer, loss_fn or own_loss, scheduler=scheduler, **options)
        self._planner = FolderPlanner(model, tokenizer)

    def begin(self, work: Work) -> None:
        super().begin(work)
        if self._named is not None:
            self._named.begin(work)

    def schedule(self, steps: Sequence[int]) -> dict[int, list[float]]:
        # A named schedule is known only when work begins, and compares itself then.
        return super().schedule(steps) if self._named is None else {}

    def snapshot(self) -> State:
        state = super().snapshot()
        own = {"named_schedule": self._named.state()} if self._named else {}
        own[PRETRAINED] = vars(self._planner.plan(state.weights))
        return replace(state, rest=state.rest | own)

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        if self._named is not None and "named_schedule" in state.rest:
            self._named.restore(state.rest["named_schedule"])
        super().restore(state, settings)
        if self._named is not None:
            self._named.follow()
