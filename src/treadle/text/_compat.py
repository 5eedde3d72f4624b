"""The private names of Hugging Face's `datasets` that packing needs."""

from typing import Any

from treadle.errors import UsageError


def selected_rows(dataset: Any) -> Any:
    """The rows of `dataset.data` that a shuffle, filter or split has chosen, as an index.

    The public way copies the rows one by one, which takes minutes for a corpus.
    """
    if "_indices" not in vars(dataset):
        raise UsageError(
            "Treadle does not know how this version of datasets selects rows. Upgrade Treadle, or "
            "pass lengths=, the number of tokens in each document."
        )
    return slice(None) if dataset._indices is None else dataset._indices.column(0).to_numpy()
