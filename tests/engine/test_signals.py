import os
import signal
import threading

import pytest
import torch

import treadle

from tests.support import compare
from tests.support.models import noisy
from tests.support.processes import wait_until


@pytest.mark.parametrize(
    ("moment", "number", "step", "validated"),
    [
        ("step", signal.SIGTERM, 6, [4]),
        ("validation", signal.SIGTERM, 8, [4]),
        ("save", signal.SIGTERM, 8, [4, 8]),
        ("step", signal.SIGUSR1, 6, [4]),
        ("step", signal.SIGINT, 6, [4]),
    ],
)
def test_a_signal_to_the_group_saves_once_and_leaves(
    tmp_path, launch, moment, number, step, validated
):
    directory = tmp_path / "run"
    child = launch("signal_own_group.py", directory, moment, int(number))
    assert (child.wait(), child.stdout) == (128 + number, ""), child.stderr
    assert "Traceback" not in child.stderr
    assert compare.saved_steps(directory) == [step]
    assert compare.validated_steps(directory) == validated
    launch("signal_own_group.py", directory, "never", 0).succeeds()
    noisy(tmp_path / "whole")[0].fit(epochs=3)
    compare.assert_same_run(directory, tmp_path / "whole")


def test_a_second_ctrl_c_leaves_at_once_and_the_directory_stays_sound(tmp_path, launch):
    child = launch("hang_in_a_step.py", tmp_path / "run")
    child.wait_for_output("stuck")
    os.kill(child.pid, signal.SIGINT)
    printed = len(child.stdout)
    wait_until(lambda: len(child.stdout) > printed + 30)
    os.kill(child.pid, signal.SIGINT)
    assert child.wait() != 0
    assert "KeyboardInterrupt" in child.stderr and "Make a new Run" in child.stderr
    assert compare.saved_steps(tmp_path / "run") == [2, 4]
    for name in ("run", "whole"):
        noisy(tmp_path / name)[0].fit(epochs=3)
    compare.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_handlers_and_global_settings_are_put_back(tmp_path):
    def settings():
        handlers = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
        deterministic = torch.are_deterministic_algorithms_enabled()
        return handlers, torch.get_num_threads(), deterministic, dict(os.environ)

    threads = torch.get_num_threads()
    run, _ = noisy(tmp_path, exact=True)
    torch.set_num_threads(2)
    try:
        before, inside = settings(), []
        run.on("step")(lambda run: inside.append(settings()[1:3]))
        run.on("step", once=3)(lambda run: 1 / 0)
        run.fit(steps=2)
        assert settings() == before
        with pytest.raises(ZeroDivisionError):
            run.fit(steps=4)
        assert settings() == before and inside == [(1, True)] * 3
    finally:
        torch.set_num_threads(threads)


def test_a_run_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=lambda: noisy(tmp_path / "thread")[0].fit(epochs=2))
    thread.start()
    thread.join()
    noisy(tmp_path / "main")[0].fit(epochs=2)
    compare.assert_same_run(tmp_path / "thread", tmp_path / "main")
    assert len(treadle.history(tmp_path / "thread")) == 10
