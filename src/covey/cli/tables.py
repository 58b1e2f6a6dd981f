"""The commands for tables."""

import io
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import msgspec
import typer

from covey.cli.common import Deadline, JobFile, Quorum, SurveyId, Wait, note
from covey.cli.job_files import load_study, simulated
from covey.cli.progress import ON_TERMINAL
from covey.cli.submitting import Submitter
from covey.cli.summaries import print_summary
from covey.errors import CoveyError
from covey.wire import files

if TYPE_CHECKING:
    from covey.tables.schema import Notation

Header = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="The columns' names, if the file has none.")
]
SheetOption = Annotated[str | None, typer.Option(help="Which sheet of a workbook.")]
Decimal = Annotated[str | None, typer.Option(metavar=".|,", help="The decimal sign.")]
Subheader = Annotated[
    list[str] | None,
    typer.Option(metavar="CELL", help="A cell of a row that continues the header."),
]


def stats(
    job_file: JobFile,
    json: Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")] = False,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Through real sites here.")] = False,
    member: Annotated[
        Path | None, typer.Option("--as", metavar="FOLDER", help="At the federation's sites.")
    ] = None,
    quorum: Quorum = None,
    deadline: Deadline = 600,
    wait: Wait = 86400,
    survey: SurveyId = None,
) -> None:
    """Pooled statistics of a table's columns. By default, they are of the files at hand."""
    if (member and rehearse) or (not member and (survey or quorum)):
        raise CoveyError("--quorum and --survey go with --as, and --rehearse does not")
    # For one round, compiling takes longer than running, and XLA's older emitters halve that.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    study = load_study(job_file, is_local=member is None, say=note)
    if member:
        submitter = Submitter(member, quorum, {"deadline": deadline, "wait": wait}, ON_TERMINAL)
        found = study.statistics(lambda job: submitter.survey(job, survey))
    elif rehearse:
        from covey.cli.rehearsal import Rehearsal

        with (
            tempfile.TemporaryDirectory() as out,
            Rehearsal(job_file, Path(out), 1, {}, ON_TERMINAL) as rehearsal,
        ):
            found = study.statistics(rehearsal.survey)
    else:
        found = study.statistics(simulated)
    if json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode(), file=_in_utf8())
    else:
        print_summary(found)


def schema(
    file: Annotated[Path, typer.Argument(help="A sample of one site's table.")],
    header: Header = None,
    sheet: SheetOption = None,
    decimal: Decimal = None,
    subheader: Subheader = None,
) -> None:
    """Print a draft of a job, with the kind and the limits of each of a file's columns."""
    from covey.studies.drafting import drafted

    print("\n".join(drafted(file, _notation(header, decimal, sheet, subheader))), file=_in_utf8())


def predict(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its model.safetensors.")],
    file: Annotated[Path, typer.Argument(help="A table with the model's columns.")],
    out: Annotated[Path | None, typer.Option(help="A CSV file. Printed if unset.")] = None,
    header: Header = None,
    sheet: SheetOption = None,
    decimal: Decimal = None,
    subheader: Subheader = None,
) -> None:
    """Score each row of a file with a table's model."""
    from covey.studies.prediction import Predictions

    if out and out.exists() and file.exists() and out.samefile(file):
        raise CoveyError(f"--out would replace {file} itself. Name another file.")
    predictions = Predictions(run, file, _notation(header, decimal, sheet, subheader), note)
    if out is None:
        predictions.write(_in_utf8())
        return
    with files.replacing(out) as binary:
        predictions.write(text := io.TextIOWrapper(binary, "utf-8", newline=""))
        text.detach()
    print(f"Scored {len(predictions):,} rows into {out}")


def _in_utf8() -> TextIO:
    """Standard output, for what is a file's content in any locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    return sys.stdout


def _notation(
    header: str | None, decimal: Any, sheet: str | None, subheader: list[str] | None
) -> "Notation":
    from covey.tables.schema import Notation

    if decimal not in (None, ".", ","):
        raise CoveyError("--decimal is . or ,")
    names = [name.strip() for name in header.split(",")] if header else None
    return Notation(names, decimal, sheet, subheader or None)
