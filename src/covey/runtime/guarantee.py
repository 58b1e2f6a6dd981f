"""A job's differential privacy: what its plan proves, and what so many rounds of it cost."""

import bisect
import math
from dataclasses import dataclass, replace

from covey.compiler.flows import Unit, hides_cohort, prove
from covey.compiler.plan import Plan
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.privacy.accounting import (
    Budget,
    Charge,
    banded_sensitivity,
    calibrated,
    epsilon_of,
    joint,
)
from covey.runtime.sampling import Sampler


@dataclass(frozen=True)
class Guarantee:
    """`charges` are those of one round. If it is `central`, the server adds the noise."""

    budget: Budget
    unit: Unit
    central: bool
    charges: tuple[Charge, ...]

    @classmethod
    def of(cls, plan: Plan, budget: Budget, sampler: Sampler | None) -> "Guarantee":
        """Refuses a plan in which anything goes round the noise."""
        kinds = {equation.intrinsic for equation in plan.program.equations}
        unit: Unit = "row" if op.NOISY_STEPS in kinds else "client"
        if unit == "row" and kinds & {op.NOISE, op.NOISY_SHARE}:
            raise mistake(
                "a job has one guarantee, and this asks for two", "Use dp_sgd or gaussian."
            )
        proof = prove(plan, unit, central := op.NOISE in kinds)
        if proof.leaks:
            raise mistake(
                "this round is not differentially private",
                *(f"- {leak}" for leak in proof.leaks[:5]),
                "Leave that out, or put it in the update, which the noise covers.",
            )
        charges = tuple(proof.charges.values())
        if unit == "client" and charges:
            # Sampling hides a client only from those who see nothing but the server's results.
            is_hidden = central and hides_cohort(plan)
            charges = (Charge(joint(charges), sampler.rate if sampler and is_hidden else 1.0),)
        return cls(budget, unit, central, charges)

    @property
    def counts_on_sampling(self) -> bool:
        return self.unit == "client" and any(charge.rate < 1 for charge in self.charges)

    def ledger(self, rounds: int) -> list[Charge]:
        """Every round is charged, whoever took part and whether or not it was skipped."""
        if self.budget.bands > 1:
            reach = banded_sensitivity(self.budget.bands, rounds)
            return [Charge(charge.multiplier / reach) for charge in self.charges]
        return [charge._replace(times=charge.times * rounds) for charge in self.charges]

    def epsilon(self, rounds: int) -> float:
        return epsilon_of(self.ledger(rounds), self.budget.delta)

    def allows(self, rounds: int) -> bool:
        return self.budget.epsilon is None or self.budget.allows(self.epsilon(rounds))

    def factor_for(self, rounds: int) -> float:
        """By how much to multiply the noise, so that these rounds just keep to the budget."""

        def epsilon_at(factor: float) -> float:
            scaled = (c._replace(multiplier=c.multiplier * factor) for c in self.charges)
            return replace(self, charges=tuple(scaled)).epsilon(rounds)

        assert self.budget.epsilon
        return calibrated(epsilon_at, self.budget.epsilon * (1 - 1e-9)) if self.charges else 1.0

    def in_words(self, rounds: int) -> str:
        who = "one row of a client" if self.unit == "row" else "all of one client's rows"
        last = bisect.bisect(range(1, rounds + 1), False, key=lambda n: not self.allows(n))
        if (epsilon := self.epsilon(last)) == math.inf:
            return "The noise is too little to give any guarantee."
        trust = (
            "against those who see the models, trusting the coordinator, which sees each update"
            if self.central
            else "even against the coordinator"
            if self.unit == "row"
            else "even against the coordinator, if the other clients add their shares of the noise"
        )
        return (
            f"With a noise multiplier of {self.budget.multiplier:g}, the run protects {who} at "
            f"epsilon {epsilon:.4g} and delta {self.budget.delta:g}, {trust}."
        ) + f" The budget stops it after round {last}." * (last < rounds)
