"""A short soak, on the back end that launches fastest. `make soak` has all of them."""

from tests.soak.__main__ import soak
from tests.soak.moments import PHASES


def test_runs_killed_in_every_phase_and_resized_end_as_unbroken_ones(tmp_path):
    counts = soak("torch", kills=21, seed=0, epochs=4, folder=tmp_path / "soak")
    assert counts["kills"] == 21 and all(counts[phase] for phase in PHASES)
    assert counts["resizes"]
