"""Checking an exchange's uploads, and adding them up one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from covey.compiler.fold import Arrays, Fold
from covey.compiler.plan import Exchange, Stage
from covey.coordinator.dispatch import Assignment
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.messages import UNDECIDED, Cause, Report, TaskOutcome
from covey.federation.records import R
from covey.ir import intrinsics as op
from covey.ir import randomness, repeatable
from covey.ir.outcome import Unmet
from covey.ir.precision import full_precision
from covey.ir.program import Group, Values, Var
from covey.ir.trees import Array
from covey.runtime.payloads import PayloadSpec
from covey.runtime.stages import StageRunner
from covey.types import CLIENTS, Federated, Tensor
from covey.wire.messages import PayloadKind

_NO_SEED = randomness.root_seed(0)  # for stages that draw no key


class Transient(CoveyError):
    """A reason for leaving a site out that may be gone if the round is tried again."""


class Uploads:
    """Reads, checks and adds up one exchange's uploads. `vars` are what a site sends unmasked."""

    def __init__(self, exchange: Exchange, vars: Group) -> None:
        self.exchange, self.vars = exchange, vars
        self._checks, self._arrival = map(StageRunner, (_checks_on(exchange), exchange.arrival))
        fold = Fold(exchange.in_the_clear)
        self._zero = repeatable.jit(fold.zero)
        self._accumulate = repeatable.jit(fold.accumulate, donate_argnums=0)

    def spec(self, task: str, masked: int | None = None) -> PayloadSpec:
        """The payload to expect for `task`: the values in the clear, then `masked` bytes."""
        more = [] if masked is None else [Var(Federated(Tensor("uint8", (masked,)), CLIENTS))]
        return PayloadSpec(PayloadKind.CONTRIBUTION, task, (*self.vars, *more))

    def read(
        self, assignment: Assignment, context: Values, masked: int | None, check: bool
    ) -> tuple[Values, Array]:
        """Read an upload, and run the arrival stage on it. Raises unless it may count.

        Returns the values of both, and the upload's masked bytes.
        """
        with self._answered(assignment):
            arrays = self.spec(assignment.task.id, masked).read(assignment.upload)
        values = dict(zip(self.vars, arrays, strict=False))
        try:
            if check:
                self._checks(values, _NO_SEED)
            values |= self._arrival(values | context, _NO_SEED)
        except ValueError:  # an export takes no empty array where a size is unknown
            raise CoveyError("its upload was refused: The plan cannot take its sizes.") from None
        return values, None if masked is None else arrays[-1]

    def read_record(self, assignment: Assignment, kind: type[R]) -> R:
        with self._answered(assignment):
            return records.read(assignment.upload, kind)

    @contextmanager
    def _answered(self, assignment: Assignment) -> Iterator[None]:
        if assignment.fault:  # the coordinator's own storage failed, which ends the job
            raise assignment.fault
        if assignment.report:
            raise self._reason_in(assignment.report)
        try:
            yield
        except CoveyError as error:
            cause = str(error).splitlines()[-1].strip()  # the lines before name the file
            raise CoveyError(f"its upload was refused: {cause}") from None

    def zero(self) -> list[Arrays]:
        if not self.exchange.in_the_clear.aggregations:  # which saves compiling
            return []
        with full_precision():
            return self._zero()  # type: ignore[no-any-return]

    def add(self, total: list[Arrays], values: Values) -> list[Arrays]:
        if not total:
            return total
        with full_precision():
            upload = [values[var] for var in self.exchange.in_the_clear.aggregated]
            total = self._accumulate(total, upload)
        return jax.block_until_ready(total)  # type: ignore[no-any-return]

    def _reason_in(self, report: Report) -> CoveyError:
        equations, position = self.exchange.requirements, report.requirement
        if report.cause is Cause.UNMET:
            if position is None or position >= len(equations):
                return Unmet(str(report))
            return Unmet.at(equations[position], equations[position].settings["reason"])
        passes = report.outcome is TaskOutcome.INTERRUPTED or report.cause in _TRANSIENT
        return (Transient if passes else CoveyError)(str(report))


_TRANSIENT = (*UNDECIDED, Cause.CRASHED, Cause.STORAGE)


def _checks_on(exchange: Exchange) -> Stage:
    """The requirements that can be checked again from an upload alone, such as finite values."""
    known, equations = set(exchange.up), []
    for equation in exchange.task.equations:
        if equation.intrinsic is op.REQUIRE and known.issuperset(equation.reads):
            equations.append(equation)
        elif (
            equation.intrinsic is op.MAP
            and equation.is_portable
            and known.issuperset(equation.reads)
            and known.isdisjoint(equation.results)
        ):
            equations.append(equation)
            known.update(equation.results)
    return Stage(CLIENTS, exchange.up, tuple(equations), ())
