"""The frameworks' global settings that change numbers, which a fresh process would lack."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

_TORCH_BACKENDS = {
    "cudnn": ("allow_tf32", "benchmark", "deterministic", "enabled"),
    "cudnn.conv": ("fp32_precision",),
    "cudnn.rnn": ("fp32_precision",),
    "cuda.matmul": ("fp32_precision",),
    "mkldnn": ("enabled",),
}
_JAX = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_num_cpu_devices",
    "jax_platforms",
    "jax_threefry_partitionable",
)


def read() -> dict[str, Any]:
    """The settings of each framework that this process has imported."""
    return {
        name: reader(module)
        for name, (reader, _) in _FRAMEWORKS.items()
        if (module := sys.modules.get(name)) is not None
    }


def apply(settings: dict[str, Any]) -> None:
    """Import the same frameworks, so that they get seeded too, and set them up alike."""
    for name, values in settings.items():
        _FRAMEWORKS[name][1](importlib.import_module(name), values)


def _torch_settings(torch: Any) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """A getter and a setter for each."""
    return {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (torch.get_default_device, torch.set_default_device),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        # PyTorch has no getter for this one, so the processor is asked.
        "denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        **{
            f"{path}.{name}": (partial(getattr, owner, name), partial(setattr, owner, name))
            for path, names in _TORCH_BACKENDS.items()
            for owner in [attrgetter(path)(torch.backends)]
            for name in names
        },
    }


def _read_torch(torch: Any) -> dict[str, Any]:
    values = {}
    for name, (get, _) in _torch_settings(torch).items():
        # The older getters of precision raise once the newer switches have been used.
        with contextlib.suppress(RuntimeError):
            values[name] = get()
    return values


def _set_torch(torch: Any, values: dict[str, Any]) -> None:
    for name, (get, put) in _torch_settings(torch).items():
        # Setting even a default has effects: a default device slows every operation.
        if name in values and (name == "threads" or get() != values[name]):
            put(values[name])


def _read_jax(jax: Any) -> dict[str, Any]:
    return {name: jax.config.values[name] for name in _JAX if name in jax.config.values}


def _set_jax(jax: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)


def _read_keras(keras: Any) -> dict[str, Any]:
    return {"floatx": keras.config.floatx(), "policy": keras.config.dtype_policy().name}


def _set_keras(keras: Any, values: dict[str, Any]) -> None:
    keras.config.set_floatx(values["floatx"])
    keras.config.set_dtype_policy(values["policy"])


_FRAMEWORKS = {
    "torch": (_read_torch, _set_torch),
    "jax": (_read_jax, _set_jax),
    "keras": (_read_keras, _set_keras),
}
