"""On any split into micro-batches, a stock loss gives the gradient and the value of the whole."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, nll_loss
from torch.utils.checkpoint import checkpoint

import treadle
import treadle.torch

from tests.support.compare import assert_same_weights

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
# In threes, the micro-batches have 1, 3, 0 and 2 labels.
Y = torch.tensor([2, -100, -100, 0, 1, 1, -100, -100, -100, 2, -100, 0])
WEIGHTS = torch.tensor([5.0, 0.5, 0.0])


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def run_of(model, loss_fn, data=(X, Y), size=12, micro=3, exact=False, lr=0.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    batches = treadle.Batches(data, size, micro_batch_size=micro, shuffle=False)
    valid = treadle.Batches(data, micro or size)
    return treadle.Run(learner, batches, valid, exact=exact, sinks=[])


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_as_the_whole_batch(model, loss_fn, data=(X, Y), tolerance=1e-5, **options):
    expected = copy.deepcopy(model)
    (whole := loss_fn(expected, data)).backward()
    run = run_of(model, loss_fn, data, **options)
    assert run.train(1).metrics["train/loss"] == pytest.approx(whole.item(), rel=tolerance)
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=0, atol=tolerance)
    assert run.validate().metrics["valid/loss"] == pytest.approx(whole.item(), rel=tolerance)


def ignoring(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def summed(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="sum")


def in_place(model, batch):
    total = torch.zeros(2)
    total[0] = ignoring(model, batch)
    total /= 4
    return total.sum() + model.weight.square().mean()


def beside_a_second_as_a_metric(model, batch):
    treadle.log("other", cross_entropy(model(batch[0]), batch[1].clamp(min=0)))
    loss = ignoring(model, batch)
    assert f"{loss:.1f}" and repr(loss).startswith("tensor(")
    return loss


def chunked(model, batch):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True)
    loss = nn.functional.linear_cross_entropy
    return loss(batch[0], model.weight, batch[1], linear_bias=model.bias, options=options)


LOSSES = {
    "ignored": ignoring,
    "summed": summed,
    "module": lambda m, b: nn.CrossEntropyLoss(ignore_index=1)(m(b[0]), b[1].abs() % 3),
    "nll": lambda m, b: nll_loss(m(b[0]).log_softmax(-1), b[1], WEIGHTS),
    "class weights": lambda m, b: cross_entropy(m(b[0]), b[1], weight=WEIGHTS),
    "smoothed": lambda m, b: cross_entropy(m(b[0]), b[1], label_smoothing=0.2),
    "smoothed, weighted": lambda m, b: cross_entropy(m(b[0]), b[1], WEIGHTS + 1, label_smoothing=1),
    "soft": lambda m, b: cross_entropy(m(b[0]), b[0][:, :3].softmax(-1), WEIGHTS),
    "positions": lambda m, b: cross_entropy(
        m(torch.stack([b[0], -b[0]], 1)).mT, torch.stack([b[1], b[1].clamp(max=1)], 1)
    ),
    "learnt scale": lambda m, b: ignoring(m, b) * m.bias[0].exp() - m.bias[0],
    "in place": in_place,
    "metric": beside_a_second_as_a_metric,
    "checkpointed": lambda m, b: checkpoint(ignoring, m, b, use_reentrant=False),
}
if hasattr(nn, "LinearCrossEntropyOptions"):
    LOSSES["chunked"] = chunked


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"micro": None}], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_stock_loss_has_the_gradient_and_the_value_of_the_whole_batch(name, options):
    assert_as_the_whole_batch(linear(), LOSSES[name], **options)


def test_soft_targets_count_by_position():
    def loss_fn(model, batch):
        return cross_entropy(model(batch[0][batch[1] >= 0]), batch[0][batch[1] >= 0, :3].sigmoid())

    assert_as_the_whole_batch(linear(), loss_fn)


@pytest.mark.parametrize("loss_fn", [ignoring, summed])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_has_them_too(loss_fn, precision):
    expected, model = linear(), linear()
    loss_fn(expected, (X, Y)).backward()
    run = run_of(model, loss_fn, precision=precision)
    while run.train(1).metrics["train/skipped"]:
        pass
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=0.02, atol=0.02)


def by_samples(loss_fn):
    return lambda model, batch: treadle.Loss(loss_fn(model, batch), len(batch[0]))


FULL = Y.abs() % 3
OTHERS = {
    "every label counts": (ignoring, FULL),
    "with a penalty": (lambda m, b: ignoring(m, b) + m(b[0]).square().mean(), FULL),
    "two means": (lambda m, b: ignoring(m, b) + ignoring(m, (b[0], b[1].clamp(min=0))), Y),
    "a scaled sum": (lambda m, b: summed(m, b).div_(len(b[0])), Y),
    "only a metric": (lambda m, b: (ignoring(m, b), mse_loss(m(b[0]), b[0][:, :3]))[1], Y),
    "reduced by hand": (lambda m, b: cross_entropy(m(b[0]), b[1], reduction="none").mean(), Y),
}


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"precision": "fp16"}], ids=str)
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_has_the_bits_of_weighting_by_samples(name, options):
    loss_fn, labels = OTHERS[name]
    models, rows = [linear(), linear()], []
    for model, fn in zip(models, (loss_fn, by_samples(loss_fn)), strict=True):
        run = run_of(model, fn, (X, labels), size=11, micro=5, lr=0.1, **options)
        rows.append([run.train(6).metrics["train/loss"], run.validate().metrics["valid/loss"]])
    assert_same_weights(*models)
    assert repr(rows[0]) == repr(rows[1])


def test_a_given_weight_wins_and_other_metrics_count_by_samples():
    def loss_fn(model, batch, weight=None):
        return treadle.Loss(ignoring(model, batch), weight, {"x": batch[0].mean()})

    model = linear()
    metrics = run_of(model, loss_fn).train(1).metrics
    assert metrics["train/x"] == pytest.approx(X.mean().item())
    assert metrics["train/loss"] == pytest.approx(ignoring(model, (X, Y)).item())
    metrics = run_of(model, functools.partial(loss_fn, weight=1), micro=6).train(1).metrics
    halves = [ignoring(model, half).item() for half in zip(X.split(6), Y.split(6), strict=True)]
    assert metrics["train/loss"] == pytest.approx(sum(halves) / 2)


@pytest.mark.parametrize("read", [lambda loss: loss, lambda loss: loss.item()])
def test_the_loss_in_an_eval_functions_dict_counts_each_label_once(read):
    model = linear()
    eval_fn = torch.inference_mode()(lambda model, batch: {"loss": read(ignoring(model, batch))})
    found = run_of(model, ignoring, eval_fn=eval_fn).validate().metrics["valid/loss"]
    assert found == pytest.approx(ignoring(model, (X, Y)).item())


@pytest.mark.parametrize("name", ["ignored", "learnt scale"])
@pytest.mark.parametrize("micro", [None, 1])
def test_a_step_without_labels_is_skipped_and_an_epoch_counts_each_label_once(name, micro):
    model = linear()
    run = run_of(model, LOSSES[name], size=3, micro=micro)
    assert [row["train/skipped"] for row in run.train(4).per_step] == [0, 0, 1, 0]
    assert run.epoch_metrics["train/loss"] == pytest.approx(LOSSES[name](model, (X, Y)).item())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("micro", [None, 2])
def test_a_finite_loss_without_labels_trains_as_in_a_plain_loop(micro, exact):
    def loss_fn(model, batch):
        return ignoring(model, batch).nan_to_num() + model(batch[0]).square().mean()

    def logging(model, batch):
        treadle.log("seen", treadle.Sum(len(batch[0])))
        return loss_fn(model, batch)

    expected, model, data = linear(), linear(), (X[6:9], Y[6:9])
    (whole := loss_fn(expected, data)).backward()
    metrics = run_of(model, logging, data, 3, micro, exact).train(1).metrics
    assert (metrics["train/skipped"], metrics["train/seen"]) == (0, 3)
    assert metrics["train/loss"] == pytest.approx(whole.item())
    tolerance = 1e-6 if micro else 0
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=0, atol=tolerance)


def test_a_guarded_micro_batch_without_labels_does_not_dilute_the_others():
    assert_as_the_whole_batch(linear(), lambda model, batch: ignoring(model, batch).nan_to_num())


@pytest.mark.parametrize("loss_fn", [ignoring, summed])
def test_an_optimizer_that_asks_for_the_loss_gets_that_of_the_whole_batch(loss_fn):
    class Asking(torch.optim.LBFGS):
        def step(self, closure):
            found.append(float(closure()))

    found, model = [], linear()
    learner = treadle.torch.Learner(model, Asking(model.parameters()), loss_fn)
    treadle.Run(learner, treadle.Batches((X, Y), 12, micro_batch_size=3), sinks=[]).train(1)
    assert found == pytest.approx([loss_fn(model, (X, Y)).item()])


def test_watching_leaves_no_trace_and_keeps_a_transformers_evaluation_path():
    def loss_fn(model, batch):
        x = batch[0][:, None].expand(-1, 2, -1)
        padding = torch.tensor([False, True]).expand(len(x), -1)
        kept.append(cross_entropy(model(x, src_key_padding_mask=padding).sum(1), batch[1]) * 2)
        return kept[-1]

    torch.manual_seed(0)
    kept, kernel = [], torch._C._nn.cross_entropy_loss
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    found = run_of(model, loss_fn).validate().metrics["valid/loss"]
    assert {type(loss) for loss in kept} == {torch.Tensor}
    assert torch._C._nn.cross_entropy_loss is kernel
    with torch.no_grad():
        assert found == pytest.approx(loss_fn(model.eval(), (X, Y)).item())


def test_a_subclass_of_tensor_is_followed_and_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    def loss_fn(model, batch):
        kept.append(2 * ignoring(model, (batch[0].as_subclass(Tagged), batch[1])))
        return kept[-1]

    kept = []
    assert_as_the_whole_batch(linear(), loss_fn)
    assert {type(loss) for loss in kept} == {Tagged}


class OwnLoss(nn.Linear):
    """As BERT and T5 do, it makes its criterion in the forward pass."""

    def __init__(self, broken=False, **arguments):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.broken, self.arguments = broken, arguments

    def forward(self, x, y):
        logits = super().forward(x)
        loss = nn.CrossEntropyLoss(**self.arguments)(logits, y + 0)
        if self.broken:
            torch._dynamo.graph_break()
            self.text = f"{loss.item():.1f}"
            loss = loss / 2 + self.bias.square().sum().to(loss.device)
        return {"loss": loss, "other": logits.square().mean()}


def own_loss(model, batch):
    return model(*batch)["loss"]


@pytest.fixture(params=["eager", "aot_eager"])
def quick_compiler(request, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=request.param))
    torch.compiler.reset()


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    "arguments", [{}, {"weight": WEIGHTS}, {"reduction": "sum"}, {"broken": True}], ids=str
)
def test_a_loss_inside_a_compiled_model_is_found(arguments):
    assert_as_the_whole_batch(OwnLoss(**arguments), own_loss, compile=True)


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("name", ["learnt scale", "checkpointed"])
def test_a_loss_that_the_script_compiled_is_found(name):
    assert_as_the_whole_batch(linear(), torch.compile(LOSSES[name], fullgraph=True))


@pytest.mark.usefixtures("quick_compiler")
def test_a_loss_is_followed_through_a_compiled_function():
    halved = torch.compile(lambda loss: loss / 2, fullgraph=True)
    assert_as_the_whole_batch(linear(), lambda model, batch: halved(ignoring(model, batch)))


@pytest.mark.usefixtures("quick_compiler")
def test_a_sum_that_a_compiled_function_divides_in_place_counts_by_samples():
    divided = torch.compile(lambda loss, count: loss.div_(count), fullgraph=True)
    assert_as_the_whole_batch(linear(), lambda m, b: divided(summed(m, b), len(b[0])))


@pytest.mark.usefixtures("quick_compiler")
def test_another_output_of_a_compiled_model_counts_by_samples():
    assert_as_the_whole_batch(OwnLoss(), lambda m, b: m(*b)["other"], compile=True)


@pytest.mark.usefixtures("quick_compiler")
def test_one_graph_skips_a_step_without_labels_and_counts_each_label_once():
    model = linear()
    run = run_of(model, ignoring, size=3, micro=None, compile="step")
    assert [row["train/skipped"] for row in run.train(4).per_step] == [0, 0, 1, 0]
    assert run.epoch_metrics["train/loss"] == pytest.approx(ignoring(model, (X, Y)).item())


@pytest.mark.usefixtures("quick_compiler")
def test_one_graph_refuses_a_loss_that_calls_backward():
    def loss_fn(model, batch):
        model.weight.square().sum().backward()
        return ignoring(model, batch)

    with pytest.raises(treadle.UsageError, match="Pass compile=True"):
        run_of(linear(), loss_fn, micro=None, compile="step").train(1)


def test_the_noise_scale_counts_micro_batches_by_their_labels():
    def given(model, batch):
        return treadle.Loss(ignoring(model, batch), (batch[1] >= 0).sum())

    data = (X + 3, Y.clamp(max=0))
    found, expected = (
        run_of(linear(), fn, data, diagnostics=treadle.Diagnostics()).train(1).per_step[0]
        for fn in (ignoring, given)
    )
    assert 0 < found["diagnostics/noise_scale"] < 100
    assert found["diagnostics/noise_scale"] == pytest.approx(expected["diagnostics/noise_scale"])


def tiny(family):
    import transformers as hf

    size = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    size |= {"num_attention_heads": 2}
    decoder = size | {"num_key_value_heads": 2}
    kind, config = {
        "gpt2": lambda: (
            hf.GPT2LMHeadModel,
            hf.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2),
        ),
        "llama": lambda: (hf.LlamaForCausalLM, hf.LlamaConfig(**decoder)),
        "bert": lambda: (hf.BertForMaskedLM, hf.BertConfig(**size)),
        "t5": lambda: (
            hf.T5ForConditionalGeneration,
            hf.T5Config(
                vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2,
                dropout_rate=0.0, decoder_start_token_id=0,
            ),
        ),
        "mixtral": lambda: (
            hf.MixtralForCausalLM,
            hf.MixtralConfig(**decoder, num_local_experts=3, output_router_logits=True),
        ),
    }[family]()  # fmt: skip
    torch.manual_seed(0)
    model = kind(config).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


IDS = torch.randint(3, 16, (12, 6), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([2, 0, 0, 6, 6, 5, 0, 0, 0, 3, 2, 6])
TEXT = {"input_ids": IDS, "labels": IDS.where(torch.arange(6) < LENGTHS[:, None], -100)}


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5", "mixtral"])
def test_a_transformers_model_with_its_own_loss(family):
    # Mixtral's auxiliary term is no mean over anything.
    tolerance = 1e-3 if family == "mixtral" else 1e-5
    assert_as_the_whole_batch(tiny(family), lambda m, b: m(**b).loss, TEXT, tolerance)


def test_a_model_that_generates_while_validating():
    def eval_fn(model, batch):
        loss = model(**batch).loss
        made = model.generate(batch["input_ids"], max_new_tokens=2, min_new_tokens=2)
        return treadle.Loss(loss, metrics={"length": made.shape[1]})

    model = tiny("llama")
    metrics = run_of(model, lambda m, b: m(**b).loss, TEXT, eval_fn=eval_fn).validate().metrics
    assert metrics["valid/loss"] == pytest.approx(model(**TEXT).loss.item())
    assert metrics["valid/length"] == 8


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_16_bit_gradients_are_added_in_32_bits(dtype, exact):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    x = (1 + torch.rand(256, 1, generator=torch.Generator().manual_seed(0))).to(dtype)
    run_of(model, lambda model, x: model(x).mean(), x, 256, 1, exact).train(1)
    assert model.weight.grad.equal(x.double().mean(0, keepdim=True).to(dtype))


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"micro": None}], ids=str)
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_what_a_loss_adds_by_calling_backward_is_weighted_as_the_loss_is(options, precision):
    def loss_fn(model, batch):
        model.zero_grad()
        (model.weight.sum() * batch[0][batch[1] >= 0].mean()).backward()
        return ignoring(model, batch)

    expected, model = linear(), linear()
    loss_fn(expected, (X, Y)).backward()
    run = run_of(model, loss_fn, precision=precision, **options)
    while run.train(1).metrics["train/skipped"]:
        pass
    tolerance = 2e-3 if precision else 1e-6
    torch.testing.assert_close(gradients(model), gradients(expected), rtol=0, atol=tolerance)


def test_a_loss_that_has_used_up_its_gradient_is_refused():
    def loss_fn(model, batch):
        (loss := ignoring(model, batch)).backward()
        return loss.detach()

    model = linear()
    with pytest.raises(treadle.UsageError, match="backward"):
        run_of(model, loss_fn, lr=1.0).train(1)
    assert_same_weights(model, linear())


def test_an_adversarial_input_and_reentrant_checkpointing_are_sound():
    def loss_fn(model, batch):
        x = batch[0].clone().requires_grad_()
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(ignoring(model, (x, batch[1])), x)
        attacked = x + 0.1 * slope.sign()
        return checkpoint(lambda x: ignoring(model, (x, batch[1])), attacked, use_reentrant=True)

    assert_as_the_whole_batch(linear(), loss_fn)
