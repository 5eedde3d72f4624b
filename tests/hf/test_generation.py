"""Generating in validation gives each sample's text as if it were alone."""

import pytest
import torch

import treadle
import treadle.hf

from tests.support import hugging_face as tiny


def measured(model, data):
    metrics = {"both": lambda texts, references: (texts, references)}
    fn = treadle.hf.generating(tiny.tokenizer(), metrics, max_new_tokens=5)
    return tiny.run_of(model).evaluate(data, fn=fn)


@pytest.mark.parametrize(
    ("make", "side"), [(tiny.t5, "right"), (tiny.gpt2, "right"), (tiny.gpt2, "left")]
)
def test_a_metric_gets_every_text_and_reference_in_order(make, side):
    model = make()
    data = tiny.batches(model, micro_batch_size=3, side=side)
    found, expected = measured(model, data), tiny.texts_one_by_one(model)
    assert len(set(expected)) > 1
    assert found["test/both"] == (expected, tiny.answers())
    assert found["test/loss"] == pytest.approx(tiny.run_of(model).evaluate(data)["test/loss"])


def test_prompts_without_labels_or_a_mask_go_with_references_as_text():
    def collate(samples):
        prompts = treadle.text.pad([prompt for prompt, _ in samples])
        return {"input_ids": prompts, "references": [str(answer) for _, answer in samples]}

    model = tiny.llama()
    texts, references = measured(model, treadle.Batches(tiny.pairs(), 4, collate=collate))[
        "test/both"
    ]
    assert texts == tiny.texts_one_by_one(model)
    assert references == [str(answer) for _, answer in tiny.pairs()]


def test_a_sample_with_no_prompt_or_no_reference_is_refused():
    ids = torch.tensor([4, 5])
    with pytest.raises(treadle.UsageError, match="no prompt"):
        measured(tiny.llama(), treadle.Batches([{"input_ids": ids, "labels": ids}], 1))
    with pytest.raises(treadle.UsageError, match="nothing to compare"):
        measured(tiny.llama(), treadle.Batches([{"input_ids": ids}], 1))
