import math
import runpy
from pathlib import Path

import pytest
import torch

import treadle

EXAMPLE = Path(__file__).parents[2] / "examples" / "gan.py"


def test_the_generator_learns_several_modes_and_rollback_raises_no_alarm(launch, tmp_path):
    child = launch("watched.py", EXAMPLE, "--steps", 1500, "--directory", tmp_path / "run")
    child.succeeds()
    last = treadle.history(tmp_path / "run")[-1]
    # Points spread evenly round the ring would score 38%.
    assert last["valid/g/on_a_mode"] > 0.45
    assert last["valid/g/modes"] >= 3
    assert f"{last['valid/g/on_a_mode']:.1%} of the generated points" in child.stdout


def test_the_figures_tell_real_points_from_those_of_a_collapsed_generator():
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    real = example["quality"](example["ring"](10_000))
    assert float(real["on_a_mode"]) == pytest.approx(1 - math.exp(-(3**2) / 2), abs=0.005)
    assert real["modes"].compute() == 8
    collapsed = example["quality"](example["CENTRES"][:2].repeat(50, 1))
    assert (float(collapsed["on_a_mode"]), collapsed["modes"].compute()) == (1, 2)
