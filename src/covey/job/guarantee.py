"""A job's differential privacy: what its plan proves, and the epsilon after each round."""

import bisect
import math
from dataclasses import dataclass, replace

from covey.compiler.flows import Unit, hides_cohort, prove
from covey.compiler.plan import Plan
from covey.data import Clients
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.job.sampling import Sampler
from covey.privacy.accounting import (
    MAX_STEPS,
    Budget,
    Charge,
    banded_sensitivity,
    calibrated,
    checked_steps,
    epsilon_of,
    joint,
    rounded_up,
    unknown_to_a_client,
)


@dataclass(frozen=True)
class Guarantee:
    """A job's differential privacy guarantee, and the accounting for it.

    `charges` are the noisy releases of one round. `central` says that the server adds the noise. If
    clients add it in shares, `shares` is the fewest that a sum can have. A client knows its own
    share, so epsilon counts only the others. `last` has the last round, and what that costs
    besides.
    """

    budget: Budget
    unit: Unit
    central: bool
    charges: tuple[Charge, ...]
    shares: int = 0
    last: tuple[int, tuple[Charge, ...]] = 0, ()

    @classmethod
    def of(cls, plan: Plan, budget: Budget, sampler: Sampler | None) -> "Guarantee":
        """Derives the guarantee from a plan, and refuses one that releases data without noise."""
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
        shared = {v for e in proof.charges if e.intrinsic is op.NOISY_SHARE for v in e.results}
        sums = (e for x in plan.exchanges for e in x.secure_sums if not shared.isdisjoint(e.reads))
        thresholds = (max(equation.settings["threshold"], 2) for equation in sums)
        return cls(budget, unit, central, charges, min(thresholds, default=0))

    def check_delta(self, clients: Clients) -> None:
        """Refuses a delta so large that publishing one whole row or client would satisfy it."""
        units = len(clients)
        if self.unit == "row" and (clients.source is None or clients.source.stand_ins):
            is_known = clients.loader is None or clients.loader.sizes is not None
            units = int(clients.sizes.sum() if is_known else units * clients.expected_sizes[0])
        if self.budget.delta * units >= 1:
            raise mistake(
                f"a delta of {self.budget.delta:g} is met even by a job that publishes one "
                f"{self.unit} in {units:,} whole",
                f"Use one well below 1 / {units:,}, such as 1e-{len(str(units)) + 1}.",
            )

    @property
    def counts_on_sampling(self) -> bool:
        return self.unit == "client" and any(charge.rate < 1 for charge in self.charges)

    @property
    def _steps(self) -> int:
        return max(sum(charge.times for charge in self.charges), 1)

    def ledger(self, rounds: int) -> list[Charge]:
        """The charges of `rounds` rounds. Each counts, whoever took part and even if skipped."""
        checked_steps(max(rounds * self._steps, 1))
        if self.budget.bands > 1:
            reach = banded_sensitivity(self.budget.bands, rounds)
            return [Charge(charge.multiplier / reach) for charge in self.charges]
        more = self.last[1] * (rounds >= self.last[0])
        return [*(charge._replace(times=charge.times * rounds) for charge in self.charges), *more]

    def epsilon(self, rounds: int) -> float:
        unknown = unknown_to_a_client(self.shares)
        charges = (c._replace(multiplier=c.multiplier * unknown) for c in self.ledger(rounds))
        return epsilon_of(charges, self.budget.delta)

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
        last, most = rounds, min(rounds, MAX_STEPS // self._steps)
        if not self.allows(most):
            last = bisect.bisect(range(1, most), False, key=lambda n: not self.allows(n))
        if (epsilon := self.epsilon(last)) == math.inf:
            return "The noise is too little to give any guarantee."
        trust = (
            "against those who see the models, trusting the coordinator, which sees each update"
            if self.central
            else "even against the coordinator"
            if self.unit == "row"
            else "even against the coordinator or any one client, if the others add their shares"
        )
        return (
            f"With a noise multiplier of {self.budget.multiplier:g}, the run protects {who} at "
            f"epsilon {rounded_up(epsilon, 5):g} and delta {self.budget.delta:g}, {trust}."
        ) + f" The budget stops it after round {last}." * (last < rounds)
