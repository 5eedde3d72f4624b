"""What every learner must do. Each case takes an adapter and an empty folder.

They run outside pytest, which rewrites no assertion here, so NumPy's helpers show the values.
"""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import PIL.Image
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file

import treadle
from treadle.core import frameworks, trees

from tests.conformance import reference
from tests.conformance.contract import Problem
from tests.conformance.reference import flat, network, points
from tests.support.stepping import go_back, make_steps

CASES = {}

ONES = (np.ones((64, 1), np.float32),) * 2
ONE_WEIGHT = Problem([(np.zeros((1, 1), np.float32), None)], rate=0.001)
SMALL = Problem(network(3, 5, 2))


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def start(adapter, problem, train, valid=None, **options):
    built = adapter.build(problem)
    return treadle.Run(built.learner, train, valid, sinks=[], **options), built


def without(prefixes, rows):
    return [{k: v for k, v in row.items() if not k.startswith(prefixes)} for row in rows]


def as_text(rows):
    """So that NaN equals NaN."""
    return [json.dumps(row, sort_keys=True) for row in rows]


def newest(directory):
    return max(directory.glob("checkpoints/step-*"))


def assert_close_layers(found, expected, tolerance):
    for one, other in zip(flat(found), flat(expected), strict=True):
        assert_allclose(one, other, rtol=0, atol=tolerance)


@case
def one_variable_follows_its_formula(adapter, folder):
    data = treadle.Batches(ONES, 4)
    run, built = start(adapter, ONE_WEIGHT, data, data, directory=folder)
    run.train(100)
    assert_allclose(built.layers()[0][0], 1 - 0.998**100, rtol=0, atol=1e-6)
    losses = [row["train/loss"] for row in treadle.history(folder)]
    assert_allclose(losses, 0.998 ** (2 * np.arange(100)), rtol=0, atol=1e-6)
    assert_allclose(run.validate().metrics["valid/loss"], 0.998**200, rtol=0, atol=1e-6)


@case
def an_export_holds_the_weights_of_the_checkpoint(adapter, folder):
    run, _ = start(adapter, ONE_WEIGHT, treadle.Batches(ONES, 4), directory=folder / "run")
    run.train(2)
    run.export(folder / "out.safetensors")
    stored = load_file(run.checkpoint().path / "model.safetensors")
    assert_equal(load_file(folder / "out.safetensors"), stored)


@case
def xor_reaches_zero_error(adapter, folder):
    x, y = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), np.float32([[0], [1], [1], [0]])
    data = treadle.Batches((x, y), 4)
    run, built = start(adapter, Problem(network(2, 8, 1), "adam", 0.05), data, data)
    loss = run.fit(steps=150, validate=treadle.every(steps=150)).metrics["valid/loss"]
    assert loss < 1e-3, loss
    assert_array_equal(reference.activations(built.layers(), x)[-1].round(), y)


@case
def fifty_steps_of_sgd_have_the_losses_of_a_numpy_loop(adapter, folder):
    # Half of the 1e-5 by which any two learners may differ.
    x, y = points(40)
    run, built = start(adapter, SMALL, treadle.Batches((x, y), 8))
    layers = SMALL.layers
    for step, row in enumerate(run.train(50).per_step, 1):
        (rows,) = run.samples(step)
        loss, gradient = reference.loss_and_gradient(layers, x[rows], y[rows])
        assert_allclose(row["train/loss"], loss, rtol=0, atol=5e-6, err_msg=f"step {step}")
        layers = reference.descended(layers, gradient, SMALL.rate)
    assert_equal(run.step, 50)
    assert_close_layers(built.layers(), layers, 5e-6)


def index_weighted(labels, first=0):
    return sum(index * float(np.asarray(y).sum()) for index, y in enumerate(labels, first))


class IndexWeighted(treadle.Metric):
    def __init__(self, *labels):
        self.labels = list(labels)

    def merge(self, other):
        return IndexWeighted(*self.labels, *other.labels)

    def compute(self):
        return index_weighted(self.labels)


@case
def reducers_see_batches_in_order(adapter, folder):
    def report(y):
        return {
            # A traced function cannot read run.step, so the batches are counted back from it.
            "by_step": treadle.Reduce(y, lambda v: index_weighted(v, run.step - len(v))),
            "function": treadle.Reduce(y, index_weighted),
            "class": IndexWeighted(y),
            "labels": treadle.Collect(y),
        }

    data = treadle.Batches(ONES, 4)
    run, _ = start(adapter, replace(ONE_WEIGHT, report=report), data, data)
    replies = [run.train(10).metrics for _ in range(3)]
    assert_equal([each["train/by_step"] for each in replies], [180, 580, 980])
    assert_equal([each["train/class"] for each in replies], [180, 180, 180])
    checked = run.validate().metrics
    assert_equal([checked["valid/function"], checked["valid/class"]], [480, 480])
    labels = np.arange(12, dtype=np.float32)[:, None]
    tested = run.evaluate(treadle.Batches((labels, labels), 4))
    assert_array_equal(tested["test/labels"], labels)
    assert_equal(tested["test/class"], 0 * 6 + 1 * 22 + 2 * 38)


@case
def images_and_texts_are_stored_from_every_micro_batch(adapter, folder):
    def report(y):
        return {"seen": [treadle.Image(y), treadle.Text("targets")]}

    shades = np.arange(8, dtype=np.float32)[:, None]
    data = treadle.Batches((shades, shades / 255), 4, micro_batch_size=2, shuffle=False)
    run, _ = start(adapter, replace(ONE_WEIGHT, report=report), data, data, directory=folder)
    run.train(2)
    run.validate()
    rows = treadle.history(folder)
    for files in (rows[0]["train/seen"] + rows[1]["train/seen"], rows[2]["valid/seen"]):
        pictures = [np.asarray(PIL.Image.open(folder / file)) for file in files[::2]]
        assert_array_equal(pictures, shades.reshape(4, 2, 1))
        assert_equal([(folder / file).read_text() for file in files[1::2]], ["targets"] * 4)


@case
def reducers_count_a_short_last_batch_for_what_it_holds(adapter, folder):
    def report(y):
        return {
            "sum": treadle.Sum(y),
            "mean": treadle.Mean(y),
            "list": treadle.Sum([y, y]),
            "dict": treadle.Sum({"a": y, "b": y}),
            "labels": treadle.Collect(y),
        }

    y = np.arange(10, dtype=np.float32)[:, None]
    train = treadle.Batches((0 * y, y), 4, micro_batch_size=2, shuffle=False)
    run, _ = start(
        adapter, replace(ONE_WEIGHT, report=report), train, treadle.Batches((0 * y, y), 4)
    )
    expected = {"sum": 45, "mean": 4.5, "list": 90, "dict": 90, "samples": 10, "labels": y}
    for kind, reply in (
        ("valid", run.validate()),
        ("valid", run.validate()),
        ("train", run.train(3)),
    ):
        assert_equal({name: reply.metrics[f"{kind}/{name}"] for name in expected}, expected)


@case
def the_loss_counts_a_short_last_batch_for_what_it_holds(adapter, folder):
    x, y = points(10)
    data = treadle.Batches((x, y), 4)
    run, _ = start(adapter, SMALL, data, data)
    expected, _ = reference.loss_and_gradient(SMALL.layers, x, y)
    first, second = (without("time/", [run.validate().metrics])[0] for _ in range(2))
    assert_allclose(first["valid/loss"], expected, rtol=1e-6)
    assert_equal(first["valid/samples"], 10)
    assert_equal(second, first)


def tokens(*lengths):
    mask = np.arange(100) < np.array(lengths)[:, None]
    return *points(len(lengths), 100), mask.astype(np.float32)


@case
def micro_batches_of_1_0_and_100_tokens_give_the_update_of_101(adapter, folder):
    x, y, mask = data = tokens(1, 0, 100, 0, 0, 0)
    batches = treadle.Batches(data, 3, micro_batch_size=1, shuffle=False)
    run, built = start(adapter, replace(SMALL, masked=True), batches, batches)
    loss, gradient = reference.loss_and_gradient(SMALL.layers, x[mask == 1], y[mask == 1])
    assert_allclose(run.validate().metrics["valid/loss"], loss, rtol=1e-5)
    assert_allclose(run.train(1).metrics["train/loss"], loss, rtol=1e-5)
    after = built.layers()
    assert_close_layers(after, reference.descended(SMALL.layers, gradient, SMALL.rate), 1e-6)
    # The second step has no token at all.
    assert_equal(run.train(1).metrics["train/skipped"], 1)
    assert_close_layers(built.layers(), after, 0)


@case
def a_skipped_step_is_as_if_its_batch_were_not_there(adapter, folder):
    x, y = points(12)
    x[5] = np.nan
    watched = replace(SMALL, optimizer="adam", diagnostics=everything(adapter))
    outcomes = []
    for rows in (np.arange(12), np.r_[0:4, 8:12]):
        data = treadle.Batches((x[rows], y[rows]), 4, micro_batch_size=2, shuffle=False)
        run, built = start(adapter, watched, data)
        outcomes.append((run.train(len(data)), built.layers()))
    (skipping, layers), (clean, expected) = outcomes
    first, skipped, last = without("time/", skipping.per_step)
    assert_equal([row["train/skipped"] for row in (first, skipped, last)], [0, 1, 0])
    assert_equal([name for name in skipped if name.startswith("diagnostics/")], [])
    assert_equal([first, last], without("time/", clean.per_step))
    assert_equal(skipping.metrics["train/loss"], clean.metrics["train/loss"])
    assert_close_layers(layers, expected, 0)


@case
def a_skipped_step_changes_no_buffer(adapter, folder):
    x, y = points(8)
    y[5] = np.inf
    data = treadle.Batches((x, y), 4, shuffle=False)
    run, _ = start(adapter, replace(SMALL, noisy=True), data, directory=folder)
    saved = []
    for skipped in (0, 1):
        assert_equal(run.train(1).metrics["train/skipped"], skipped)
        saved.append((run.checkpoint().path / "model.safetensors").read_bytes())
    assert saved[0] == saved[1], "The skipped step changed the model."


@case
def buffers_go_on_from_one_micro_batch_to_the_next(adapter, folder):
    saved = []
    for size in (12, 4):
        data = treadle.Batches(points(12), size, micro_batch_size=4, shuffle=False)
        problem = replace(SMALL, noisy=True, rate=0.0)
        run, _ = start(adapter, problem, data, directory=folder / str(size))
        run.train(len(data))
        saved.append(load_file(run.checkpoint().path / "model.safetensors"))
    for name, values in saved[1].items():
        assert_allclose(saved[0][name], values, rtol=0, atol=1e-6, err_msg=name)


def everything(adapter, **options):
    return treadle.Diagnostics(ema=0.5, optimizer_fields=[adapter.SECOND_MOMENT], **options)


def noisy(adapter, directory, diagnostics):
    """Three steps an epoch, the last one short, with dropout, buffers and moments."""
    problem = replace(SMALL, optimizer="adam", rate=0.01, noisy=True, diagnostics=diagnostics)
    train = treadle.Batches(points(20), 8, micro_batch_size=4)
    valid = treadle.Batches(points(8, seed=2), 4)
    return start(adapter, problem, train, valid, directory=directory)[0]


def fit_in_stages(adapter, directory, *, kill_at=None):
    run = noisy(adapter, directory, everything(adapter, every=2))
    if kill_at is not None:
        run.on("step", once=kill_at)(lambda run: os.kill(os.getpid(), signal.SIGKILL))
    begun = run.step
    run.fit(steps=14, checkpoint=treadle.every(steps=4))
    return begun


def be_killed(adapter, folder):
    """What another process does before the next case."""
    fit_in_stages(adapter, folder / "killed", kill_at=11)


@case
def a_killed_run_resumes_to_the_same_bits(adapter, folder):
    killed, whole = folder / "killed", folder / "whole"
    begun = fit_in_stages(adapter, killed)
    # The checkpoint of step 8 may still have been on its way to the disk.
    assert begun in (4, 8), begun
    fit_in_stages(adapter, whole)
    assert_equal(*(as_text(without("time/", treadle.history(each))) for each in (killed, whole)))
    for file in newest(whole).glob("*.safetensors"):
        assert file.read_bytes() == (newest(killed) / file.name).read_bytes(), file.name


@case
def going_back_to_step_0_gives_the_bits_of_the_first_time(adapter, folder):
    problem = replace(ONE_WEIGHT, optimizer="adam", diagnostics=treadle.Diagnostics(ema=0.5))
    run, built = start(adapter, problem, treadle.Batches(ONES, 4), directory=folder)
    learner, path = built.learner, run.checkpoint().path

    def outcome():
        make_steps(learner, ONES, [1, 2])
        state = learner.snapshot()
        found = trees.leaves([state.weights, state.rest])
        return [frameworks.to_numpy(v).tobytes() if frameworks.is_array(v) else v for v in found]

    with learner.working():
        expected = outcome()
        make_steps(learner, (ONES[0], -ONES[1]), [3, 4])
        go_back(learner, path)
        assert_equal(outcome(), expected)


@case
def a_scale_multiplies_the_rate_and_a_skipped_step_changes_nothing(adapter, folder):
    run, built = start(adapter, ONE_WEIGHT, treadle.Batches(ONES, 4), directory=folder)
    learner, path = built.learner, run.checkpoint().path
    learner.set_lr_scale(50.0)
    go_back(learner, path)
    row = run.train(1).per_step[0]
    assert_allclose(row.get("train/lr", 0.05), 0.05, rtol=1e-6)
    learner.set_lr_scale(100.0)
    make_steps(learner, [each[:4] for each in ONES], [2, 3], skipped=[2])
    assert_allclose(built.layers()[0][0], 1 - 0.9 * 0.8, rtol=0, atol=1e-6)


@case
def watching_changes_nothing(adapter, folder):
    plain, watched = folder / "plain", folder / "watched"
    noisy(adapter, plain, None).fit(steps=12, validate=None)
    # Diagnostics come on in one launch and go off in another.
    often = {"validate": treadle.every(steps=1), "checkpoint": treadle.every(steps=2)}
    for steps, diagnostics in ((2, None), (9, everything(adapter, every=2)), (12, None)):
        run = noisy(adapter, watched, diagnostics)
        run.on("step")(lambda run: run.metrics["train/loss"])
        run.fit(steps=steps, **often)
    rows = [[r for r in treadle.history(each) if "train/loss" in r] for each in (plain, watched)]
    assert_equal([row["step"] for row in rows[1] if "diagnostics/grad_norm" in row], [4, 6, 8])
    assert_equal(*(as_text(without(("time/", "diagnostics/"), each)) for each in rows))
    models = [(newest(each) / "model.safetensors").read_bytes() for each in (plain, watched)]
    assert models[0] == models[1], "Watching changed the model."


@case
def diagnostics_have_the_values_of_a_numpy_loop(adapter, folder):
    x, y = points(8)
    y += 2  # So that the gradient stands well above its noise.
    diagnostics = treadle.Diagnostics(every=2, ema=0.5, noise_ema=0.75)
    data = treadle.Batches((x, y), 8, micro_batch_size=3)
    problem = replace(SMALL, rate=0.05, diagnostics=diagnostics)
    run, built = start(adapter, problem, data, directory=folder)
    run.train(4)
    names = flat(built.names)
    with safe_open(run.checkpoint().path / "model.safetensors", "numpy") as file:
        assert set(names) <= set(file.keys()), (names, file.keys())
    expected = expected_diagnostics(problem, names, x, y, [run.samples(n) for n in (1, 2, 3, 4)])
    for row, values in zip(treadle.history(folder), expected, strict=True):
        found = {k.partition("/")[2]: v for k, v in row.items() if k.startswith("diagnostics/")}
        assert_equal(sorted(found), sorted(values) if row["step"] % 2 == 0 else [])
        for name, value in found.items():
            assert_allclose(value, values[name], rtol=1e-4, err_msg=f"{name}, step {row['step']}")


def expected_diagnostics(problem, names, x, y, steps):
    layers, rate, decay = problem.layers, problem.rate, problem.diagnostics.noise_ema
    means, squares = dict.fromkeys(names, 0), dict.fromkeys(names, 0)
    variance = signal = 0
    for parts in steps:
        rows = np.concatenate(parts)
        _, gradient = reference.loss_and_gradient(layers, x[rows], y[rows])
        whole = reference.squared_norm(gradient)
        values = {"grad_norm": whole**0.5, "update_norm": rate * whole**0.5}
        for name, weight, g in zip(names, flat(layers), flat(gradient), strict=True):
            means[name], squares[name] = (means[name] + g) / 2, (squares[name] + g**2) / 2
            spread = np.sum(squares[name] - means[name] ** 2)
            values[f"param_norm/{name}"] = np.linalg.norm(weight)
            values[f"grad_norm/{name}"] = np.linalg.norm(g)
            values[f"update_norm/{name}"] = rate * np.linalg.norm(g)
            values[f"grad_var/{name}"] = spread
            values[f"update_var/{name}"] = rate**2 * spread
            values[f"update_ratio/{name}"] = rate**2 * spread / np.linalg.norm(weight)
        # As in an analysis of variance: from how far each micro-batch lies from their mean.
        between = 0
        for part in parts:
            own = reference.loss_and_gradient(layers, x[part], y[part])[1]
            between += len(part) * reference.squared_norm(reference.descended(own, gradient, 1))
        between /= len(parts) - 1
        variance = decay * variance + (1 - decay) * between
        signal = decay * signal + (1 - decay) * (whole - between / len(rows))
        yield values | {"noise_scale": variance / signal}
        layers = reference.descended(layers, gradient, rate)


@case
def diagnostics_sum_an_optimizers_field_and_leave_out_what_is_off(adapter, folder):
    x, y = points(8)
    field = adapter.SECOND_MOMENT
    off = {"param_norm": False, "grad_norm": False, "update_norm": False}
    diagnostics = treadle.Diagnostics(optimizer_fields=[field], **off)
    problem = replace(SMALL, optimizer="adam", diagnostics=diagnostics)
    run, _ = start(adapter, problem, treadle.Batches((x, y), 8))
    row = run.train(1).per_step[0]
    gradient = reference.loss_and_gradient(SMALL.layers, x, y)[1]
    moment = (1 - 0.999) * np.concatenate([g.ravel() for g in flat(gradient)]) ** 2
    names = [f"diagnostics/optimizer_sum/{field}", f"diagnostics/optimizer_sumsq/{field}"]
    assert_equal([name for name in row if name.startswith("diagnostics/")], names)
    assert_allclose([row[name] for name in names], [moment.sum(), moment @ moment], rtol=1e-4)
