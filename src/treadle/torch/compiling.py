"""What `compile=` compiles, and for which shapes."""

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treadle.core import frameworks, trees
from treadle.errors import UsageError
from treadle.learners.protocol import Loss
from treadle.torch import _compat
from treadle.torch.forward import LossFn
from treadle.torch.model import Model

# A full batch and an epoch's last. With validation's, that leaves half of PyTorch's eight
# compilations of a function for shapes that vary.
_FIXED_SHAPES = 2
_ADVICE = "Pass compile=True, which compiles the model alone."


class _CompiledByShape:
    """A model or a function, compiled apart for each of the first shapes that it meets.

    Left to itself, PyTorch compiles for the first shape, and from the second on uses general
    kernels for all. A resumed run would then use other kernels than an unbroken one.
    """

    def __init__(self, target: Any, **arguments: Any) -> None:
        self._general = torch.compile(target, **arguments)
        self._fixed = torch.compile(target, dynamic=False, **arguments)
        self._shapes: dict[bool, list[Hashable]] = {False: [], True: []}

    def for_batch(self, batch: Any) -> Any:
        known = self._shapes[torch.is_grad_enabled()]
        shapes = [getattr(leaf, "shape", None) for leaf in trees.leaves(batch, torch.Tensor)]
        if (key := tuple(shapes)) not in known:
            if len(known) == _FIXED_SHAPES:
                return self._general
            known.append(key)
        return self._fixed


def model_chooser(given: Any, module: nn.Module) -> Callable[[Any], Any]:
    """Under `compile=given`, what gives the model to call for a batch, as `for_batch` does."""
    if not isinstance(given, Mapping) and given not in (None, False, True, "step"):
        raise UsageError(
            f"compile must be True, 'step' or a dict of arguments for torch.compile, not {given!r}."
        )
    if given and not isinstance(given, Mapping):
        return _CompiledByShape(module).for_batch
    model = torch.compile(module, **given) if isinstance(given, Mapping) else module
    return lambda batch: model


class CompiledPasses:
    """`compile="step"`: the loss and its backward pass as one graph, without autograd's engine."""

    def __init__(self, model: Model, loss_fn: LossFn, dtype: torch.dtype | None) -> None:
        if not hasattr(_compat.dynamo_config(), "trace_autograd_ops"):
            raise UsageError(f"compile='step' needs a newer PyTorch than this one. {_ADVICE}")
        self._context = (model.module, loss_fn, (model.device.type, dtype, dtype is not None))
        # PyTorch limits the compilations of a code object, so each learner has its own.
        own = types.FunctionType(_passes.__code__.replace(), globals())
        # On a CPU, calling the kernels from Python costs a tenth of a small step.
        options = {"cpp_wrapper": True} if model.device.type == "cpu" else None
        self._compiled = _CompiledByShape(own, fullgraph=True, options=options)
        self.norm = self.not_finite = torch.zeros(())
        # A reducer in the loss function asks this, and a first answer cannot be traced.
        frameworks.owner(self.norm)
        frameworks.owner(nn.Parameter(self.norm))

    def run(self, batch: Any, parameters: Sequence[nn.Parameter]) -> Any:
        """Set the parameters' gradients, `norm` and `not_finite`. Returns what `loss_fn` did."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        try:
            passes = self._compiled.for_batch(batch)
            result, gradients, self.norm, self.not_finite = passes(*self._context, batch, trained)
        except _compat.compiler_errors() as error:
            raise UsageError(
                "compile='step' needs a loss_fn that PyTorch can trace as one graph, the same at "
                "every step: no treadle.log, .item() or run.step, and only detached values in "
                f"reducers. The cause is above. {_ADVICE}"
            ) from error
        if any(parameter.grad is not None for parameter in trained):
            raise UsageError(
                f"compile='step' needs a loss_fn that does not call backward. {_ADVICE}"
            )
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient
        return result


def _passes(
    module: nn.Module, loss_fn: LossFn, autocast: Any, batch: Any, parameters: list[nn.Parameter]
) -> tuple[Any, Sequence[torch.Tensor | None], torch.Tensor, torch.Tensor]:
    with torch.autocast(*autocast):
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
