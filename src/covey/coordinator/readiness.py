"""Waiting until enough of a job's sites are connected and have agreed to it."""

import time
from collections.abc import Callable, Mapping, Sequence

from covey.coordinator.dispatch import Halted, JobContext
from covey.errors import CoveyError
from covey.federation.messages import UNDECIDED, Cause, Report
from covey.federation.offers import Terms
from covey.ir.outcome import names_by_reason

_CHECKING, _UNDECIDED = "it is checking the job", [str(Report(cause)) for cause in UNDECIDED]
OVERLAP = str(Report(Cause.OVERLAP))


class Readiness:
    """What a job's sites have said of it. `say` is told what the job waits for."""

    def __init__(self, context: JobContext, terms: Terms, say: Callable[[str], None]) -> None:
        self._context, self._terms, self._say = context, terms, say

    def gather(
        self, names: Sequence[str], quorum: int, give_up: float, everyone: Sequence[str] = ()
    ) -> None:
        """Wait until `quorum` of `names` are ready.

        Of `everyone`, also wait for owners to decide, and until the deadline for any other site.
        """
        start = time.monotonic()
        while True:
            unready = {s: why for s in (*names, *everyone) if (why := self.unready(s))}
            refusing = {site for site in unready if self.refuses(site)}
            ready, now = sum(site not in unready for site in names), time.monotonic()
            short = f"{ready} of {quorum} sites that a round needs are ready"
            summary = short if ready < quorum else "the first round waits for the other sites"
            note = with_reasons(summary, names_by_reason(sorted(unready.items())))
            if sum(site not in refusing for site in names) < quorum:
                raise CoveyError(note)
            awaited = (unready.keys() & everyone) - refusing
            if now > start + self._terms.deadline:
                awaited = {site for site in awaited if unready[site] in _UNDECIDED}
            if ready >= quorum and (not awaited or now > give_up):
                return
            if now > give_up:
                raise CoveyError(f"gave up after {self._terms.wait:g} s: {note}")
            self._say("" if set(unready.values()) == {_CHECKING} else note)
            if self._context.halt.wait(min(0.01 + (now - start) / 50, 1)):
                raise Halted

    def refuses(self, site: str) -> bool:
        verdict = self._context.dispatcher.verdict(site, self._context.job)
        return verdict not in (None, Cause.DONE, Cause.STORAGE, *UNDECIDED)

    def unready(self, site: str) -> str | None:
        verdict = self._context.dispatcher.verdict(site, self._context.job)
        if not self._context.dispatcher.is_connected(site):
            return self._context.dispatcher.barred(site) or "it is not connected"
        if verdict is None:
            return _CHECKING
        return None if verdict is Cause.DONE else str(Report(verdict))


def with_reasons(summary: str, reasons: Mapping[str, list[str]]) -> str:
    """The sites with each reason. Those with an overlap are not named, as they have its rows."""
    lines = [
        f"{'some of its sites' if OVERLAP in why else ', '.join(who)}: {why}"
        for why, who in reasons.items()
    ]
    return "\n  ".join([summary, *lines[:10]])
