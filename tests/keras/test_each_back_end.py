"""The tests in `checks_*.py`, on each back end. Keras fixes its own when it is imported.

To see one of them at work: KERAS_BACKEND=jax pytest tests/keras/checks_state.py -k NAME
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.compiling import QUICK_ENVIRONMENT

FILES = sorted(Path(__file__).parent.glob("checks_*.py"))
NAMES = [name for file in FILES for name in re.findall(r"^def (test_\w+)", file.read_text(), re.M)]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", params=["jax", "torch", "tensorflow"])
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}"]
    options += [
        "-p",
        "tests.support.lean_keras",
        "-p",
        "pytest_timeout",
        "--disable-plugin-autoload",
    ]
    quick = QUICK_ENVIRONMENT if request.param == "jax" else {}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"--junitxml={folder / 'report.xml'}", *FILES],
        env={**os.environ, **quick, "KERAS_BACKEND": request.param},
        capture_output=True,
        text=True,
        timeout=580,
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return list(ElementTree.parse(folder / "report.xml").iter("testcase"))


@pytest.mark.parametrize("name", NAMES)
def test_check(outcomes, name):
    cases = [case for case in outcomes if case.get("name").partition("[")[0] == name]
    assert cases
    if all(case.find("skipped") is not None for case in cases):
        pytest.skip("It runs on another back end.")
    if failures := [e.text for case in cases for e in case if e.tag in ("failure", "error")]:
        pytest.fail("\n".join(failures), pytrace=False)
