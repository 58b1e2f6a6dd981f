"""A study's results as tables, for a notebook, a report or a spreadsheet."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.privacy.accounting import rounded_up
from covey.report.pages import render
from covey.report.runs import ON_MISSING, RunReport
from covey.runs.folder import RunFolder
from covey.runs.history import metrics_in
from covey.runs.run import Run
from covey.tabular.numbers import in_csv
from covey.tabular.summary import Categories, Numbers, Summary, Texts

DASH = "\N{EN DASH}"
MOST_SHOWN = 1000  # rows of a table, other than in a CSV file


@dataclass(frozen=True)
class Table:
    """Rows of texts and numbers. None stands for a number that is suppressed or undefined."""

    name: str
    heading: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    remark: str = ""

    @property
    def title(self) -> str:
        return self.caption or self.name.capitalize()

    @property
    def labels(self) -> int:
        """How many of the first columns name a row. The others are set to the right."""
        first = self.rows[0] if self.rows and not self.caption else ()
        return max(
            len([*itertools.takewhile(lambda x: isinstance(x, str), first)]), bool(self.caption)
        )

    @property
    def texts(self) -> list[list[str]]:
        return [[DASH if x is None else shown(x) for x in row] for row in self.rows[:MOST_SHOWN]]

    @property
    def footnote(self) -> str:
        texts, count = self.texts, len(self.rows)
        has_gaps = any(DASH in text for row in texts for text in row[self.labels :])
        parts = [self.remark, "A dash marks a number that is suppressed or undefined." * has_gaps]
        parts += [f"These are the first {MOST_SHOWN:,} of {count:,} rows."] * (count > MOST_SHOWN)
        return " ".join(filter(None, parts))

    def in_csv(self) -> bytes:
        return in_csv([self.heading, *self.rows])


class Statistics(dict[str, Any]):
    """A `Summary` as a plain dict, which a notebook shows as tables."""

    @classmethod
    def of(cls, run: Run) -> "Statistics":
        if "skipped" in (record := run.history[0]):
            raise CoveyError(f"the statistics could not be found: {record['skipped']}")
        names = {"left_out": "reasons", "epsilon": "epsilon", "privacy": "privacy"}
        return cls(record["statistics"] | {k: record[n] for k, n in names.items() if record.get(n)})

    @property
    def summary(self) -> Summary:
        return msgspec.convert({"columns": {}} | self, Summary)

    @property
    def headline(self) -> str:
        found = self.summary
        noise = f", with noise at epsilon {rounded_up(found.epsilon, 3):g}" if found.epsilon else ""
        noise += f", but {found.privacy}" * bool(found.privacy)
        return f"{found.rows:,} rows at {found.clients:,} site{'s' * (found.clients != 1)}{noise}"

    @property
    def tables(self) -> list[Table]:
        return [table for table in _tables_of(self.summary) if table.rows]

    def _repr_html_(self) -> str:
        return in_html(self.headline, self.tables)


def in_html(headline: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    return render("tables.html", headline=headline, tables=tables, notes=notes).decode()


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def tables_of_model(folder: RunFolder) -> tuple[str, list[Table]]:
    """A headline, and a table's model with its last scores."""
    run = RunReport.of(folder)
    facts, scores = folder.settings().description.facts, metrics_in(run.history[-1])
    tables = [Table("scores", ["score", "value"], list(scores.items()))]
    if run.importance:
        tables.append(Table("importance", ["column", "share of the gain"], run.importance))
    if weights := run.weights_by_input:
        heading, remark = ["input", "weight, for a number per deviation"], ON_MISSING
        tables.append(Table("weights", heading, weights, remark=remark * bool(run.flags)))
    kind = {"trees": "tree"}.get(facts["model"], facts["model"])
    return f"a {kind} model of {facts['label']}, by {facts['algorithm']}", tables


def model_for_paper(folder: RunFolder) -> str:
    about = RunReport.of(folder).settings.description
    facts, preparation = dict(about.facts), about.preparation
    kind, label, algorithm = (facts.pop(name) for name in ("model", "label", "algorithm"))
    what = {"trees": "Boosted trees", "mlp": "A neural network"}.get(kind, f"A {kind} model")
    inputs = ", ".join(name for name in preparation.schema.columns if name != label)
    settings = ", ".join(f"{name} {x}" for name, x in facts.items() if name != "compressed")
    return f"{what} predicted {label} from {inputs}, fitted by {algorithm} ({settings})."


def _tables_of(found: Summary) -> Iterator[Table]:
    numbers = {name: c for name, c in found.columns.items() if isinstance(c, Numbers)}
    ends = ["min", "max"] * any(c.min is not None for c in numbers.values())
    fields, shares = (
        ["count", "missing", "mean", "std", *ends],
        next((c.quantiles for c in numbers.values()), {}),
    )
    yield Table(
        "numbers",
        ["column", *fields, *(f"{100 * float(share):g}%" for share in shares)],
        [[n, *(getattr(c, f) for f in fields), *c.quantiles.values()] for n, c in numbers.items()],
    )
    yield Table("categories", ["column", "category", "rows"], list(_categories(found)))
    texts = {name: c for name, c in found.columns.items() if isinstance(c, Texts)}
    fields = ["count", "missing", *["distinct"] * any(c.distinct for c in texts.values())]
    yield Table(
        "texts",
        ["column", *fields],
        [[n, *(getattr(c, f) for f in fields)] for n, c in texts.items()],
    )
    yield Table("histograms", ["column", "from", "to", "rows"], list(_bins(numbers)))
    pairs = found.correlations
    yield Table(
        "correlations", ["column", *pairs], [[a, *row.values()] for a, row in pairs.items()]
    )
    if curve := found.survival:
        fields = ["survival", "error", "at_risk", "events", "censored"]
        columns = (getattr(curve, name) for name in ("times", *fields))
        yield Table("survival", ["time", *fields], list(zip(*columns, strict=True)))


def _categories(found: Summary) -> Iterator[list[Any]]:
    for name, column in found.columns.items():
        if isinstance(column, Categories):
            yield from ([name, text, count] for text, count in column.categories.items())
            rest = {"(other)": column.other, "(missing)": column.missing}
            yield from ([name, text, count] for text, count in rest.items() if count != 0)


def _bins(numbers: dict[str, Numbers]) -> Iterator[list[Any]]:
    for name, column in numbers.items():
        if bins := column.histogram:
            edges, counts = ["", *bins.edges, ""], [bins.below, *bins.counts, bins.above]
            yield from ([name, *row] for row in zip(edges, edges[1:], counts, strict=False))
