"""The JSON files in `benchmarks/results`, which git ignores."""

import contextlib
import json
import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks import RESULTS
from benchmarks.timing import Target, Times

PACKAGES = [
    "torch", "jax", "optax", "keras", "tensorflow-cpu", "tensorflow", "pytorch-ignite",
    "lightning", "torchdata", "torchmetrics", "transformers", "accelerate",
]  # fmt: skip


def machine():
    processor = platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return f"{processor}, {os.cpu_count()} cores, with {', '.join(versions)}"


def read(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def update(name, key, **entry):
    """Replace one entry of a file and keep the others, so that a part can be run again alone."""
    RESULTS.mkdir(exist_ok=True)
    content = read(name) | {key: {"machine": machine(), **entry}}
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1))


def encode(findings):
    return [asdict(each) for each in findings]


def decode(entries):
    return [Times(**each) if "seconds" in each else Target(**each) for each in entries]
