import re
import runpy
from pathlib import Path

import pytest
import torch

import treadle

EXAMPLE = Path(__file__).parents[2] / "examples" / "code_search.py"

SOURCE = '''
def outer(path):
    """Read the whole file.

    A second paragraph."""

    def inner():
        """Secret."""
        return path  # Secret.
'''


def test_the_model_learns_and_ranks_far_better_than_chance(launch, tmp_path):
    printed = launch(EXAMPLE, "--tiny", "--directory", tmp_path / "run").succeeds().stdout
    count, *ranks = map(float, re.search(r"among (\d+) .*: (\S+)\. .* (\S+)\.", printed).groups())
    chance = sum(1 / rank for rank in range(1, int(count) + 1)) / count
    assert min(ranks) > 2 * chance
    losses = [row["train/loss"] for row in treadle.history(tmp_path / "run") if "train/loss" in row]
    assert losses[-2] < losses[0]


def test_the_code_has_no_prose_and_a_tie_counts_against_the_right_answer(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = runpy.run_path(str(EXAMPLE))
    ((query, name, code),) = example["worded_functions"](SOURCE)
    assert (" ".join(query), name) == ("read the whole file", ("outer",))
    assert " ".join(code) == "def outer path def inner return path"
    scores = torch.tensor([[2.0, 1, 0], [1, 1, 0], [3, 2, 1]])
    assert example["mean_reciprocal_rank"](scores) == pytest.approx((1 + 1 / 2 + 1 / 3) / 3)
