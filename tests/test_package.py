"""The package as a new user gets it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, target):
    """Install Treadle alone into `target`, and return an environment that imports it from there."""
    options = ("--no-deps", "--no-build-isolation", "--target", target)
    run(sys.executable, "-m", "pip", "install", *options, source)
    env = {**os.environ, "PYTHONPATH": str(target)}
    where = run(
        sys.executable, "-c", "import treadle; print(treadle.__file__)", env=env, cwd=target
    )
    assert where.startswith(str(target)) and (target / "treadle/py.typed").exists()
    return env


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    env = install(next(tmp_path.glob("dist/*.whl")), tmp_path / "site")
    printed = run(tmp_path / "site/bin/treadle", "demo", "--directory", "d", env=env, cwd=tmp_path)
    assert float(re.search(r"held-out images: ([\d.]+)%", printed)[1]) >= 97
    assert printed.count("identical, bit for bit") == 3
    assert json.loads((tmp_path / "d/killed/run.json").read_text())["restarts"] == 1


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="This is not a git checkout.")
def test_it_installs_from_a_git_url(tmp_path):
    env = install(f"git+{ROOT.as_uri()}", tmp_path)
    assert "demo" in run(tmp_path / "bin/treadle", "--help", env=env)


def test_a_submodule_that_was_not_imported_says_how_to(tmp_path):
    script = "import treadle\ntry: treadle.text\nexcept AttributeError as error: print(error)"
    assert "Write `import treadle.text`" in run(sys.executable, "-c", script, cwd=tmp_path)


def test_the_core_loads_no_framework_and_works_without_one(tmp_path):
    script = """
import sys, treadle, treadle.text, treadle.protocol
for steps in (2, 4):
    run = treadle.Run(lambda b: {"x": b.mean()}, treadle.Batches([1, 2], 2), directory="run")
    run.fit(steps=steps)
print(run.restarts, {"torch", "jax", "keras", "tensorflow"} & set(sys.modules))
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path) == "1 set()\n"
