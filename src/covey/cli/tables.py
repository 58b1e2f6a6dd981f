"""The commands for tables, and a table's statistics as text for a terminal."""

import io
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import msgspec
import typer

from covey.cli.common import (
    Deadline,
    JobFile,
    Quorum,
    Rehearse,
    SitesAs,
    Wait,
    note,
    print_table,
    say,
)
from covey.deploy.job_files import load_table
from covey.errors import CoveyError
from covey.federation.records import job_id
from covey.tabular.summary import Categories, Numbers, Summary, Texts
from covey.wire import files

_BARS = " ▁▂▃▄▅▆▇█"
_MOST_CATEGORIES = 8

if TYPE_CHECKING:
    from covey.runs.run import Run
    from covey.tabular.composing import Composer
    from covey.tabular.question import Question
    from covey.tabular.schema import Notation
RunOrModel = Annotated[Path, typer.Argument(help="A run's folder, or its model.safetensors.")]
Survey = Annotated[
    str | None, typer.Option(metavar="ID", help="Wait for this result, asked for earlier.")
]
Header = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="The columns' names, if the file has none.")
]
SheetOption = Annotated[str | None, typer.Option(help="Which sheet of a workbook.")]
Decimal = Annotated[str | None, typer.Option(metavar=".|,", help="The decimal sign.")]
Subheader = Annotated[
    list[str] | None,
    typer.Option(metavar="CELL", help="A cell of a row that continues the header."),
]


def print_summary(found: Summary) -> None:
    columns = found.columns.items()
    _print("number", {name: _of_numbers(c) for name, c in columns if isinstance(c, Numbers)})
    _print(
        "category", {name: _of_categories(c) for name, c in columns if isinstance(c, Categories)}
    )
    _print(
        "text",
        {n: _counts(c) | {"distinct": c.distinct} for n, c in columns if isinstance(c, Texts)},
    )
    pairs = found.correlations.items()
    _print("correlation", {a: {b: r and round(r, 2) for b, r in row.items()} for a, row in pairs})
    if curve := found.survival:
        fields = "survival", "error", "at_risk", "events", "censored"
        before = [1.0, *(x for x in curve.survival if x is not None)]
        points = [i for i, x in enumerate(curve.survival) if x is not None]
        steps = (i for i, last in zip(points, before, strict=False) if curve.survival[i] != last)
        _print(
            "time",
            {_shown(curve.times[i]): {f: getattr(curve, f)[i] for f in fields} for i in steps},
        )


def _print(kind: str, rows: dict[str, dict[str, Any]]) -> None:
    """Leaves out any field that no row has."""
    fields = [
        f for f in next(iter(rows.values()), ()) if any(r[f] is not None for r in rows.values())
    ]
    if rows:
        print()
        print_table(
            [kind, *fields], ([n, *(_shown(r[f]) for f in fields)] for n, r in rows.items())
        )


def _counts(column: Numbers | Categories | Texts) -> dict[str, Any]:
    return {"count": column.count, "missing": column.missing, "hidden": column.hidden or None}


def _of_numbers(column: Numbers) -> dict[str, Any]:
    fields = {"mean": column.mean, "std": column.std, "min": column.min}
    fields |= {f"{100 * float(share):g}%": value for share, value in column.quantiles.items()}
    if histogram := column.histogram:
        edges, most = histogram.edges, max(filter(None, histogram.counts), default=1)
        bars = "".join("?" if n is None else _BARS[-(-8 * n // most)] for n in histogram.counts)
    drawn = histogram and f"|{bars}| {edges[0]:.4g} to {edges[-1]:.4g}"
    return _counts(column) | fields | {"max": column.max, "histogram": drawn}


def _of_categories(column: Categories) -> dict[str, Any]:
    counts = [
        f"{text}: {'suppressed' if n is None else f'{n:,}'}"
        for text, n in column.categories.items()
    ]
    more = f", and {len(counts) - _MOST_CATEGORIES} more" * (len(counts) > _MOST_CATEGORIES)
    listed = ", ".join(counts[:_MOST_CATEGORIES]) + more
    return _counts(column) | {"other": column.other or None, "rows of each": listed}


def _shown(value: Any) -> str:
    from covey.report.statistics import shown

    return "" if value is None else shown(value)


def stats(
    job_file: JobFile,
    json: Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")] = False,
    rehearse: Rehearse = False,
    member: SitesAs = None,
    quorum: Quorum = None,
    deadline: Deadline = 600,
    wait: Wait = 86400,
    survey: Survey = None,
) -> None:
    """Print a table's statistics, pooled over all its sites.

    By default, this reads the job's files on this machine. With --as, it asks the real sites.
    """
    from covey.report.statistics import Statistics

    table = load_table(job_file, member is None, note)
    terms = quorum, {"deadline": deadline, "wait": wait}, survey
    found = Statistics.of(_answer(table, table.stats(table.spec.stats), rehearse, member, *terms))
    if json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode(), file=_in_utf8())
    else:
        print(found.headline)
        print_summary(found.summary)


def score(
    run: RunOrModel,
    job_file: JobFile,
    out: Annotated[Path | None, typer.Option(help="A CSV or Word file for the scores.")] = None,
    rehearse: Rehearse = False,
    member: SitesAs = None,
    quorum: Quorum = None,
    deadline: Deadline = 600,
    wait: Wait = 86400,
    survey: Survey = None,
) -> None:
    """Score a table's trained model on all the rows of a TOML job. Nothing is trained.

    By default, this reads the job's files on this machine. With --as, it asks the real sites.
    """
    from covey.deploy.table_runs import model_of, scores_in

    if out and out.suffix.lower() not in (".csv", ".docx"):
        raise CoveyError(f"{out} must end in .csv or .docx")
    model, table = model_of(run), load_table(job_file, member is None, note)
    question = table.score(model, table.spec.data.label, table.spec.train)
    terms = quorum, {"deadline": deadline, "wait": wait}, survey
    print(found := scores_in(_answer(table, question, rehearse, member, *terms)))
    if out:
        (found.to_csv if out.suffix.lower() == ".csv" else found.to_word)(out)


def _answer(
    table: "Composer",
    question: "Question",
    rehearse: bool,
    member: Path | None,
    quorum: int | None,
    options: dict[str, float],
    survey: str | None,
) -> "Run":
    if (member and rehearse) or (not member and (survey or quorum)):
        raise CoveyError("--quorum and --survey go with --as, and --rehearse does not")
    if member:
        from covey.deploy.questions import AtSites

        sites = AtSites(member, quorum, options, say)
        id = job_id(survey) if survey else sites.submit(table, question)
        say(f"Waiting for the sites. If this is stopped, go on with --survey {id}")
        return sites.result(id, table, question)
    if rehearse:
        from covey.deploy.rehearsal import Rehearsal

        with (
            tempfile.TemporaryDirectory() as out,
            Rehearsal(Path(out), None, {}, say) as rehearsal,
        ):
            return rehearsal.answer(table, question)
    from covey.simulator.questions import AtHand

    return AtHand().answer(table, question)


def export(
    run: RunOrModel, out: Annotated[Path, typer.Option(help="A file that ends in .json.")]
) -> None:
    """Write boosted trees as a model that XGBoost loads."""
    from covey.deploy import table_runs

    table_runs.export(table_runs.model_of(run), out)
    print(f"Wrote {out}")


def schema(
    file: Annotated[Path, typer.Argument(help="A sample of one site's table.")],
    header: Header = None,
    sheet: SheetOption = None,
    decimal: Decimal = None,
    subheader: Subheader = None,
) -> None:
    """Print a draft TOML job for a table.

    It has each column's kind, and its range or categories.
    """
    from covey.tabular.inference import drafted

    print("\n".join(drafted(file, _notation(header, decimal, sheet, subheader))), file=_in_utf8())


def predict(
    run: RunOrModel,
    file: Annotated[Path, typer.Argument(help="A table with the model's columns.")],
    out: Annotated[Path | None, typer.Option(help="A CSV file. Printed if unset.")] = None,
    header: Header = None,
    sheet: SheetOption = None,
    decimal: Decimal = None,
    subheader: Subheader = None,
) -> None:
    """Predict each row of a file with a model from a TOML job."""
    from covey.tabular.prediction import Predictions, load_model

    if out and out.exists() and file.exists() and out.samefile(file):
        raise CoveyError(f"--out would replace {file} itself. Name another file.")
    predictions = Predictions(
        load_model(run), file, _notation(header, decimal, sheet, subheader), note
    )
    if out is None:
        predictions.write(_in_utf8())
        return
    with files.replacing(out) as binary:
        predictions.write(text := io.TextIOWrapper(binary, "utf-8", newline=""))
        text.detach()
    print(f"Scored {len(predictions):,} rows into {out}")


def _in_utf8() -> TextIO:
    """Standard output in UTF-8 whatever the locale, for output that may be saved as a file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    return sys.stdout


def _notation(
    header: str | None, decimal: Any, sheet: str | None, subheader: list[str] | None
) -> "Notation":
    from covey.tabular.schema import Notation

    if decimal not in (None, ".", ","):
        raise CoveyError("--decimal is . or ,")
    names = [name.strip() for name in header.split(",")] if header else None
    return Notation(names, decimal, sheet, subheader or None)
