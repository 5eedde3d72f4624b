"""Metrics and settings as text for people. Rounding and column order live here and nowhere else."""

from collections.abc import Mapping
from typing import Any

from treadle.errors.redaction import clean_line


def rounded(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}"


def in_words(setting: Any) -> str:
    """A setting without Python's quotes and brackets, or the noise of 32-bit floats."""

    def inner(value: Any) -> str:
        is_long = isinstance(value, list | tuple | dict) and len(value) > 1
        return f"({in_words(value)})" if is_long else in_words(value)

    if isinstance(setting, dict):
        return ", ".join(f"{key}: {inner(value)}" for key, value in setting.items()) or "none"
    if isinstance(setting, list | tuple):
        return ", ".join(map(inner, setting)) or "none"
    if isinstance(setting, float):
        return f"{setting:.7g}"
    return "none" if setting is None else str(setting)


def columns(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The metrics worth a look, as (name, value), with losses first."""
    shown = [
        name
        for name, value in row.items()
        if name not in ("step", "epoch")
        and not name.startswith(("time/", "diagnostics/"))
        and not name.endswith("/samples")
        and not (name.endswith("/skipped") and not value)
    ]
    sets = list(dict.fromkeys(name.partition("/")[0] for name in shown))
    shown.sort(key=lambda name: (sets.index(name.partition("/")[0]), not name.endswith("/loss")))
    return [(clean_line(name), rounded(row[name])) for name in shown]


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}" if hours else f"{minute}:{second:02d}"
