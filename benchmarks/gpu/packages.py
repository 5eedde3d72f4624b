"""Bringing the small packages that an image lacks, into a folder of the checkout.

Nothing that is installed is changed or hidden. For a machine that reaches no package index, this
fetches wheels to carry there: `make gpu-wheels FOR=3.12 ARGS="msgspec keras namex optree"`.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from importlib.util import find_spec

from benchmarks import ROOT

WHEELS = ROOT / ".gpu-check" / "wheels"
SITE = ROOT / ".gpu-check" / sys.implementation.cache_tag

# With their dependencies spelt out, since pip would upgrade a framework to satisfy one.
NEEDED = "cloudpickle filelock fsspec markdown-it-py mdurl msgspec numpy pygments rich safetensors"
FOR_KERAS = "keras absl-py h5py ml-dtypes namex optree packaging"
FOR_TESTS = "pytest attrs hypothesis iniconfig pluggy sortedcontainers"
_MODULES = {"absl-py": "absl", "markdown-it-py": "markdown_it", "ml-dtypes": "ml_dtypes"}
_USUALLY_MISSING = ["msgspec", "keras", "namex", "optree"]


def missing(names):
    importlib.invalidate_caches()
    return [name for name in names.split() if find_spec(_MODULES.get(name, name)) is None]


def advice(names):
    target = f"FOR={sys.version_info[0]}.{sys.version_info[1]} MACHINE={platform.machine()}"
    return (
        f"{sys.executable} lacks {', '.join(names)}. Where a package index can be reached, run "
        f'`make gpu-wheels {target} ARGS="{" ".join(names)}"`, and copy the folder '
        f"{WHEELS.relative_to(ROOT)} to the same place in this checkout."
    )


def bring():
    """Install what is missing from the wheels that were carried or, without any, from the index."""
    SITE.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(SITE))
    paths = [os.environ.get("PYTHONPATH"), str(ROOT), str(SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    everything = f"{NEEDED} {FOR_KERAS} {FOR_TESTS}"
    wanted, source = missing(everything), ["--retries", "0", "--timeout", "10"]
    if carried := {path.name.partition("-")[0].lower() for path in WHEELS.glob("*.whl")}:
        wanted = [name for name in wanted if name.replace("-", "_") in carried]
        source = ["--no-index", "--find-links", WHEELS]
    if wanted:
        print(f"Bringing {', '.join(wanted)} into {SITE}.", flush=True)
        _pip("install", *source, "--target", SITE, *wanted)
    if missing(NEEDED):
        sys.exit(f"Nothing was checked. {advice(missing(everything))}")


def _pip(command, *arguments):
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    return subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments]).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_USUALLY_MISSING)
    parser.add_argument("--python-version", required=True)
    parser.add_argument("--machine", required=True)
    options = parser.parse_args()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]
    platforms = [f"--platform={tag}_{options.machine}" for tag in tags]
    target = [f"--python-version={options.python_version}", *platforms]
    sys.exit(_pip("download", *target, "--dest", WHEELS, *options.names))


if __name__ == "__main__":
    main()
