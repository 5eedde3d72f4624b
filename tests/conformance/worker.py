"""A process that has one adapter, and so one framework, and runs the cases that it is sent."""

import ast
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import treadle

from tests.conformance import cases
from tests.conformance.contract import DEVICE

TIMEOUT = 240

_HERE = Path(__file__).parent
# The cases' tolerances are for all 32 bits, which TF32 would cut, and some ask for equal bits.
_ON_A_GPU = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "JAX_PLATFORMS": "cuda,cpu",
    "KERAS_TORCH_DEVICE": "cuda",
    "NVIDIA_TF32_OVERRIDE": "0",
    "TF_DETERMINISTIC_OPS": "1",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
}


def variants():
    """By name, the adapter and the environment of each."""
    return {
        name: (path.stem, environment)
        for path in sorted(_HERE.glob("adapters/*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "VARIANTS"
        for name, environment in ast.literal_eval(node.value).items()
    }


class Worker:
    def __init__(self, variant, log):
        adapter, environment = variants()[variant]
        environment |= _ON_A_GPU if DEVICE == "cuda" else {}
        self._variant, self._log = variant, log
        self._connection, theirs = Pipe()
        paths = os.pathsep.join(filter(None, [str(_HERE.parents[1]), os.environ.get("PYTHONPATH")]))
        with theirs, log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.conformance.worker", adapter, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": paths, **environment},
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=output,
            )

    def run_case(self, name, folder):
        """Like `run`, after what a second process must do first."""
        if name == "a_killed_run_resumes_to_the_same_bits":
            with contextlib.closing(Worker(self._variant, folder / "log")) as victim:
                outcome = victim.run("be_killed", folder)
                if victim.process.returncode != -signal.SIGKILL:
                    return f"The process was not killed.\n{outcome}"
        return self.run(name, folder)

    def run(self, name, folder):
        """None if that function of `cases` returns, or else what went wrong."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((name, folder))
            if not self._connection.poll(TIMEOUT):
                self.close()
                return f"The process hangs.\n{self._log.read_text()}"
            return self._connection.recv()
        return f"The process ended with {self.process.wait(TIMEOUT)}.\n{self._log.read_text()}"

    def close(self):
        self.process.kill()
        self.process.wait()


def _serve(adapter_name, descriptor):
    connection = Connection(int(descriptor))
    adapter = importlib.import_module(f"tests.conformance.adapters.{adapter_name}")
    warnings.simplefilter("error", treadle.TreadleWarning)
    while True:
        name, folder = connection.recv()
        try:
            getattr(cases, name)(adapter, folder)
        except Exception:
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
