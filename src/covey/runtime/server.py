"""The server's side of a plan. It does not know whether the clients are simulated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import jax

from covey.compiler.fold import Arrays, Fold
from covey.compiler.plan import Plan
from covey.ir import randomness
from covey.ir.precision import full_precision
from covey.ir.program import Var
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.stages import StageRunner, Values


class Cohort(Protocol):
    """Who is asked."""

    def exchange(self, number: int, sent: Values) -> list[Arrays]:
        """Carry out an exchange, and return its fold's merged total.

        `sent` has the sources of its downloads, and may be emptied to free them.
        """


@dataclass(frozen=True)
class _Turn:
    """An exchange and the server's stage after it. Only what is `needed` is held meanwhile."""

    sources: list[Var]
    needed: set[Var]
    results: list[Var]
    report: Callable[[list[Arrays]], list[Array]]
    stage: StageRunner


class Server:
    """A plan's server stages, ready to run."""

    def __init__(self, plan: Plan) -> None:
        self._opening = StageRunner(plan.opening)
        self._turns: list[_Turn] = []
        needed = set(plan.program.outputs)
        for exchange in reversed(plan.exchanges):
            needed = needed | set(exchange.server.inputs)
            sources = [var for equation in exchange.downloads for var in equation.operands[0]]
            results = [var for equation in exchange.aggregations for var in equation.results]
            report, stage = jax.jit(Fold(exchange).report), StageRunner(exchange.server)
            self._turns.insert(0, _Turn(sources, needed, results, report, stage))
            needed = needed | set(sources)

    def run(self, inputs: Mapping[Var, Array], cohort: Cohort, seed: Seeds) -> Values:
        """The server's outputs, and more. Raises `Unmet` if one of its requirements fails."""
        own_seed = randomness.server_seed(seed)
        values = {**inputs, **self._opening(inputs, own_seed)}
        for number, turn in enumerate(self._turns):
            sent = {var: values[var] for var in turn.sources}
            values = {var: value for var, value in values.items() if var in turn.needed}
            total = cohort.exchange(number, sent)
            with full_precision():
                values.update(
                    zip(turn.results, jax.block_until_ready(turn.report(total)), strict=True)
                )
            del total
            values.update(turn.stage(values, own_seed))
        return values
