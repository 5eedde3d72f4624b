"""The errors that Treadle raises, and the checks that many modules share."""

import difflib
import inspect
import numbers
import warnings
from collections.abc import Iterable
from typing import Any


class TreadleError(Exception):
    """The base of every error that Treadle raises."""


class UsageError(TreadleError, ValueError):
    """An argument, or the order of calls, is wrong. The message says what to write."""


class StorageError(TreadleError, OSError):
    """A run directory, a checkpoint or a data file cannot be read or written."""


class StepError(TreadleError, RuntimeError):
    """A training step failed in a way that the learner was not told to skip."""


class TreadleWarning(UserWarning):
    """Something went wrong, and the run goes on."""


def warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_whole_number(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, least)


def number(name: str, value: Any, *, zero: bool = False) -> float:
    """Return `value` as a float above zero, or at least zero if `zero` is set."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (value > 0 or (zero and value == 0)):
        bound = "zero or more" if zero else "above zero"
        raise UsageError(f"{name} must be a number, {bound}, not {value!r}.")
    return float(value)


def choices(wrong: object, known: Iterable[str]) -> str:
    """A sentence that lists the known names and points at the one nearest to `wrong`."""
    names = list(known)
    if not names:
        return "There are none."
    near = difflib.get_close_matches(str(wrong), names, n=1)
    guess = f"Did you mean {near[0]!r}? " if near else ""
    return f"{guess}The names are: {', '.join(names)}."


def counted(count: int, noun: str) -> str:
    """`1 step`, `2 micro-batches`."""
    plural = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{plural}"


def torn(what: str) -> UsageError:
    """The error for going on with state that a failure left half changed."""
    return UsageError(
        f"This Run cannot go on or be saved, because {what}. Make a new Run, which goes back to "
        "the last checkpoint."
    )


def check_callable(fn: Any, arguments: int, problem: str) -> None:
    """Raise `problem` unless `fn` can be called with that many positional arguments."""
    try:
        inspect.signature(fn).bind(*[None] * arguments)
    except TypeError:
        raise UsageError(problem) from None
    except ValueError:
        pass  # Some built-in functions have no signature to check.
