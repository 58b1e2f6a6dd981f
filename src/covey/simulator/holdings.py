"""What simulated clients hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from covey.ir.program import Var
from covey.ir.randomness import Seeds


@dataclass
class Holdings:
    """Values that all clients share, and values of each, indexed by position in the cohort."""

    seeds: Seeds
    own: dict[Var, Any]
    shared: dict[Var, Any] = field(default_factory=dict)

    def at(self, position: int, vars: Iterable[Var]) -> dict[Var, Any]:
        return {v: self.shared[v] if v in self.shared else self.own[v][position] for v in vars}

    def keep_only(self, vars: Iterable[Var]) -> None:
        kept = set(vars)
        self.own = {var: value for var, value in self.own.items() if var in kept}
        self.shared = {var: value for var, value in self.shared.items() if var in kept}
