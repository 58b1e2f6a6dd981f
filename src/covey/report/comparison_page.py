"""What a comparison shows, and its three forms: a page, a notebook's cell and plain text."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from covey.federation.records import printable
from covey.report import comparison_tables as columns
from covey.report.charts import Chart, chart
from covey.report.comparison_tables import Column, Target
from covey.report.differences import abridged, differing_details, scored_rows_of, unexplained
from covey.report.pages import client_table, is_of_clients, render, so_far, some_charts
from covey.report.run_groups import RunGroup, is_named_by
from covey.report.runs import RunReport, size, titled

_HEADLINE_SCORES = 2
_MOST_COLUMNS = 5  # of a table of further scores, and of one of settings
_LINE = 100  # characters, beyond which plain text lists the settings run by run

T = TypeVar("T")


class Table(NamedTuple):
    """A row for each run. `parts` has the titles of the columns under each heading."""

    parts: dict[str, list[str]]
    rows: list[list[str]]


@dataclass(frozen=True)
class Overview:
    """`metrics` are those of any run, with the most telling first.

    `left_out` tells of folders that had no run to compare.
    """

    entries: list[RunGroup]
    metrics: list[str]
    target: Target | None
    left_out: list[str]

    @functools.cached_property
    def runs(self) -> list[RunReport]:
        return [run for entry in self.entries for run in entry.runs]

    @functools.cached_property
    def settings(self) -> dict[str, list[str]]:
        names = {name: None for entry in self.entries for each in entry.settings for name in each}
        return {name: [entry.setting(name) for entry in self.entries] for name in names}

    @functools.cached_property
    def hashes(self) -> dict[str, list[str]]:
        """By verdict, such as "code differs", the letters of each entry's runs."""

        def of_entries(letters: Iterator[str]) -> list[str]:
            own = (itertools.islice(letters, len(entry.runs)) for entry in self.entries)
            return [", ".join(dict.fromkeys(each)) for each in own]

        return {verdict: of_entries(iter(x)) for verdict, x in unexplained(self.runs).items()}

    @functools.cached_property
    def differences(self) -> dict[str, list[str]]:
        found = {name: x for name, x in self.settings.items() if len({*x}) > 1}
        details = {n: [x.detail(n) for x in self.entries] for n in differing_details(self.runs)}
        return found | {n: x for n, x in details.items() if len({*x}) > 1} | self.hashes

    @property
    def shared(self) -> dict[str, str]:
        return {name: x[0] for name, x in self.settings.items() if name not in self.differences}

    @property
    def difference_tables(self) -> list[Table]:
        """They leave out a setting by which the runs are named."""
        brief = {name: abridged(texts) for name, texts in self.differences.items()}
        brief = {n: x for n, x in brief.items() if not all(map(is_named_by, self.entries, x))}
        return [
            Table({"": names}, [*map(list, zip(*(brief[name] for name in names), strict=True))])
            for names in _evenly(list(brief))
        ]

    @property
    def verdict(self) -> str:
        """What differs, in a sentence or two."""
        named = [name for name in self.differences if name not in self.hashes]
        text = f"On record, the runs differ in: {', '.join(named)}." * bool(named)
        text += " That may hide other differences in code or data." * bool(named)
        if self.hashes:
            text += f" The {' and the '.join(self.hashes)}, and nothing on record says how."
            text += " Runs with the same letter are alike in that."
        return text.strip() or f"Nothing on record differs{', but for the seed' * self.has_means}."

    @property
    def has_means(self) -> bool:
        return len(self.runs) > len(self.entries)

    @functools.cached_property
    def parts(self) -> dict[str, list[Column]]:
        """All columns by their headings, in a summary's order, and then the costs."""
        parts = {
            "Last round": list(map(columns.at_last_round, self.metrics)),
            "Best validation round": columns.at_best_round(self.runs, self.metrics),
        }
        if self.target:
            parts[self.target.in_words] = columns.to_target(self.target)
        return parts | {"In all": columns.COSTS}

    @functools.cached_property
    def _headline(self) -> dict[str, list[Column]]:
        last, best, *target, _ = self.parts.items()
        score = self.target.score if self.target else ""

        def first(found: list[Column], name: str) -> list[Column]:
            return sorted(found, key=lambda each: each.name != name)[:_HEADLINE_SCORES]

        scores = [each for each in last[1] if each.name != "epsilon"]
        return {
            last[0]: first(scores, score) + [each for each in last[1] if each not in scores],
            best[0]: best[1][:1] + first(best[1][1:], f"best_{score}"),
        } | dict(target)

    @property
    def summary(self) -> Table:
        return self._table(self._headline)

    @property
    def further_tables(self) -> list[Table]:
        """All that the summary has no room for."""
        rest = {
            heading: [each for each in found if each not in self._headline.get(heading, ())]
            for heading, found in self.parts.items()
        }
        return [self._table({h: some}) for h, found in rest.items() for some in _evenly(found)]

    @property
    def notes(self) -> list[str]:
        """How to read the summary."""
        notes = []
        if self.has_means:
            seeds = [[run.facts["seed"] for run in entry.runs] for entry in self.entries]
            which = f"the seeds {', '.join(seeds[0])}"
            if len({*map(frozenset, seeds)}) > 1:
                which = f"each line's own seeds ({'; '.join(map(', '.join, seeds))})"
            notes += [f"Means over {which}, ± one standard deviation.", *self._not_compared]
        recorded = {name for run in self.runs for name in run.metrics}
        if any(is_of_clients(name, recorded) for name in recorded):
            notes.append("A score whose name ends in mean or worst decile is taken over clients.")
        if self.target:
            some = ", of those that ever improve" * self.target.is_of_some
            chosen = f"The target is the best value that every run reaches{some}. "
            counted = "Bytes are those of training, in both directions."
            notes.append(chosen * self.target.is_default + counted)
        return notes

    @property
    def _not_compared(self) -> list[str]:
        """What the seeds of a mean may differ in, unseen."""
        found: list[str] = []
        for runs in ([run.settings for run in x.runs] for x in self.entries if len(x.runs) > 1):
            is_same = len({str(x.job.get("data")) for x in runs}) == 1
            if not is_same or any(x.rows is None for x in runs):
                found.append("the values in their rows")
                if not runs[0].description.preparation:
                    found += ["how many rows they have" for x in runs if x.rows is None]
                    found += ["their transforms" for x in runs if not x.transforms]
        return [f"Not compared between seeds: {', '.join(dict.fromkeys(found))}."] * bool(found)

    def _on_other_rows(self, purpose: str) -> list[str]:
        """Says so if the lines' scores are not of the same rows. A mean's are all its seeds'."""
        names: dict[frozenset[object], list[str]] = {}
        for entry in self.entries:
            if rows := frozenset(filter(None, (scored_rows_of(x, purpose) for x in entry.runs))):
                names.setdefault(rows, []).append(entry.name)
        sides = " against ".join(f"[{'; '.join(each)}]" for each in names.values())
        return [f"the {purpose} scores are of different rows: {sides}"] * (len(names) > 1)

    @property
    def cautions(self) -> list[str]:
        """Why figures may not be comparable: they are of other rows, or not of the last round."""
        found = [*self._on_other_rows("test"), *self._on_other_rows("validation"), *self.left_out]
        for name, run in ((x.name or each.name, x) for each in self.entries for x in each.runs):
            if why := run.history[-1].get("skipped"):
                last = max((r["round"] for r in run.history if "skipped" not in r), default=0)
                found.append(f"{name} skipped every round after {last}, where it stays: {why}")
            elif run.is_unfinished:
                found.append(f"{name} has only {run.facts['rounds']} rounds")
        return found

    def _table(self, parts: dict[str, list[Column]]) -> Table:
        every = [each for found in parts.values() for each in found]
        titles = {name: [each.title for each in found] for name, found in parts.items() if found}
        return Table(titles, [[each.text(entry) for each in every] for entry in self.entries])


def page_of(overview: Overview) -> bytes:
    def drawn(metric: str) -> Chart | None:
        values_of = functools.partial(RunReport.values, metric=metric)
        return chart(titled(metric), [entry.series(values_of) for entry in overview.entries])

    lines = [entry.series(functools.partial(so_far, way="up")) for entry in overview.entries]
    sent = chart("Sent by the clients so far", lines, size)
    return render(
        "comparison.html",
        overview=overview,
        charts=some_charts(map(drawn, overview.metrics), sent),
        tables=[] if overview.has_means else list(map(client_table, overview.runs)),
    )


def cell_of(overview: Overview) -> str:
    return render("comparison_cell.html", overview=overview).decode()


def text_of(overview: Overview) -> str:
    names = [entry.name for entry in overview.entries]
    lines = [printable(overview.verdict, 1000)]
    for table in overview.difference_tables:
        aligned = _aligned(table, names)
        lines += ["", *(aligned if max(map(len, aligned)) <= _LINE else _listed(table, names))]
    lines += ["", *_aligned(overview.summary, names), *[""] * bool(overview.notes), *overview.notes]
    return "\n".join([*lines, *(f"note: {printable(each)}" for each in overview.cautions)])


def _aligned(table: Table, names: Sequence[str]) -> list[str]:
    titles = [title for each in table.parts.values() for title in each]
    rows = [["Run", *titles], *([name, *row] for name, row in zip(names, table.rows, strict=True))]
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    above, at = [" " * widths[0]], 1
    for heading, each in table.parts.items():
        heading, at = printable(heading), at + len(each)
        room = sum(widths[at - len(each) : at]) + 2 * (len(each) - 1)
        widths[at - 1] += max(len(heading) - room, 0)
        above.append(heading.ljust(room))
    lines = ["  ".join(above), *("  ".join(map(str.ljust, row, widths)) for row in rows)]
    return [line.rstrip() for line in lines if line.strip()]


def _listed(table: Table, names: Sequence[str]) -> Iterator[str]:
    width = max(len(printable(name)) for name in names)
    for at, title in enumerate(table.parts[""]):
        yield printable(title)
        for name, row in zip(names, table.rows, strict=True):
            yield f"  {printable(name):{width}}  {printable(row[at])}"


def _evenly(items: list[T]) -> list[list[T]]:
    """The items in as few tables as hold them."""
    each = math.ceil(len(items) / max(math.ceil(len(items) / _MOST_COLUMNS), 1))
    return [items[start : start + each] for start in range(0, len(items), each or 1)]
