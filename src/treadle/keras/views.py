"""Keras's variables as views of arrays that are kept elsewhere.

On JAX a step may still be staged on the host when a handler looks at the model. All that Keras
does with a variable goes through its `_value`, so that is where the step is made up for.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


@contextmanager
def viewing(
    variables: Sequence[Any], arrays: Callable[[], list[Any]], adopt: Callable[[Any], Any]
) -> Iterator[None]:
    """Inside, the variables read and write the list `arrays()`. What is written is adopted."""
    own = arrays()
    for place, variable in enumerate(variables):
        if variable._value is not own[place]:
            own[place] = variable._value = adopt(variable._value)
    # A handler may train the model in a run of its own, whose views then lie over these.
    before = [(type(each), vars(each).get("_treadle_view")) for each in variables]
    for place, variable in enumerate(variables):
        variable._treadle_view = (arrays, place, adopt)
        kind: type = type(variable)
        variable.__class__ = _view_of(kind)
    try:
        yield
    finally:
        for variable, was in zip(variables, before, strict=True):
            variable.__class__, variable._treadle_view = was
        for variable, array in zip(variables, arrays(), strict=True):
            variable._value = array


def _read(variable: Any) -> Any:
    arrays, place, _ = variable._treadle_view
    return arrays()[place]


def _write(variable: Any, value: Any) -> None:
    arrays, place, adopt = variable._treadle_view
    # Keras's own `predict` and `evaluate` leave None there while they work.
    arrays()[place] = None if value is None else adopt(value)


@functools.cache
def _view_of(kind: type) -> type:
    return type(kind.__name__, (kind,), {"_value": property(_read, _write)})
