"""The global settings that `exact=True` needs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def deterministic() -> Iterator[None]:
    """Deterministic kernels on one thread, with everything put back afterwards.

    The thread count changes the bits of a sum, and `torchrun` sets it by the process count.
    """
    with ExitStack() as stack:

        def assign(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        stack.enter_context(one_thread())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        assign(torch.backends.cudnn, "benchmark", False)
        # Filling every new tensor costs time, and helps only code that reads what it never wrote.
        assign(torch.utils.deterministic, "fill_uninitialized_memory", False)
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        yield
