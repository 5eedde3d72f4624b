"""Cross-validation with workers, under a launcher, and killed."""

import json
import runpy
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

import treadle

from tests.support.processes import wait_until

# With no framework, workers start in a moment. `hold` keeps folds 1 and 2 from finishing.
WALK = """
import os, sys, time, numpy as np, treadle
jobs, directory, hold = int(sys.argv[1]), sys.argv[2], sys.argv[3:]

class Walk:
    at = 0.0
    def state_dict(self): return {"at": self.at}
    def load_state_dict(self, state): self.at = state["at"]

def train_fold(fold):
    walk = Walk()
    def step(batch):
        walk.at += float(batch.sum() * np.random.rand())
        return {}
    data = treadle.Batches(fold.train, 2)
    run = treadle.Run(step, data, directory=fold.directory, seed=fold.seed, sinks=[])
    run.track("walk", walk)
    if hold and fold.index:
        run.train(7)
        run.checkpoint()
        run.on("step", once=8)(lambda run: open(f"held-{fold.index}-{os.getpid()}", "w").close())
        run.on("step")(lambda run: time.sleep(0.5))
    run.fit(steps=200)
    return {"guess": fold.test * walk.at, "restarts": run.restarts}

splits = [(np.delete(np.arange(9), np.s_[i::3]), np.arange(i, 9, 3)) for i in range(3)]
result = treadle.cross_validate(train_fold, splits, directory=directory, jobs=jobs)
print(result)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a script in a fresh interpreter, where no framework has been imported."""
    children = []

    def start(script, *arguments):
        (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
        command = [sys.executable, path, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.mark.parametrize(
    ("jobs", "number"), [(1, signal.SIGKILL), (2, signal.SIGKILL), (2, signal.SIGTERM)]
)
def test_killed_it_ends_with_the_same_predictions(start, tmp_path, monkeypatch, jobs, number):
    child = start(WALK, jobs, "killed", "hold")
    wait_until(lambda: len([*tmp_path.glob("held-*")]) == jobs or child.poll() is not None)
    child.send_signal(number)
    # The pipes close only when the workers are gone too, and left alone they would go on for long.
    assert child.communicate(timeout=60)[0] == ""
    assert child.returncode == (-number if number == signal.SIGKILL else 128 + number)
    if number != signal.SIGKILL:
        saved = json.loads((tmp_path / "killed/fold-01/run.json").read_text())
        assert saved["status"] == "paused" and saved["step"] >= 8

    def finish(name):
        monkeypatch.setattr(sys, "argv", ["walk", "1", str(tmp_path / name)])
        return runpy.run_path(tmp_path / "script.py")["result"]

    whole, resumed = finish("whole"), finish("killed")
    assert resumed.predictions["guess"].tolist() == whole.predictions["guess"].tolist()
    assert [fold["restarts"] for fold in resumed.folds] == [0, 1, jobs - 1]


def test_a_workers_error_or_death_is_raised_and_ends_the_other_folds(start):
    script = """
    import json, os, time, treadle
    class Mine(Exception): pass
    def fail(): raise Mine("no good")
    seen = []
    for name, act in (("error", fail), ("death", lambda: os._exit(3))):
        train_fold = lambda fold: act() if fold.index else time.sleep(600)
        try:
            treadle.cross_validate(train_fold, [([0], [1]), ([1], [0])], directory=name, jobs=2)
        except (Mine, treadle.StepError) as error:
            seen.append(" ".join([str(error), *getattr(error, "__notes__", ())]))
    print(json.dumps(seen))
    """
    out, err = start(script).communicate(timeout=240)
    assert out, err
    error, death = json.loads(out)
    assert error.startswith("no good It was raised in fold 1") and "in fail" in error
    assert "fold 1 died with status 3" in death


def test_jobs_change_no_bit_of_pytorch_whose_threads_have_started(launch):
    script = """
    import torch, treadle
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    x = torch.randn(300_000)
    x.sum()

    def make(scale):
        def train_fold(fold):
            settings = torch.get_num_threads(), torch.get_float32_matmul_precision()
            return {"sum": (scale * x * torch.rand(len(x))).sum(), "settings": settings}
        return train_fold

    splits = [([0], [1]), ([1], [0])]
    one, two = (treadle.cross_validate(make(3), splits, directory=str(j), jobs=j) for j in (1, 2))
    assert one.folds == two.folds and one.std["sum"] > 0
    """
    launch(script, env={"OMP_WAIT_POLICY": "PASSIVE"}).succeeds()


def test_what_cannot_reach_a_worker_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(treadle.UsageError, match="_thread.lock.*inside train_fold"):
        treadle.cross_validate(lambda fold: {"a": lock}, [([0], [1])], directory=tmp_path, jobs=2)


def test_a_launchers_processes_train_each_fold_together(launch):
    script = """
    import os, pytest, torch, treadle, treadle.torch
    x = torch.arange(6.0)[:, None]

    def train_fold(fold):
        model = torch.nn.Linear(1, 1)
        loss_fn = lambda m, b: treadle.Loss(m(b).mean(), metrics={"x": treadle.Collect(b[:, 0])})
        learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
        run = treadle.Run(learner, treadle.Batches(x[fold.train], 2), directory=fold.directory)
        run.fit(steps=2)
        return run.evaluate(treadle.Batches(x[fold.test], 2))

    splits = [([0, 2, 4], [5, 3, 1]), ([1, 3, 5], [0, 2, 4])]
    with pytest.raises(treadle.UsageError, match="under a launcher"):
        treadle.cross_validate(train_fold, splits, directory="cv", jobs=2)
    with pytest.raises(treadle.UsageError, match="different splits"):
        treadle.cross_validate(train_fold, splits[int(os.environ["RANK"]):], directory="cv")
    for fn in (train_fold, lambda fold: 1 / 0):
        result = treadle.cross_validate(fn, splits, directory="cv", allow_changes=True)
        print(result.predictions["test/x"])
    with pytest.raises(treadle.UsageError, match="another experiment"):
        treadle.cross_validate(train_fold, splits, directory="cv")
    """
    assert launch.job(2, script) == ["[0. 1. 2. 3. 4. 5.]\n" * 2] * 2
