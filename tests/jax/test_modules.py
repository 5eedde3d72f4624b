"""NNX and Equinox modules as a learner's parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import treadle
import treadle.jax

from tests.jax.problems import bits


def launch(model, loss_fn, optimizer=None, *, micro=None, learner=None, **options):
    made = treadle.jax.Learner(model, optimizer or optax.sgd(1.0), loss_fn, **learner or {})
    data = treadle.Batches(np.ones((2, 1), "f"), 2, micro_batch_size=micro)
    return treadle.Run(made, data, data, sinks=[], **options), made


class Node(nnx.Module):
    def __init__(self, **members):
        for name, member in members.items():
            setattr(self, name, member)


def param(value=0.0, kind=nnx.Param):
    return kind(jnp.asarray(np.float32(value)))


def drawing(seed):
    keys = jax.random.split(jax.random.key(seed))
    return Node(w=param(), stacked=nnx.Rngs(keys), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))


def draws(model, x, key):
    masks = model.dropout(jnp.ones(64))
    layers = nnx.scan(lambda rngs: rngs.uniform(), in_axes=0, out_axes=0)(model.stacked)
    drawn = jnp.concatenate([masks, layers])[None]
    return treadle.Loss(model.w * drawn.sum(), metrics={"drawn": treadle.Collect(drawn)})


@pytest.mark.parametrize("exact", [False, True])
def test_a_modules_own_generators_differ_in_each_micro_batch_and_resume(tmp_path, exact):
    run, learner = launch(drawing(0), draws, micro=1, exact=exact, directory=tmp_path)
    first = np.array(run.train(1).metrics["train/drawn"])
    run.checkpoint()
    drawn = np.concatenate([first, run.train(1).metrics["train/drawn"]])
    assert len(np.unique(drawn[:, :64], axis=0)) == 4
    assert len(np.unique(drawn[:, 64:])) == 8
    if exact:
        # The stored keys win over those of a script that did not seed its model.
        run, resumed = launch(drawing(1), draws, micro=1, exact=True, directory=tmp_path)
        run.train(2 - run.step)
        assert bits(resumed.params) == bits(learner.params)
    else:
        other, _ = launch(drawing(1), draws, micro=1)
        assert (other.train(1).metrics["train/drawn"] != first)[:, 64:].all()


def test_variables_go_on_through_micro_batches_and_tied_ones_stay_one():
    class Count(nnx.Variable):
        pass

    def loss_fn(model, x, key):
        model.passes[...] += 1
        model.last = nnx.Intermediate(x)
        return -(model.a + 2 * model.inner.b)

    shared = param()
    model = Node(a=shared, inner=Node(b=shared), passes=Count(jnp.int32(0)))
    run, learner = launch(model, loss_fn, micro=1, learner={"ema": 0.5})
    run.train(1)
    run.validate()
    assert learner.model.a is learner.model.inner.b
    assert (learner.model.a[...], learner.model.passes[...], model.a[...]) == (3, 2, 0)
    with run.averaged_weights():
        assert learner.model.a[...] == 1.5
    assert learner.model.a[...] == 3


def test_an_nnx_optimizer_trains_only_what_it_was_made_for_and_keeps_its_moments():
    model = Node(base=param(1), lora=param(1, nnx.LoRAParam))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0, momentum=0.5), wrt=nnx.LoRAParam)
    optimizer.update(model, nnx.state(model, nnx.LoRAParam))
    run, learner = launch(model, lambda m, x, key: 4 * m.base + 2 * m.lora, optimizer)
    assert run.train(1).metrics["train/grad_norm"] == 2
    assert (learner.model.base[...], learner.model.lora[...]) == (1, -2.5)
    assert list(learner.snapshot().frozen) == ["base"]


def clip(model):
    model.w[...] = jnp.minimum(model.w[...], 1)


def grow(model):
    model.extra = param()


def count(model):
    model.calls += 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (clip, "changes the parameter model.w"),
        (nnx.jit(clip), "changes the parameter model.w"),
        (grow, r"adds model.extra \(Param\)"),
        (count, "changes model.calls in every pass"),
    ],
)
def test_a_change_to_the_model_that_would_be_lost_is_refused(change, message):
    run, _ = launch(Node(w=param(), calls=0), lambda m, x, key: change(m) or m.w[...])
    with pytest.raises(treadle.UsageError, match=message):
        run.train(1)


def test_a_loss_that_draws_from_the_scripts_rngs_is_told_to_use_the_key():
    rngs = nnx.Rngs(0)
    run, _ = launch(Node(w=param()), lambda m, x, key: m.w * rngs.uniform())
    with pytest.raises(Exception, match=r"Draw from nnx.Rngs\(key\)"):
        run.train(1)


def test_parameters_may_pass_through_flaxs_transforms():
    def loss_fn(model, x, key):
        model.rows = len(x)
        layer = nnx.remat(lambda total, layer: total + layer.w)
        total = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(0.0, model.stack)
        return total + nnx.jit(nnx.vmap(lambda layer: layer.w[...]))(model.stack).sum()

    run, learner = launch(Node(stack=Node(w=param([0, 0])), rows=0), loss_fn)
    run.train(1)
    assert learner.model.stack.w[...].tolist() == [-2, -2]


class Block(eqx.Module):
    w: jax.Array
    first: eqx.nn.Dropout
    second: eqx.nn.Dropout


def two_blocks(library, *evaluating):
    """Each has a weight and two dropouts, which are in evaluation mode where a flag says so."""
    if library == "nnx":
        a, b, c, d = (nnx.Dropout(0.5, deterministic=bool(flag)) for flag in evaluating)
        return Node(
            body=Node(w=param(), first=a, second=b), head=Node(w=param(), first=c, second=d)
        )
    a, b, c, d = (eqx.nn.Dropout(0.5, inference=bool(flag)) for flag in evaluating)
    return {"body": Block(jnp.zeros(()), a, b), "head": Block(jnp.zeros(()), c, d)}


def modes(model):
    blocks = model.values() if isinstance(model, dict) else (model.body, model.head)
    return tuple(int(layer.deterministic) for b in blocks for layer in (b.first, b.second))


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_modes_are_switched_kept_or_refused_as_on_pytorch(library):
    def trains_in(*given, optimizer=None, **options):
        optimizer = optimizer or optax.sgd(1.0)
        return modes(
            treadle.jax.Learner(two_blocks(library, *given), optimizer, draws, **options).model
        )

    def labels(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    only_head = optax.partition({"body": optax.set_to_zero(), "head": optax.sgd(1.0)}, labels)
    assert trains_in(1, 1, 1, 1) == (0, 0, 0, 0)
    assert trains_in(1, 1, 1, 1, optimizer=only_head) == (1, 1, 0, 0)
    assert trains_in(1, 1, 0, 0, optimizer=only_head) == (1, 1, 0, 0)
    assert trains_in(1, 0, 0, 0) == (1, 0, 0, 0)
    assert trains_in(1, 1, 0, 0, keep_modes=True) == (1, 1, 0, 0)

    def loss_fn(model, x, key):
        return (model["body"] if library == "equinox" else model.body).w * 2

    with pytest.raises(treadle.UsageError, match=r"model.body is trained.*keep_modes=True"):
        launch(two_blocks(library, 1, 1, 0, 0), loss_fn)[0].train(1)


def test_a_backbone_with_all_layers_that_have_a_mode_keeps_it_unless_a_gradient_reaches_it():
    def start(cut):
        def loss_fn(model, x, key):
            return model.head * cut(model.backbone.dropout(model.backbone.w[...]))

        backbone = Node(w=param(3), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        backbone.eval()
        return launch(Node(backbone=backbone, head=param()), loss_fn)

    run, learner = start(jax.jit(jax.lax.stop_gradient))
    run.train(1)
    assert learner.model.head[...] == -3
    with pytest.raises(treadle.UsageError, match=r"model\.backbone\.train\(\).*keep_modes=True"):
        start(jnp.asarray)[0].train(1)
    listed = Node(blocks=nnx.List([Node(w=param(), dropout=nnx.Dropout(0.5))]), head=param())
    listed.eval()
    assert not launch(listed, draws)[1].model.blocks[0].dropout.deterministic


def test_peers_read_each_others_latest_model_in_the_mode_of_the_pass():
    def follows(model, x, key):
        peer = leader.model
        return treadle.Loss(-model.w * peer.w, metrics={"off": float(peer.dropout.deterministic)})

    model = Node(w=param(), dropout=nnx.Dropout(0.5))
    leader = treadle.jax.Learner(model, optax.sgd(1.0), lambda m, x, key: -m.w[...])
    follower = treadle.jax.Learner(model, optax.sgd(1.0), follows)
    data = treadle.Batches(np.ones(1), 1)
    run = treadle.Run(treadle.Alternate({"a": leader, "b": follower}), data, data, sinks=[])
    assert run.train(3).metrics["train/b/off"] == 0
    assert follower.model.w[...] == 1 + 2 + 3
    assert run.evaluate(data, fn={"b": follows})["test/b/off"] == 1


def test_a_value_that_only_the_modules_code_reads_may_change():
    options = {"factor": 1.0}

    class Scaled(eqx.Module):
        w: jax.Array

        def __call__(self):
            return options["factor"] * self.w

    run, learner = launch(Scaled(jnp.zeros(())), lambda model, x, key: -model())
    run.train(1)
    options["factor"] = 5.0
    run.train(1)
    assert learner.model.w == 1 + 5


def test_an_equinox_module_that_the_script_has_split_trains_as_a_pytree():
    params, static = eqx.partition(two_blocks("equinox", 0, 0, 0, 0)["body"], eqx.is_array)
    run, learner = launch(params, lambda p, x, key: eqx.combine(p, static).first.p * p.w)
    run.train(1)
    assert eqx.combine(learner.params, static).w == -0.5
    assert learner.state is None


def test_equinoxs_state_among_the_parameters_is_refused():
    both = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    with pytest.raises(treadle.UsageError, match="pass state=state"):
        launch(both, draws)


def test_variables_that_are_references_train_as_any_other():
    model = Node(w=nnx.Param(jnp.zeros(()), ref=True))
    run, learner = launch(model, lambda m, x, key: -m.w[...])
    run.train(1)
    assert (learner.model.w[...], model.w[...]) == (1, 0)


def test_a_layers_changed_setting_is_refused_by_name(tmp_path):
    def start(rate):
        model = Node(w=param(), dropout=nnx.Dropout(rate))
        return launch(model, lambda m, x, key: m.w[...], directory=tmp_path)[0]

    start(0.1).fit(steps=1, validate=None)
    with pytest.raises(treadle.UsageError, match=r"model\.dropout\.rate.*0\.1.*0\.2"):
        start(0.2)
