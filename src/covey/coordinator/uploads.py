"""Judging an exchange's uploads, and adding them up one at a time."""

from pathlib import Path

import jax

from covey.compiler.fold import Arrays, Fold
from covey.compiler.plan import Exchange, Stage
from covey.errors import CoveyError
from covey.federation.outcomes import Cause, Report, TaskOutcome
from covey.ir import intrinsics as op
from covey.ir import randomness
from covey.ir.bodies import TracedBody
from covey.ir.outcome import Unmet
from covey.ir.precision import full_precision
from covey.ir.program import Group
from covey.runtime.payloads import Parcel, PayloadKind
from covey.runtime.stages import StageRunner, Values
from covey.types import CLIENTS

_NO_SEED = randomness.root_seed(0)  # for stages that draw no key


class Passing(CoveyError):
    """A reason for leaving a site out that may be gone if the round is tried again."""


class Uploads:
    def __init__(self, exchange: Exchange, vars: Group) -> None:
        self.exchange, self.vars = exchange, vars
        self._checks, self._arrival = map(StageRunner, (_checks_on(exchange), exchange.arrival))
        fold = Fold(exchange)
        self._zero = jax.jit(fold.zero)
        self._accumulate = jax.jit(fold.accumulate, donate_argnums=0)

    def parcel(self, task: str) -> Parcel:
        return Parcel(PayloadKind.CONTRIBUTION, task, self.vars)

    def read(self, task: str, path: Path, context: Values, check: bool) -> Values:
        """An upload's values, and what the arrival makes of them. Raises unless it may count."""
        try:
            values = dict(zip(self.vars, self.parcel(task).read(path), strict=True))
        except CoveyError as error:
            cause = str(error).splitlines()[-1].strip()  # the lines before name the file
            raise CoveyError(f"its upload was refused: {cause}") from None
        try:
            if check:
                self._checks(values, _NO_SEED)
            return values | self._arrival(values | context, _NO_SEED)
        except ValueError:  # an export takes no empty array where a size is unknown
            raise CoveyError("its upload was refused: The plan cannot take its sizes.") from None

    def zero(self) -> list[Arrays]:
        with full_precision():
            return self._zero()  # type: ignore[no-any-return]

    def add(self, total: list[Arrays], values: Values) -> list[Arrays]:
        with full_precision():
            total = self._accumulate(total, [values[var] for var in self.exchange.aggregated])
        return jax.block_until_ready(total)  # type: ignore[no-any-return]

    def reason_in(self, report: Report) -> CoveyError:
        equations, position = self.exchange.requirements, report.requirement
        if report.cause is Cause.UNMET and position is not None and position < len(equations):
            return Unmet.at(equations[position], equations[position].settings["reason"])
        passes = report.outcome is TaskOutcome.INTERRUPTED or report.cause in _PASSING
        return (Passing if passes else CoveyError)(str(report))


_PASSING = (Cause.NOT_APPROVED, Cause.CRASHED)


def _checks_on(exchange: Exchange) -> Stage:
    """The requirements that can be checked again from an upload alone, such as finite values."""
    known, equations = set(exchange.up), []
    for equation in exchange.task.equations:
        if equation.intrinsic is op.REQUIRE and known.issuperset(equation.reads):
            equations.append(equation)
        elif (
            equation.intrinsic is op.MAP
            and isinstance(body := equation.bodies[0], TracedBody)
            and not body.calls
            and known.issuperset(equation.reads)
            and known.isdisjoint(equation.results)
        ):
            equations.append(equation)
            known.update(equation.results)
    return Stage(CLIENTS, exchange.up, tuple(equations), ())
