import os
import signal
import threading

import pytest
import torch

import treadle

from tests.support import compare
from tests.support.models import noisy
from tests.support.processes import wait_until

SCRIPT = """
    import os, sys, time, torch, treadle
    from tests.support.models import Augmented, classify, noisy

    directory, moment, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
    sent = []

    def strike(now):
        if now == moment and run.step == (5 if now == "step" else 8) and not sent:
            sent.append(True)
            os.killpg(0, number)

    def loss_fn(model, batch):
        strike("step" if model.training else "validation")
        return classify(model, batch)

    class Saved:
        def state_dict(self):
            strike("save")
            return {}

        def load_state_dict(self, state):
            pass

    run, _ = noisy(
        directory,
        loss_fn=loss_fn,
        train=treadle.Batches(Augmented(), 6, workers=2),
        valid=treadle.Batches(Augmented(11, seed=1), 4, workers=1),
    )
    run.track("saved", Saved())
    try:
        run.fit(epochs=3, checkpoint=treadle.every(epochs=2))
    except KeyboardInterrupt:
        sys.exit(130)
    print("finished")
"""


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
    child = launch(SCRIPT, directory, moment, int(number))
    assert (child.wait(), child.stdout) == (128 + number, ""), child.stderr
    assert "Traceback" not in child.stderr
    assert compare.saved_steps(directory) == [step]
    assert compare.validated_steps(directory) == validated
    launch(SCRIPT, directory, "never", 0).succeeds()
    noisy(tmp_path / "whole")[0].fit(epochs=3)
    compare.assert_same_run(directory, tmp_path / "whole")


def test_a_second_ctrl_c_leaves_at_once_and_the_directory_stays_sound(tmp_path, launch):
    script = """
        import sys, time, treadle
        from tests.support.models import classify, noisy

        def loss_fn(model, batch):
            while run.step == 5:
                print("stuck")
                time.sleep(0.01)
            return classify(model, batch)

        run, _ = noisy(sys.argv[1], loss_fn=loss_fn)
        run.on("checkpoint")(lambda run: None)
        try:
            run.fit(epochs=3, checkpoint=treadle.every(steps=2))
        finally:
            run.checkpoint()
    """
    child = launch(script, tmp_path / "run")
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
