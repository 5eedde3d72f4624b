"""The task `classification`: one label for each text, or pair of texts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoModelForSequenceClassification

import treadle
import treadle.hf
from treadle.errors import choices, counted
from treadle.tasks import fine_tuning, tokenizing
from treadle.tasks.data_files import Rows
from treadle.tasks.fine_tuning import Count, Lora, Model, Optimizer, Precision, Schedule, Workers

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
    # In a label, no reader would take one kind or number of spaces for another label.
    labels = [[" ".join(each.split()) for each in rows.columns[data.label]] for rows in files]
    names = _label_names(labels[0], files[0], model)
    ids = {name: number for number, name in enumerate(names)}
    if data.valid:
        ids |= _unseen(labels[1], files[1], names)

    tokenizer = fine_tuning.load_tokenizer(model)
    network = fine_tuning.load_model(
        AUTO_CLASS,
        model,
        lora,
        "SEQ_CLS",
        id2label=dict(enumerate(names)),
        label2id={name: ids[name] for name in names},
        problem_type="single_label_classification",
        ignore_mismatched_sizes=True,
    )
    # By this a decoder finds each row's last token.
    network.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    sources = [
        _batches(network, tokenizer, data, rows, [ids[each] for each in own])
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
    texts = (rows.columns[name] for name in data.inputs)
    samples = tokenizing.truncated(tokenizer, limit, rows.path, *texts)
    for sample, label in zip(samples, labels, strict=False):
        sample["labels"] = label
    return treadle.Batches(
        samples,
        data.batch_size,
        micro_batch_size=data.micro_batch_size,
        collate=partial(tokenizing.collate, pad_id=tokenizer.pad_token_id),
        workers=data.workers,
    )


def _label_names(labels: list[str], rows: Rows, model: Model) -> list[str]:
    """Sorted, with numbers by value. A model that has a head for these labels keeps its order."""
    names = sorted(set(labels), key=lambda name: (len(name) if name.isdigit() else np.inf, name))
    if len(names) < 2:
        raise treadle.UsageError(
            f"Every row of {rows.path} has the label {names[0]!r}. Classification needs at least "
            "two: check data.label."
        )
    own = fine_tuning.from_pretrained(AutoConfig, model).id2label or {}
    return [own[each] for each in sorted(own)] if sorted(own.values()) == sorted(names) else names


def _unseen(labels: list[str], rows: Rows, names: list[str]) -> dict[str, int]:
    """Numbers for the validation labels that training lacks, after those of the model."""
    known = set(names)
    if not (places := [row for row, label in enumerate(labels) if label not in known]):
        return {}
    first = labels[places[0]]
    text = f"{rows.at(rows.places[places[0]])} has the label {first!r}, which training lacks."
    if len(places) == len(labels):
        raise treadle.UsageError(f"{text} So has every other row. {choices(first, names[:100])}")
    tokenizing.tell(
        f"{text} Such rows count as wrong and have no loss: {counted(len(places), 'row')}."
    )
    return {name: number for number, name in enumerate(sorted({*labels} - known), len(names))}
