"""Transformers and PEFT models, as people write them, draw no refusal and resume to the bit."""

import functools
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_run, assert_same_weights, validated_steps

WORDS = 24
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def gpt2(dropout=0.1):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(bos_token_id=1, eos_token_id=2, **sizes, **rates)
    return transformers.GPT2LMHeadModel(config)


def llama(dropout=0.1, **options):
    config = transformers.LlamaConfig(attention_dropout=dropout, **SMALL, **options)
    return transformers.LlamaForCausalLM(config)


def bert(dropout=0.1):
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    config = transformers.BertConfig(output_hidden_states=True, **SMALL, **rates)
    return transformers.BertForMaskedLM(config)


def t5(dropout=0.1):
    sizes = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(
        num_heads=2, decoder_start_token_id=0, dropout_rate=dropout, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    experts = {"num_local_experts": 3, "router_jitter_noise": 0.1, "output_router_logits": True}
    config = transformers.MixtralConfig(num_key_value_heads=1, **SMALL, **experts)
    return transformers.MixtralForCausalLM(config)


def checkpointed():
    model = llama(use_cache=False)
    # Transformers is renaming this method.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def dynamic_rope():
    """Its frequencies follow the longest text so far, until one of under 4 tokens resets them."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    return llama(max_position_embeddings=4, rope_parameters=rope)


def with_lora(model):
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config)


def texts(count=12, length=8):
    """Each row has its own number of ignored labels."""
    tokens = torch.randint(3, WORDS, (count, length), generator=torch.Generator().manual_seed(1))
    ignored = torch.arange(length) < (torch.arange(count) * 3 % (length - 1))[:, None]
    return {"input_ids": tokens, "labels": tokens.masked_fill(ignored, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def run_of(model, directory, *, train=None, valid=None, schedule="linear", **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    scheduler = transformers.get_scheduler(schedule, optimizer, 2, 6)
    learner = treadle.torch.Learner(
        model, optimizer, own_loss, scheduler=scheduler, clip_norm=1.0, **options
    )
    train = treadle.Batches(texts(), 4, micro_batch_size=2) if train is None else train
    valid = treadle.Batches(texts(3, 10), 2) if valid is None else valid
    return treadle.Run(learner, train, valid, directory=directory, sinks=[])


def assert_resumes_and_ignores_validation(build, directory, **options):
    def launch(name, steps, validate):
        treadle.seed(0)
        model = build()
        run_of(model, directory / name, **options).fit(steps=steps, validate=validate)
        return model

    often = treadle.every(steps=2)
    whole = launch("whole", 6, often)
    launch("parts", 2, often)
    assert_same_weights(launch("parts", 6, often), whole)
    assert_same_run(directory / "parts", directory / "whole")
    assert validated_steps(directory / "whole", "valid/samples") == [2, 4, 6]
    assert_same_weights(launch("unwatched", 6, None), whole)


@pytest.mark.parametrize("build", [gpt2, llama, bert, t5, mixtral, checkpointed])
def test_a_model_with_its_own_loss_resumes(build, tmp_path):
    assert_resumes_and_ignores_validation(build, tmp_path)


@pytest.mark.parametrize("build", [gpt2, bert, t5])
def test_a_pretrained_model_is_switched_to_training_and_resumes(build, tmp_path):
    original = build()
    original.save_pretrained(tmp_path / "saved")
    load = functools.partial(type(original).from_pretrained, tmp_path / "saved")
    assert_resumes_and_ignores_validation(load, tmp_path)
    run_of(load().train(), tmp_path / "switched").fit(steps=6, validate=treadle.every(steps=2))
    assert_same_run(tmp_path / "switched", tmp_path / "whole")


def test_lora_on_a_pretrained_model_resumes(tmp_path):
    llama().save_pretrained(tmp_path / "saved")

    def load():
        return with_lora(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved")).train()

    assert_resumes_and_ignores_validation(load, tmp_path)


def test_rope_frequencies_that_grow_with_the_texts_resume(tmp_path):
    batches = [texts(2, length) for length in (6, 9, 7, 8, 12, 5)]
    assert_resumes_and_ignores_validation(
        dynamic_rope,
        tmp_path,
        train=treadle.Batches(batches, batch_size=None, shuffle=False),
        valid=treadle.Batches(texts(2, 16), 2),
    )


@pytest.mark.parametrize("schedule", ["cosine", "polynomial", "inverse_sqrt"])
def test_a_schedule_from_transformers_resumes_with_a_plain_loops_rates(schedule, tmp_path):
    assert_resumes_and_ignores_validation(gpt2, tmp_path, schedule=schedule)
    optimizer = torch.optim.AdamW([nn.Parameter(torch.zeros(1))], 0.01)
    scheduler, rates = transformers.get_scheduler(schedule, optimizer, 2, 6), []
    for _ in range(6):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    history = treadle.history(tmp_path / "parts")
    assert [row["train/lr"] for row in history if "train/lr" in row] == rates


@pytest.mark.parametrize("build", [gpt2, t5, dynamic_rope])
def test_generating_while_validating_moves_no_weight(build, tmp_path):
    def generate(model, batch):
        lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
        written = model.generate(batch["input_ids"], do_sample=True, pad_token_id=0, **lengths)
        return {"last_word": written[:, -1].float().mean()}

    assert_resumes_and_ignores_validation(build, tmp_path, eval_fn=generate)


@pytest.mark.parametrize("build", [gpt2, llama, bert, t5])
def test_ignored_labels_give_the_whole_batchs_gradient_and_loss_on_any_split(build):
    model, batch = build(dropout=0.0), texts(6)
    batch["labels"][2:4] = -100
    loss = own_loss(model, batch)
    expected = torch.autograd.grad(loss, [*model.parameters()])
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.0), own_loss)
    train, valid = treadle.Batches(batch, 6, micro_batch_size=2), treadle.Batches(batch, 2)
    run = treadle.Run(learner, train, valid, sinks=[])
    assert run.train(1).metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
    assert run.evaluate(valid)["test/loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_the_readmes_program_ends_with_a_plain_loops_bits(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(re.search(r"^```python\n(.*?)^```", readme, re.M | re.S)[1])
    program = runpy.run_path("train.py")
    run = program["run"]

    treadle.seed(0)
    x = torch.randn(2000, 20)
    y = (x.sum(1) > 0).long()
    model = nn.Linear(20, 2).to(program["device"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(1, run.step + 1):
        rows = torch.as_tensor(run.samples(step)).flatten()
        batch = [each[rows].to(program["device"]) for each in (x, y)]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
    assert run.epoch > 3
    assert_same_weights(program["model"], model)
