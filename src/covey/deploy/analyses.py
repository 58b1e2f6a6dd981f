"""Running the analyses that a study's file lists, into a report and CSV tables."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.deploy.study import Place, study_of
from covey.errors import CoveyError
from covey.report import render
from covey.report.pages import REPORT
from covey.report.statistics import Statistics, Table, tables_of_model
from covey.runs.folder import RunFolder
from covey.runs.run import Run
from covey.tabular import spec
from covey.tabular.composing import Composer
from covey.tabular.question import METHODS, Question, with_count
from covey.wire import files


@dataclass
class Analysis:
    """One analysis, with its tables or else the reason why it has none."""

    name: str
    method: str
    table: Composer
    keys: dict[str, Any]
    headline: str = ""
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refusal: str = ""


def analyses_in(table: Composer) -> list[Analysis]:
    """The file's analyses. Their names, methods and filters are checked before any is asked."""
    if not (table.spec.study and table.spec.analysis):
        raise CoveyError(f"{table.path} needs [study], and an [analysis.NAME] with its `method`")
    found = list[Analysis]()
    allowed = with_count(method.strip().lower() for method in table.spec.study.methods)
    for name, keys in table.spec.analysis.items():
        try:
            if not re.fullmatch(r"\w[\w -]{0,99}", name) or name.lower() in [
                a.name.lower() for a in found
            ]:
                raise CoveyError("its files are named after it, so give it a plain name of its own")
            keys = dict(keys)
            if (method := str(keys.pop("method", "")).strip().lower()) not in METHODS:
                raise CoveyError(f"its `method` must be one of {', '.join(METHODS)}")
            if method not in allowed:
                raise CoveyError(f"add `{method}` to the study's `methods`")
            own = table.closed().derive(
                spec.converted({"data": {}, "derive": keys.pop("derive", {})}, spec.Spec).derive
            )
            own = own.where(keys.pop("where")) if "where" in keys else own
            if barred := keys.keys() & (keys if method == "count" else {"out"}):
                raise CoveyError(f"it takes no `{min(barred)}`")
        except CoveyError as error:
            raise CoveyError(f"{table.path}, [analysis.{name}]: {error}") from None
        found.append(Analysis(name, method, own, keys))
    return found


def run_analyses(
    analyses: list[Analysis], place: Place, out: Path, say: Callable[[str], None]
) -> None:
    """Run each into the new folder `out`. One that is refused does not stop the others."""
    with files.explaining(out):
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise CoveyError(f"{out} is not empty, and is left as it is. Use a new folder.")
    for number, each in enumerate(analyses, 1):
        try:
            _run(each, place, out)
        except CoveyError as error:
            each.refusal = str(error)
        say(f"{each.name}: {each.refusal or each.headline}")
        for table in each.tables:
            with files.replacing(out / f"{each.name}.{table.name}.csv") as file:
                file.write(table.in_csv())
        with files.replacing(out / REPORT) as file:
            file.write(
                render("study.html", study=each.table.spec.study, analyses=analyses[:number])
            )


@dataclass
class _KeepingNotes:
    """Answers as `place` does, and keeps the answer's notes for the report."""

    place: Place
    analysis: Analysis

    def answer(self, table: Composer, question: Question, out: Path | None = None) -> Run:
        run = self.place.answer(table, question, out)
        self.analysis.notes = run.history[0].get("notes", [])
        return run


def _run(analysis: Analysis, place: Place, out: Path) -> None:
    study = study_of(analysis.table, _KeepingNotes(place, analysis))
    keys = analysis.keys | ({"out": out / analysis.name} if analysis.method == "train" else {})
    match getattr(study, analysis.method)(**keys):
        case int(count):
            analysis.headline, analysis.tables = (
                f"{count:,} rows",
                [Table("count", ["rows"], [[count]])],
            )
        case Run():
            analysis.headline, analysis.tables = tables_of_model(RunFolder(keys["out"]))
        case Statistics() as found:
            analysis.headline, analysis.tables = found.headline, found.tables
