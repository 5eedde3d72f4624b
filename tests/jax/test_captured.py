"""Python values that a compiled function reads, and that change while it is in use."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treadle

from tests.jax.problems import bits, one_variable

SLOPE = 1.0


def descending(loss_fn, **options):
    return one_variable(loss_fn, **{"optimizer": optax.sgd(1.0), **options})


@pytest.mark.parametrize("name", ["step", "epoch", "metrics", "epoch_metrics", "totals"])
def test_a_loss_that_reads_the_runs_position_is_refused(name):
    run, learner = descending(lambda params, batch, key: params["w"] * bool(getattr(run, name)))
    with pytest.raises(treadle.UsageError, match=rf"run\.{name} was read.*state="):
        run.train(1)
    assert (run.step, learner.params["w"]) == (0, 0)


def test_a_schedule_that_reads_the_runs_position_is_refused():
    run = None
    run, _ = one_variable(optimizer=optax.sgd(lambda count: 0.1 / (1 + run.epoch if run else 1)))
    with pytest.raises(treadle.UsageError, match=r"run\.epoch was read"):
        run.train(1)


def test_without_compiling_a_loss_sees_the_step_and_fresh_random_numbers():
    def loss_fn(params, batch, key):
        return treadle.Loss(-params["w"] * run.step, metrics={"drawn": np.random.rand()})

    run, learner = descending(loss_fn)
    with jax.disable_jit():
        rows = run.train(3).per_step
    assert learner.params["w"] == 0 + 1 + 2
    assert len({row["train/drawn"] for row in rows}) == 3


def in_a_closure():
    slope = 1.0

    def change(value):
        nonlocal slope
        slope = value

    return lambda params, batch, key: -slope * params["w"], change


def sloped(w):
    return -SLOPE * w


def in_a_global_of_a_jitted_helper():
    def change(value):
        globals()["SLOPE"] = value

    change(1.0)
    return lambda params, batch, key: jax.jit(sloped)(params["w"]), change


def in_an_attribute():
    class Task:
        options = types.SimpleNamespace(slope=jnp.ones(()))

        @property
        def slope(self):
            return self.options.slope

        def loss(self, params, batch, key):
            return -self.slope * params["w"]

    return Task().loss, lambda value: setattr(Task.options, "slope", jnp.float32(value))


def in_an_array_in_a_dict():
    def loss_fn(params, batch, key, options):
        return -options["slopes"].sum() * params["w"]

    options = {"slopes": np.ones(1, np.float32)}
    return functools.partial(loss_fn, options=options), options["slopes"].fill


@pytest.mark.parametrize(
    "make", [in_a_closure, in_a_global_of_a_jitted_helper, in_an_attribute, in_an_array_in_a_dict]
)
def test_a_value_that_a_handler_changes_counts_from_the_next_step(make):
    loss_fn, change = make()
    run, learner = descending(loss_fn)
    run.validate()
    run.on("step", once=2)(lambda run: change(10.0))
    run.train(4)
    assert learner.params["w"] == 22
    assert run.validate().metrics["valid/loss"] == -220


def test_a_loss_sees_the_present_parameters_of_another_runs_learner():
    other, teacher = descending(lambda params, batch, key: -params["w"])
    run, student = descending(lambda params, batch, key: -teacher.params["w"] * params["w"])
    for _ in range(2):
        other.train(1)
        run.train(2)
    assert student.params["w"] == 1 + 1 + 2 + 2


def test_a_tracked_rate_that_a_handler_lowers_resumes_as_an_unbroken_run_goes_on(tmp_path):
    class Options(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    for steps in (3, 5):
        options = Options(rate=1.0)
        run, learner = one_variable(
            lambda params, batch, key: -params["w"],
            optimizer=optax.sgd(lambda count, options=options: options["rate"]),
            directory=tmp_path,
        )
        run.track("options", options)
        run.on("step", every=2)(lambda run, own=options: own.update(rate=own["rate"] / 2))
        run.fit(steps=steps, validate=None)
    assert learner.params["w"] == 1 + 1 + 0.5 + 0.5 + 0.25


def test_values_that_the_loss_does_not_read_or_changes_itself_compile_nothing():
    options, traces = {"slope": 1.0, "seen": 0}, 0
    notes = types.SimpleNamespace(scale=1.0, last=None)

    def loss_fn(params, batch, key):
        nonlocal traces
        traces += 1
        return options["slope"] * notes.scale * params["w"]

    run, _ = descending(loss_fn)

    @run.on("step")
    def keep_count(run):
        options.update(slope=run.step / run.step, seen=run.step)
        notes.last = run.step

    run.fit(steps=4, validate=treadle.every(steps=1))
    assert traces == 2


def test_what_a_callback_changes_compiles_nothing():
    seen, traces = [], []

    def loss_fn(params, batch, key):
        traces.append(1)
        jax.debug.callback(lambda w: seen.append(w), params["w"])
        return params["w"]

    run, _ = descending(loss_fn)
    for _ in range(3):
        run.train(1)
    assert (len(seen), len(traces)) == (3, 1)


def test_a_value_that_keeps_changing_is_named_as_slow(monkeypatch):
    monkeypatch.setattr("treadle.jax.recompiling._MANY_CHANGES", 2)
    loss_fn, change = in_a_closure()
    run, learner = descending(loss_fn)
    run.on("step")(lambda run: change(run.step + 1.0))
    with pytest.warns(treadle.TreadleWarning, match=r"\[recompiling\].* reads slope"):
        run.train(3)
    assert learner.params["w"] == 1 + 2 + 3


@pytest.mark.parametrize("own", [False, True])
def test_a_number_drawn_while_compiling_does_not_depend_on_where_a_launch_begins(tmp_path, own):
    def launch(directory, steps):
        generator = np.random.default_rng(0) if own else np.random
        run, learner = descending(
            lambda params, batch, key: generator.random() * batch.sum() * params["w"],
            train=treadle.Batches(np.ones(3, np.float32), 2),
            directory=directory,
        )
        run.fit(steps=steps, validate=None)
        return bits(learner.params)

    # The second launch begins with the short batch.
    launch(tmp_path, 1)
    assert launch(tmp_path, 4) == launch(None, 4)
