"""The PyTorch learner."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import nn

from treadle import learner as core
from treadle.arguments import check_callable, number
from treadle.diagnostics import Diagnostics
from treadle.errors import UsageError, torn
from treadle.learner import Evaluator, MicroBatch, Report, Setup, State, Step, Update
from treadle.learner_checks import check_eval_names, checked_ema, checked_skip
from treadle.metrics.reducers import Last
from treadle.metrics.tally import Metrics
from treadle.metrics.values import hold
from treadle.seeds import Seeds
from treadle.torch import exactness
from treadle.torch.average import Average
from treadle.torch.buffers import Buffers, Saved
from treadle.torch.compiling import model_for
from treadle.torch.diagnostics import probe_for
from treadle.torch.memory import Memory
from treadle.torch.model import Model
from treadle.torch.optimizers import Optimizers
from treadle.torch.parallel import replicas
from treadle.torch.parallel.checks import check_model
from treadle.torch.passes import Passed, Passes
from treadle.torch.precision import Precision
from treadle.torch.schedulers import Schedulers
from treadle.torch.verdict import Judge

LossFn = Callable[[Any, Any], Any]


class Learner(core.Learner):
    """Trains `model` on `loss_fn(model, batch)`, which returns a scalar or a `treadle.Loss`.

    `optimizer` and `scheduler` may be lists. A scheduler moves after every step, unless wrapped in
    `per_epoch` or `on_metric`. `eval_fn`, or a dict with one per validation set, takes the place of
    `loss_fn` when validating. `precision` is `"bf16"` or `"fp16"`. `compile` is True, a dict of
    arguments for `torch.compile`, or `"step"` to compile the loss and its backward pass as one
    graph. `ema` is the decay of an average of the weights, which is then what is validated and
    saved as the model. `skip` lists the failures to step over: `"nonfinite"` and
    `"out_of_memory"`. `diagnostics` is a `treadle.Diagnostics`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loss_fn: LossFn,
        *,
        eval_fn: LossFn | Mapping[str, LossFn] | None = None,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str | torch.dtype | None = None,
        compile: bool | Literal["step"] | Mapping[str, Any] = False,
        ema: float | None = None,
        skip: Sequence[str] = ("nonfinite",),
        diagnostics: Diagnostics | None = None,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._model = Model(model)
        self._model.train_if_wholly_evaluating()
        self._optimizers = Optimizers(optimizer, self._model)
        self._schedulers = Schedulers(scheduler, self._optimizers.all)
        self._precision = Precision(precision, self._model.device)
        self._average = Average(checked_ema(ema))
        self._probe = probe_for(diagnostics, self._optimizers, self._precision, self.sharded)
        self._memory = Memory(
            self._model,
            self._optimizers,
            self._schedulers,
            self._precision,
            self._average,
            self._probe,
        )
        limit = None if clip_norm is None else number("clip_norm", clip_norm)
        self._judge = Judge(
            self._optimizers, self._precision, self._probe, limit, checked_skip(skip), self.sharded
        )
        self._scheduler, self._eval_fn = scheduler, eval_fn
        for fn in eval_fn.values() if isinstance(eval_fn, Mapping) else filter(None, [eval_fn]):
            _check_function("eval_fn", fn)
        _check_function("loss_fn", loss_fn)
        called = model_for(compile, self._model.module, self._model.device)
        buffers = Buffers([self._model.module])
        self._passes = Passes(
            called, loss_fn, self._precision, core.ALONE, buffers, self.sharded, self._probe
        )
        self._compile = True if isinstance(compile, Mapping) else compile or False
        if compile == "step" and not self._precision.scales:
            from treadle.torch.one_graph import OneGraph  # The compiler is slow to import.

            module, device = self._model.module, self._model.device
            self._passes.one_graph = OneGraph(module, loss_fn, self._precision.dtype, device)
        self._borrowed = self._torn = self._working = False

    @property
    def sharded(self) -> bool:
        return self._model.sharded

    def step(self, step: Step) -> Sequence[Update]:
        self._check_whole()
        self._model.train_if_wholly_evaluating()
        self._model.reshard()
        parameters = self._optimizers.parameters()
        start = self._passes.buffers.save()
        rate = self._optimizers.learning_rate()
        metrics: Metrics = {} if rate is None else {"lr": Last(rate)}
        self._probe.begin(step)
        try:
            passed = self._gradient(step, parameters, start)
            plain = self._optimizers.are_plain()
            may_defer = plain and (not start or self._passes.buffers.in_place(start))
            skipped = self._judge.skips(passed, parameters, metrics, may_defer=may_defer)
        except BaseException:
            self._passes.buffers.restore(start)
            raise
        self._torn = True
        # Seeding is a tenth of a small step's overhead, and PyTorch's own updates draw nothing.
        if not plain or self._schedulers:
            step.seeds.apply("update", step.number)
        if self._precision.scales and passed.weight and passed.out_of_memory is None:
            self._precision.weight_per_sample = passed.weight / step.size
        if skipped is True:
            self._passes.buffers.restore(start)
        else:
            closure = functools.partial(self._loss_again, step, parameters, start, [passed])
            self._update(parameters, start, closure, None if skipped is False else skipped)
            metrics |= self._probe.after_update()
        if step.last_turn:
            self._schedulers.after_step(ends_epoch=step.ends_epoch)
        self._torn = False
        return [Update(passed.reports, metrics, skipped)]

    def _gradient(self, step: Step, parameters: list[nn.Parameter], start: Saved) -> Passed:
        # Gradients stay in place after a step, for handlers to look at.
        for parameter in parameters:
            parameter.grad = None
        if torch.is_grad_enabled():
            return self._passes.run(step, parameters, start, self._model.device)
        with torch.enable_grad():
            return self._passes.run(step, parameters, start, self._model.device)

    def _update(
        self,
        parameters: list[nn.Parameter],
        start: Saved,
        closure: Callable[[], float],
        skip: torch.Tensor | None,
    ) -> None:
        """Move the weights and their average. A `skip` of 1, on the device, undoes the step."""
        if self._average.decay is None:
            self._optimizers.step(closure, skip)
        else:
            self._average.include(p for p in parameters if p.grad is not None)
            self._optimizers.step(closure, skip)
            self._average.update(skip)
        if start and skip is not None:
            self._passes.buffers.restore_if(skip, start)

    def _loss_again(
        self, step: Step, parameters: list[nn.Parameter], start: Saved, unused: list[Passed]
    ) -> float:
        """For L-BFGS, which asks for the loss and gradient at several points in one step."""
        if unused:
            passed = unused.pop()
        else:
            kept = self._passes.buffers.save()
            self._passes.buffers.restore(start)
            passed = self._gradient(step, parameters, start)
            self._judge.skips(passed, parameters, {}, may_defer=False)
            self._passes.buffers.restore(kept)
        mine = [loss.item() * (weight / passed.weight) for loss, weight in passed.losses]
        return float(sum(term for terms in self._passes.setup.group.gather(mine) for term in terms))

    @contextmanager
    def evaluating(self, name: str, fn: Any = None) -> Iterator[Evaluator]:
        if fn is not None:
            _check_function("fn", fn)
        own = self._eval_fn.get(name) if isinstance(self._eval_fn, Mapping) else self._eval_fn
        chosen, device = fn or own or self._passes.loss_fn, self._model.device
        buffers = Buffers([self._model.module])

        def evaluate(micro_batch: MicroBatch, seeds: Seeds) -> Report:
            return self._passes.call(chosen, micro_batch, seeds, device)[1]

        with ExitStack() as stack:
            stack.callback(buffers.restore, buffers.save())
            self._model.reshard()
            if not self._borrowed:
                stack.enter_context(self._average.swapped_in())
            stack.enter_context(self._model.evaluating())
            stack.enter_context(torch.no_grad())
            yield evaluate

    def join(self, setup: Setup) -> None:
        self._schedulers.check_names(setup.validation_sets)
        check_eval_names(self._eval_fn, setup.validation_sets)
        check_model(self._model, setup)
        if setup.exact and "out_of_memory" in self._judge.skip:
            setup.note("Skipping on out_of_memory depends on the machine, and so voids exact=True.")
        if setup.group.size > 1:
            # As DDP does, for a script that did not seed its initial weights.
            parameters = self._optimizers.named().values()
            replicas.copy_from_main([*parameters, *self._model.module.buffers()])
        self._passes.setup = setup
        self._probe.join(setup)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._working:
            yield
            return
        # A loss may run a peer's model, whose buffers are then this step's too.
        peers = [peer._model.module for peer in self._peers()]
        self._passes.buffers = Buffers([self._model.module, *peers])
        with ExitStack() as stack:
            self._working = True
            stack.callback(setattr, self, "_working", False)
            stack.callback(self._memory.note_how_it_is_left)
            stack.callback(self._passes.close)
            stack.enter_context(self._model.ddp_silenced())
            if self._passes.one_graph is not None:
                stack.enter_context(self._passes.one_graph.working())
            if self._passes.setup.exact:
                stack.enter_context(exactness.deterministic())
            yield

    def validated(self, metrics: Mapping[str, Any], names: Sequence[str]) -> None:
        self._schedulers.validated(metrics, names)

    def learning_rate(self) -> float | None:
        rate = self._optimizers.learning_rate()
        return None if rate is None else float(rate)

    def objects(self) -> dict[str, Any]:
        return {
            "model": self._model.module,
            "optimizer": self.optimizer,
            "scheduler": self._scheduler,
            "loss_fn": self._passes.loss_fn,
            "eval_fn": self._eval_fn,
        }

    def settings(self) -> dict[str, Any]:
        return self._memory.settings

    def environment(self) -> dict[str, Any]:
        device = self._model.device
        return {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": str(self._precision.dtype),
            "clip_norm": self._judge.clip_norm,
            "compile": self._compile,
            "fused": [bool(each.defaults.get("fused")) for each in self._optimizers.all],
        }

    def snapshot(self) -> State:
        self._check_whole()
        return self._memory.state()

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        self._memory.restore(state, settings)
        self._torn = False

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self._load_own(weights)
        self._average.forget()

    @contextmanager
    def holding(self, weights: Mapping[str, Any]) -> Iterator[None]:
        own, before = hold(self._memory.weights()), self._borrowed
        try:
            self._load_own(weights)
            self._borrowed = True
            yield
        finally:
            self._load_own(own)
            self._borrowed = before

    def _load_own(self, weights: Mapping[str, Any]) -> None:
        """In a shared model, what a peer trains is left to that peer, which may have an average."""
        theirs = {id(p) for peer in self._peers() for p in peer._optimizers.parameters()}
        theirs -= set(map(id, self._optimizers.parameters()))
        kept = {name: v.detach() for name, v in self._model.weights().items() if id(v) in theirs}
        self._memory.load_weights({**weights, **kept})

    def _peers(self) -> list["Learner"]:
        return [peer for peer in self._passes.setup.peers if isinstance(peer, Learner)]

    def _check_whole(self) -> None:
        if self._torn:
            raise torn("its optimizer or scheduler failed part-way through a step")


def _check_function(name: str, fn: Any) -> None:
    if getattr(fn, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional"):
        raise UsageError(
            f"{name} gets (model, batch), not (output, target). Write "
            "lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    check_callable(fn, 2, f"{name} must be a function: def {name}(model, batch): ...")
