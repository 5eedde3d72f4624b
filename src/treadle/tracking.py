"""Users' own objects, saved with the run."""

from typing import Any

from treadle.errors import UsageError
from treadle.storage.encoding import check_storable


class Tracked:
    """Objects by name. State that no object has claimed yet stays in later checkpoints."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}

    def add(self, name: str, obj: Any) -> None:
        if not isinstance(name, str):
            raise UsageError('Write run.track("name", obj), with the name first.')
        if self._objects.get(name, obj) is not obj:
            raise UsageError(f"Another object is tracked as {name!r}. Choose another name.")
        if not all(callable(getattr(obj, m, None)) for m in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"To track {name!r}, put the {type(obj).__name__} in an object with the methods "
                "state_dict() and load_state_dict(state)."
            )
        check_storable(obj.state_dict(), f"The state of {name!r}")
        if name in self._unclaimed:
            obj.load_state_dict(self._unclaimed[name])
            del self._unclaimed[name]
        self._objects[name] = obj

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | {name: obj.state_dict() for name, obj in self._objects.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unclaimed = state
