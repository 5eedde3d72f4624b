"""Tokenized documents, in the forms that `Packed` takes."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.order import Indices
from treadle.data.samples import Samples
from treadle.data.tokens import checked_lengths
from treadle.errors import UsageError
from treadle.text._compat import selected_rows
from treadle.text.padding import as_array
from treadle.text.token_file import TokenFile

IGNORED = -100

Document = NDArray[np.int64]
"""A row of ids, and a second of labels if they are not the ids."""

_MASKS = ("attention_mask", "loss_mask", "completion_mask", "assistant_masks")
_FIELDS = ("input_ids", "labels", *_MASKS)
_WHOLE = slice(None)


class Documents:
    """Indexed documents, and their lengths."""

    def __init__(self, given: Any, lengths: Any) -> None:
        # pandas indexes by label.
        self._rows = given = _by_place(given) if hasattr(given, "iloc") else given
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

    def read(self, index: int, part: slice = _WHOLE) -> Document:
        document = as_document(item := self._item(index), index, part)
        if (size := len(_ids(item))) != self.lengths[index]:
            raise UsageError(
                f"Document {index:,} has {size:,} tokens, and was packed as one of "
                f"{self.lengths[index]:,}. Correct lengths=, or leave it out. If a document's "
                "length varies, pack a stream: Packed(lambda epoch: iter(documents), ...)."
            )
        return document

    def _item(self, index: int) -> Any:
        rows = self._rows
        if isinstance(rows, Samples):
            return rows.item(index)
        return rows._stored(index) if type(rows) is TokenFile else rows[index]

    def _size(self, index: int) -> int:
        as_document(item := self._item(index), index, slice(1))
        return len(_ids(item))

    def _measured(self) -> Any:
        rows = self._rows
        if type(rows) is TokenFile:
            return rows.lengths
        if len(rows) and _is_table(rows):
            self._size(0)
            return _column_lengths(rows)
        if type(rows) is list and rows and all(type(row) in (list, np.ndarray) for row in rows):
            self._size(0)
            return np.fromiter(map(len, rows), np.int64, len(rows))
        return [self._size(index) for index in range(len(rows))]


def as_document(item: Any, place: int, part: slice = _WHOLE) -> Document:
    """Ids, or a mapping with `input_ids`, whose `labels` and masks say what is not to be learnt.

    Only the `part` is converted, since one document may be a whole corpus.
    """
    if not isinstance(item, Mapping):
        return _row(item, place, part)[None]
    _check_has_ids(item, f"Document {place:,}")
    ids = labels = _row(item["input_ids"], place, part)
    for name in _FIELDS[1:]:
        # A single number under `labels` is the document's class.
        if not isinstance(given := item.get(name, 0), list | tuple) and not np.ndim(given):
            continue
        values = _row(given, place, part, name)
        if len(item[name]) != len(item["input_ids"]):
            raise UsageError(
                f"Document {place:,} has {len(item['input_ids']):,} input_ids and "
                f"{len(item[name]):,} of {name}. Give one for each token, or remove {name}."
            )
        if name == "labels":
            labels = values
        elif not values.all():
            labels = np.where(values, labels, IGNORED)
    return ids[None] if labels is ids else np.stack([ids, labels])


def _ids(item: Any) -> Any:
    return item["input_ids"] if isinstance(item, Mapping) else item


def _row(value: Any, place: int, part: slice, name: str = "input_ids") -> Indices:
    is_list = isinstance(value, list | tuple)
    if (row := as_array(value[part] if is_list else value)) is None:
        row = np.empty((), object)
    is_whole = not row.size or row.dtype.kind in ("biuf" if name in _MASKS else "iu")
    if row.ndim != 1 or not is_whole:
        advice = "Tokenize the text first, and pass a list of ids for each document."
        if is_whole and row.ndim:
            advice = "Remove its other axes, such as the one that return_tensors= adds."
        elif is_whole:
            advice = "To cut one long row of ids into blocks, write Packed([ids], ...)."
        raise UsageError(
            f"Document {place:,} has a {type(value).__name__} for its {name}, which is not one row "
            f"of whole numbers. {advice}"
        )
    return (row if is_list else row[part]).astype(np.int64, copy=False)


def _by_place(table: Any) -> Any:
    """A pandas series as an array, or a data frame as a dict of its columns."""
    return table.to_numpy() if table.ndim == 1 else dict(table.items())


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
