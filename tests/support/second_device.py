"""An accelerator written in Python, whose two devices keep real values in host memory.

Import it before anything uses autograd, in a process of its own: PyTorch cannot unregister it. Like
CUDA, it refuses to mix devices, has a generator for each, and has streams and events. It is always
one event behind the host, until the host waits for it. It cannot show a race, and casts nothing
under autocast. It rests on an experimental function of the PyTorch in `constraints-dev.txt`.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"
aten = torch.ops.aten

waits = Counter()
"""By cause, the times that the host has waited for all the work of the computing stream."""
calls = Counter()
"""By operation, views aside."""
uploads = []
"""For each copy from the host, whether the main thread made it."""

_generators = [torch.Generator(), torch.Generator()]
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default)
_TAKE_HOST_TENSORS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class Stream:
    def __init__(self, device=None):
        self.recorded = self.finished = 0

    def record_event(self):
        self.finished, self.recorded = self.recorded, self.recorded + 1
        return Event(self, self.recorded)

    def wait_stream(self, other):
        """Work is done as it is queued, so there is nothing to order."""

    def synchronize(self, cause="synchronize"):
        self.finished = self.recorded
        if self is _computing:
            waits[cause] += 1


class Event:
    def __init__(self, stream, number):
        self._stream, self._number = stream, number

    def query(self):
        return self._number <= self._stream.finished


_computing = Stream()


class _Current(threading.local):
    stream = _computing


_current = _Current()


@contextmanager
def _on_stream(stream):
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


class _Memory:
    peak = 0


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, index):
        layout = (values.shape, values.stride(), values.storage_offset())
        device = torch.device(NAME, index or 0)
        made = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=device)
        made.held = values
        _Memory.peak = max(_Memory.peak, values.nbytes)
        return made

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, stream):
        """Its memory is never used again."""

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} must be copied to the host first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        homes = {t.device for t in tensors if t.ndim or isinstance(t, cls)}
        if len(homes) > 1 and op not in _TAKE_HOST_TENSORS and "_foreach_" not in str(op):
            raise RuntimeError(f"{op} got tensors on {sorted(map(str, homes))}.")
        home = next(t.device for t in tensors if isinstance(t, cls))
        target = torch.device(kwargs.get("device") or home)
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        _count(op, args, target)
        originals = {id(_held(t)): t for t in tensors}
        args, kwargs = tree_map(_held, (args, kwargs))
        with _drawing_from(_generators[home.index], op):
            result = op(*args, **kwargs)

        def wrap(value):
            if not torch.is_tensor(value) or target.type == "cpu":
                return value
            return originals[id(value)] if id(value) in originals else cls(value, target.index)

        return tree_map(wrap, result)


def _held(value):
    return value.held if isinstance(value, DeviceTensor) else value


def _count(op, args, target):
    calls[str(op)] += not op.is_view
    copies = op is aten.copy_.default
    leaves = args[0].is_cpu if copies else op is aten._to_copy.default and target.type == "cpu"
    if leaves or op in _READS:
        _current.stream.synchronize(str(op))
    elif copies and args[1].is_cpu:
        uploads.append(threading.current_thread() is threading.main_thread())


@contextmanager
def _drawing_from(generator, op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


def _module():
    made = ModuleType(f"torch.{NAME}")
    vars(made).update(
        Stream=Stream,
        Event=Event,
        stream=_on_stream,
        current_stream=lambda device=None: _current.stream,
        synchronize=lambda device=None: _computing.synchronize(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: len(_generators),
        manual_seed=_generators[0].manual_seed,
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in _generators],
        get_rng_state=lambda index=0: _generators[index].get_state(),
        set_rng_state=lambda state, index=0: _generators[index].set_state(state),
        # The largest tensor so far stands in for the peak.
        max_memory_allocated=lambda device=None: _Memory.peak,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    return made


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    return DeviceTensor(torch.empty(size, dtype=dtype, memory_format=memory_format), device.index)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype), device.index)


def _copy_from(source, target, non_blocking=False):
    _held(target).copy_(_held(source))
    return target


_setup_privateuseone_for_python_backend(NAME, _module())
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_kernels.impl("empty.memory_format", _empty)
_kernels.impl("empty_strided", _empty_strided)
_kernels.impl("_copy_from", _copy_from)
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.autograd.set_multithreading_enabled(False)
