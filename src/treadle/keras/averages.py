"""After a `fit`, a model holds its averages, and the weights from which training goes on wait here.

They belong to the optimizer, so that a new learner of the same model finds them, and a model that
is compiled anew goes on from the averages, as in Keras.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.keras.weights import fingerprint, to_numpy


class _Waiting(NamedTuple):
    variable: Any
    own: NDArray[Any]
    shown: str
    """The fingerprint of the average that it was given."""

    def is_shown(self) -> bool:
        return fingerprint(to_numpy(self.variable.value)) == self.shown


_waiting: "weakref.WeakKeyDictionary[Any, dict[int, _Waiting]]" = weakref.WeakKeyDictionary()


def show(optimizer: Any, weights: Mapping[str, Any], averages: Mapping[str, Any]) -> None:
    """Give these weights the values of their averages."""
    for name, average in averages.items():
        variable, shown = weights[name], to_numpy(average.value).copy()
        # Another optimizer may train the same weight, and have put its own average there.
        entries = (each[id(variable)] for each in _waiting.values() if id(variable) in each)
        own = next((each.own for each in entries if each.is_shown()), None)
        own = to_numpy(variable.value).copy() if own is None else own
        entry = _Waiting(variable, own, fingerprint(shown))
        _waiting.setdefault(optimizer, {})[id(variable)] = entry
        variable.assign(shown)


def put_back(optimizer: Any) -> set[int]:
    """Undo `show`, but for weights that were assigned to since. Returns the others' identities."""
    shown = [each for each in _waiting.pop(optimizer, {}).values() if each.is_shown()]
    for each in shown:
        each.variable.assign(each.own.copy())
    return {id(each.variable) for each in shown}


def forget(optimizer: Any) -> None:
    _waiting.pop(optimizer, None)
