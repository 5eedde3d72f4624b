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
    where = run(sys.executable, ROOT / "tests/scripts/where.py", env=env)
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


def test_a_submodule_that_was_not_imported_says_how_to(launch):
    assert "Write `import treadle.text`" in launch.fresh("unimported_submodule.py")


def test_one_process_trains_saves_and_resumes_without_the_calls_that_windows_lacks(launch):
    assert "resumed" in launch.fresh("without_posix.py").splitlines()


def test_the_core_loads_no_framework_and_works_without_one(launch):
    assert launch.fresh("no_framework.py") == "1 set()\n"


def test_a_run_imports_no_library_of_a_sink_that_it_does_not_use(launch):
    assert launch.fresh("no_tracker.py") == "set()\n"
