"""Which modules are switched to training mode, and which mixtures of modes are refused."""

import pytest
import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_run, assert_same_weights
from tests.support.models import classify, points


def body():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))


def under_a_head(part):
    return nn.Sequential(part, nn.Linear(4, 2))


def learner_of(model, parameters=None, loss_fn=classify, **options):
    optimizer = torch.optim.SGD(parameters or model.parameters(), 0.1)
    return treadle.torch.Learner(model, optimizer, loss_fn, **options)


def run_of(model, directory=None, **options):
    data = treadle.Batches(points(), 11)
    return treadle.Run(learner_of(model, **options), data, data, directory=directory, sinks=[])


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel])
def test_a_switch_to_training_leaves_out_a_frozen_child(wrap):
    model = under_a_head(body().requires_grad_(False)).insert(1, nn.Dropout()).eval()
    learner_of(wrap(model))
    assert [child.training for child in model] == [False, True, True]


def test_with_keep_modes_nothing_is_switched():
    model = under_a_head(body()).eval()
    run_of(model, keep_modes=True).fit(steps=2)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_frozen_child_is_switched_when_it_is_unfrozen_also_after_a_resume(tmp_path, stop):
    for name, steps in (("parts", stop), ("parts", 6), ("whole", 6)):
        model = under_a_head(body().requires_grad_(False)).eval()
        run = run_of(model, tmp_path / name)
        run.on("step", once=3)(lambda run, model=model: model.requires_grad_())
        run.fit(steps=steps, validate=None)
        assert model[0][1].num_batches_tracked == max(steps - 3, 0)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_learners_that_share_a_model_each_get_their_part_switched():
    model = nn.Sequential(body(), body().requires_grad_(False), under_a_head(body())).eval()
    learners = {"a": learner_of(model, model[0].parameters())}
    learners["b"] = learner_of(model, model[2].parameters())
    treadle.Run(treadle.Alternate(learners), treadle.Batches(points(), 11), sinks=[]).train(1)
    assert [child.training for child in model] == [True, False, True]


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.attention_dropout = nn.Linear(4, 4), dropout

    def forward(self, x):
        return self.drop(self.linear(x))

    def drop(self, x):
        return nn.functional.dropout(x, self.attention_dropout, self.training)


@pytest.mark.parametrize(
    "make", [body, lambda: Attention(0.1), lambda: nn.TransformerEncoderLayer(4, 1, 4)]
)
def test_a_trained_part_in_evaluation_mode_is_refused_with_both_ways_out(make):
    model = under_a_head(make().eval())
    run = run_of(model)
    with pytest.raises(treadle.UsageError, match=r"model\[0\]\.train\(\).*keep_modes=True"):
        run.train(1)
    model[0].train()
    assert run.train(1).step == 1


def test_a_part_in_evaluation_mode_is_refused_only_when_it_gets_a_gradient():
    def loss_fn(model, batch):
        features = model[0](batch[0])
        return classify(model[1], (features.detach() if run.step < 3 else features, batch[1]))

    model = under_a_head(body().eval())
    run = run_of(model, loss_fn=loss_fn)
    run.train(2)
    with pytest.raises(treadle.UsageError, match=r"model\[0\]\.train\(\)"):
        run.train(2)
    assert not model[0].training
    assert_same_weights(model[0], body())


def test_a_pretrained_model_with_a_new_last_layer_is_refused():
    model = under_a_head(body()).eval()
    model[1] = nn.Linear(4, 2)
    with pytest.raises(treadle.UsageError, match=r"Call model\.train\(\)"):
        run_of(model).train(1)


class KeepsStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def probe():
    model = under_a_head(body().requires_grad_(False)).eval()
    model[1].train()
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: under_a_head(nn.BatchNorm1d(4).eval()),
        lambda: under_a_head(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval()),
        lambda: under_a_head(body().requires_grad_(False).eval()),
        lambda: under_a_head(Attention(0.0).eval()),
        lambda: under_a_head(nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0).eval()),
        lambda: KeepsStatistics(body(), nn.Linear(4, 2)).train(),
        probe,
    ],
)
def test_modes_that_are_clear_or_cannot_matter_are_kept(make):
    model = make()
    modes = [module.training for module in model.modules()]
    run_of(model).fit(steps=2)
    assert [module.training for module in model.modules()] == modes and not all(modes)


def test_a_part_that_a_handler_puts_in_evaluation_mode_stays_so_after_a_resume(tmp_path):
    for steps in (2, 4):
        model = under_a_head(body())
        run = run_of(model, tmp_path)
        run.on("epoch_start", once=1)(lambda run, model=model: model[0].eval())
        run.fit(steps=steps)
    assert model[0][1].num_batches_tracked == 0


def test_a_part_that_came_in_evaluation_mode_is_refused_once_it_trains(tmp_path):
    def launch(steps, *, switch):
        model = under_a_head(body().requires_grad_(False).eval())
        run = run_of(model, tmp_path)
        run.on("step", once=2)(lambda run: model.requires_grad_())
        if switch:
            model[0][2].train()
        return run.fit(steps=steps)

    launch(2, switch=False)
    with pytest.raises(treadle.UsageError, match="keep_modes"):
        launch(4, switch=False)
    assert launch(4, switch=True).step == 4


@pytest.mark.parametrize(
    ("attention_dropout", "checkpointing", "refused"),
    [(0.0, False, False), (0.1, False, True), (0.0, True, True)],
)
def test_lora_without_train_is_refused_where_the_mode_matters(
    attention_dropout, checkpointing, refused
):
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.LlamaConfig(
        num_attention_heads=2, attention_dropout=attention_dropout, use_cache=False, **sizes
    )
    base = transformers.LlamaForCausalLM(config).eval()
    if checkpointing:
        base.model.layers[0].gradient_checkpointing = True
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    learner = learner_of(model, loss_fn=lambda model, ids: model(ids, labels=ids).loss)
    run = treadle.Run(learner, treadle.Batches(torch.arange(8).view(2, 4), 2), sinks=[])
    if refused:
        with pytest.raises(treadle.UsageError, match=r"\.train\(\).*keep_modes"):
            run.train(1)
        base.model.layers[0].gradient_checkpointing = False
        model.train()
    assert run.fit(steps=1).step == 1
