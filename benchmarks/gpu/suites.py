"""The project's own tests that bear on a GPU."""

import contextlib
import re
import subprocess
import sys
from importlib.util import find_spec

from benchmarks import ROOT
from benchmarks.gpu import NotRun, expect
from benchmarks.timing import scratch

from tests.conformance.cases import CASES
from tests.conformance.worker import Worker, variants

# Without a GPU of its own, a framework would quietly pass on the CPU.
_SEES_A_GPU = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "jax": "import jax; assert jax.devices('gpu')",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
}
_PACKAGES = {"pytorch": ["torch"], "jax": ["jax", "optax"], "keras-jax": ["jax", "optax", "keras"]}

VARIANTS = list(variants())


def _need(*packages):
    if missing := [name for name in packages if find_spec(name) is None]:
        raise NotRun(f"not installed: {', '.join(missing)}")


def conformance(variant, device):
    """Without pytest, which a machine that is set up for training may lack."""
    packages = _PACKAGES.get(variant, [variant.removeprefix("keras-"), "keras"])
    _need(*packages)
    if device == "cuda":
        probe = [sys.executable, "-c", _SEES_A_GPU[packages[0]]]
        if subprocess.run(probe, capture_output=True).returncode:
            raise NotRun(f"this build of {packages[0]} sees no GPU")
    failures = []
    with scratch() as folder, contextlib.closing(Worker(variant, folder / "log")) as worker:
        for name in CASES:
            (folder / name).mkdir()
            if failure := worker.run_case(name, folder / name):
                failures.append(f"{name}:\n{failure}")
    expect(not failures, "\n".join([f"{len(failures)} of {len(CASES)} cases failed.", *failures]))
    return f"{len(CASES)} cases"


def gpu_tests(device):
    _need("pytest", "hypothesis")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
        "tests/gpu",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    expect(done.returncode == 0, done.stdout + done.stderr)
    summary = done.stdout.splitlines()[-1]
    if not re.search(r"\d passed", summary):
        expect(device != "cuda", f"No test ran: {summary}")
        raise NotRun(f"they need CUDA: {summary}")
    return summary
