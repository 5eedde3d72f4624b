"""The private names of PyTorch that we need, because no documented interface will do."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from treadle.errors import TreadleError

CHUNKED_LOSS = "_linear_cross_entropy_batch_chunked"
KERNELS = ("cross_entropy_loss", "nll_loss_nd", CHUNKED_LOSS)
ITERATOR_MAKER = "_get_iterator"
_WORKER_MODULE: Any = importlib.import_module(torch.utils.data.get_worker_info.__module__)


def _private(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        raise TreadleError(
            f"Treadle needs PyTorch's {name}, which PyTorch {torch.__version__} lacks. Upgrade "
            "Treadle, or install PyTorch 2.13."
        ) from None


def as_worker(number: int, count: int, seed: int, dataset: Any) -> AbstractContextManager[None]:
    """Set what `get_worker_info()` returns."""
    kind = _private(_WORKER_MODULE, "WorkerInfo")
    return worker_info(kind(id=number, num_workers=count, seed=seed, dataset=dataset))


@contextmanager
def worker_info(info: Any) -> Iterator[None]:
    before, _WORKER_MODULE._worker_info = _private(_WORKER_MODULE, "_worker_info"), info
    try:
        yield
    finally:
        _WORKER_MODULE._worker_info = before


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


def version(tensor: torch.Tensor) -> int:
    """A count that goes up when the tensor is written to, unless that is through `.data`."""
    count: int = _private(tensor, "_version")
    return count


def loss_kernels() -> list[tuple[Any, str, Any]]:
    """What `cross_entropy`, `nll_loss` and `linear_cross_entropy` call: (holder, name, function).

    They look these up at every call, however the script has imported them.
    """
    places = [(torch._C._nn, name) for name in KERNELS if name != CHUNKED_LOSS]
    if hasattr(torch.nn.functional, "linear_cross_entropy"):
        places += [(importlib.import_module("torch.nn.modules.linear_cross_entropy"), CHUNKED_LOSS)]
    return [(holder, name, _private(holder, name)) for holder, name in places]


def around_compiler(wrapper: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """From now on, compile every graph of `torch.compile` by `wrapper(graph, inputs, compile)`.

    A back end of our own would miss the models that a script compiles itself.
    """
    dynamo = importlib.import_module("torch._dynamo")
    output = _private(_private(dynamo, "output_graph"), "OutputGraph")
    plain = _private(output, "call_user_compiler")

    @functools.wraps(plain)
    def call_user_compiler(self: Any, graph: Any, inputs: Any) -> Any:
        compile = functools.partial(plain, self, graph, inputs)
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


def fsdp_records(module: Any) -> list[Any]:
    """FSDP's record of each parameter that `fully_shard(module)` took charge of."""
    state = _private(module, "_get_fsdp_state")()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:
        groups = filter(None, [_private(state, "_fsdp_param_group")])
    return [record for group in groups for record in _private(group, "fsdp_params")]


def sharded_parameter(record: Any) -> Any:
    return _private(record, "sharded_param")


def gathered_parameter(record: Any) -> Any:
    """The whole parameter that passes use. It is None until the first, and then stays the same."""
    return getattr(record, "_unsharded_param", None)


def sharing_processes(record: Any) -> int:
    """Over how many processes FSDP averages the parameter's gradient."""
    size: int = _private(record, "mesh_info").mesh.size()
    return size


foreach_add = _private(torch, "_foreach_add")
foreach_norm = _private(torch, "_foreach_norm")
foreach_sub = _private(torch, "_foreach_sub")
