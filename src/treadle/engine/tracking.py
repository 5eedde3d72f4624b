"""Users' own objects, saved with the run."""

from collections.abc import Callable
from typing import Any

from treadle.core.distributed import Group
from treadle.core.inspector import inspectors
from treadle.errors import UsageError, counted
from treadle.storage.checkpoint.encoding import check_storable


class Tracked:
    """Objects by name. State that no object has claimed yet stays in later checkpoints."""

    def __init__(self, group: Group, allowed: Callable[[str], bool]) -> None:
        self._group, self._allowed = group, allowed
        self.objects: dict[str, Any] = {}
        self.unclaimed_by_process: dict[str, list[Any]] = {}
        self.to_save: dict[str, Any] = {}
        """The objects' states for the next checkpoint."""
        self._keepers: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}

    def add(self, name: str, obj: Any) -> None:
        if not isinstance(name, str):
            raise UsageError('Write run.track("name", obj), with the name first.')
        if self.objects.get(name, obj) is not obj:
            raise UsageError(f"Another object is tracked as {name!r}. Choose another name.")
        if name in self.objects:
            return
        keepers = (each.stateful(obj) for each in inspectors())
        keeper = next((each for each in keepers if each is not None), obj)
        if not all(callable(getattr(keeper, m, None)) for m in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"To track {name!r}, put the {type(obj).__name__} in an object with the methods "
                "state_dict() and load_state_dict(state)."
            )
        check_storable(keeper.state_dict(), f"The state of {name!r}")
        if (state := self._stored(name)) is not None:
            keeper.load_state_dict(state)
        self._unclaimed.pop(name, None)
        self.unclaimed_by_process.pop(name, None)
        self.objects[name], self._keepers[name] = obj, keeper

    def _stored(self, name: str) -> Any:
        shares = self.unclaimed_by_process.get(name)
        if shares is not None and len(shares) == self._group.size:
            return shares[self._group.rank]
        if shares is not None and not self._allowed(name):
            raise UsageError(
                f"The state of {name!r} was saved for each of {counted(len(shares), 'process')}, "
                f"and this launch has {self._group.size}. Launch as many as before, or pass "
                f"Run(allow_changes=[{name!r}]) to give every process the first one's."
            )
        return self._unclaimed.get(name)

    def states(self) -> dict[str, Any]:
        return {name: keeper.state_dict() for name, keeper in self._keepers.items()}

    def put(self, name: str, state: Any) -> None:
        self._keepers[name].load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return self._unclaimed | self.to_save

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unclaimed = state
