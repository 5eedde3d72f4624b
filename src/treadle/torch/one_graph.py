"""`compile="step"`: the loss and its backward pass as one graph, run without autograd's engine."""

import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import nn

from treadle.core import frameworks, trees
from treadle.errors import UsageError
from treadle.learners.protocol import Loss
from treadle.torch.compiling import Compiled

_ADVICE = "Pass compile=True, which compiles the model alone."
_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class OneGraph:
    def __init__(
        self,
        module: nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
            raise UsageError(f"compile='step' needs a newer PyTorch than this one. {_ADVICE}")
        self._context = (module, loss_fn, dtype, device.type)
        # PyTorch limits the compilations of a code object, so each learner has its own.
        own = types.FunctionType(_passes.__code__.replace(), globals())
        # On a CPU, calling the kernels from Python costs a tenth of a small step.
        options = {"cpp_wrapper": True} if device.type == "cpu" else None
        self.compiled = Compiled(own, device, fullgraph=True, options=options)
        self.norm = self.not_finite = torch.zeros(())
        # A reducer in the loss function asks this, and a first answer cannot be traced.
        frameworks.owner(self.norm)
        frameworks.owner(nn.Parameter(self.norm))

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            yield

    @staticmethod
    def suits(parameters: Sequence[Any]) -> bool:
        """The graph would leave out hooks on the parameters' gradients, and say nothing."""
        try:
            return not any(map(any, map(_HOOKS, parameters)))
        except AttributeError:
            return False

    def run(self, batch: Any, parameters: Sequence[nn.Parameter]) -> Any:
        """Set the parameters' gradients, `norm` and `not_finite`. Returns what `loss_fn` did."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        try:
            passes = self.compiled.for_batch(batch)
            result, gradients, self.norm, self.not_finite = passes(*self._context, batch, trained)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            raise UsageError(
                "compile='step' needs a loss_fn that PyTorch can trace as one graph, the same at "
                "every step: no treadle.log, .item() or run.step, and only detached values in "
                f"reducers. The cause is above. {_ADVICE}"
            ) from error
        if any(parameter.grad is not None for parameter in trained):
            raise UsageError(
                f"compile='step' needs a loss_fn that does not call backward. {_ADVICE}"
            )
        if self.compiled.graphs:
            # These are read later, when the graph has run again.
            self.norm, self.not_finite = self.norm.clone(), self.not_finite.clone()
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        return result


def _passes(
    module: nn.Module,
    loss_fn: Callable[[Any, Any], Any],
    dtype: torch.dtype | None,
    device_type: str,
    batch: Any,
    parameters: list[nn.Parameter],
) -> tuple[Any, Sequence[torch.Tensor | None], torch.Tensor, torch.Tensor]:
    with torch.autocast(device_type, dtype, enabled=dtype is not None):
        result = loss_fn(module, batch)
    loss = result.value if isinstance(result, Loss) else result
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    # As autograd leaves them: each with memory of its own, laid out like its parameter.
    gradients = [
        None if gradient is None else torch.empty_like(parameter).copy_(gradient)
        for parameter, gradient in zip(parameters, found, strict=True)
    ]
    norms = [torch.linalg.vector_norm(g) for g in gradients if g is not None]
    norm = torch.linalg.vector_norm(torch.stack(norms))
    if isinstance(result, Loss):
        metrics = trees.map_leaves(_detached, result.metrics)
        result = Loss(loss.detach(), _detached(result.weight), metrics)
    return _detached(result), gradients, norm, norm.isfinite().logical_not().float()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
