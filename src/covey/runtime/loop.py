"""The round loop, which is the same wherever the clients are."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, Protocol, cast

from covey.errors import CoveyError, mistake, warn
from covey.ir.outcome import Outcome
from covey.ir.trees import Array
from covey.job.best import Best
from covey.job.contract import BY_CLIENT, DONE
from covey.job.evaluation import Evaluator
from covey.job.guarantee import Guarantee
from covey.runs.checkpoint import ByClient, Checkpoint, RoundRecord
from covey.runs.client_states import StateStore
from covey.runs.folder import RunFolder
from covey.runs.history import news, record_of, writing_events
from covey.runs.progress import Callback, is_stop
from covey.runs.settings import FORMAT, RunSettings

NO_PRIVACY = "the noise comes from the seed, so it protects nobody"

log = logging.getLogger("covey")


class Rounds(Protocol):
    """A compiled job or a question about a table, as the round loop sees it."""

    @property
    def rounds(self) -> int: ...
    @property
    def patience(self) -> int | None: ...
    @property
    def names(self) -> Sequence[str]: ...
    @property
    def guarantee(self) -> Guarantee | None: ...
    @property
    def secret(self) -> bytes | None: ...
    @property
    def evaluations(self) -> Sequence[Evaluator]: ...
    @property
    def score_every(self) -> int: ...
    @property
    def best(self) -> str | None: ...
    @property
    def is_masked(self) -> bool: ...
    @property
    def client_state_type(self) -> str: ...
    @property
    def has_best_round(self) -> bool:
        """Whether the best model may be another than the latest."""

    def cohort_of(self, round: int) -> tuple[list[int], list[int]]:
        """The clients that take part in a round, and those that are chosen and drop out."""

    def state_after(self, outcome: Outcome) -> Any: ...
    def metrics_of(self, round: int, outcome: Outcome, asked: Sequence[int]) -> RoundRecord: ...
    def is_done(self, state: Any) -> bool: ...
    def laid_out(self, state: Any) -> Any:
        """The weights and the state, as a checkpoint holds them."""

    def resumed(self, stored: Any, first: Any, accept_changes: bool) -> Any:
        """The state to go on from, given a checkpoint's and the `first`."""


class Population(Protocol):
    """A job's clients, simulated or real, as the round loop sees them.

    The loop saves `states`, `receipts` and `pending` in each checkpoint, and restores them.
    """

    states: StateStore
    receipts: dict[str, str]
    pending: Any

    def run_round(self, round: int, state: Any, cohort: Sequence[int]) -> Outcome:
        """Run the plan of the job's round. The clients keep their new states."""


class Tested(Population, Protocol):
    """The clients of a job that has `evaluations`."""

    def run_test(self, evaluation: Evaluator, round: int, state: list[Array]) -> Outcome:
        """Run the plan of the job's validation or test, at the server or at its clients."""


class Loop:
    """Runs a job's rounds. `state` is the server's state after the last round in `history`.

    `best_state` is that after the best round, if this loop ran it without a folder.
    """

    def __init__(self, job: Rounds, state: Any, population: Population) -> None:
        self._job, self._population = job, population
        self.state, self.best = state, Best([], job.best)
        self.best_state: Any = None
        self._client_state_type = job.client_state_type
        self.history: list[RoundRecord] = []
        self.by_client: ByClient = {}

    def run(self, callbacks: list[Callback], folder: RunFolder | None = None) -> None:
        """Run the remaining rounds. A callback gets each record, and returns True to stop."""
        job, told = self._job, set[str]()
        for number in range(len(self.history) + 1, job.rounds + 1):
            if self._has_ended():
                break
            spent: RoundRecord = {"epsilon": job.guarantee.epsilon(number)} if job.guarantee else {}
            if job.guarantee and not job.guarantee.budget.allows(spent["epsilon"]):
                break
            if job.guarantee and not job.secret:
                spent["privacy"] = NO_PRIVACY
            record, notes = self._one_round(number, spent, told)
            self.by_client |= record.pop(BY_CLIENT, {})
            self.best.see(record)
            if folder:
                folder.commit(self._checkpoint(record))
                self._population.states.remove_other_logs()
            elif self.best.round == number:
                self.best_state = self.state
            self.history.append(record)
            for note in notes:
                warn(note)
            answers = [callback(dict(record)) for callback in callbacks]
            if any(map(is_stop, answers)):
                break

    def _has_ended(self) -> bool:
        """Whether all rounds have run, the algorithm is done, or early stopping applies."""
        job, done = self._job, len(self.history)
        is_stale = self.best.is_stale(job.patience)
        return done >= job.rounds or bool(is_stale or (done and job.is_done(self.state)))

    def run_into(
        self,
        folder: RunFolder,
        settings: RunSettings,
        callbacks: list[Callback],
        report: Callable[[RunFolder], None],
        tensorboard: bool = False,
        keeping: Callable[[RunFolder], AbstractContextManager[Callback]] | None = None,
    ) -> None:
        """Run the rounds that `folder` does not hold yet, and call `report` even after an error.

        `keeping` is entered once the folder is locked, and gives a callback that runs first.
        """
        with folder.claimed(settings) as found, ExitStack() as stack:
            if found:
                self._resume(*found, folder.accept_changes)
                self.best = Best(self.history, folder.settings().best)
                done, wanted = len(self.history), self._job.rounds
                what = "so nothing is run" if self._has_ended() else "and goes on from there"
                if self._job.is_done(self.state):
                    what = f"and its algorithm is done, {what}"
                log.warning("%s has %s of %s rounds already, %s", folder.path, done, wanted, what)
            mark = found[0].client_states if found else (0, 0)
            self._population.states = StateStore.opened(folder.path, mark, writable=True)
            if tensorboard:
                events = writing_events(folder.path / "tensorboard" / "covey", self.history)
                callbacks = [stack.enter_context(events), *callbacks]
            if keeping:
                callbacks = [stack.enter_context(keeping(folder)), *callbacks]
            try:
                self.run(callbacks, folder)
            except BaseException as error:
                error.add_note(
                    f"Every finished round is saved. To go on, run the same job into {folder.path}."
                )
                with suppress(CoveyError):
                    report(folder)
                raise
            report(folder)

    def _resume(
        self, checkpoint: Checkpoint, history: list[RoundRecord], accept_changes: bool
    ) -> None:
        if checkpoint.ledger != self._ledger(len(history)):
            raise mistake(
                "the rounds so far did not have this job's privacy, so its epsilon would be wrong",
                "Use another folder, or put the job back as it was.",
            )
        self.state = self._job.resumed(checkpoint.state, self.state, accept_changes)
        if self._client_state_type == "<>":  # so that any stored states can still be read
            self._client_state_type = checkpoint.client_state_type
        self._population.pending = checkpoint.pending
        self._population.receipts = dict(checkpoint.receipts)
        self.history, self.by_client = history, checkpoint.by_client

    def _one_round(
        self, number: int, spent: RoundRecord, told: set[str]
    ) -> tuple[RoundRecord, list[str]]:
        """Run a round and its test. Returns its record, and any warnings not `told` before."""
        job, start = self._job, time.perf_counter()
        cohort, dropped = job.cohort_of(number)
        outcome = self._population.run_round(number, self.state, cohort)
        if not outcome.void:
            self.state = job.state_after(outcome)
        tested: RoundRecord = {}
        for each in job.evaluations if self._is_scored(number) else ():
            scored = cast(Tested, self._population).run_test(each, number, self.state)
            tested |= each.for_history(scored)
        if job.is_done(self.state):
            tested[DONE] = True
        seconds, asked = time.perf_counter() - start, cohort + outcome.extras
        metrics = job.metrics_of(number, outcome, asked) | tested | spent
        record = record_of(
            job.names, number, asked, dropped, outcome, metrics, seconds, job.is_masked
        )
        return record, news(record, outcome, told)

    def _is_scored(self, number: int) -> bool:
        job = self._job
        if not number % job.score_every or number == job.rounds or job.is_done(self.state):
            return True
        return bool(job.guarantee and not job.guarantee.allows(number + 1))

    def _checkpoint(self, record: RoundRecord) -> Checkpoint:
        job, population = self._job, self._population
        weights, state = job.laid_out(self.state)
        return Checkpoint(
            format=FORMAT,
            record=record,
            is_best=self.best.round == record["round"] or not job.has_best_round,
            state=state,
            weights=weights,
            client_state_type=self._client_state_type,
            client_states=population.states.save(),
            receipts=population.receipts,
            ledger=self._ledger(record["round"]),
            by_client=self.by_client,
            pending=population.pending,
        )

    def _ledger(self, rounds: int) -> list[tuple[float, float, int]]:
        charges = self._job.guarantee.ledger(rounds) if self._job.guarantee else []
        return [(float(f"{noise:.12g}"), rate, count) for noise, rate, count in charges]
