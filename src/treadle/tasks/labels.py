"""A column of labels as the numbers of a model's classes."""

import math
import re
import unicodedata
from typing import Any

from treadle.errors import UsageError, choices, counted
from treadle.tasks.data_files import Rows
from treadle.tasks.tokenizing import tell


def label_names(rows: Rows, column: str, config: Any) -> list[str]:
    """Sorted, with numbers by value. A model whose `config` has these labels keeps its order."""
    labels = _labels(rows, column)
    names = sorted({*labels}, key=lambda name: (len(name) if name.isdigit() else math.inf, name))
    if len(names) < 2:
        raise UsageError(
            f"Every row of {rows.path} has the label {names[0]!r}. Classification needs at least "
            "two: check data.label."
        )
    first: dict[str, str] = {}
    for name in names:
        look = unicodedata.normalize("NFKC", _value(name)).casefold().rstrip(".")
        if (other := first.setdefault(look, name)) != name:
            where = rows.at(rows.places[labels.index(name)])
            tell(f"{where}: {name!r} and {other!r} are two labels. If they are one, write it so.")
    own = config.id2label or {}
    return [own[each] for each in sorted(own)] if sorted(own.values()) == sorted(names) else names


def label_numbers(rows: Rows, column: str, names: list[str]) -> list[int]:
    """Each row's place in `names`. Labels that are not there get the numbers after them."""
    labels = _labels(rows, column)
    known = {name: number for number, name in enumerate(names)}
    by_value = {_value(name): number for name, number in known.items()}
    known = {each: by_value[_value(each)] for each in {*labels} if _value(each) in by_value} | known
    if unseen := [row for row, label in enumerate(labels) if label not in known]:
        first = labels[unseen[0]]
        text = f"{rows.at(rows.places[unseen[0]])} has the label {first!r}, which training lacks."
        if len(unseen) == len(labels):
            raise UsageError(f"{text} So has every other row. {choices(first, names[:100])}")
        tell(f"{text} Such rows count as wrong and have no loss: {counted(len(unseen), 'row')}.")
    known |= {name: n for n, name in enumerate(sorted({*labels} - known.keys()), len(names))}
    return [known[label] for label in labels]


def _labels(rows: Rows, column: str) -> list[str]:
    """No reader would take one kind or number of spaces for another label."""
    return [" ".join(each.split()) for each in rows.columns[column]]


def _value(label: str) -> str:
    """The same however a program has written it: pandas makes 1.0 of 1, and Excel TRUE of true."""
    if label.lower() in ("true", "false"):
        return label.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)
