"""Counts first: holding a question's results against the rules, and against earlier results."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from covey.errors import CoveyError
from covey.tabular import disclosure
from covey.tabular.cells import Cells
from covey.tabular.disclosure import Counts, Flags, is_small, lumped, small_cuts
from covey.tabular.releases import Kind, Labels, Memory, Release, Result
from covey.tabular.schema import name_key
from covey.tabular.sums import Steps, summed

MAX_JOINT = 2**24  # counts, with which one question is compared with earlier ones


class Overlap(CoveyError):
    """A question's rows differ by only a few from those of the `earlier` jobs' results."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(" ".join(reasons.values()))
        self.earlier = list(reasons)


def refusal_of(overlap: str) -> CoveyError:
    """What becomes of an overlap where there is no owner to decide."""
    advice = (
        "Real sites would wait for their owners. Choose the same rows, or ones that differ more. "
        "If a few rows lack a value, list its column under `complete`, and begin again."
    )
    return CoveyError(f"the question is refused. {overlap} {advice}")


@dataclass(eq=False)
class Partition:
    """The rows behind a result, in `size` cells. `labels` has each row's cell from 1 on, or 0.

    Only a `table`, or sums of `values` by group, has several cells. Sums are hidden with any of the
    tables in `guards` whose first `revealed` cells are, since those counts follow from the sums.
    The first `common` cells are categories that are named only because they are not small, which a
    reader knows.

    An audit fills in the rest. `counts` are pooled, though 0 where a site alone has hidden one.
    `rare` cells are small themselves, and `hidden` ones may not be shown.
    """

    kind: Kind
    name: str
    columns: Collection[str]
    labels: Labels
    size: int = 1
    revealed: int = 0
    guards: Sequence["Partition"] = ()
    common: int = 0
    counts: Counts = field(init=False)
    rare: Flags = field(init=False)
    hidden: Flags = field(init=False)
    total: int = field(init=False)  # of all its cells
    filtered: set[str] = field(init=False, default_factory=set)  # the columns that chose its rows

    def __post_init__(self) -> None:
        self.columns = set(map(name_key, self.columns))
        self.rare, self.hidden = np.zeros((2, self.size), bool)

    @property
    def is_shown(self) -> bool:
        return not self.hidden.all()

    def shown(self) -> list[int | None]:
        return [
            None if hides else n for n, hides in zip(self.counts.tolist(), self.hidden, strict=True)
        ]

    def released(self) -> tuple[Release, Labels]:
        """It as a reader can know it, with its hidden cells as one."""
        counts, labels = self.counts[~self.hidden].tolist(), self.labels
        if self.hidden.any():
            counts.append(self.total - sum(counts))
            labels = disclosure.places_of(self.hidden).astype(labels.dtype)[labels]
        return Release(
            self.kind, self.name, sorted(self.columns), counts, sorted(self.filtered)
        ), labels


@dataclass(eq=False)
class _Comparison:
    """A new partition beside an `old` one, which is of an earlier `result` or of this question."""

    old: Partition
    result: Result | None
    own: Counts
    joint: Counts  # pooled, or else the same as `own`


class Audit:
    """One party's audit of one question.

    The rules apply to the pooled counts if there is a list of `agreed` results, which all their
    sites remember. Otherwise they apply to each site's own rows. `approved` are the
    earlier jobs whose overlap with this one the site's owner has accepted, and None at the
    coordinator, which leaves that to the owners. Earlier results are passed over if `is_relevant`
    says no.
    """

    def __init__(
        self,
        memory: Memory,
        data_set: str,
        cells: Cells,
        result: Result,
        least: int,
        agreed: list[Result] | None,
        approved: Collection[str] | None,
    ) -> None:
        self._memory, self._table, self._result = memory, (data_set, cells), result
        self._least, self._agreed, self._approved = least, agreed, approved
        self.is_relevant: Callable[[Result], bool] = lambda result: True
        self._passed, self._unsaved = list[Partition](), list[Partition]()
        self._own_overlaps, self.overlaps = dict[str, str](), dict[str, str]()

    def check(self, partitions: Sequence[Partition]) -> Steps[None]:
        """Count partitions of one set of rows, which is the first, and decide what to hide."""
        own = counts_of(partitions)
        for partition in partitions:
            partition.filtered = set(partitions[0].columns)
        if self._agreed is None:
            yield from self._check_alone(partitions, own)
        else:
            compared = self._compared(partitions, self._earlier(self._agreed, own=False))
            flat = [each for comparisons in compared for each in comparisons]
            totals = yield from summed(*own, *(each.own for each in flat))
            for each, joint in zip(flat, totals[len(own) :], strict=True):
                each.joint = joint
            is_known = self._judge(partitions, totals, compared)
            is_known.update(self._passed)
            self._unsaved += [p for p in partitions if p.is_shown and p not in is_known]
        for partition in partitions:
            partition.total = int(partitions[0].counts[0])
        self._passed += partitions

    def withdraw(self, partitions: Collection[Partition]) -> None:
        """Forget partitions that were checked, and will not be released after all."""
        self._passed = [each for each in self._passed if each not in partitions]
        self._unsaved = [each for each in self._unsaved if each not in partitions]

    def require_approval(self) -> None:
        if self._approved is None:
            return
        if waiting := {j: why for j, why in self._own_overlaps.items() if j not in self._approved}:
            raise Overlap(waiting)

    def record(self) -> None:
        """Remember what has passed, unless it overlaps a result that only some sites remember."""
        with self._memory.locked():
            self._record()

    def _record(self) -> None:
        agreed = {result.id for result in self._agreed or ()}
        remembered = self._memory.results().items()
        others = [x for id, x in remembered if id not in agreed and x.job != self._result.job]
        if sets := [p for p in self._unsaved if p.kind != "table"]:
            earlier = self._earlier(others, own=True)
            known_to_all = dict(self.overlaps)
            for new, comparisons in zip(sets, self._compared(sets, earlier, False), strict=True):
                self._note_overlaps(new, [(c, self._adjusted(c, c.own)) for c in comparisons])
            self.overlaps = known_to_all
        self.require_approval()
        if self._unsaved:
            releases, labels = zip(*(each.released() for each in self._unsaved), strict=True)
            about = self._result
            result = Result(about.job, about.title, about.sites, about.header, list(releases))
            self._memory.add(result, labels, *self._table)
        self._unsaved = []

    def _check_alone(self, partitions: Sequence[Partition], own: list[Counts]) -> Steps[None]:
        """Judge a site's own counts before they leave. What any site hides is hidden in all."""
        earlier = self._earlier(self._memory.results().values(), own=True)
        compared = self._compared(partitions, earlier)
        self._judge(partitions, own, compared)
        self.require_approval()
        self.overlaps = {}  # which the other parties do not know of
        sent = (np.stack([p.counts * ~p.hidden, p.rare, p.hidden]) for p in partitions)
        for partition, total in zip(partitions, (yield from summed(*sent)), strict=True):
            partition.rare |= total[1] > 0
            partition.hidden |= total[2] > 0
            partition.counts = total[0] * ~partition.hidden
        self._unsaved += [p for p in partitions if p.is_shown]

    def _earlier(self, results: Iterable[Result], own: bool) -> Iterator[tuple[Partition, Result]]:
        """The releases of `results` as partitions of today's rows, with own or pooled counts."""
        remembered, nobody = self._memory.results(), np.zeros(len(self._table[1]), np.uint8)
        for result in filter(self.is_relevant, results):
            id = result.id
            found = self._memory.labels(id, *self._table) if id in remembered else None
            for number, release in enumerate(result.releases):
                labels, counts = found[number] if found else (nobody, nobody[:0])
                size = len(release.counts)
                old = Partition(release.kind, release.name, release.columns, labels, size)
                old.filtered = set(release.filtered)
                old.counts = (
                    np.pad(counts, (0, size - len(counts))) if own else np.array(release.counts)
                )
                yield old, result

    def _compared(
        self,
        partitions: Sequence[Partition],
        earlier: Iterable[tuple[Partition, Result]],
        within: bool = True,
    ) -> list[list[_Comparison]]:
        """For each partition, this site's joint counts with every other that it is related to."""
        found: list[list[_Comparison]] = [[] for _ in partitions]
        by_column: dict[str, list[int]] = {}
        for i, new in enumerate(partitions):
            for column in [*new.columns, *[""] * (new.kind == "rows")]:
                by_column.setdefault(column, []).append(i)
        size, joints = 0, dict[tuple[int, ...], tuple[Counts, Labels]]()

        def compare(old: Partition, result: Result | None, start: int) -> None:
            nonlocal size
            is_renamed = result and result.header != self._result.header
            columns = by_column if is_renamed else [*old.columns, *[""] * (old.kind == "rows")]
            related = {i for column in columns for i in by_column.get(column, ())}
            # A table of x where y is so has cells in common with one of y where x is so.
            crossed = (i for column in old.filtered for i in by_column.get(column, ()))
            related |= {i for i in crossed if not partitions[i].filtered.isdisjoint(old.columns)}
            for i in sorted(related):
                if i >= start and ((new := partitions[i]).kind == "values") == (
                    old.kind == "values"
                ):
                    size += (new.size + 1) * (old.size + 1)
                    if size > MAX_JOINT:
                        raise CoveyError(
                            f"comparing it with earlier results takes over {MAX_JOINT:,} counts. "
                            "Ask for fewer columns, categories or bins."
                        )
                    key = id(new.labels), id(old.labels), new.size, old.size
                    if key not in joints:  # which keeps the labels, so that their id is not reused
                        joints[key] = _joint(new, old), old.labels
                    found[i].append(_Comparison(old, result, *[joints[key][0]] * 2))

        last = None
        for old, result in earlier:
            if result is not last:
                joints.clear()
            compare(old, last := result, 0)
        for i, old in enumerate([*self._passed, *partitions] * within, -len(self._passed)):
            compare(old, None, i + 1)
        return found

    def _judge(
        self,
        partitions: Sequence[Partition],
        counts: Sequence[Counts],
        compared: Sequence[list[_Comparison]],
    ) -> set[Partition]:
        """Fill in the partitions. Returns those that an earlier result has released already."""
        rows, is_known = partitions[0], set()
        for new, count, comparisons in zip(partitions, counts, compared, strict=False):
            new.counts, new.rare = count, is_small(count, self._least)
            pairs = [(c, self._adjusted(c, c.joint)) for c in comparisons if c.old.is_shown]
            if new is not rows and not rows.is_shown:
                new.hidden[:] = True
            elif new.kind == "table":
                # Once its rows' overlap with a job is approved, that job hides nothing more.
                joints = [j for c, j in pairs if not (c.result and c.result.job in self.overlaps)]
                new.hidden = disclosure.suppressed(count, joints, self._least, new.common)
            else:
                is_guarded = any(each.hidden[: each.revealed].any() for each in new.guards)
                is_near = any(small_cuts(j, self._least) for c, j in pairs if not c.result)
                new.hidden[:] = new.rare.any() or is_guarded or is_near
                if new.is_shown:
                    self._note_overlaps(new, [(c, joint) for c, joint in pairs if c.result])
            for each, joint in pairs:
                is_alike = each.result and each.old.kind == new.kind
                if is_alike and {*new.columns} <= {*each.old.columns}:
                    is_known |= {new} if disclosure.is_same(lumped(joint, new.hidden)) else set()
        return is_known

    def _note_overlaps(self, new: Partition, pairs: list[tuple[_Comparison, Counts]]) -> None:
        """Note the earlier results from which `new` differs by a few rows, and if any are here."""
        if any(c.old.kind == new.kind and disclosure.is_same(joint) for c, joint in pairs):
            return
        for each, joint in pairs:
            assert each.result
            for side, old_side in small_cuts(joint, self._least):
                self.overlaps.setdefault(each.result.job, self._why(new, each))
                # Rows that no site has now, being deleted or at a site that is gone, concern all.
                if self._adjusted(each, each.own)[side[:, None] != old_side].any():
                    self._own_overlaps.setdefault(each.result.job, self._why(new, each))

    def _adjusted(self, each: _Comparison, joint: Counts) -> Counts:
        """`joint` for the old partition as it was released, with any rows it has lost since."""
        if each.result is None:
            return lumped(joint.T, each.old.hidden).T
        joint, counts = joint.copy(), each.old.counts
        joint[0, 1:] += np.maximum(counts - each.joint[:, 1:].sum(0), 0)
        if len(small := 1 + np.flatnonzero(is_small(counts, self._least))):  # under a lower limit
            joint[:, 0] += joint[:, small].sum(1)
            joint[:, small] = 0
        return joint

    def _why(self, new: Partition, each: _Comparison) -> str:
        assert each.result
        return (
            f"The rows behind {new.name} differ by fewer than {self._least} from those behind "
            f"{each.old.name} in the earlier result {each.result.job} ({each.result.title}), so "
            "subtracting one from the other could give those rows away."
        )


def counts_of(partitions: Sequence[Partition]) -> list[Counts]:
    """A party's own counts. Partitions of the same rows share their labels, to save time."""
    different = {id(each.labels): each.labels for each in partitions}
    found = {key: np.bincount(labels)[1:] for key, labels in different.items()}
    counts = [np.zeros(each.size, np.int64) for each in partitions]
    for each, count in zip(partitions, counts, strict=True):
        count[: len(found[id(each.labels)])] = found[id(each.labels)]
    return counts


def _joint(new: Partition, old: Partition) -> Counts:
    shape = new.size + 1, old.size + 1
    cells = new.labels * np.int64(shape[1]) + old.labels
    joint = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    joint[0, 0] = 0  # the rows outside both, which are no part of either result
    return joint
