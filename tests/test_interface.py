"""The public names and signatures are those in `interface.txt`.

After changing them on purpose: python tests/scripts/interface.py tests/interface.txt
"""

from pathlib import Path

PINNED = Path(__file__).with_name("interface.txt")


def test_the_public_names_and_signatures_are_the_pinned_ones(launch, tmp_path):
    # In a process of its own, because importing Keras fixes its back end.
    launch("interface.py", tmp_path / "found.txt").succeeds()
    assert (tmp_path / "found.txt").read_text() == PINNED.read_text(), __doc__
