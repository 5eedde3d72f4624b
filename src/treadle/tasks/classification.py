"""The task `classification`: one label for each text, or pair of texts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoModelForSequenceClassification

import treadle
import treadle.hf
from treadle.tasks import fine_tuning, tokenizing
from treadle.tasks.data_files import Rows
from treadle.tasks.fine_tuning import Count, Lora, Model, Optimizer, Precision, Schedule, Workers
from treadle.tasks.labels import label_names, label_numbers

AUTO_CLASS = AutoModelForSequenceClassification


@dataclass(frozen=True)
class Data:
    """The files, the names of their columns, and the batches."""

    train: str
    valid: str | None = None
    text: str = "text"
    text_pair: str | None = None
    label: str = "label"
    max_length: Count = 512
    batch_size: Count = 32
    micro_batch_size: Count | None = None
    workers: Workers = 0

    @property
    def inputs(self) -> list[str]:
        return [self.text, self.text_pair] if self.text_pair else [self.text]


def classification(
    model: Model,
    data: Data,
    optimizer: Optimizer = Optimizer(),
    schedule: Schedule = Schedule(),
    lora: Lora | None = None,
    precision: Precision = "fp32",
) -> treadle.Task:
    """Validation reports `loss`, `accuracy` and `macro_f1`."""
    columns = [*data.inputs, data.label]
    files = [tokenizing.read(path, columns) for path in (data.train, data.valid) if path]
    names = label_names(files[0], data.label, fine_tuning.from_pretrained(AutoConfig, model))
    labels = [label_numbers(rows, data.label, names) for rows in files]

    tokenizer = fine_tuning.load_tokenizer(model)
    network = fine_tuning.load_model(
        AUTO_CLASS,
        model,
        lora,
        "SEQ_CLS",
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,
    )
    # By this a decoder finds each row's last token.
    network.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    sources = [
        _batches(network, tokenizer, data, rows, own)
        for rows, own in zip(files, labels, strict=True)
    ]
    learner = fine_tuning.make_learner(
        network, tokenizer, optimizer, schedule, precision, eval_fn=scores
    )
    return treadle.Task(learner, *sources)


def scores(model: Any, batch: dict[str, Any]) -> treadle.Loss:
    """A label that the model lacks has no loss, and counts as a wrong answer."""
    labels = batch["labels"]
    known = labels < model.config.num_labels
    output = treadle.hf.forward(model, batch | {"labels": labels.where(known, tokenizing.IGNORED)})
    predicted = output.logits.argmax(-1)
    metrics = {
        "accuracy": treadle.Mean((predicted == labels).float()),
        "macro_f1": treadle.Collect({"true": labels, "predicted": predicted}).map(macro_f1),
    }
    return treadle.Loss(output.loss, weight=known.sum(), metrics=metrics)


def macro_f1(labels: dict[str, Any]) -> float:
    """The mean over the labels that occur or are predicted, as in scikit-learn."""
    true, predicted = labels["true"], labels["predicted"]
    both = np.bincount(np.concatenate([true, predicted]))
    right = np.bincount(true[true == predicted], minlength=len(both))
    return float((2 * right[both > 0] / both[both > 0]).mean())


def predictor(network: Any, tokenizer: Any, rows: Rows, data: Data) -> tokenizing.Predictor:
    """Gives the likeliest label as `prediction`, and its `probability`."""

    def predict(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        top = treadle.hf.forward(model, batch).logits.float().softmax(-1).max(-1)
        names = [model.config.id2label[each] for each in top.indices.tolist()]
        return {"prediction": names, "probability": top.values}

    return _batches(network, tokenizer, data, rows, []), predict


def _batches(network: Any, tokenizer: Any, data: Data, rows: Rows, labels: list[int]) -> Any:
    limit = tokenizing.fitting(data.max_length, network, tokenizer)
    texts = [rows.columns[name] for name in data.inputs]
    if network.config.is_encoder_decoder and (end := tokenizer.eos_token):
        # BART and T5 refuse a text that holds their end token, which is also a tag of HTML.
        texts = [[text.replace(end, f"{end[0]} {end[1:]}") for text in each] for each in texts]
    samples = tokenizing.truncated(tokenizer, limit, rows.path, *texts)
    for sample, label in zip(samples, labels, strict=False):
        sample["labels"] = label
    # XLNet classifies by the last position, whatever is there.
    at_end = getattr(network.config, "summary_type", None) == "last"
    return treadle.Batches(
        rows.dataset(samples),
        data.batch_size,
        micro_batch_size=data.micro_batch_size,
        collate=partial(
            tokenizing.collate, pad_id=tokenizer.pad_token_id, side="left" if at_end else "right"
        ),
        workers=data.workers,
    )
