"""`hf.Learner` trains on the model's own loss, along the Trainer's schedules."""

import copy

import peft
import pytest
import torch
import transformers

import treadle
import treadle.hf
from treadle.hf.schedule import Curve

from tests.support.compare import assert_same_run, step_rows
from tests.support.hugging_face import batches, collate, gpt2, llama, pairs, run_of, t5


def rates(directory):
    return [row["train/lr"] for row in step_rows(directory)]


def trainers_rates(name, warmup, length):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    factor = transformers.get_scheduler(name, optimizer, warmup, length).lr_lambdas[0]
    return pytest.approx([0.01 * factor(step) for step in range(length)], rel=1e-12)


@pytest.mark.parametrize("make", [llama, t5])
def test_micro_batches_give_the_step_of_the_whole_batch(make):
    model, plain = make(), make()
    learner = treadle.hf.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1))
    treadle.Run(learner, batches(model, 7, micro_batch_size=2), sinks=[]).fit(steps=1)
    plain(**collate(pairs(), joined=make is llama)).loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)


def test_the_documents_of_a_packed_row_do_not_see_each_other():
    model, ids = llama(), torch.tensor([[4, 5, 6, 7, 8]])
    packed = {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 0, 1, 2]])}
    alone = model(ids[:, 2:]).logits
    torch.testing.assert_close(treadle.hf.forward(model, packed).logits[:, 2:], alone)


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_a_curve_has_the_trainers_rates(name):
    theirs = trainers_rates("constant_with_warmup" if name == "constant" else name, 3, 8)
    assert [0.01 * Curve(name, 3, 8).factor(step) for step in range(8)] == theirs


def test_a_schedule_takes_its_length_from_fit_and_resumes_to_the_bit(tmp_path):
    def cosine(directory):
        return run_of(gpt2(), tmp_path / directory, scheduler="cosine", warmup=0.3)

    cosine("whole").fit(epochs=3)
    assert rates(tmp_path / "whole") == trainers_rates("cosine", 2, 6)

    first = cosine("cut")
    first.on("step", once=1)(lambda run: run.pause())
    first.fit(epochs=3)
    cosine("cut").fit(epochs=3)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_longer_run_is_refused_if_its_past_rates_would_differ_until_that_is_allowed(tmp_path):
    def linear(directory, **options):
        return run_of(llama(), tmp_path / directory, scheduler="linear", **options)

    linear("a").fit(steps=2)
    with pytest.raises(treadle.UsageError, match="was linear over 2 steps .* over 4 .*'schedule'"):
        linear("a").fit(steps=4)
    linear("b", start_from=tmp_path / "a").fit(steps=4)
    linear("a", allow_changes=["schedule"]).fit(steps=4)
    assert rates(tmp_path / "a") == [0.01, 0.005, 0.005, 0.0025]
    assert rates(tmp_path / "b") == [0.005, 0.0025]
    assert linear("a", total_steps=4).fit(steps=4).finished


def test_a_run_grows_longer_if_its_past_rates_stay_the_same(tmp_path):
    for steps in (3, 5):
        run_of(llama(), tmp_path / "a", warmup=2).fit(steps=steps)
        run_of(llama(), tmp_path / "b", scheduler="cosine", total_steps=5).fit(steps=steps)
    assert rates(tmp_path / "a") == [0, 0.005, 0.01, 0.01, 0.01]
    assert rates(tmp_path / "b") == trainers_rates("cosine", 0, 5)
    with pytest.raises(treadle.UsageError, match="warm-up of 2 steps and is now .* 3 steps"):
        run_of(llama(), tmp_path / "a", warmup=3).fit(steps=6)


def test_a_run_that_goes_back_to_before_its_fit_keeps_the_schedule():
    run = run_of(llama(), scheduler="linear", warmup=0.5)
    before = copy.deepcopy(run.learner.snapshot())
    run.fit(steps=2)
    run.learner.restore(before, run.learner.settings())
    assert run.learner.learning_rate() == 0


def test_an_adapter_on_a_model_as_it_was_loaded_trains_with_dropout():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2().eval(), config)
    run_of(model).fit(steps=1)
    assert all(module.training for module in model.modules())


def test_mistakes_are_named():
    for options, text in [
        ({"scheduler": "cosin"}, "Did you mean 'cosine'"),
        ({"warmup": 1.5}, "warmup, unless it is a share"),
        ({"tokenizer": "gpt2"}, "AutoTokenizer"),
        ({"scheduler": "linear"}, "total_steps="),
    ]:
        with pytest.raises(treadle.UsageError, match=text):
            run_of(llama(), **options).train(1)
    with pytest.raises(treadle.UsageError, match="not a Linear"):
        treadle.hf.Learner(model := torch.nn.Linear(1, 1), torch.optim.SGD(model.parameters()))
    with pytest.raises(treadle.UsageError, match="gave no loss for a batch with input_ids"):
        run_of(llama()).evaluate(treadle.Batches([{"input_ids": torch.tensor([4, 5])}], 1))
