"""Tokenized documents, in the forms that `Packed` takes."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import frameworks
from treadle.data.lengths import checked_lengths
from treadle.data.order import Indices
from treadle.data.samples import Samples
from treadle.errors import UsageError
from treadle.text._compat import selected_rows
from treadle.text.token_file import TokenFile

IGNORED = -100

Document = NDArray[np.int64]
"""A row of ids, and a second of labels if they are not the ids."""

_MASKS = ("attention_mask", "loss_mask", "completion_mask", "assistant_masks")
_FIELDS = ("input_ids", "labels", *_MASKS)


class Documents:
    """Indexed documents, and their lengths."""

    def __init__(self, given: Any, lengths: Any) -> None:
        self._rows = given
        if isinstance(given, Mapping):
            _check_has_ids(given, "The mapping of documents")
            self._rows = Samples({name: given[name] for name in _FIELDS if name in given}, None)
        elif _is_table(given):
            _check_has_ids(given.column_names, "The dataset")
            # Making Python objects of the tokens, and of the text beside them, is slow.
            columns = [name for name in _FIELDS if name in given.column_names]
            self._rows = given.with_format("numpy", columns=columns)
        self.lengths = checked_lengths(self._measured() if lengths is None else lengths)
        if len(self.lengths) != len(self._rows):
            raise UsageError(
                f"lengths has {len(self.lengths):,} values for {len(self._rows):,} documents. "
                "Give one per document, or leave it out."
            )

    def __getitem__(self, index: int) -> Document:
        document = self._read(index)
        if document.shape[1] != self.lengths[index]:
            raise UsageError(
                f"Document {index:,} has {document.shape[1]:,} tokens, and was packed as one of "
                f"{self.lengths[index]:,}. Correct lengths=, or leave it out. If a document's "
                "length varies, pack a stream: Packed(lambda epoch: iter(documents), ...)."
            )
        return document

    def _read(self, index: int) -> Document:
        rows = self._rows
        return as_document(rows.item(index) if isinstance(rows, Samples) else rows[index], index)

    def _measured(self) -> Any:
        rows = self._rows
        if isinstance(rows, TokenFile):
            return rows.lengths
        if _is_table(rows) and len(rows):
            self._read(0)
            return _column_lengths(rows)
        if type(rows) is list and all(type(row) in (list, np.ndarray) for row in rows):
            return np.fromiter(map(len, rows), np.int64, len(rows))
        return [self._read(index).shape[1] for index in range(len(rows))]


def as_document(item: Any, place: int) -> Document:
    """Ids, or a mapping with `input_ids`, whose `labels` and masks say what is not to be learnt."""
    if not isinstance(item, Mapping):
        return _row(item, place)[None]
    _check_has_ids(item, f"Document {place:,}")
    ids = labels = _row(item["input_ids"], place)
    for name in _FIELDS[1:]:
        # A single number under `labels` is the document's class.
        if item.get(name) is None or not np.ndim(item[name]):
            continue
        values = _row(item[name], place, name)
        if len(values) != len(ids):
            raise UsageError(
                f"Document {place:,} has {len(ids):,} input_ids and {len(values):,} of {name}. "
                f"Give one for each token, or remove {name}."
            )
        if name == "labels":
            labels = values
        elif not values.all():
            labels = np.where(values, labels, IGNORED)
    return ids[None] if labels is ids else np.stack([ids, labels])


def _row(value: Any, place: int, name: str = "input_ids") -> Indices:
    if isinstance(value, bytes | bytearray):
        value = np.frombuffer(value, np.uint8)
    try:
        row = frameworks.to_numpy(value)
    except ValueError:
        row = None
    kinds = "biuf" if name in _MASKS else "iu"
    if row is None or row.ndim != 1 or (len(row) and row.dtype.kind not in kinds):
        raise UsageError(
            f"Document {place:,} has a {type(value).__name__} for its {name}, which is not one row "
            "of whole numbers. Tokenize the text first, and pass a list of ids for each document."
        )
    return row.astype(np.int64, copy=False)


def _check_has_ids(names: Any, what: str) -> None:
    if "input_ids" not in names:
        raise UsageError(
            f"{what} has {list(names)[:8]} and no 'input_ids'. Tokenize the text into that "
            "field. If these are splits, pass one of them."
        )


def _is_table(data: Any) -> bool:
    """Whether it is a Hugging Face dataset whose rows are as stored, with no transform."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return type(data) is kind and data.format["type"] != "custom"


def _column_lengths(dataset: Any) -> Indices:
    """From Arrow's offsets, so no token is read."""
    chunks = dataset.data.column("input_ids").chunks
    # A missing value counts as one token, so that reading it names the document.
    stored = np.concatenate([chunk.value_lengths().fill_null(1).to_numpy() for chunk in chunks])
    return np.asarray(stored[selected_rows(dataset)], np.int64)
