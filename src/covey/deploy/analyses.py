"""Running the analyses that a study's file lists, into a report, CSV tables and figures."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.deploy.questions import AtSites
from covey.deploy.study import Place, Study, study_of
from covey.deploy.table_runs import TableRun, scores_in
from covey.errors import CoveyError
from covey.federation.client import require_new
from covey.plotting import saved_figure
from covey.report import RunReport, render
from covey.report.pages import REPORT, in_words
from covey.report.results import Result, condition_in_words, p_value, paragraph_on, section_of
from covey.report.runs import listed
from covey.report.sections import Section
from covey.report.statistics import Statistics, Table, model_for_paper, tables_of_model
from covey.report.studies import Asked
from covey.report.word import in_word
from covey.runs.folder import RunFolder
from covey.runs.progress import UNSEEN, Progress
from covey.runs.run import Run
from covey.simulator.questions import AtHand
from covey.tabular import spec
from covey.tabular.composing import Composer
from covey.tabular.question import METHODS, Question, with_count
from covey.tabular.schema import Frozen
from covey.wire import files

WORD_REPORT = "report.docx"


class _Weights(Frozen, frozen=True):
    """Weights from the earlier analysis that is named as the `propensity` model."""

    propensity: str
    estimand: str = "ate"


@dataclass
class Analysis:
    """`keys` are its method's arguments. `compare` names a smaller model to test it against."""

    name: str
    method: str
    table: Composer
    keys: dict[str, Any]
    weights: _Weights | None = None
    compare: str | None = None
    model: str | None = None  # the earlier analysis whose model it scores


def analyses_in(table: Composer) -> list[Analysis]:
    """The file's analyses. Their names, filters and formulas are checked before any is asked."""
    if not (table.spec.study and table.spec.analysis):
        raise CoveyError(f"{table.path} needs [study], and an [analysis.NAME] with its `method`")
    found = list[Analysis]()
    allowed = with_count(method.strip().lower() for method in table.spec.study.methods)
    for name, keys in table.spec.analysis.items():
        try:
            found.append(_analysis(name, dict(keys), table, allowed, found))
        except CoveyError as error:
            raise CoveyError(f"{table.path}, [analysis.{name}]: {error}") from None
    return found


def _analysis(
    name: str, keys: dict[str, Any], table: Composer, allowed: list[str], earlier: list[Analysis]
) -> Analysis:
    if not re.fullmatch(r"\w[\w -]{0,99}", name) or name.lower() in (
        x.name.lower() for x in earlier
    ):
        raise CoveyError("its files are named after it, so give it a plain name of its own")
    if (method := str(keys.pop("method", "")).strip().lower()) not in METHODS:
        raise CoveyError(f"its `method` must be one of {', '.join(METHODS)}")
    if method not in allowed:
        raise CoveyError(f"add `{method}` to the study's `methods`")
    derived = spec.converted({"data": {}, "derive": keys.pop("derive", {})}, spec.Spec).derive
    own = table.closed().derive(derived)
    found = Analysis(name, method, own.where(keys.pop("where")) if "where" in keys else own, keys)
    if method in ("glm", "cox") and "compare" in keys:
        _require_earlier(str(keys["compare"]), method, earlier)
        found.compare = keys.pop("compare")
    if isinstance(keys.get("weights"), dict):
        found.weights, keys["weights"] = spec.converted(keys["weights"], _Weights), None
        _require_earlier(found.weights.propensity, "glm", earlier)
    trained = [each.name for each in earlier if each.method == "train"]
    if method == "score" and keys.get("model") in trained:
        found.model = keys["model"]
    elif method == "score" and "model" in keys:
        keys["model"] = table.path.parent / str(keys["model"])
    if "out" in keys:
        raise CoveyError("it takes no `out`")
    try:
        inspect.signature(getattr(Study, method)).bind(None, **keys)
    except TypeError as error:
        raise CoveyError(f"`{method}` cannot take these keys: {error}") from None
    if method not in ("stats", "train") and not found.model:
        with suppress(_Composed):
            getattr(study_of(found.table, _Nowhere()), method)(**keys)
    return found


def _require_earlier(name: str, method: str, earlier: list[Analysis]) -> None:
    if (name, method) not in ((each.name, each.method) for each in earlier):
        raise CoveyError(f"`{name}` must be an earlier analysis, with the method `{method}`")


class _Composed(Exception):
    pass


class _Nowhere:
    """Ends a call once its question has been composed."""

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run:
        raise _Composed


def run_analyses(
    analyses: list[Analysis], place: Place, out: Path, say: Callable[[str], None]
) -> list[Section]:
    """Run each into the new folder `out`. One that is refused does not stop the others."""
    with files.explaining(out):
        out.mkdir(parents=True, exist_ok=True)
    require_new(out)

    def write(name: str, content: bytes) -> None:
        with files.replacing(out / name) as file:
            file.write(content)

    study, sections, results = analyses[0].table.spec.study, list[Section](), dict[str, Any]()
    assert study
    asked = Asked(
        "simulation"
        if isinstance(place, AtHand)
        else "sites"
        if isinstance(place, AtSites)
        else "rehearsal"
    )
    for each in analyses:
        try:
            sections.append(
                section := _run(each, _Recording(place, each.name, asked), out, results)
            )
        except CoveyError as error:
            sections.append(section := Section(each.name, refusal=str(error)))
        if (selection := each.table.everything()).where:
            rows = condition_in_words(selection.rows_in_words)
            section.opening = f"{section.opening} The analysis keeps to {rows}.".strip()
        say(f"{each.name}: {section.refusal or section.headline}")
        for table in (*section.tables, *section.data):
            write(f"{each.name}.{table.name}.csv", table.in_csv())
        for name, drawing in section.drawings.items():
            write(f"{each.name}.{name}.png", section.images[name])
            write(f"{each.name}.{name}.pdf", saved_figure(drawing, "pdf"))
        methods, done = paragraph_on([*results.values()]), zip(analyses, sections, strict=False)
        opening = asked.opening(sections)
        write(
            REPORT,
            render("study.html", study=study, opening=opening, analyses=done, methods=methods),
        )
    write(WORD_REPORT, in_word(study.title, study.purpose, sections, methods, opening))
    return sections


@dataclass
class _Recording:
    """Answers the analysis `name` as `place` does, and keeps what the report tells of that."""

    place: Place
    name: str
    asked: Asked
    notes: list[str] = field(default_factory=list)

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run:
        asked, study = self.asked, self.place.study if isinstance(self.place, AtSites) else None
        asked.sites = list(study.offer.parts["train"].sites if study else table.cells_for(question))
        rules = table.rules(len(asked.sites), is_real=asked.place != "simulation")
        asked.is_masked, asked.least = bool(rules.threshold), max(asked.least, rules.min_cell)
        asked.methods[self.name] = question.method
        run = self.place.answer(table, question, out, progress)
        asked.has_own_scores |= any(run.by_client.values())
        self.notes = run.history[0].get("notes", [])
        return run


def _run(analysis: Analysis, keeper: _Recording, out: Path, results: dict[str, Any]) -> Section:
    """Ask one analysis. `results` has the earlier ones' statistical results, and gains its own."""

    def earlier(name: str) -> Any:
        if name not in results:
            raise CoveyError(f"it needs the analysis `{name}`, which has no result")
        return results[name]

    name, asked = analysis.name, keeper.asked
    keys = analysis.keys | ({"out": out / name} if analysis.method == "train" else {})
    keys |= {"model": out / analysis.model} if analysis.model else {}
    if weights := analysis.weights:
        keys["weights"] = earlier(weights.propensity).propensity_weights(weights.estimand)
    match found := getattr(study_of(analysis.table, keeper), analysis.method)(**keys):
        case Result():
            section, results[name] = section_of(found, name), found
            asked.rows.append(found.nobs)
        case Statistics():
            section = Section(name, found.headline, found.tables, notes=keeper.notes)
            section.opening = f"This sums up {listed(found.summary.columns) or 'the table'}."
            asked.rows.append(found.summary.rows)
        case TableRun():
            headline, tables = tables_of_model(RunFolder(keys["out"]))
            section = Section(name, headline, tables, notes=keeper.notes)
            if "scores" in found.history[-1]:
                results[name] = scores_in(found, model_for_paper(RunFolder(keys["out"])))
                section = section_of(results[name], name)
                section.headline += f", with {headline}"
                section.tables, section.data = (
                    section.tables + tables[1:],
                    section.data + tables[:1],
                )
            model = RunReport.of(RunFolder(keys["out"]))
            section.opening = f"{in_words('opening.html', 'done', model)} {section.opening}".strip()
            if summary := model.settings.description.summary:
                asked.rows.append(summary.rows + (summary.held_out or 0))
        case count:
            tables = [Table("count", ["rows"], [[count]])]
            section = Section(name, f"{count:,} rows", tables, notes=keeper.notes)
            section.opening = f"The count is {section.headline}."
            asked.rows.append(count)
    if name in results:
        asked.least = max(asked.least, results[name]._flow.least)
    if smaller := analysis.compare:
        try:
            statistic, p, df, _ = results[name].compare_lr_test(earlier(smaller))
        except CoveyError as error:
            section.notes.append(f"there is no likelihood-ratio test, since {error}")
        else:
            heading, row = (
                ["Against", "Chi-square", "df", "p"],
                [smaller, statistic, df, p_value(p)],
            )
            section.tables.insert(-1, Table("lr_test", heading, [row], "Likelihood-ratio test"))
    return section
