"""`Profile` writes the framework's own trace."""

import json

import pytest
import torch

import treadle

from tests.jax import problems
from tests.support.models import noisy


def traced_updates(folder):
    events = json.loads((folder / "rank-0/trace.json").read_text())["traceEvents"]
    return sum(event["name"].startswith("Optimizer.step") for event in events)


def test_neighbouring_steps_share_a_trace_and_no_bit_changes(tmp_path):
    (first, expected), (run, model) = noisy(), noisy(tmp_path)
    run.add(treadle.Profile([2, 3, 4, 7]))
    first.fit(epochs=2), run.fit(epochs=2)
    found = {folder.name: traced_updates(folder) for folder in (tmp_path / "profile").iterdir()}
    assert found == {"step-2": 3, "step-7": 1}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_an_error_in_a_traced_step_still_leaves_the_trace(tmp_path):
    run, _ = noisy()
    run.add(treadle.Profile(range(1, 9), directory=tmp_path))
    run.on("step", once=2)(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train(5)
    assert traced_updates(tmp_path / "step-1") == 2


def test_jax_is_traced_by_its_own_profiler(tmp_path):
    run = problems.one_variable()[0]
    run.add(treadle.Profile(2, directory=tmp_path))
    run.train(3)
    assert len([*tmp_path.glob("step-2/rank-0/plugins/profile/*/*.xplane.pb")]) == 1


def test_what_could_never_be_traced_is_refused_before_a_step():
    with pytest.raises(treadle.UsageError, match="no step"):
        treadle.Profile([])
    with pytest.raises(treadle.UsageError, match="at least 1"):
        treadle.Profile(range(3))
    run, _ = noisy()
    with pytest.raises(treadle.UsageError, match="no filters"):
        run.add(treadle.Profile(5), every=2)
    run.add(treadle.Profile(5))
    with pytest.raises(treadle.UsageError, match="directory="):
        run.train(9)
    assert run.step == 0


def test_profilers_never_nest_and_a_step_that_is_not_made_has_no_trace(tmp_path):
    run, _ = noisy(tmp_path)
    run.add(treadle.Profile(2)), run.add(treadle.Profile([2, 3, 5]))
    run.on("step", once=4)(treadle.Run.pause)
    run.fit(steps=9)
    found = {folder.name: traced_updates(folder) for folder in (tmp_path / "profile").iterdir()}
    assert found == {"step-2": 1, "step-3": 1}
    with torch.profiler.profile(), pytest.raises(treadle.UsageError, match="own torch.profiler"):
        run.train(1)
