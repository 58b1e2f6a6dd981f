"""What every statistical result offers: tables for a journal, its flow of rows, and its files."""

import abc
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from covey._version import __version__
from covey.errors import CoveyError
from covey.federation.records import printable
from covey.plotting import Drawing
from covey.report.sections import Section
from covey.report.statistics import DASH, Table, in_html
from covey.report.word import in_word
from covey.tabular.findings import Flow, Test
from covey.wire import files

PathLike = str | os.PathLike[str]
ON_CAUSES = "These are associations, which do not by themselves show a cause."
_SIGNS = {"==": "is", "!=": "is not", ">=": "\u2265", "<=": "\u2264"}


class TestResult(NamedTuple):
    """If the p-value is approximate, `bounds` has the range in which the exact one lies."""

    statistic: float | None
    pvalue: float
    df: float | None
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(cls, test: Test) -> "TestResult":
        return cls(test.statistic, test.pvalue, test.df, test.bounds)


class Summary(str):
    """A text that a prompt shows without quotes, and a notebook as tables."""

    html = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


class Result(abc.ABC):
    """The answer to one statistical question.

    Attributes:
        nobs: The number of rows that were analysed.
        dropped: The rows that were left out for a missing value, by the first column they lack.
        notes: What was suppressed or approximate, and why.
    """

    def __init__(self, flow: Flow, notes: list[str]) -> None:
        self._flow = flow
        self.nobs, self.dropped, self.notes = flow.analysed, flow.missing, notes

    @property
    @abc.abstractmethod
    def table(self) -> pd.DataFrame:
        """The main table."""

    @property
    def flow(self) -> pd.DataFrame:
        """The count of all rows, of those that each step leaves out, and of those analysed."""
        return frame_of(self._flow_table(), 1)

    def summary(self) -> Summary:
        """Returns the tables as text, with the flow of rows and any notes."""
        headline, tables = self._headline(), [*self._summary_tables(), self._flow_table()]
        notes = "\n".join(f"Note: {printable(note, 1000)}" for note in self.notes)
        summary = Summary(
            "\n\n".join([printable(headline, 1000), *map(_in_text, tables), notes]).strip()
        )
        summary.html = in_html(headline, tables, self.notes)
        return summary

    def to_csv(self, path: PathLike) -> None:
        """Writes `table` to a CSV file."""
        with files.replacing(Path(path)) as file:
            file.write(table_of("", self.table).in_csv())

    def to_word(self, path: PathLike) -> None:
        """Writes the tables, the figure and a paragraph on methods to a Word file."""
        with files.replacing(Path(path)) as file:
            file.write(in_word("", "", [section_of(self, "")], paragraph_on([self])))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary().html

    @abc.abstractmethod
    def _headline(self) -> str: ...

    @abc.abstractmethod
    def _opening(self) -> Iterator[str]:
        """Plain sentences on what was asked, and on what the intervals support."""

    @abc.abstractmethod
    def _tables(self) -> Iterator[Table]:
        """Those for a reader, with rounded numbers."""

    @abc.abstractmethod
    def _data(self) -> Iterator[Table]:
        """Those with all their digits."""

    @abc.abstractmethod
    def _methods(self) -> Iterator[str]:
        """Sentences for a paper's section on methods."""

    def _drawings(self) -> dict[str, Drawing]:
        return {}

    def _summary_tables(self) -> Iterator[Table]:
        return self._tables()

    @property
    def _rows_in_words(self) -> str:
        sites = self._flow.sites
        return f"{self.nobs:,} rows at {sites:,} site{'s' * (sites != 1)}"

    def _flow_table(self) -> Table:
        flow = self._flow
        rows: list[list[str | int | None]] = [["All rows", flow.all]]
        rows += [[f"Left out by the filter {text}", count] for text, count in flow.filtered.items()]
        rows += [[f"Left out with no {name}", count] for name, count in flow.missing.items()]
        return Table("flow", ["step", "rows"], [*rows, ["Analysed", flow.analysed]], "Flow of rows")


def section_of(result: Result, title: str) -> Section:
    tables, data = [*result._tables(), result._flow_table()], [*result._data()]
    parts = result._headline(), tables, data, result._drawings(), [*result.notes]
    return Section(title, *parts, opening=" ".join(result._opening()))


def paragraph_on(results: Sequence[Result]) -> str:
    """A paragraph on the methods behind these results."""
    if not results:
        return ""
    flows, sentences = (
        [each._flow for each in results],
        (x for each in results for x in each._methods()),
    )
    opening = (
        f"The data of {max(flow.sites for flow in flows):,} sites were analysed with covey "
        f"{__version__}, from counts and sums that each site computed on its own rows."
    )
    closing = [
        "An analysis left out the rows that lacked a value it needed. All tests are two-sided."
    ]
    if (least := max(flow.least for flow in flows)) > 1:
        closing.append(f"Results that would tell of fewer than {least} rows were suppressed.")
    return " ".join(dict.fromkeys([opening, *sentences, *closing]))


def frame_of(table: Table, index: int = 0) -> pd.DataFrame:
    """Its first `index` columns are the index. A column with a None keeps it."""
    columns = zip(*table.rows, strict=True) if table.rows else [()] * len(table.heading)
    series = [pd.Series(x, dtype=object if None in x else None) for x in columns]
    frame = pd.DataFrame(dict(enumerate(series)))
    frame = (
        frame.set_index(list(range(index))).rename_axis(index=table.heading[:index])
        if index
        else frame
    )
    return frame.set_axis(list(table.heading[index:]), axis=1)


def table_of(name: str, frame: pd.DataFrame) -> Table:
    frame = frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame
    return Table(name, list(frame.columns), frame.astype(object).to_numpy().tolist())


def require_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise CoveyError("`alpha` lies between 0 and 1, and is 0.05 for a 95% interval")


def rounding(unit: float, least: int = 0) -> Callable[[float | None], str]:
    """Writes numbers with two digits of `unit`, and with at least `least` decimals."""
    decimals = max(1 - math.floor(math.log10(unit)), least) if 0 < unit < math.inf else 2

    def written(value: float | None) -> str:
        if value is None or math.isnan(value):
            return DASH
        text = f"{value:z,.{decimals}f}" if decimals < 8 and abs(value) < 1e15 else f"{value:.3g}"
        return text.replace("-", "\N{MINUS SIGN}")

    return written


def interval(estimate: float, low: float, high: float, least: int = 2) -> str:
    written = rounding(high - low, least)
    return f"{written(estimate)} ({written(low)} to {written(high)})"


def condition_in_words(text: str) -> str:
    """With `is` for `==`, and so on. Quoted names and values stay as they are."""
    quoted = r"""`[^`]*`|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
    return re.sub(f"{quoted}|[=!<>]=", lambda found: _SIGNS.get(found[0], found[0]), text)


def p_value(p: float | None) -> str:
    """With two decimals, or three where it is near or below 0.05."""
    return DASH if p is None else "<0.001" if p < 0.001 else f"{p:.{3 if p < 0.1 else 2}f}"


def on_bounds(what: str, test: Test) -> Iterator[str]:
    if test.bounds:
        low, high = test.bounds
        bounds = f"its exact p-value lies from {low:.3g} to {high:.3g}"
        yield f"the {test.name} test{what} is approximate: {bounds}"


def _in_text(table: Table) -> str:
    lines = [[printable(x, 200) for x in row] for row in (table.heading, *table.texts)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = (
        "  ".join(
            (x.ljust if i < table.labels else x.rjust)(w)
            for i, (x, w) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    )
    return "\n".join(filter(None, [printable(table.title), *map(str.rstrip, rows), table.footnote]))
