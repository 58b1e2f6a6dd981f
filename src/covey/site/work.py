"""Running one exchange of a job at a site: from the download's file to the upload's."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey.compiler.plan import Stage
from covey.federation import records
from covey.federation.messages import Cause, Failure, Purpose, Report, Task
from covey.federation.offers import SignedOffer
from covey.ir import allocator
from covey.ir.bodies import cause_of
from covey.ir.intrinsics import NOISY_SHARE
from covey.ir.outcome import Unmet
from covey.ir.program import Values, Var
from covey.ir.randomness import Seeds
from covey.job.installed import supplied
from covey.privacy.noise import Entropy
from covey.privacy.rings import masked_bytes
from covey.runtime.caches import CacheCleaner
from covey.runtime.payloads import PayloadSpec, release_payloads, uploaded
from covey.runtime.stages import StageRunner
from covey.site.orders import Context, Order, Result, Workspace, failing_as
from covey.site.own_code import run_own
from covey.site.rows import JobRows, job_rows
from covey.site.validation import ValidPart, validated
from covey.types import CLIENTS, Tensor
from covey.wire.messages import PayloadKind

_Runner = Callable[[Values, Seeds, Entropy], Values]

log = logging.getLogger("covey")


class Fallback:
    """Stands in for a task that failed under a privacy budget, so that no failure is reported.

    Code that sees `raw` values is skipped. Zeros take the place of its results, and get the usual
    noise. `unchanged` maps each variable of the new state to that of the old, which is kept.
    """

    def __init__(self, task: Stage, raw: Collection[Var], unchanged: Mapping[Var, Var]) -> None:
        run = [e for e in task.equations if e.intrinsic is NOISY_SHARE or _none_in(raw, e.results)]
        self._left = [var for e in task.equations if e not in run for var in e.results]
        inputs, self._unchanged = (*task.inputs, *self._left), unchanged
        self._stage = StageRunner(replace(task, inputs=inputs, equations=tuple(run)))

    def _kept(self, values: Values) -> Values:
        pairs = self._unchanged.items()
        return {new: values[old] for new, old in pairs if new in self._left and old in values}

    def __call__(self, values: Values, seed: Seeds, entropy: Entropy) -> Values:
        """Run with the failed attempt's `entropy`, so that failing cannot choose between draws."""
        stand_ins = {var: _blank(var) for var in self._left}
        stand_ins |= self._kept(values)
        return self._stage(values | stand_ins, seed, entropy)


def _none_in(raw: Collection[Var], vars: Collection[Var]) -> bool:
    return not any(var in raw for var in vars)


def _blank(var: Var) -> Any:
    if not isinstance(type := var.type.member, Tensor):
        return []
    return np.broadcast_to(
        np.zeros((), type.numpy), [1 if n is None else n for n in type.shape or ()]
    )


class LoadedJobs:
    """The engine's compiled jobs."""

    def __init__(self, context: Context) -> None:
        self._context, self._cleaner = context, CacheCleaner()
        self._jobs: dict[Workspace, LoadedJob] = {}

    def carry_out(self, order: Order) -> Result:
        before = len(self._jobs)
        self._jobs = {files: job for files, job in self._jobs.items() if files in order.running}
        self._cleaner.sweep(before - len(self._jobs), len(self._jobs))
        if not (order.task or order.is_approved) or order.job not in self._jobs:
            self._jobs[order.job] = LoadedJob(order.job, self._context)
        return self._jobs[order.job].carry_out(order)


class LoadedJob:
    """A job in the engine, which holds its compiled code and its rows between tasks.

    Making one validates the job, and runs none of it.
    """

    def __init__(self, files: Workspace, context: Context) -> None:
        self._context, self._files = context, files
        with failing_as(Cause.MALFORMED):
            offer = records.read(self._files.offer, SignedOffer).offer()
        self._parts = validated(offer, context)
        self._stages: dict[Purpose, list[StageRunner]] = {}
        self._rows: dict[Purpose, JobRows] = {}
        self._defined: dict[Path, dict[str, Any]] = {}

    def carry_out(self, order: Order) -> Result:
        if order.task or order.is_approved:
            self._load()
        if order.task:
            exchanges = self._parts[order.task.purpose].review.exchanges
            with allocator.suited_to(max(traffic.bytes_down for traffic in exchanges)):
                try:
                    return self._run(order.task, order.rows)
                except Failure:
                    self._defined.clear()  # so that a loader which is mended runs anew
                    raise
                finally:
                    release_payloads()
        reviews = {purpose: part.review for purpose, part in self._parts.items()}
        return Result(Report(Cause.DONE), review=reviews)

    def _load(self) -> None:
        """Run the owner's Python files that the job names, and make its stages ready."""
        for purpose, part in self._parts.items():
            if purpose not in self._stages:
                with failing_as(Cause.PYTHON):
                    allowed = self._context.python_files
                    plan = supplied(part.plan, CLIENTS, allowed, purpose, self._run_file)
                self._stages[purpose] = [StageRunner(exchange.task) for exchange in plan.exchanges]

    def _run_file(self, path: Path) -> dict[str, Any]:
        """A job's file runs once for training, scoring and loaders, since it may hold a model."""
        if path not in self._context.python_files.values():
            return run_own(path)
        if path not in self._defined:
            self._defined[path] = run_own(path)
        return self._defined[path]

    def _run(self, task: Task, used: int | None) -> Result:
        part, is_test = self._parts[task.purpose], task.purpose != "train"
        exchange = part.plan.exchanges[task.exchange]
        with failing_as(Cause.MALFORMED):
            spec = PayloadSpec(PayloadKind.DOWNLOAD, task.place(), exchange.down)
            values = dict(zip(spec.vars, spec.read(self._files.download(task.id)), strict=True))
        values |= self._remembered(part, task)
        if task.purpose not in self._rows:
            self._rows[task.purpose] = job_rows(
                part, self._files, task.purpose, self._context, used, self._run_file
            )
        values[part.plan.round.rows] = (own := self._rows[task.purpose]).rows
        with failing_as(Cause.RAISED):
            values |= self._computed(task, values, self._runner(part, task))
        own.fingerprint.keep(self._files.fingerprint(task.purpose))
        kept = _kept_after(part, task, task.exchange)
        if kept.vars and not (is_test and kept.kind is PayloadKind.STATE):
            is_state = kept.kind is PayloadKind.STATE  # the rest is needed only within this round
            kept.write([values[var] for var in kept.vars], self._files.kept(task.id), is_state)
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
        # A power cut may lose what an earlier exchange kept, and the round is then tried again.
        with failing_as(Cause.STOPPED if task.exchange else Cause.STATE_LOST):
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
