"""Asking real sites a question about their tables, and keeping a study open for such questions."""

import datetime as dt
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from covey.coordinator.cohort import BelowQuorum, SiteCohort
from covey.coordinator.dispatch import Halted, JobContext
from covey.coordinator.readiness import Readiness, with_reasons
from covey.coordinator.store import PrivacyState
from covey.coordinator.uploads import Transient, Uploads
from covey.errors import CoveyError
from covey.federation.link import backoff
from covey.federation.offers import Offer
from covey.ir.outcome import Outcome, Unmet, names_by_reason
from covey.privacy.rings import Summand, Vector
from covey.runs.client_states import StateStore
from covey.tabular.asking import Asking
from covey.tabular.methods.method import State
from covey.tabular.pool import Party, pin_sites, pinned_sites
from covey.tabular.question import Proposal, Question, decoded
from covey.tabular.rounds import QuestionRounds, exchange_of

T = TypeVar("T")


def checked(offer: Offer) -> Question | Proposal:
    part = offer.parts["train"]
    if part.proposal:
        return decoded(part.proposal, Proposal)
    return decoded(part.question or b"", Question)


def keep_open(
    study: Proposal, offer: Offer, context: JobContext, say: Callable[[str], None]
) -> None:
    """Offer a study to its sites until its last day is over, and `say` who has not agreed."""
    readiness, sites = Readiness(context, offer.terms, say), offer.parts["train"].sites
    while dt.date.today() <= study.until:
        unready = names_by_reason((site, why) for site in sites if (why := readiness.unready(site)))
        say(with_reasons("not all of its sites can answer", unready) if unready else "")
        if context.halt.wait(0.5):
            raise Halted


class AskedSites:
    """A question's real sites, as the round loop sees them.

    Those that answer the first roll call must answer every later exchange, and `pin` is the file
    that lists them. After any break, all of them prepare the question again.
    """

    def __init__(
        self,
        question: Question,
        offer: Offer,
        context: JobContext,
        pin: Path,
        privacy: PrivacyState,
        say: Callable[[str], None],
        audit: Callable[[str, str], None],
    ) -> None:
        self._question, self._offer, self._context, self._pin = question, offer, context, pin
        self._privacy, self._say, self._audit = privacy, say, audit
        self._names, self._readiness = (
            offer.parts["train"].sites,
            Readiness(context, offer.terms, say),
        )
        self._absent = dict[int, Exception]()
        self._asking: Asking | None = None
        self._cohort: SiteCohort | None = None
        self._keys = dict[int, str]()  # of this attempt's first secure sum
        self.rounds_free: dict[str, int] = defaultdict(int)
        self.states, self.receipts, self.pending = StateStore(), dict[str, str](), None

    def prepare(self, round: int) -> QuestionRounds:
        """Take the question through its checks. `round` is the first that is yet to run."""
        asking = self._tried(round, lambda asking: asking)
        return QuestionRounds(
            self._question, asking.answer, self._names, asking.pool.notes, self._privacy.secret
        )

    def run_round(self, round: int, state: State, cohort: Sequence[int]) -> Outcome:
        def run(asking: Asking) -> Outcome:
            assert self._cohort
            outcome = self._cohort.outcome
            if self._question.rules.noise and not self._privacy.charge(round):
                outcome.void = Unmet(
                    "a private round is charged as it begins, and is never run twice"
                )
            else:
                outcome.outputs = list(asking.round(round, state))
                self._audit(f"round {round} counts", ", ".join(asking.pool.sites))
            return outcome

        outcome = self._tried(round, run)
        if not outcome.void:  # since sites would still await the end of the question's checks
            self._cohort = None
        return outcome

    def close(self) -> None:
        pass

    def _tried(self, round: int, work: Callable[[Asking], T]) -> T:
        """Do `work` on the prepared question, and try again for as long as sites may come back."""
        give_up = time.monotonic() + self._offer.terms.wait
        for pause in backoff():
            try:
                result = work(self._prepared(round, give_up))
            except (BelowQuorum, Unmet) as error:
                note, self._asking = self._explained(error), None
                if time.monotonic() > give_up:
                    raise CoveyError(
                        f"gave up after {self._offer.terms.wait:g} s: {note}"
                    ) from None
                self._say(note)
                if self._context.halt.wait(pause):
                    raise Halted from None
            else:
                self._say("")
                return result
        raise AssertionError

    def _prepared(self, round: int, give_up: float) -> Asking:
        names, pinned = self._names, pinned_sites(self._pin)
        quorum = len(pinned) or max(self._offer.terms.quorum, self._question.rules.threshold)
        if self._asking is None:
            self._readiness.gather(pinned or names, quorum, give_up, () if pinned else names)
            self._cohort, self._keys = None, {}
        if self._cohort is None:
            self._uploads, seeds = list[Uploads](), np.zeros(len(names), np.uint64)
            self._cohort = SiteCohort(
                self._context, "train", round, self._uploads, names, seeds, {}, len(names), quorum
            )
            for position, name in enumerate(names):
                if (
                    why := (name not in pinned and _LATE)
                    if pinned
                    else self._readiness.unready(name)
                ):
                    self._cohort.outcome.left_out[position] = self._absent.setdefault(
                        position, Unmet(why)
                    )
        if self._asking is None:
            party = Party(pin=self._keep_to)
            asking = Asking(
                self._question, party, self._context.job, self._offer.title, self._exchange
            )
            asking.prepare()
            self._asking = asking
        return self._asking

    def _keep_to(self, sites: list[str]) -> None:
        assert self._cohort
        pin_sites(self._pin, sites)
        self._cohort.quorum, self._absent = len(sites), dict(self._cohort.outcome.left_out)

    def _exchange(
        self, download: bytes, summands: list[Summand], threshold: int
    ) -> tuple[Sequence[Vector], dict[str, bytes]]:
        cohort = self._cohort
        assert cohort
        exchange = exchange_of(summands, threshold)
        self._uploads.append(Uploads(exchange, exchange.up))
        sent = dict.fromkeys(exchange.downloads[0].reads, np.frombuffer(download, np.uint8))
        cohort.keys = self._keys
        totals, collected = cohort.exchange(len(self._uploads) - 1, sent)
        if summands and not self._keys:
            self._keys = {position: str(cohort.after[position]) for position in cohort.counted}
        clear = (values[exchange.collected[0]].tobytes() for values in collected)
        sites = [self._names[position] for position in cohort.counted]
        return totals[0] if summands else [], dict(zip(sites, clear, strict=True))

    def _explained(self, error: Exception) -> str:
        """Why an attempt broke off. Raises if trying again cannot help."""
        assert self._cohort
        left_out, quorum = self._cohort.outcome.left_out, self._cohort.quorum
        reasons = names_by_reason((self._names[p], str(why)) for p, why in sorted(left_out.items()))
        note = with_reasons(str(error) or f"the question needs {quorum} sites", reasons)
        passing = sum(isinstance(why, Transient) for why in left_out.values())
        if len(self._cohort.counted) + passing < quorum:
            raise CoveyError(note)
        return note


_LATE = "it was not there when the question began"
