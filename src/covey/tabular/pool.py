"""One party's part in answering a question: its rows, the other sites, and the rules in force."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey import wire
from covey.errors import CoveyError
from covey.privacy.accounting import Charge
from covey.privacy.noise import Entropy, Stream, noised
from covey.tabular.audit import Audit, Partition, counts_of
from covey.tabular.disclosure import Flags
from covey.tabular.expressions import columns_in
from covey.tabular.releases import Memory, Result
from covey.tabular.schema import Frozen
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, collected, summed

MIN_CELL = 5  # at a site with the default policy
POOLED_FROM = 3  # sites. Of two, each can subtract its own part from a total.
MinCell = Annotated[int, msgspec.Meta(ge=0, le=10**6)]


class Noise(Frozen, frozen=True):
    """Differential privacy for each row. A site counts the cost itself, from the `multiplier`."""

    multiplier: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    epsilon: Annotated[float, msgspec.Meta(ge=1e-3, le=500)]
    delta: Annotated[float, msgspec.Meta(ge=1e-12, le=1e-3)]


class Rules(Frozen, frozen=True):
    """What a question itself asks for. Its sums are masked if `threshold` sites are needed."""

    threshold: Annotated[int, msgspec.Meta(ge=0, le=2**14)] = 0
    min_cell: MinCell = 0
    noise: Noise | None = None


class Previewed(Exception):
    """Ends a question that was only to be checked, before any sum of values."""


@dataclass
class Party:
    """What a party brings to a question, beside its rows. The coordinator has no `name`.

    `pin` is called with the question's sites, and raises if it has had others. `approved` is as in
    `Audit`.
    """

    name: str = ""
    min_cell: int = 0
    memory: Memory = field(default_factory=Memory)
    data_set: str = ""
    approved: Collection[str] = ()
    pin: Callable[[list[str]], None] = lambda sites: None
    is_preview: bool = False


class _Present(Frozen, frozen=True):
    min_cell: MinCell
    results: list[Result]
    sites: list[str] = []


class Pool:
    """What a method works with. `least` is the largest `min_cell` of the question and its sites.

    `is_pooled` says that readers see only totals over enough sites, so that the rules apply to
    those. `notes` are for the analyst, and `charges` has the cost of the noise drawn so far.
    """

    def __init__(self, rows: Selected, rules: Rules, party: Party, job: str, title: str) -> None:
        self.rows, self.rules, self.party, self._job = rows, rules, party, (job, title)
        self.notes, self.charges, self.entropy = list[str](), list[Charge](), Entropy()
        self._draws = 0

    def roll_call(self) -> Steps[None]:
        """Settle who takes part, and which earlier results all of them remember."""
        party, rules = self.party, self.rules
        own = _Present(party.min_cell, list(party.memory.results().values()))
        told = yield from collected(msgspec.json.encode(own), _agreed)
        present = msgspec.json.decode(told, type=_Present)
        party.pin(present.sites)
        least = max(present.min_cell, rules.min_cell, party.min_cell)
        self._open(present.sites, least, present.results)

    def alone(self) -> "Pool":
        """This site by itself, for results that are to leave unmasked.

        They are compared with the earlier ones in which a reader could see this site's part.
        """
        pool = Pool(self.rows, Rules(), self.party, *self._job)
        pool._open([self.party.name], self.least, [])
        pool.audit.is_relevant = lambda each: (
            (len(each.sites) < POOLED_FROM or each.is_by_site) and each.job != self._job[0]
        )
        return pool

    def _open(self, sites: list[str], least: int, results: list[Result]) -> None:
        self.sites, self.least, party = sites, least, self.party
        self.is_pooled = bool(self.rules.threshold) and len(sites) >= POOLED_FROM
        about = Result(*self._job, sites, self.rows.selection.schema.notation.header, [])
        table = party.memory, party.data_set, self.rows.cells
        approved = party.approved if party.name else None
        self.audit = Audit(*table, about, least, results if self.is_pooled else None, approved)

    @property
    def has_rules(self) -> bool:
        return self.least > 1

    @property
    def few(self) -> str:
        """How messages speak of a small count."""
        return f"fewer than {self.least} rows" + " at a site" * (not self.is_pooled)

    def set_of(self, rows: Selected, name: str = "") -> Partition:
        selection = rows.selection
        columns = {column for condition in selection.where for column in columns_in(condition)}
        return Partition(
            "rows", name or f"the count of {selection.rows_in_words}", columns, rows.labels
        )

    def check(self, partitions: Sequence[Partition]) -> Steps[None]:
        """Fill in partitions of one set of rows, which is the first. `settle` must follow."""
        if self.has_rules:
            yield from self.audit.check(partitions)
            return
        for each, counts in zip(
            partitions, (yield from summed(*counts_of(partitions))), strict=True
        ):
            each.counts, each.total = counts, int(counts.sum())

    def require(self, rows: Partition) -> int:
        """The number of rows in a set that has been checked. Refuses if it is small."""
        if not rows.is_shown:
            raise CoveyError(
                f"{rows.name} is refused, since it rests on {self.few}. Choose more "
                f"rows{self.or_mask}."
            )
        return int(rows.counts[0])

    @property
    def or_mask(self) -> str:
        return "" if self.is_pooled else ", or ask three sites or more with masked sums"

    def settle(self) -> Steps[None]:
        """Have every site accept and remember what was checked. Only then may its results leave."""
        if self.audit.overlaps:  # so that no site remembers a result that may never be given
            self.audit.require_approval()
            yield from collected(None, lambda _: None)
        if self.has_rules:
            self.audit.record()
            yield from collected(None, lambda _: None)
        if self.party.is_preview:
            raise Previewed

    def judged(self, counts: NDArray[Any], rule: Callable[[Any], Any]) -> Steps[Flags]:
        """Apply `rule`, which says what to withhold, to the counts that a reader could see."""
        if self.is_pooled:
            return np.asarray(rule(*(yield from summed(counts))))
        (others,) = yield from summed(own := np.asarray(rule(counts)))
        return np.asarray(own | (others > 0))

    def stream(self) -> Stream:
        self._draws += 1
        return self.entropy.stream(self._draws)

    def begin_round(self, entropy: Entropy) -> None:
        self.entropy, self._draws = entropy, 0

    def noised(
        self, parts: Sequence[tuple[NDArray[Any], float]], rate: float = 1, factor: float = 1
    ) -> list[Any]:
        """One noisy release of totals, each with its L2 sensitivity, over a sample at `rate`.

        It has `factor` times the question's noise.
        """
        assert self.rules.noise
        multiplier, stream = factor * self.rules.noise.multiplier, self.stream()
        self.charges.append(Charge(multiplier, rate))
        scale = multiplier * len(parts) ** 0.5
        return [noised(np.asarray(x, float), (scale * reach, stream)) for x, reach in parts]


def pinned_sites(path: Path) -> list[str]:
    return list(wire.load(path, tags=())) if path.exists() else []


def pin_sites(path: Path, sites: list[str]) -> None:
    """Hold a question to its first sites, even across a restart."""
    if not (pinned := pinned_sites(path)):
        wire.dump(sites, path)
    elif pinned != sites:
        raise CoveyError(f"the question began with the sites {pinned}, and may have no others")


def _agreed(sent: dict[str, bytes]) -> bytes:
    present = {site: msgspec.json.decode(each, type=_Present) for site, each in sent.items()}
    results, holders = dict[str, Result](), Counter[str]()
    for site, each in present.items():
        own = {result.id: result for result in each.results if site in result.sites}
        results |= own
        holders.update(own.keys())
    agreed = [r for id, r in sorted(results.items()) if holders[id] == len(sent.keys() & r.sites)]
    least = max(each.min_cell for each in present.values())
    return msgspec.json.encode(_Present(least, agreed, list(sent)))
