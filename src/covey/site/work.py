"""Running one exchange of a job at a site: from the download's file to the upload's."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from covey.federation import records
from covey.federation.messages import Purpose, Task
from covey.federation.offers import SignedOffer
from covey.federation.outcomes import Cause, Failure, Report
from covey.ir.bodies import cause_of
from covey.ir.outcome import Unmet
from covey.ir.program import Var
from covey.ir.randomness import Seeds
from covey.privacy.rings import masked_bytes
from covey.privacy.streams import Entropy
from covey.runtime.installed import supplied
from covey.runtime.payloads import PayloadSpec, uploaded
from covey.runtime.stages import StageRunner, Values
from covey.site.failures import failing_as
from covey.site.fallback import Fallback
from covey.site.orders import Context, Order, Result
from covey.site.rows import JobRows, job_rows
from covey.site.validation import ValidPart, validated
from covey.site.workspace import Workspace
from covey.types import CLIENTS
from covey.wire.payload import PayloadKind

_Runner = Callable[[Values, Seeds, Entropy], Values]

log = logging.getLogger("covey")


class LoadedJob:
    """Making one validates it, and runs nothing. Between tasks it holds compiled code and rows."""

    def __init__(self, files: Workspace, context: Context) -> None:
        self._context, self._files = context, files
        with failing_as(Cause.MALFORMED):
            offer = records.read(self._files.offer, SignedOffer).offer()
        self._parts, self._survey = validated(offer, context), offer.terms.survey
        self._stages: dict[Purpose, list[StageRunner]] = {}
        self._rows: dict[Purpose, JobRows] = {}

    def carry_out(self, order: Order) -> Result:
        if order.task or order.is_approved:
            self._load()
        if order.task:
            return self._run(order.task, order.rows)
        reviews = {purpose: part.review for purpose, part in self._parts.items()}
        return Result(Report(Cause.DONE), review=reviews)

    def _load(self) -> None:
        """Run the owner's Python files that the job names, and make its stages ready."""
        for purpose, part in self._parts.items():
            if purpose not in self._stages:
                with failing_as(Cause.PYTHON):
                    allowed = self._context.python_files
                    plan = supplied(part.plan, CLIENTS, allowed, purpose == "test")
                self._stages[purpose] = [StageRunner(exchange.task) for exchange in plan.exchanges]

    def _run(self, task: Task, used: int | None) -> Result:
        part, is_test = self._parts[task.purpose], task.purpose == "test"
        exchange = part.plan.exchanges[task.exchange]
        with failing_as(Cause.MALFORMED):
            spec = PayloadSpec(PayloadKind.DOWNLOAD, task.place(), exchange.down)
            values = dict(zip(spec.vars, spec.read(self._files.download(task.id)), strict=True))
        values |= self._remembered(part, task)
        if task.purpose not in self._rows:
            place = self._files, task.purpose, self._survey
            self._rows[task.purpose] = job_rows(part, *place, self._context, used)
        values[part.plan.round.rows] = (own := self._rows[task.purpose]).rows
        with failing_as(Cause.RAISED):
            values |= self._computed(task, values, self._runner(part, task))
        own.hold_to(self._files.fingerprint(task.purpose))
        kept = _kept_after(part, task, task.exchange)
        if kept.vars and not (is_test and kept.kind is PayloadKind.STATE):
            kept.write([values[var] for var in kept.vars], self._files.kept(task.id), sync=True)
        clear = uploaded(part.plan, task.exchange, is_test)
        sent = PayloadSpec(PayloadKind.CONTRIBUTION, task.id, clear + exchange.masked)
        path = (self._files.unmasked if exchange.masked else self._files.upload)(task.id)
        size = sent.write([values[var] for var in sent.vars], path)
        size -= sum(np.asarray(values[var]).nbytes for var in exchange.masked)
        size += masked_bytes(exchange.summands, len(part.review.sites))
        return Result(Report(Cause.DONE), rows=own.count, bytes_up=size)

    def _remembered(self, part: ValidPart, task: Task) -> dict[Var, Any]:
        if task.exchange:
            spec = _kept_after(part, task, task.exchange - 1)
        else:
            spec = PayloadSpec(PayloadKind.STATE, "", part.plan.round.client_state.vars)
            if task.after is None:
                return dict(zip(spec.vars, part.first_state, strict=True))
        with failing_as(Cause.STATE_LOST):
            values = spec.read(self._files.kept(task.after or "")) if spec.vars else []
        return dict(zip(spec.vars, values, strict=True))

    def _runner(self, part: ValidPart, task: Task) -> _Runner:
        stage = self._stages[task.purpose][task.exchange]
        if not self._context.data[part.review.data_set].budget:
            return stage
        round = part.plan.round

        def silently(values: Values, seed: Seeds, entropy: Entropy) -> Values:
            try:
                return _ready(stage(values, seed, entropy))
            except Exception:
                log.exception("round %s failed on the rows, so zeros get its noise", task.round)
            unchanged = dict(
                zip(round.next_client_state.vars, round.client_state.vars, strict=False)
            )
            fallback = Fallback(part.plan.exchanges[task.exchange].task, part.raw, unchanged)
            return fallback(values, seed, entropy)

        return silently

    def _computed(self, task: Task, values: Values, run: _Runner) -> Values:
        seed = np.asarray(np.frombuffer(task.seed, "<u8")[0])
        try:
            return _ready(run(values, seed, Entropy()))
        except Unmet as unmet:
            required = self._parts[task.purpose].plan.exchanges[task.exchange].requirements
            reasons = [str(Unmet.at(e, e.settings["reason"])) for e in required]
            position = reasons.index(str(unmet)) if str(unmet) in reasons else None
            raise Failure(Cause.UNMET, str(unmet), position) from None
        except Exception as error:
            raise cause_of(error) from None


def _ready(values: Values) -> Values:
    return {var: jax.block_until_ready(value) for var, value in values.items()}


def _kept_after(part: ValidPart, task: Task, number: int) -> PayloadSpec:
    """What the site holds after an exchange. After the last, that is its new state."""
    plan = part.plan
    if number == len(plan.exchanges) - 1:
        return PayloadSpec(PayloadKind.STATE, "", plan.program.outputs_at(CLIENTS))
    kept = tuple(var for var in plan.exchanges[number].kept if var is not part.plan.round.rows)
    return PayloadSpec(PayloadKind.KEPT, task.place(number), kept)
