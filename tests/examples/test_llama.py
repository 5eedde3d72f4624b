from pathlib import Path

import treadle

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama.py"


def test_the_llama_learns_on_a_mesh_and_goes_on_without_one(launch, tmp_path):
    options = ("--small", "--directory", tmp_path / "run", "--steps")
    launch.job(2, EXAMPLE, *options, 2, "--tensor-parallel", 2)
    launch(EXAMPLE, *options, 6).succeeds()
    rows = treadle.history(tmp_path / "run")
    first, last = (row["valid/loss"] for row in rows if "valid/loss" in row)
    assert last < first
