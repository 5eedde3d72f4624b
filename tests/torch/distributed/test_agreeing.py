"""What happens on one process happens on all, and nothing hangs."""

import signal

import pytest

from tests.support import compare

SCRIPT = """
    import os, signal, sys, time, torch, treadle
    from tests.support.models import Augmented, classify, noisy

    directory, trouble = sys.argv[1:]
    here = os.environ["RANK"] == "1"

    def loss_fn(model, batch):
        loss = classify(model, batch).value
        if here and model.training and run.step == 2:
            if trouble == "nan":
                return loss * torch.nan
            if trouble == "memory in forward":
                torch.empty(2**60)
            if trouble == "memory in backward":
                loss.register_hook(lambda gradient: torch.empty(2**60))
            if trouble == "stop":
                run.stop()
            if trouble == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            if trouble == "exception":
                raise KeyError("the cause")
            if trouble == "clock":
                time.monotonic = lambda now=time.monotonic: now() + 1000
        return loss

    class Data(Augmented):
        def __getitem__(self, index):
            if here and trouble == "worker":
                raise KeyError("the cause")
            return super().__getitem__(index)

    data = treadle.Batches(Data(90), 9, workers=int(trouble == "worker"))
    skip = {"skip": ["nonfinite", "out_of_memory"]}
    run, model = noisy(directory, loss_fn=loss_fn, train=data, learner=skip, keep=None)
    if trouble == "handler" and here:
        run.on("step", once=3)(lambda run: run.stop())
    if trouble == "clock":
        # Only the main process's clock decides, so it is the one to jump.
        here = run.is_main
    cadence = treadle.every(steps=1) if trouble[:3] in ("nan", "mem") else treadle.every(minutes=5)
    try:
        print(run.fit(steps=8, checkpoint=cadence).reason)
    finally:
        print(run.step, [value.sum().item() for value in model.state_dict().values()])
"""


@pytest.mark.parametrize("trouble", ["nan", "memory in forward", "memory in backward"])
def test_a_failure_on_one_process_is_skipped_by_all(tmp_path, launch, trouble):
    (printed,) = set(launch.job(3, SCRIPT, tmp_path / "run", trouble))
    assert printed.startswith("steps\n8 ") and "nan" not in printed
    skipped = [row["step"] for row in compare.step_rows(tmp_path / "run") if row["train/skipped"]]
    before, after = compare.checkpoints(tmp_path / "run")[1:3]
    assert skipped == [3]
    for name in ("model.safetensors", "state.safetensors"):
        assert (before / name).read_bytes() == (after / name).read_bytes()


@pytest.mark.parametrize(("trouble", "step"), [("stop", 4), ("handler", 3)])
def test_a_stop_on_one_process_stops_all_at_one_step(tmp_path, launch, trouble, step):
    for _ in range(2):
        (printed,) = set(launch.job(3, SCRIPT, tmp_path / "run", trouble))
        assert printed.startswith(f"stopped\n{step} ")
    assert compare.saved_steps(tmp_path / "run") == [step]


def test_a_signal_to_one_process_makes_all_save_and_leave(tmp_path, launch):
    children = launch.group(3, SCRIPT, tmp_path / "run", "signal")
    assert [child.wait() for child in children] == [128 + signal.SIGTERM] * 3
    (printed,) = {child.stdout for child in children}
    assert printed.startswith("4 ") and compare.saved_steps(tmp_path / "run") == [4]


def test_a_checkpoint_by_one_processs_clock_is_taken_by_all(tmp_path, launch):
    assert len(set(launch.job(2, SCRIPT, tmp_path / "run", "clock"))) == 1
    assert compare.saved_steps(tmp_path / "run") == [4, 8]


@pytest.mark.parametrize("trouble", ["exception", "worker"])
def test_an_error_on_one_process_ends_all_and_shows_its_cause(tmp_path, launch, trouble):
    children = launch.group(3, SCRIPT, tmp_path / "run", trouble)
    assert all(child.wait(timeout=60) != 0 for child in children)
    assert "KeyError: 'the cause'" in children[1].stderr


def test_a_storage_error_on_the_main_process_is_raised_on_all(tmp_path, launch):
    (tmp_path / "file").touch()
    children = launch.group(2, SCRIPT, tmp_path / "file/run", "none")
    assert all(child.wait() == 1 and "may write to" in child.stderr for child in children)


def test_a_run_prints_its_split_once_and_warns_of_idle_processes(launch):
    script = """
        import torch, treadle
        data = treadle.Batches(torch.ones(8), 4, micro_batch_size=2)
        treadle.Run(lambda batch: {}, data).train(2)
    """
    main, *others = (child.succeeds().stderr for child in launch.group(3, script))
    assert "4 samples in 2 micro-batches on 3 processes" in main and "1 of 3 processes" in main
    assert not any("micro-batch" in text for text in others)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Batches(range(33)[rank::2], 4)", "data length was 17 and is now 16"),
        ("Stream(range(32)[rank::2], batch_size=4)", "do not split it by rank"),
    ],
)
def test_data_that_is_split_by_rank_is_refused(launch, source, message):
    script = f"""
        import os, torch, treadle
        rank = int(os.environ["RANK"])
        treadle.Run(lambda batch: {{}}, treadle.{source}).fit(epochs=1)
    """
    assert all(child.wait() == 1 and message in child.stderr for child in launch.group(2, script))


def test_conditions_see_fresh_metrics_and_one_process_may_hold_the_best_weights(tmp_path, launch):
    script = """
        import sys, torch, treadle, treadle.torch
        from torch.nn.parallel import DistributedDataParallel as DDP
        from tests.support.models import network, noisy, points

        treadle.torch.setup()
        model = network()
        model[1], model[4] = torch.nn.Identity(), DDP(model[4])
        # The last step of an epoch leaves one process idle, which DDP's own exchange would hang on.
        run, _ = noisy(sys.argv[1], model=model, train=treadle.Batches(points(13), 6))
        run.execute([treadle.Train(99, when=lambda run: run.metrics["train/samples"] == 1)])
        print(run.step)

        @run.on("step", once=5)
        def export(run):
            if not run.is_main:
                with run.best_weights():
                    print("held")

        run.fit(steps=6, best=treadle.minimize("valid/loss"))
    """
    assert launch.job(2, script, tmp_path / "run") == ["3\n", "3\nheld\n"]
