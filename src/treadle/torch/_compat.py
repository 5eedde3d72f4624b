"""The private names of PyTorch and TorchMetrics for which no documented interface will do."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from treadle.errors import TreadleError


def _private(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        raise TreadleError(
            f"Treadle needs PyTorch's {name}, which PyTorch {torch.__version__} lacks. Upgrade "
            "Treadle, or install PyTorch 2.13."
        ) from None


def _getter(name: str) -> Callable[[Any], Any]:
    return lambda holder: _private(holder, name)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Inside the block, an attribute that `owner` already has is `value`."""
    before = _private(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def default_store() -> Any:
    """The store through which the world's processes met."""
    return _private(torch.distributed.distributed_c10d, "_get_default_store")()


def group_timeout(group: Any) -> timedelta | None:
    """None for a back end that does not show its options."""
    for device in _private(group, "_device_types"):
        options = getattr(_private(group, "_get_backend")(device), "options", None)
        if isinstance(timeout := getattr(options, "_timeout", None), timedelta):
            return timeout
    return None


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    module = torch.distributed.distributed_c10d
    # The public name came with PyTorch 2.14.
    (getattr(module, "set_timeout", None) or _private(module, "_set_pg_timeout"))(timeout, group)


# Tensors

foreach_add, foreach_add_ = _private(torch, "_foreach_add"), _private(torch, "_foreach_add_")
foreach_sub, foreach_sub_ = _private(torch, "_foreach_sub"), _private(torch, "_foreach_sub_")
foreach_mul, foreach_lerp_ = _private(torch, "_foreach_mul"), _private(torch, "_foreach_lerp_")
foreach_norm, foreach_mul_ = _private(torch, "_foreach_norm"), _private(torch, "_foreach_mul_")
foreach_clamp_min_ = _private(torch, "_foreach_clamp_min_")
foreach_clamp_max_ = _private(torch, "_foreach_clamp_max_")
foreach_copy_ = _private(torch, "_foreach_copy_")
flatten = _private(torch._utils, "_flatten_dense_tensors")
"""Tensors as one vector, in one call. Of a single tensor it may be a view."""
unflatten = _private(torch._utils, "_unflatten_dense_tensors")
sparse_indices = _private(torch.Tensor, "_indices")
sparse_values = _private(torch.Tensor, "_values")
version = _getter("_version")
"""A count that goes up when the tensor is written to, unless that is through `.data`."""
_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def may_have_gradient_hooks(parameters: Sequence[Any]) -> bool:
    try:
        return any(map(any, map(_GRADIENT_HOOKS, parameters)))
    except AttributeError:
        return True


# Modules. Unlike the documented iterators, these tables show entries that are None or repeated.

own_parameters, own_buffers = _getter("_parameters"), _getter("_buffers")
own_modules, non_persistent_buffers = _getter("_modules"), _getter("_non_persistent_buffers_set")
BatchNorm = _private(torch.nn.modules.batchnorm, "_BatchNorm")
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# Optimizers and schedulers

OPTIMIZER_INTERNALS = ("_optimizer_", "_opt_called", "_warned", "_zero_grad", "_step_supports")
"""How the names of an optimizer's own bookkeeping begin."""
SCHEDULER_COUNTERS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial")
INNER_SCHEDULERS, LAST_RATES = "_schedulers", "_last_lr"
IN_FIRST_STEP = {"_is_initial": True, "_get_lr_called_within_step": True}
"""A scheduler's attributes while its constructor asks it for the first rates."""
milestones = _getter("_milestones")


def may_have_step_hooks(optimizer: Any) -> bool:
    module = sys.modules[torch.optim.Optimizer.__module__]
    return any(
        getattr(owner, f"{prefix}_{when}_hooks", True)
        for prefix, owner in (("_optimizer_step", optimizer), ("_global_optimizer", module))
        for when in ("pre", "post")
    )


def silence_order_warning(scheduler: Any) -> None:
    """After a skipped first step, PyTorch would warn that the scheduler moves too early."""
    with suppress(AttributeError):
        scheduler.optimizer._opt_called = True


def closed_form_of(kind: type) -> Callable[[Any], Any] | None:
    """A scheduler class's own formula for its rates. An inherited one may not fit it."""
    return vars(kind).get("_get_closed_form_lr")


# DataLoader

ITERATOR_MAKER = "_get_iterator"
_WORKER_MODULE: Any = importlib.import_module(torch.utils.data.get_worker_info.__module__)


def as_worker(number: int, count: int, seed: int, dataset: Any) -> AbstractContextManager[None]:
    """Set what `get_worker_info()` returns."""
    kind = _private(_WORKER_MODULE, "WorkerInfo")
    return worker_info(kind(id=number, num_workers=count, seed=seed, dataset=dataset))


def worker_info(info: Any) -> AbstractContextManager[None]:
    return patched(_WORKER_MODULE, "_worker_info", info)


@contextmanager
def iterating_with(loader: Any, make: Callable[[], Iterator[Any]]) -> Iterator[None]:
    """Inside the block, `DataLoader.__iter__` returns what `make` gives."""
    _private(loader, ITERATOR_MAKER)
    own = vars(loader)
    before = {name: _private(loader, name) for name in ("_iterator", "persistent_workers")}
    own |= {ITERATOR_MAKER: make, "_iterator": None, "persistent_workers": False}
    try:
        yield
    finally:
        del own[ITERATOR_MAKER]
        own |= before


# Losses and the compiler

CHUNKED_LOSS = "_linear_cross_entropy_batch_chunked"
KERNELS = ("cross_entropy_loss", "nll_loss_nd", CHUNKED_LOSS)


def loss_kernels() -> list[tuple[Any, str, Any]]:
    """What `cross_entropy`, `nll_loss` and `linear_cross_entropy` call: (holder, name, function).

    They look these up at every call, however the script has imported them.
    """
    places = [(torch._C._nn, name) for name in KERNELS if name != CHUNKED_LOSS]
    if hasattr(torch.nn.functional, "linear_cross_entropy"):
        places += [(importlib.import_module("torch.nn.modules.linear_cross_entropy"), CHUNKED_LOSS)]
    return [(holder, name, _private(holder, name)) for holder, name in places]


def dynamo_config() -> Any:
    return _private(importlib.import_module("torch._dynamo"), "config")


def compiler_errors() -> tuple[type[Exception], ...]:
    errors = importlib.import_module("torch._dynamo.exc")
    return _private(errors, "TorchDynamoException"), _private(errors, "FailOnRecompileLimitHit")


def around_compiler(wrapper: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """From now on, compile every graph of `torch.compile` by `wrapper(graph, inputs, compile)`.

    A back end of our own would miss the models that a script compiles itself.
    """
    dynamo = importlib.import_module("torch._dynamo")
    output = _private(_private(dynamo, "output_graph"), "OutputGraph")
    plain = _private(output, "call_user_compiler")

    @functools.wraps(plain)
    def call_user_compiler(self: Any, graph: Any, *given: Any) -> Any:
        compile = functools.partial(plain, self, graph, *given)
        inputs = given[0] if given else self.example_inputs()  # PyTorch 2.6 passes none.
        # A graph that is to be written to a file must stay as it is.
        leaves = self.export or getattr(self, "package", None) is not None
        return compile() if leaves else wrapper(graph, inputs, compile)

    output.call_user_compiler = call_user_compiler
    if dynamo.utils.counters["stats"]["unique_graphs"]:
        torch.compiler.reset()


def compile_only_inside_callers(fn: Callable[..., Any]) -> None:
    """Let `torch.compile` trace `fn` as a part of its caller, but never as a graph of its own."""
    _private(importlib.import_module("torch._dynamo.eval_frame"), "skip_code")(fn.__code__)


def without_overrides() -> Any:
    """A block in which a subclass's `__torch_function__` is passed by. It can be traced."""
    return torch._C.DisableTorchFunctionSubclass()


def checkpointed_graph(module: Any, node: Any) -> Any:
    """The graph inside a node that stands for `torch.utils.checkpoint`, and else None."""
    if getattr(node.target, "__name__", "") != "tag_activation_checkpoint":
        return None
    return getattr(module, node.args[0].target)


# FSDP2 and tensor parallelism

sharded_parameter, precision_policy = _getter("sharded_param"), _getter("mp_policy")
fsdp_records = _getter("fsdp_params")
"""FSDP's record of each parameter in a group."""
held_gradient = _getter("unsharded_accumulated_grad")
"""A record's gradient from earlier passes, if that is kept in another type than the parameter's."""


def fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard(module)` took charge of."""
    state = _private(module, "_get_fsdp_state")()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [*filter(None, [_private(state, "_fsdp_param_group")] if groups is None else groups)]


def before_fsdp_reduces(group: Any, first: Callable[[], None]) -> AbstractContextManager[None]:
    """Inside the block, call `first` whenever a backward pass is done with the group."""
    plain = _private(group, "post_backward")

    def post_backward(*arguments: Any) -> None:
        first()
        plain(*arguments)

    return patched(group, "post_backward", post_backward)


def finish_fsdp_backward(module: Any) -> None:
    """Reduce the gradients of all groups under the module's root, as a backward pass ends."""
    if torch.__version__ < "2.7":  # There the callback passes by a group that is not gathered.
        for group in fsdp_groups(module):
            group.post_backward()
    state = _private(module, "_get_fsdp_state")()
    # By PyTorch 2.16, the callback insists on a mode that only a backward pass sets.
    if hasattr(context := _private(state, "_state_ctx"), "manual_backward_finalization_active"):
        context.manual_backward_finalization_active = False
    _private(state, "_root_post_backward_final_callback")()


def discard_fsdp_gradients(group: Any) -> None:
    """Those that are not yet reduced."""
    group._partial_reduce_output = None
    for record in fsdp_records(group):
        if "unsharded_accumulated_grad" in vars(record):  # By PyTorch 2.16 it cannot be set.
            record.unsharded_accumulated_grad = None
        if (gathered := gathered_parameter(record)) is not None:
            gathered.grad = None


def is_loss_parallel() -> bool:
    """Whether a `loss_parallel()` block is open."""
    dispatcher = _private(sys.modules["torch.distributed.tensor"].DTensor, "_op_dispatcher")
    return torch.ops.aten.nll_loss_forward.default in _private(dispatcher, "_custom_op_handlers")


@contextmanager
def before_context_parallel(first: Callable[[Any], None]) -> Iterator[None]:
    """Inside the block, call `first(mesh)` when PyTorch is about to cut a batch's sequences up."""
    name, package = "_context_parallel_buffers", "torch.distributed.tensor.experimental"
    # It has moved since PyTorch 2.6, and takes seconds to import for a script that has not.
    places = (f"{package}._context_parallel._attention", f"{package}._attention")
    module = next(filter(None, map(sys.modules.get, places)), None)
    if (plain := getattr(module, name, None)) is None:
        yield
        return

    def cut(mesh: Any, *arguments: Any, **options: Any) -> Any:
        first(mesh)
        return plain(mesh, *arguments, **options)

    with patched(module, name, cut):
        yield


def gathered_parameter(record: Any) -> Any:
    """The whole parameter that passes use. It is None until the first, and then stays the same."""
    return getattr(record, "_unsharded_param", None)


def mesh_of(record: Any) -> Any:
    return _private(record, "mesh_info").mesh


# TorchMetrics

metric_defaults, metric_reductions = _getter("_defaults"), _getter("_reductions")
METRIC_DEVICE = "_device"
UNSYNCED_METRIC = {"_to_sync": False, "_computed": None, "_forward_cache": None, "_update_count": 1}
"""The attributes of a metric that computes from the state it is given, on this process alone."""


def replace_tables(module: Any, **tables: Any) -> None:
    """Give a shallow copy `modules`, `buffers` or `defaults` of its own."""
    vars(module).update({f"_{name}": table for name, table in tables.items()})


def is_profiling() -> bool:
    return bool(_private(torch.autograd.profiler, "_is_profiler_enabled"))


def has_made_profiler() -> bool:
    """One with a schedule may be warming up, which `is_profiling` does not show."""
    return is_profiling() or bool(_private(torch.autograd.profiler.KinetoStepTracker, "_step_dict"))


def raw_events(profile: Any) -> list[Any]:
    """A finished profile's events. Making its documented tree of them takes far longer."""
    return list(_private(profile, "kineto_results").events())
