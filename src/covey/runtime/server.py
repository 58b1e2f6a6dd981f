"""The server's side of a plan. It does not know whether the clients are simulated."""

from collections.abc import Mapping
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

    def exchange(self, number: int, server: Mapping[Var, Array]) -> list[Arrays]:
        """Send what exchange `number` takes from `server`, and return its fold's merged total."""


class Server:
    """A plan's server stages, ready to run."""

    def __init__(self, plan: Plan) -> None:
        self._opening = StageRunner(plan.opening)
        self._turns = [
            (
                [var for equation in exchange.aggregations for var in equation.results],
                jax.jit(Fold(exchange).report),
                StageRunner(exchange.server),
            )
            for exchange in plan.exchanges
        ]

    def run(self, inputs: Mapping[Var, Array], cohort: Cohort, seed: Seeds) -> Values:
        """All that the server holds at the end. Raises `Unmet` if one of its requirements fails."""
        own_seed = randomness.server_seed(seed)
        values = {**inputs, **self._opening(inputs, own_seed)}
        for number, (results, report, stage) in enumerate(self._turns):
            total = cohort.exchange(number, values)
            with full_precision():
                values.update(zip(results, report(total), strict=True))
            values.update(stage(values, own_seed))
        return values
