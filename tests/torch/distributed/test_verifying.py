"""Each process verifies its own part of a checkpoint, and all come to one verdict."""

import json

ZERO, ONE = "shard-00000", "shard-00001"


def printed(outputs):
    """By action, what each process printed. A disk's come first, and then a store's."""
    rows = [*zip(*(map(json.loads, each.splitlines()) for each in outputs), strict=True)]
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def test_the_files_are_dealt_out_and_damage_to_one_sends_all_back(tmp_path, launch):
    (tmp_path / "store").mkdir()
    for trained, resumed, misread in printed(
        launch.job(2, "verifying.py", "train", "resume", "misread")
    ):
        first, second = trained[0]
        assert resumed == ([2, [ZERO], second], [2, [ONE], second])
        assert all(error.startswith("Process 1 cannot see") for error in misread)
    assert not [*tmp_path.rglob("damaged-*")]

    # Process 1 of three needs rows of both files, and in a store it checks what it downloads.
    (disk,), (store,) = printed(launch.job(3, "verifying.py", "damage"))
    assert disk == ([1, [ZERO, ZERO, ONE], first], [1, [ONE, ONE], first], [1, [], first])
    assert store == ([1, [ZERO, ZERO, ONE], first], [1, [ZERO, ONE, ONE], first], [1, [ONE], first])
    assert len([*tmp_path.rglob("damaged-step-000000002")]) == 2
