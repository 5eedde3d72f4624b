"""What happens on one process happens on all, and nothing hangs."""

import signal

import pytest

from tests.support import compare


@pytest.mark.parametrize("trouble", ["nan", "memory in forward", "memory in backward"])
def test_a_failure_on_one_process_is_skipped_by_all(tmp_path, launch, trouble):
    (printed,) = set(launch.job(3, "trouble.py", tmp_path / "run", trouble))
    assert printed.startswith("steps\n8 ") and "nan" not in printed
    skipped = [row["step"] for row in compare.step_rows(tmp_path / "run") if row["train/skipped"]]
    before, after = compare.checkpoints(tmp_path / "run")[1:3]
    assert skipped == [3]
    for name in ("model.safetensors", "state.safetensors"):
        assert (before / name).read_bytes() == (after / name).read_bytes()


@pytest.mark.parametrize(("trouble", "step"), [("stop", 4), ("handler", 3)])
def test_a_stop_on_one_process_stops_all_at_one_step(tmp_path, launch, trouble, step):
    for _ in range(2):
        (printed,) = set(launch.job(3, "trouble.py", tmp_path / "run", trouble))
        assert printed.startswith(f"stopped\n{step} ")
    assert compare.saved_steps(tmp_path / "run") == [step]


def test_a_signal_to_one_process_makes_all_save_and_leave(tmp_path, launch):
    children = launch.group(3, "trouble.py", tmp_path / "run", "signal")
    assert [child.wait() for child in children] == [128 + signal.SIGTERM] * 3
    (printed,) = {child.stdout for child in children}
    assert printed.startswith("4 ") and compare.saved_steps(tmp_path / "run") == [4]


def test_a_checkpoint_by_one_processs_clock_is_taken_by_all(tmp_path, launch):
    assert len(set(launch.job(2, "trouble.py", tmp_path / "run", "clock"))) == 1
    assert compare.saved_steps(tmp_path / "run") == [4, 8]


@pytest.mark.parametrize("trouble", ["exception", "worker"])
def test_an_error_on_one_process_ends_all_and_shows_its_cause(tmp_path, launch, trouble):
    children = launch.group(3, "trouble.py", tmp_path / "run", trouble)
    assert all(child.wait(timeout=60) != 0 for child in children)
    assert "KeyError: 'the cause'" in children[1].stderr


def test_a_storage_error_on_the_main_process_is_raised_on_all(tmp_path, launch):
    (tmp_path / "file").touch()
    children = launch.group(2, "trouble.py", tmp_path / "file/run", "none")
    assert all(child.wait() == 1 and "may write to" in child.stderr for child in children)


def test_a_run_prints_its_split_once_and_warns_of_idle_processes(launch):
    main, *others = (child.succeeds().stderr for child in launch.group(3, "two_micro_batches.py"))
    assert "4 samples in 2 micro-batches on 3 processes" in main and "1 of 3 processes" in main
    assert not any("micro-batch" in text for text in others)


@pytest.mark.parametrize(
    ("source", "message"),
    [("batches", "data length was 17 and is now 16"), ("stream", "do not split it by rank")],
)
def test_data_that_is_split_by_rank_is_refused(launch, source, message):
    children = launch.group(2, "mistakes.py", f"{source} split by rank")
    assert all(child.wait() == 1 and message in child.stderr for child in children)


def test_conditions_see_fresh_metrics_and_one_process_may_hold_the_best_weights(tmp_path, launch):
    assert launch.job(2, "conditions.py", tmp_path / "run") == ["3\n", "3\nheld\n"]
