"""All state beside the learner's: what the script tracks, and what the inventory finds."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from treadle.core import frameworks, trees
from treadle.core.distributed import Group
from treadle.core.fingerprints import differing, fingerprint, sketch
from treadle.core.inventory import Inventory, Roots
from treadle.data.source import Source
from treadle.engine.tracking import Tracked
from treadle.errors import UsageError
from treadle.learners.protocol import Learner
from treadle.metrics.values import hold, to_host
from treadle.storage.checkpoint.encoding import check_storable


class ScriptState:
    """The checkpoint's field `inventory`. Every process must call `share` and `prepare`."""

    def __init__(
        self,
        learner: Learner,
        sources: Mapping[str, Source],
        handlers: Callable[[], Mapping[str, Any]],
        tracked: Tracked,
        group: Group,
    ) -> None:
        data = {
            f"{name}.{part}": value
            for name, source in sources.items()
            for part, value in source.user_objects().items()
        }
        self._learner, self._sources, self._group = learner, sources, group
        self.tracked = tracked
        self.inventory = Inventory(
            lambda: Roots(learner.objects(), data, handlers(), tracked.objects), check_storable
        )
        self._prepared: dict[str, Any] = {}
        self.stale = True
        """Whether the script may have handed over more since `share`."""

    def share(self) -> None:
        """Look for generators. One that is not seeded alike everywhere follows the main process."""
        if any(self._group.gather(self.stale)):
            self.inventory.refresh()
            self.take_generators(self._group.gather(self._generators())[0])
            self.stale = False

    def _generators(self) -> dict[str, Any]:
        shards: dict[int, tuple[str, Any]] = {}
        for name, source in self._sources.items():
            for path, (identity, state) in source.shard_generators().items():
                shards.setdefault(identity, (name + path, state))
        return {"keys": self.inventory.generator_keys(), "shards": dict(shards.values())}

    def take_generators(self, state: Mapping[str, Any]) -> None:
        self.inventory.load_generator_keys(state.get("keys", {}))
        stored = state.get("shards", {})
        starts = {
            identity: stored[name + path]
            for name, source in self._sources.items()
            for path, (identity, _) in source.shard_generators().items()
            if name + path in stored
        }
        for source in self._sources.values() if starts else ():
            source.set_shard_generators(starts)

    def validating(self, fn: Any) -> AbstractContextManager[None]:
        """Around the passes of a validation, which `fn` makes if it is given."""
        given = self._learner.objects()
        functions = (name.removesuffix("fn") for name in given if name.rpartition(".")[2] == "fn")
        shared = fn is None and any(given[f"{prefix}eval_fn"] is None for prefix in functions)
        return self.inventory.validating(self.tracked.states if shared else None)

    def check_storable(self) -> None:
        """Much state is made by the first step, and the first save may be hours away."""
        rest = self._learner.snapshot().rest
        for name, part in rest.items() if isinstance(rest, dict) else [("state", rest)]:
            check_storable(part, f"The learner's {name}")
        for name, state in self.tracked.states().items():
            check_storable(state, f"The state of {name!r}")
        self.inventory.after_first_step()

    def prepare(self) -> None:
        """Gather, for the `state_dict` that follows, what the processes hold differently."""
        self.inventory.check_consistent()
        held = self.inventory.state()
        self._prepared = {"held": held, "constants": self.inventory.constants()}
        if self._group.size > 1:
            self._check_replicas()
            self._prepared["held by process"] = self._by_process(held, absent_differs=True)
        earlier = {
            k: self.inventory.state_before_validation(obj)
            for k, obj in self.tracked.objects.items()
        }
        self.tracked.to_save = self.tracked.states() | {k: v for k, v in earlier.items() if v}
        tracked = self._by_process(self.tracked.to_save) if self._group.size > 1 else {}
        self._prepared["tracked by process"] = self.tracked.unclaimed_by_process | tracked

    def _by_process(
        self, states: Mapping[str, Any], absent_differs: bool = False
    ) -> dict[str, Any]:
        marks = {k: fingerprint(v, whole=True) for k, v in states.items() if not _is_sharded(v)}
        everyone = self._group.gather(marks)
        names = [
            name
            for name in dict.fromkeys(name for each in everyone for name in each)
            if name not in everyone[0]
            or len({each.get(name) for each in everyone if absent_differs or name in each}) > 1
        ]
        if not names:
            return {}
        shares = self._group.gather({name: to_host(hold(states.get(name))) for name in names})
        return {name: [share[name] for share in shares] for name in names}

    def _check_replicas(self) -> None:
        replicas = self._learner.replicas()
        everyone = self._group.gather({name: fingerprint(v) for name, v in replicas.items()})
        unequal = [n for n in everyone[0] if any(e.get(n) != everyone[0][n] for e in everyone)]
        if not unequal:
            return
        # Machines of different kinds may round differently.
        sketches = self._group.gather({n: sketch(replicas.get(n)).get("", "") for n in unequal})
        for rank, own in enumerate(sketches):
            if names := differing(sketches[0], own, rounding=1e-4):
                raise UsageError(
                    f"{min(names)} differs between processes 0 and {rank}, so they no longer train "
                    "one model, and nothing is saved. Code that changes weights must do the same "
                    "on every process: take it out of `if run.is_main`, and seed what it draws."
                )

    def release_memory(self) -> None:
        self._prepared, self.tracked.to_save = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {name: part for name, part in (self._generators() | self._prepared).items() if part}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        group, held = self._group, dict(state.get("held", {}))
        for path, shares in state.get("held by process", {}).items():
            # On another number of processes the first one's holds, as a buffer's does.
            held[path] = shares[group.rank if len(shares) == group.size else 0]
        held = {path: slots for path, slots in held.items() if slots is not None}
        self.inventory.load(held, state.get("constants", {}))
        self.tracked.unclaimed_by_process = state.get("tracked by process", {})


def _is_sharded(state: Any) -> bool:
    owners = ((frameworks.owner(leaf), leaf) for leaf in trees.leaves(state))
    return any(owner is not None and owner.parts(leaf) is not None for owner, leaf in owners)
