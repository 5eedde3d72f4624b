"""Models that FSDP2 has sharded."""

import math

import pytest
import torch
from safetensors.torch import load_file

import treadle

from tests.support import compare

SCRIPT = """
    import os, sys, torch, treadle, treadle.torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch import nn
    from tests.support.models import Augmented, noisy

    directory, steps, *options = sys.argv[1:]
    treadle.torch.setup()
    torch.manual_seed(0)
    # Running statistics are the first process's, and so depend on the number of processes.
    norm = nn.BatchNorm1d(7, track_running_stats="resized" not in options)
    model = nn.Sequential(
        nn.Linear(4, 7, bias=False), norm, nn.Dropout(0.1),
        nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 2),
    )
    model[5].weight = model[3].weight
    if os.environ["WORLD_SIZE"] != "1":
        names = ("replicate", "shard")
        hybrid = "hybrid" in options
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if hybrid else None
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh, ignored_params={model[6].bias})

    def loss_fn(model, batch):
        x, y = batch
        if "memory" in options and os.environ["RANK"] == "1":
            torch.empty(2**60)
        # Some micro-batches have weight 0, and a mean of NaN.
        losses = nn.functional.cross_entropy(model(x).float(), y, reduction="none")
        return treadle.Loss((losses * y).sum() / y.sum(), weight=y.sum())

    learner = {"clip_norm": 0.5, "ema": 0.5, "skip": ["nonfinite", "out_of_memory"]}
    start = [treadle.weights(option) for option in options if "/" in option]
    run, _ = noisy(
        directory,
        model=model,
        loss_fn=loss_fn,
        train=treadle.Batches(Augmented(27), 12, micro_batch_size=3),
        valid=treadle.Batches(Augmented(11, seed=1), 4, micro_batch_size=4),
        learner=learner | ({"precision": "fp16"} if "fp16" in options else {}),
        exact="exact" in options,
        start_from=start[0] if start else None,
    )
    best = run.fit(steps=int(steps), best=treadle.minimize("valid/loss")).best
    with run.best_weights():
        print(best.value, run.validate().metrics["valid/loss"])
"""


def test_sharded_training_resizes_and_matches_one_process(tmp_path, launch):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, steps, *options in ((2, 3), (3, 6), (1, 9), (4, 12, "hybrid"), (1, 15)):
        (printed,) = set(launch.job(size, SCRIPT, resized, steps, "resized", *options))
        best, again = map(float, printed.split())
        assert again == pytest.approx(best, rel=1e-5)
    launch.job(1, SCRIPT, whole, 15, "resized")
    compare.assert_close_runs(resized, whole, tolerance=1e-4)
    weights = compare.newest_weights(resized), compare.newest_weights(whole)
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [(), ("fp16",)])
def test_on_the_same_processes_a_resume_has_the_same_bits(tmp_path, launch, options):
    for name, steps in (("parts", 3), ("parts", 9), ("whole", 9)):
        launch.job(2, SCRIPT, tmp_path / name, steps, *options)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert not all(row["train/skipped"] for row in compare.step_rows(tmp_path / "whole"))


def test_each_process_writes_only_its_part_and_every_part_is_verified(tmp_path, launch):
    directory = tmp_path / "run"
    (printed,) = set(launch.job(2, SCRIPT, directory, 3))
    (checkpoint,) = compare.checkpoints(directory)
    shards = [load_file(checkpoint / f"shard-0000{rank}.safetensors") for rank in (0, 1)]
    assert [tuple(shard["3.weight"].shape) for shard in shards] == [(4, 7), (3, 7)]
    assert "3.weight" not in load_file(checkpoint / "model.safetensors")
    for size in (1, 3):
        started = launch.job(size, SCRIPT, tmp_path / str(size), 0, checkpoint)[0]
        assert math.isclose(float(started.split()[0]), float(printed.split()[0]), rel_tol=1e-6)
    (checkpoint / "shard-00001.safetensors").unlink()
    with pytest.raises(treadle.StorageError, match="shard-00001.safetensors is missing"):
        treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory=directory)


@pytest.mark.parametrize(
    ("option", "message"), [("memory", "can't allocate memory"), ("exact", "Leave out exact=True")]
)
def test_what_sharding_cannot_do_ends_every_process(tmp_path, launch, option, message):
    children = launch.group(2, SCRIPT, tmp_path / "run", 3, option)
    assert all(child.wait(timeout=60) != 0 for child in children)
    assert message in children[1].stderr
