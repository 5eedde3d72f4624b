"""A short soak. `make soak` is the long one, which has Keras too."""

import pytest
from soak.__main__ import soak
from soak.moments import PHASES


@pytest.mark.parametrize(("back_end", "kills"), [("torch", 24)])
def test_runs_killed_in_every_phase_end_as_unbroken_ones(tmp_path, back_end, kills):
    counts = soak(back_end, kills, seed=0, epochs=4, folder=tmp_path / back_end)
    assert counts["kills"] == kills and all(counts[phase] for phase in PHASES)
    assert counts["resizes"]
