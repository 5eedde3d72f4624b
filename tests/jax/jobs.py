"""Jobs of several processes, on the CPU and the loopback address."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import TIMEOUT, free_port


def run_job(script, settings, size, folder, *calls, devices=1):
    """Run a job to its end. Returns each process's findings, or else its status, and its errors.

    Each is a fresh interpreter, because how a process exits is a part of what is tested.
    """
    command = [sys.executable, Path(__file__).parent / "scripts" / script, folder, *calls]
    shared = {
        **os.environ,
        **{name.upper(): str(value) for name, value in settings.items()},
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PJRT_NPROC": "2",
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    logs = [[folder / f"{rank}.{kind}" for kind in ("out", "err")] for rank in range(size)]
    children = []
    try:
        for rank, (out, err) in enumerate(logs):
            with out.open("w") as stdout, err.open("w") as stderr:
                env = shared | {"RANK": str(rank)}
                children.append(subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr))
        statuses = [child.wait(2 * TIMEOUT) for child in children]
    finally:
        for child in children:
            child.kill()
            child.wait()
    errors = [err.read_text() for _, err in logs]
    if any(statuses):
        return statuses, errors
    return [json.loads(out.read_text().splitlines()[-1]) for out, _ in logs], errors
