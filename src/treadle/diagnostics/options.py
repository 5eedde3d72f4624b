"""What diagnostics measure, and the names under which they report it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields

from treadle.core.arguments import number, whole_number
from treadle.errors import UsageError

NOISE_SCALE = "noise_scale"


@dataclass(frozen=True)
class DiagnosticsOptions:
    every: int = 1
    ema: float | None = None
    optimizer_fields: Sequence[str] = ()
    _: KW_ONLY
    param_norm: bool = True
    grad_norm: bool = True
    update_norm: bool = True
    optimizer_sum: bool = True
    optimizer_sumsq: bool = True
    grad_var: bool = True
    update_var: bool = True
    update_ratio: bool = True
    noise_scale: bool = True
    noise_ema: float = 0.99

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", whole_number("every", self.every))
        object.__setattr__(self, "ema", None if self.ema is None else _decay("ema", self.ema))
        object.__setattr__(self, "noise_ema", _decay("noise_ema", self.noise_ema))
        object.__setattr__(self, "optimizer_fields", _field_names(self.optimizer_fields))
        for field in fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise UsageError(f"{field.name} must be True or False, not {value!r}.")

    def _on(self, group: str) -> bool:
        """Whether a group is asked for, and so is all that it needs."""
        if group == "update_ratio":
            return self.update_ratio and self.param_norm and self._on("update_var")
        if group.endswith("_var") and self.ema is None:
            return False
        if group.startswith("optimizer_") and not self.optimizer_fields:
            return False
        return bool(getattr(self, group))

    def _names(self, group: str, leaves: Sequence[str]) -> list[str]:
        """The names of the entries in a group's vector."""
        if group == NOISE_SCALE:
            return [group]
        parts = self.optimizer_fields if group.startswith("optimizer_") else leaves
        whole = [group] if group in ("grad_norm", "update_norm") else []
        return whole + [f"{group}/{part}" if part else group for part in parts]


def _decay(name: str, value: float) -> float:
    if number(name, value, zero=True) >= 1:
        raise UsageError(f"{name} is a decay below 1, such as 0.99, not {value}.")
    return float(value)


def _field_names(given: object) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"optimizer_fields must list names, as in ('exp_avg_sq',) or ('nu',), not {given!r}."
        )
    return tuple(dict.fromkeys(names))
