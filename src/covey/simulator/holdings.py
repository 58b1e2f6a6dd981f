"""What simulated clients hold."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.ir.program import Group, Var
from covey.ir.randomness import Seeds
from covey.privacy.streams import Entropy
from covey.runtime.shelf import StateStore
from covey.simulator.chunks import Chunk
from covey.types import Tensor


@dataclass(frozen=True)
class Lookup(Sequence[Any]):
    """A list over the cohort whose items are found as they are needed, and may be on disk."""

    size: int
    item: Callable[[int], Any]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: Any) -> Any:
        if position >= self.size:
            raise IndexError(position)
        return self.item(position)


@dataclass
class ClientValues:
    """Values that all clients share, and values of each, indexed by position in the cohort."""

    seeds: Seeds
    own: dict[Var, Any]
    entropy: Entropy = field(default_factory=Entropy)
    shared: dict[Var, Any] = field(default_factory=dict)

    def at(self, position: int, vars: Iterable[Var]) -> dict[Var, Any]:
        return {v: self.shared[v] if v in self.shared else self.own[v][position] for v in vars}

    def chunk(self, positions: list[int], vars: Group, capacity: int) -> Chunk:
        """A client's values are read together, since on disk they lie together."""
        held = [self.own[var] for var in vars]
        own = [[values[position] for values in held] for position in positions]
        return Chunk(positions, self.seeds[positions], own, capacity, self.entropy)

    def keep_only(self, vars: Iterable[Var]) -> None:
        kept = set(vars)
        self.own = {var: value for var, value in self.own.items() if var in kept}
        self.shared = {var: value for var, value in self.shared.items() if var in kept}


class Results:
    """Each client's values of `vars`. Beyond a limit, the arrays among them go to disk."""

    def __init__(self, vars: Group, cohort: int) -> None:
        self._vars, self._cohort, self._store = vars, cohort, StateStore()
        self._arrays = [i for i, var in enumerate(vars) if isinstance(var.type.member, Tensor)]
        self._others = {i: dict[int, Any]() for i in range(len(vars)) if i not in self._arrays}

    def add(self, position: int, values: list[Any]) -> None:
        if self._arrays:
            self._store[str(position)] = [values[i] for i in self._arrays]
        for i, sequences in self._others.items():
            sequences[position] = values[i]

    def by_var(self) -> dict[Var, Any]:
        def lookup(leaf: int) -> Lookup:
            return Lookup(self._cohort, lambda position: self._store[str(position)][leaf])

        found = self._others | {i: lookup(leaf) for leaf, i in enumerate(self._arrays)}
        return {self._vars[i]: values for i, values in found.items()}
