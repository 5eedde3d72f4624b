"""Models that FSDP2 or tensor parallelism has sharded."""

import math

import pytest
import torch
from safetensors.torch import load_file

import treadle

from tests.support import compare


def test_every_mesh_trains_as_a_plain_loop_does_and_resumes_under_any_other(tmp_path, launch):
    launch.job(4, "meshes.py", tmp_path)


def test_sharded_training_resizes_and_matches_one_process(tmp_path, launch):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, steps, *options in ((2, 3), (3, 6), (1, 9), (4, 12, "hybrid"), (1, 15)):
        (printed,) = set(launch.job(size, "sharded.py", resized, steps, "resized", *options))
        best, again = map(float, printed.split())
        assert again == pytest.approx(best, rel=1e-5)
    launch.job(1, "sharded.py", whole, 15, "resized")
    compare.assert_close_runs(resized, whole, tolerance=1e-4)
    weights = compare.newest_weights(resized), compare.newest_weights(whole)
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [(), ("fp16",)])
def test_on_the_same_processes_a_resume_has_the_same_bits(tmp_path, launch, options):
    for name, steps in (("parts", 3), ("parts", 9), ("whole", 9)):
        launch.job(2, "sharded.py", tmp_path / name, steps, *options)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert not all(row["train/skipped"] for row in compare.step_rows(tmp_path / "whole"))


def test_each_process_writes_only_its_part_and_every_part_is_verified(tmp_path, launch):
    directory = tmp_path / "run"
    (printed,) = set(launch.job(2, "sharded.py", directory, 3))
    (checkpoint,) = compare.checkpoints(directory)
    shards = [load_file(checkpoint / f"shard-0000{rank}.safetensors") for rank in (0, 1)]
    assert [tuple(shard["3.weight"].shape) for shard in shards] == [(4, 7), (3, 7)]
    assert "3.weight" not in load_file(checkpoint / "model.safetensors")
    for size in (1, 3):
        started = launch.job(size, "sharded.py", tmp_path / str(size), 0, checkpoint)[0]
        assert math.isclose(float(started.split()[0]), float(printed.split()[0]), rel_tol=1e-6)
    (checkpoint / "shard-00001.safetensors").unlink()
    with pytest.raises(treadle.StorageError, match="shard-00001.safetensors is missing"):
        treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory=directory)


@pytest.mark.parametrize(
    ("option", "message"), [("memory", "can't allocate memory"), ("exact", "Leave out exact=True")]
)
def test_what_sharding_cannot_do_ends_every_process(tmp_path, launch, option, message):
    children = launch.group(2, "sharded.py", tmp_path / "run", 3, option)
    assert all(child.wait(timeout=60) != 0 for child in children)
    assert message in children[1].stderr
