import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treadle
import treadle.jax
from treadle.core.seeds import Seeds

from tests.jax.problems import bits, network, noisy, one_variable, plain_loss, points


def in_order(values, batch_size=1, **options):
    return treadle.Batches(np.float32(values), batch_size, shuffle=False, **options)


def linear(params, batch, key):
    """Its gradient is the batch's mean."""
    return params["w"] * batch.mean()


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (optax.sgd(0.1, momentum=0.9), np.float32),
        (optax.adamw(optax.cosine_decay_schedule(0.01, 20)), np.float32),
        (optax.adam(0.01), jnp.bfloat16),
    ],
    ids=["momentum", "adamw", "bfloat16"],
)
def test_one_micro_batch_gives_the_bits_of_a_hand_written_loop(optimizer, dtype, optimized):
    x, y = points(64)
    params = jax.tree.map(jnp.asarray, network(width=32, dtype=dtype))
    learner = treadle.jax.Learner(params, optimizer, plain_loss)
    run = treadle.Run(learner, treadle.Batches((x, y), 16), sinks=[])
    run.train(20)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(plain_loss)(params, batch, None), state, params)
        return optax.apply_updates(params, updates), state

    # This also shows that the arrays that the learner was given are still usable.
    state = optimizer.init(params)
    for number in range(1, 21):
        (rows,) = run.samples(number)
        params, state = step(params, state, (x[rows], y[rows]))
    assert bits(learner.params) == bits(params)


def test_a_step_reuses_the_memory_of_the_last_but_not_of_what_was_read():
    run, learner = one_variable()
    run.train(1)
    read, (carried,) = learner.params, learner._state.current.params
    run.train(1)
    assert carried.is_deleted()
    assert read["w"] == pytest.approx(0.002)


def test_keys_are_folded_from_the_seed_and_the_position():
    def loss_fn(params, batch, key):
        return treadle.Loss(params["w"], metrics={"key": treadle.Collect(jax.random.key_data(key))})

    run, _ = one_variable(loss_fn, train=in_order(range(4), 2, micro_batch_size=1), seed=7)
    words = np.uint32(divmod(Seeds(7).key("forward"), 2**32))
    expected = [jax.random.fold_in(words, position) for position in range(4)]
    assert run.train(2).metrics["train/key"].tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize(
    ("exact", "seen", "last"),
    [(False, [100, 100, 102, 105, 109, 114], 120), (True, [100] * 3 + [102] * 3, 106)],
)
def test_the_state_goes_through_the_micro_batches_and_with_exact_one_counts(exact, seen, last):
    def loss_fn(params, state, batch, key):
        seen = {"seen": treadle.Collect(state)}
        # It is NaN for the first micro-batch, which has no weight.
        return treadle.Loss(params["w"], batch[0], seen), state + batch[0] ** 2 / batch[0]

    data = in_order([0, 2, 3, 4, 5, 6], 3, micro_batch_size=1)
    options = {"learner": {"state": 100.0}, "train": data, "valid": data, "exact": exact}
    run, learner = one_variable(loss_fn, **options)
    assert run.train(2).metrics["train/seen"].tolist() == seen
    run.validate()
    assert learner.state == last


def test_a_skipped_step_leaves_the_state_as_it_was_before_its_first_micro_batch():
    def loss_fn(params, state, batch, key):
        return linear(params, batch, key), state + 1

    data = in_order([1, 1, 1, np.nan, 1, 1], 2, micro_batch_size=1)
    run, learner = one_variable(loss_fn, learner={"state": 0}, train=data)
    assert [(run.train(1).step, learner.state) for _ in range(3)] == [(1, 2), (2, 2), (3, 4)]


def test_accumulating_keeps_64_bits_and_a_state_that_is_only_passed_through():
    def loss_fn(params, state, batch, key):
        return params * batch.mean(), state

    with jax.enable_x64(True):
        learner = treadle.jax.Learner(0.0, optax.sgd(1.0), loss_fn, state=5.0)
        data = treadle.Batches(np.arange(7) / 7, 7, micro_batch_size=3)
        treadle.Run(learner, data, sinks=[]).train(2)
        assert float(learner.params) == pytest.approx(-6 / 7, rel=1e-14)
        assert learner.state == 5


def test_many_small_gradients_in_16_bits_are_added_in_32():
    # In bfloat16, a sum of ones stops at 256.
    learner = treadle.jax.Learner({"w": jnp.zeros((), jnp.bfloat16)}, optax.sgd(1.0), linear)
    treadle.Run(learner, in_order([1] * 512, 512, micro_batch_size=1), sinks=[]).train(1)
    assert learner.params["w"] == -1


def test_clipping_reports_the_norm_before_it():
    run, learner = one_variable(
        linear, optimizer=optax.sgd(1.0), learner={"clip_norm": 2}, train=in_order([8, 1])
    )
    reply = run.train(2)
    assert [row["train/grad_norm"] for row in reply.per_step] == [8, 1]
    assert [row["train/clipped"] for row in reply.per_step] == [100, 0]
    assert learner.params["w"] == pytest.approx(-3)


def test_a_gradient_whose_square_overflows_is_clipped_and_not_skipped():
    run, learner = one_variable(
        linear, optimizer=optax.sgd(1.0), learner={"clip_norm": 2}, train=in_order([1e30])
    )
    assert run.train(1).metrics["train/grad_norm"] == pytest.approx(1e30)
    assert learner.params["w"] == pytest.approx(-2)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_skipped_step_moves_neither_the_schedule_nor_the_average(accelerated):
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda count: 1.0 + count)
    data = in_order([1, np.nan, 1])
    run, learner = one_variable(
        linear, optimizer=optimizer, learner={"ema": 0.75}, train=data, valid=in_order([1])
    )
    learner._state.placement.accelerated = accelerated  # There, the step has no branch.
    rows = run.train(3).per_step
    assert [(row["train/skipped"], row["train/lr"]) for row in rows] == [(0, 1), (1, 2), (0, 2)]
    assert learner.learning_rate() == 3
    # The weight goes 0, -1, -3, and the average a quarter of the way each time.
    assert run.validate().metrics["valid/loss"] == 0.75 * -0.25 + 0.25 * -3
    assert learner.params["w"] == -3


def test_a_failure_that_is_not_listed_names_its_step_and_changes_nothing():
    run, learner = one_variable(linear, learner={"skip": ()}, train=in_order([1, np.inf]))
    with pytest.raises(treadle.StepError, match=r"Step 2 failed on the samples \[1\].*not finite"):
        run.train(2)
    assert (run.step, learner.params["w"]) == (1, pytest.approx(-0.001))


def test_many_skips_in_a_row_are_an_error():
    run, _ = one_variable(linear, train=in_order([np.nan]))
    with pytest.raises(treadle.StepError, match="in a row were skipped"):
        run.train(30)


def test_an_optimizer_that_wants_the_loss_gets_it():
    # Polyak's step is loss / |gradient|², which is 1 / 4 here.
    run, learner = one_variable(optimizer=optax.polyak_sgd())
    run.train(1)
    assert learner.params["w"] == pytest.approx(0.5)


def test_alternating_learners_see_each_others_latest_parameters():
    def pull(params, batch, key):
        return (params - leader.params) ** 2 / 2

    leader = treadle.jax.Learner(0.0, optax.sgd(1.0), lambda params, batch, key: -params)
    follower = treadle.jax.Learner(0.0, optax.sgd(0.5), pull)
    both = treadle.Alternate({"leader": leader, "follower": follower})
    run = treadle.Run(both, in_order([1]), in_order([1]), sinks=[])
    run.fit(steps=2, best=treadle.minimize("valid/follower/loss"))
    assert (leader.params, follower.params) == (2, 1.25)
    assert run.metrics["valid/follower/loss"] == 0.75**2 / 2


def test_diagnostics_change_no_bit_of_a_step_of_one_micro_batch(optimized):
    diagnostics = treadle.Diagnostics(ema=0.5, optimizer_fields=["nu"])
    outcomes = []
    for options in ({}, {"diagnostics": diagnostics}):
        run, learner = noisy(learner=options, train=treadle.Batches(points(18), 6))
        run.train(12)
        outcomes.append(bits((learner.params, learner.state)))
    assert outcomes[0] == outcomes[1]
    assert run.metrics["diagnostics/grad_norm"] == pytest.approx(run.metrics["train/grad_norm"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"skip": ["out_of_memory"]}, "JAX cannot skip on 'out_of_memory'"),
        ({"ema": 1}, "a decay below 1"),
        ({"params": {"n": 3}}, "n is of type int32, which has no gradient"),
        ({"params": {"w": 0.0, "act": jnp.sin}}, "must be a pytree of arrays"),
        ({"params": {"a.b": 0.0, "a": {"b": 0.0}}}, "2 arrays in params are called 'a.b'"),
        ({"optimizer": optax.sgd}, "must be one of Optax's"),
        ({"optimizer": optax.lbfgs()}, "line search is not supported"),
        ({"loss_fn": lambda params, batch: 0}, r"def loss_fn\(params, batch, key\)"),
        ({"state": 0.0}, r"With state=, .*\(params, state, batch, key\)"),
        ({"eval_fn": {"vaild": linear}}, "Did you mean 'valid'"),
        ({"loss_fn": lambda p, b, k: {"loss": p["w"]}}, "must return the loss"),
        ({"loss_fn": lambda p, b, k: p["w"] * b}, r"not of shape \(2,\)"),
        ({"loss_fn": lambda p, b, k: treadle.Loss(p["w"], -1)}, "0 or more, not -1"),
        ({"loss_fn": lambda p, b, k: treadle.Loss(p["w"], -b[0])}, "0 or more, and was negative"),
        ({"state": 0.0, "loss_fn": lambda p, s, b, k: p["w"]}, r"a pair: \(loss, new_state\)"),
        ({"state": 0.0, "loss_fn": lambda p, s, b, k: (p["w"], b)}, r"float32\[\] to float32\[2\]"),
        ({"state": 0, "loss_fn": lambda p, s, b, k: (p["w"], 0.5)}, r"int32\[\] to float32\[\]"),
        ({"state": {}, "loss_fn": lambda p, s, b, k: (p["w"], {"m": b})}, "keep its structure"),
    ],
)
def test_mistakes_are_named(arguments, message):
    given = {"params": {"w": 0.0}, "optimizer": optax.sgd(0.1), "loss_fn": linear, **arguments}
    data = in_order([1, 2], 2)
    with pytest.raises(treadle.UsageError, match=message):
        treadle.Run(treadle.jax.Learner(**given), data, data, sinks=[]).train(1)


def test_a_micro_batch_that_a_collate_drops_whole_is_passed_over():
    def loss_fn(w, passes, x, key):
        return treadle.Loss(-w * x.mean(), metrics={"x": x.mean()}), passes + 1

    learner = treadle.jax.Learner(jnp.zeros(()), optax.sgd(1.0), loss_fn, state=0)
    data = treadle.Batches(
        [0.0, 3.0, 0.0],
        2,
        micro_batch_size=1,
        shuffle=False,
        collate=lambda rows: np.float32(rows) if any(rows) else None,
    )
    metrics = treadle.Run(learner, data, sinks=[]).train(2).metrics
    assert (learner.params, learner.state) == (3, 1)
    assert (metrics["train/loss"], metrics["train/x"], metrics["train/samples"]) == (0, 3, 1)
