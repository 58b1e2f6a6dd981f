"""A paper's first table, and with weights a table of balance."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from covey.errors import CoveyError, first_of
from covey.plotting import Drawing, shown_figure
from covey.report.figures import draw_balance
from covey.report.fits import weights_for_paper
from covey.report.group_tests import (
    FISHER,
    standardised_difference,
    tests_of_counts,
    tests_of_means,
)
from covey.report.results import Result, frame_of, on_bounds, p_value, rounding, table_of
from covey.report.runs import listed
from covey.report.statistics import DASH, Table
from covey.tabular import findings
from covey.tabular.findings import OTHER, Described, Test
from covey.tabular.methods.describe import Describe
from covey.tabular.question import Question
from covey.tabular.schema import name_key

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALL = "Overall"


class Description(Result):
    """Columns over all rows and in each group. A suppressed number is None.

    Attributes:
        groups: The number of rows in each group.
    """

    def __init__(self, question: Question, found: findings.Description, notes: list[str]) -> None:
        assert isinstance(question.method, Describe)
        self._found, self._method, self.groups = found, question.method, found.groups
        self._tests = {name: [*self._tested(name)] for name in found.columns}
        bounds = [
            x
            for n, tests in self._tests.items()
            for test in tests
            for x in on_bounds(f" of `{n}`", test)
        ]
        super().__init__(found.flow, [*notes, *bounds])

    @property
    def table(self) -> pd.DataFrame:
        """The table as a paper has it, with texts such as `12 (4.5%)`."""
        return frame_of(next(self._tables()))

    @property
    def numbers(self) -> pd.DataFrame:
        """Each number's counts, mean, deviation and quartiles, by column and group."""
        heading = ["column", "group", "count", "missing", "mean", "std", "q1", "median", "q3"]
        rows = [
            [name, group, x.count, x.missing, x.mean, _deviation(x), *x.quartiles]
            for name, groups in self._found.columns.items()
            for group, x in zip([ALL, *self.groups], groups, strict=True)
            if x.levels is None
        ]
        return frame_of(Table("", heading, rows), 2)

    def crosstab(self, column: str) -> pd.DataFrame:
        """Returns a category's counts, with a row for each level and a column for each group.

        Args:
            column: A category, or a number that is 0 or 1.
        """
        categories = {
            name_key(n): n for n, x in self._found.columns.items() if x[0].levels is not None
        }
        if (name := categories.get(name_key(column))) is None:
            raise CoveyError(
                f"`{column}` is none of the table's categories, {first_of([*categories.values()])}"
            )
        groups = self._found.columns[name][bool(self.groups) :]
        rows = [[level, *((x.levels or {})[level] for x in groups)] for level in self._levels(name)]
        return frame_of(Table("", [name, *(self.groups or [ALL])], rows), 1)

    @property
    def tests(self) -> pd.DataFrame:
        """Each `statistic`, `df` and `pvalue`, by column and test. The exact p-value is within
        `lower` and `upper`, which equal it unless the test is approximate.
        """
        rows = [
            [name, x.name, x.statistic, x.df, x.pvalue, *(x.bounds or [x.pvalue] * 2)]
            for name, tests in self._tests.items()
            for x in tests
        ]
        return frame_of(
            Table("", ["column", "test", "statistic", "df", "pvalue", "lower", "upper"], rows), 2
        )

    @property
    def smd(self) -> pd.DataFrame:
        """Each column's absolute standardised difference, `unweighted` and perhaps `weighted`."""
        heading = ["column", "unweighted", *["weighted"] * bool(self._method.weights)]
        return frame_of(
            Table("", heading, [[n, *self._differences(n)] for n in self._found.columns]), 1
        )

    def plot(self) -> "Figure":
        """Returns a plot of the standardised differences, before weighting and after."""
        if not self._drawings():
            raise CoveyError("the plot of balance needs `by` and `weights`")
        return shown_figure(self._drawings()["balance"])

    def _tested(self, name: str) -> Iterator[Test]:
        whole, *groups = self._found.columns[name]
        if groups and not self._method.weights:
            yield from (tests_of_means if whole.levels is None else tests_of_counts)(groups)
            yield from filter(None, [self._found.rank_tests.get(name)])

    def _differences(self, name: str) -> list[float | None]:
        sides = [self._found.columns[name][1:], self._found.weighted.get(name, [])]
        return list(map(standardised_difference, sides[: 1 + bool(self._method.weights)]))

    def _levels(self, name: str) -> list[str]:
        """Without that for other values, unless it has rows or may be the only one that has."""
        levels = self._found.columns[name][0].levels or {}
        return [n for n, count in levels.items() if n != OTHER or count != 0]

    def _headline(self) -> str:
        return f"A description of {self._rows_in_words}{self._by}"

    def _opening(self) -> Iterator[str]:
        by = self._method.by
        groups = f", over all and for each value of {by.plain_name}" if by else ""
        yield f"This describes {listed(self._found.columns)}{groups}."

    @property
    def _by(self) -> str:
        return f", by {self._method.by.plain_name}" if self._method.by else ""

    def _tables(self) -> Iterator[Table]:
        found, is_weighted = self._found, bool(self._method.weights)
        sizes = [f"{name} (n = {n:,})" for name, n in [(ALL, self.nobs), *self.groups.items()]]
        more = ["SMD", *["p", "Test"] * (not is_weighted)] * bool(self.groups)
        rows = [
            row for name, groups in found.columns.items() for row in self._rows(name, groups, 0)
        ]
        unweighted = Table(
            "table",
            ["Characteristic", *sizes, *more],
            [x[: 1 + len(sizes) + len(more)] for x in rows],
            f"Characteristics{self._by}",
            _FOOTNOTE,
        )
        if is_weighted:
            sizes = [
                f"{name} (effective n = {n:,.0f})"
                for name, n in zip(self.groups or [ALL], found.effective, strict=True)
            ]
            rows = [
                row
                for name, groups in found.weighted.items()
                for row in self._rows(name, groups, 1)
            ]
            heading = ["Characteristic", *sizes, *more]
            yield Table(
                "weighted",
                heading,
                [x[: len(heading)] for x in rows],
                f"Weighted characteristics{self._by}",
            )
        yield unweighted

    def _rows(self, name: str, groups: Sequence[Described], side: int) -> Iterator[list[str]]:
        """A column's rows, with a difference, a p-value and a test. `side` is 1 with weights."""
        whole, tests, blank = self._found.columns[name][0], self._tests[name], ["", "", ""]
        difference = rounding(1, 3)(self._differences(name)[side])
        tested = [[p_value(x.pvalue), x.name] for x in tests] + [[DASH, ""]] * 2
        if whole.levels is None:
            written = rounding(_deviation(whole) or 0, 1)
            cells = [
                DASH if x.mean is None else f"{written(x.mean)} ({written(_deviation(x))})"
                for x in groups
            ]
            ranked = self._found.rank_tests.get(name)
            yield [
                f"{name}, mean (SD)",
                *cells,
                difference,
                *tested[len(tests) if tests == [ranked] else 0],
            ]
            if not side:
                cells = [_median(written, *x.quartiles) for x in groups]
                yield [f"{name}, median [IQR]", *cells, "", *tested[len(tests) - bool(ranked)]]
        else:
            yield [
                f"{name}, {'%' if side else 'n (%)'}",
                *[""] * len(groups),
                difference,
                *tested[0],
            ]
            for level in self._levels(name):
                yield [f"  {level}", *(_share(x, level, side) for x in groups), *blank]
        if not side and any(x.missing != 0 for x in groups):
            yield [
                "  missing",
                *(DASH if x.missing is None else f"{x.missing:,}" for x in groups),
                *blank,
            ]

    def _data(self) -> Iterator[Table]:
        counts = [
            [name, level, group, (x.levels or {})[level]]
            for name, groups in self._found.columns.items()
            for level in self._levels(name)
            for group, x in zip([ALL, *self.groups], groups, strict=True)
        ]
        tables = [
            table_of("numbers", self.numbers),
            Table("counts", ["column", "level", "group", "rows"], counts),
        ]
        tables += [table_of("tests", self.tests), table_of("smd", self.smd)] * bool(self.groups)
        return (table for table in tables if table.rows)

    def _drawings(self) -> dict[str, Drawing]:
        if not (self._method.weights and self.groups):
            return {}
        differences = {name: self._differences(name) for name in self._found.columns}
        return {"balance": functools.partial(draw_balance, differences=differences)}

    def _methods(self) -> Iterator[str]:
        yield "Numbers are given as mean (SD) and median [IQR], and categories as n (%)."
        if names := dict.fromkeys(
            _PAPER[x.name]
            for name, tests in self._tests.items()
            for x in tests[: 1 + (self._found.columns[name][0].levels is None)]
        ):
            yield f"Groups were compared with {', '.join(names)}."
        if weights := self._method.weights:
            yield f"We report standardised differences with {weights_for_paper(weights)}."


_FOOTNOTE = (
    "Percentages are of the rows that have a value. SMD is the absolute standardised difference."
)
_PAPER = {
    "Welch's t": "Welch's t test",
    "ANOVA": "analysis of variance",
    "chi-square": "Pearson's chi-square test",
    FISHER: "Fisher's exact test",
    "Mann-Whitney": "the Mann-Whitney test",
    "Kruskal-Wallis": "the Kruskal-Wallis test",
}


def _deviation(column: Described) -> float | None:
    return column.variance and math.sqrt(column.variance)


def _median(written: Any, low: float | None, median: float | None, high: float | None) -> str:
    return DASH if median is None else f"{written(median)} [{written(low)}, {written(high)}]"


def _share(column: Described, level: str, is_weighted: int) -> str:
    if (value := (column.levels or {})[level]) is None:
        return DASH
    if is_weighted:
        return f"{value:.1%}"
    return f"{value:,.0f} ({value / column.count:.1%})" if column.count else f"{value:,.0f}"
