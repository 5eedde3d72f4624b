"""The project's own tests that bear on a GPU."""

import contextlib
import os
import subprocess
import sys
from importlib.util import find_spec

from benchmarks import ROOT
from benchmarks.gpu import NotRun, expect, packages
from benchmarks.timing import scratch

from tests.conformance.cases import CASES
from tests.conformance.worker import Worker, variants
from tests.support.processes import free_port

# Without a GPU of its own, a framework would quietly pass on the CPU.
_SEES_A_GPU = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "jax": "import jax; assert jax.devices('gpu')",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
}
_FRAMEWORKS = {
    "pytorch": ["torch"],
    "torch": ["torch"],
    "jax": ["jax", "optax"],
    "tensorflow": ["tensorflow"],
}

VARIANTS = [name for name in variants() if name != "second-device"]

_SECONDS = 200
_ENCODE = "tests/torch/test_encode.py::test_training_and_validation_are_those_of_the_whole_batch"


def _need(small):
    if names := packages.missing(small):
        raise NotRun(packages.advice(names))


def conformance(variant, device):
    """Without pytest, which a machine that is set up for training may lack."""
    frameworks = _FRAMEWORKS[variant.removeprefix("keras-")]
    if absent := [name for name in frameworks if find_spec(name) is None]:
        raise NotRun(f"not installed: {', '.join(absent)}")
    _need(packages.FOR_KERAS if variant.startswith("keras-") else "")
    if device == "cuda":
        probe = [sys.executable, "-c", _SEES_A_GPU[frameworks[0]]]
        if subprocess.run(probe, capture_output=True).returncode:
            raise NotRun(f"this build of {frameworks[0]} sees no GPU")
    failures = []
    with scratch() as folder, contextlib.closing(Worker(variant, folder / "log")) as worker:
        for name in CASES:
            (folder / name).mkdir()
            if failure := worker.run_case(name, folder / name):
                failures.append(f"{name}:\n{failure}")
    expect(not failures, "\n".join([f"{len(failures)} of {len(CASES)} cases failed.", *failures]))
    return f"{len(CASES)} cases"


def _python(arguments, cards, seconds):
    """What it printed. The tests' tolerances are for all 32 bits, which TF32 would cut."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
        "NVIDIA_TF32_OVERRIDE": "0",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike SIGKILL, this lets torchrun end its workers.
            output = f"{process.communicate()[0]}\nIt was stopped after {seconds} s."
    expect(process.returncode == 0, output)
    return output


def gpu_tests(cards, device):
    _need(packages.FOR_TESTS)
    arguments = ["pytest", "-q", "-p", "no:cacheprovider", "tests/gpu", _ENCODE]
    return _python(arguments, cards[:2], 2 * _SECONDS).splitlines()[-1]


def job(script, processes, cards, device):
    """One of the suite's jobs of several processes, over NCCL and with a GPU for each."""
    if device == "cuda" and len(cards) < processes:
        raise NotRun(f"it needs {processes} GPUs, and there are {len(cards)}")
    _need(packages.FOR_TESTS)
    launcher = ["torch.distributed.run", "--nproc-per-node", processes]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with scratch() as folder:
        path = ROOT / "tests/torch/distributed/scripts" / script
        _python([*launcher, path, folder], cards, _SECONDS)
    return f"{script} on {processes} processes"
