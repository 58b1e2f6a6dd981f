"""`cv.Study`: questions about a table, answered from files at hand or by real sites."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec
from msgspec.structs import asdict

from covey.deploy.submitting import logged
from covey.deploy.table_runs import TableRun, model_of, scores_in, tell
from covey.errors import CoveyError
from covey.federation.records import job_id
from covey.report.statistics import Statistics, Table, in_html
from covey.runs.progress import UNSEEN, Callback, Progress, progress_of
from covey.runs.run import Run
from covey.simulator.questions import AtHand
from covey.tabular import arguments, findings, spec
from covey.tabular.arguments import PropensityWeights
from covey.tabular.composing import Composer
from covey.tabular.expressions import written
from covey.tabular.formulas.reading import Reader
from covey.tabular.question import AnyMethod, Question
from covey.tabular.schema import Frozen

if TYPE_CHECKING:  # since pandas takes long to import, and only these results need it
    from covey.report.descriptions import Description
    from covey.report.fits import CoxFit, GlmFit, MixedFit
    from covey.report.meta_analyses import MetaAnalysis
    from covey.report.survival_curves import SurvivalCurves
    from covey.report.validations import ModelScores

PathLike = str | os.PathLike[str]
R = TypeVar("R")
S = TypeVar("S", findings.Fit, findings.SiteFits, findings.Description, findings.Curves)

_OTHER_NAMES = {"n_estimators": "rounds", "num_boost_round": "rounds", "eta": "learning_rate"}
_OTHER_NAMES |= {"random_state": "seed", "cv": "folds", "test_size": "held_out", "groups": "group"}


class Place(Protocol):
    """Where questions are answered."""

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run: ...


class Study:
    """A table whose rows are at several sites, and the questions that can be asked of it.

    This constructor is for files at hand. `Study.connect` asks real sites with the same calls.
    A refused question raises `cv.CoveyError`, and a suppressed number is `None`. Notes go to the
    logger `covey`, which prints them unless you have set up logging otherwise.

    Args:
        file: One file with the rows of all sites.
        client: The column of `file` that names each row's site.
        files: Or else a file for each site, by its name.
        columns: Kinds, ranges or categories by column, as under `[columns]` in a TOML job. Those
            of other columns are inferred.
        min_cell: Applies the disclosure rules, as sites with this `min_cell` would. By default
            nothing is hidden, and a note tells what default sites would do.
        **data: Any other keys of a TOML job's `[data]`, such as `missing` or `complete`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("visits.csv").write_text("site,age\\nA,30\\nA,50\\nB,70\\n")
        >>> study = cv.Study(file="visits.csv", client="site")
        >>> older = study.where("age >= 40").derive(decades="age / 10")
        >>> older.count(), older.stats()["columns"]["decades"]["mean"]
        (2, 6.0)
    """

    def __init__(
        self,
        file: PathLike | None = None,
        client: str | None = None,
        *,
        files: Mapping[str, PathLike] | None = None,
        columns: Mapping[str, Any] | None = None,
        min_cell: int = 0,
        **data: Any,
    ) -> None:
        if file is None and not files:
            raise CoveyError("a Study needs `file` and `client`, or `files`. Or use Study.connect.")
        _refuse_others(data, spec.Data)
        data |= {"file": file, "client": client, "files": files or {}}
        keys = {"data": data, "columns": columns or {}, "privacy": {"min_cell": min_cell}}
        self._table = Composer(spec.converted(keys, spec.Spec), Path.cwd() / "study", True, tell)
        self._place: Place = AtHand()

    @staticmethod
    def connect(member: PathLike, study_id: str, *, wait: float = 86400) -> "Study":
        """Returns a study that `covey study propose` has offered to real sites.

        A question inside its bounds is answered at once. Any other waits for the sites' owners,
        and says why. Interrupting it cancels it.

        Args:
            member: The folder with your key and certificate.
            study_id: What `covey study propose` printed.
            wait: The seconds after which a question that waits for sites or their owners fails.
        """
        from covey.deploy.questions import AtSites, OpenStudy

        study = OpenStudy.of(folder := Path(member).absolute(), job_id(study_id))
        about = study.offer.title, study.offer.parts["train"].data_set
        table = Composer.within(study.proposal, *about, tell)
        return study_of(table, AtSites(folder, options={"wait": wait}, study=study))

    @contextmanager
    def rehearse(self) -> Iterator["Study"]:
        """In a `with` block, gives this study as answered by real sites on this machine.

        Each site is a process with the default disclosure rules, which reads its own file.
        """
        from covey.deploy.rehearsal import Rehearsal

        if not self._table.is_local:
            raise CoveyError("a rehearsal needs files at hand, and this study is at real sites")
        with (
            tempfile.TemporaryDirectory() as out,
            Rehearsal(Path(out), None, {}, logged) as sites,
        ):
            yield study_of(self._table, sites)

    def where(self, condition: str) -> "Study":
        """Returns a study of the rows that also meet a condition.

        Args:
            condition: A filter such as `"age >= 40 and ward in ['A', 'B']"`. A row is left out if
                a missing value makes the answer unknown.
        """
        return study_of(self._table.where(condition), self._place)

    def derive(self, **columns: str) -> "Study":
        """Returns a study with further columns, which each site computes from its own.

        Args:
            **columns: An expression for each new name, as in `bmi="weight / height ** 2"`.
        """
        return study_of(self._table.derive(columns), self._place)

    def count(self) -> int:
        """Returns the number of rows."""
        return int(self._statistics(self._table.count())["rows"])

    def stats(self, columns: str | Sequence[str] | None = None, **settings: Any) -> dict[str, Any]:
        """Returns the pooled statistics, as the dict that `covey stats --json` prints.

        Args:
            columns: The columns to describe. The default is all.
            **settings: The keys of a TOML job's `[stats]`, such as `quantiles` or `correlations`.
        """
        _refuse_others(settings, spec.Stats)
        asked = spec.converted(asdict(self._table.spec.stats) | settings, spec.Stats)
        return self._statistics(self._table.stats(asked, _names(columns)))

    def describe(
        self,
        columns: str | Sequence[str] | None = None,
        by: str | None = None,
        *,
        weights: str | PropensityWeights | None = None,
    ) -> "Description":
        """Returns a paper's first table, with tests between the groups.

        Args:
            columns: The numbers and categories to describe. The default is all.
            by: The column whose values are the groups, or `"site"`.
            weights: A column, or a fit's `propensity_weights()`, for a table of balance.
        """
        from covey.report.descriptions import Description

        names = _names(columns) or self._table.everything().of_kind("number", "category")
        method = functools.partial(arguments.describe, columns=names, by=by, weights=weights)
        return self._result(method, findings.Description, Description)

    def glm(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        link: str | None = None,
        weights: str | PropensityWeights | None = None,
        cov_type: str | None = None,
    ) -> "GlmFit":
        """Fits a generalised linear model to the pooled rows.

        Args:
            formula: As in R, such as `"died ~ arm * sex + ns(age, df=3) + offset(log(days))"`.
            family: `"gaussian"`, `"binomial"`, `"poisson"` or `"gamma"`.
            link: The default is the family's canonical one.
            weights: A column of prior weights, as in R, or a fit's `propensity_weights()`.
            cov_type: `"nonrobust"` for model-based errors, or `"HC0"` for sandwich errors. The
                default is the former, unless there are propensity weights.
        """
        from covey.report.fits import GlmFit

        settings: dict[str, Any] = {"link": link, "weights": weights, "cov_type": cov_type}
        method = functools.partial(arguments.glm, formula=formula, family=family, **settings)
        return self._result(method, findings.Fit, GlmFit)

    def cox(
        self,
        formula: str,
        ties: str = "efron",
        *,
        weights: str | PropensityWeights | None = None,
        cov_type: str | None = None,
    ) -> "CoxFit":
        """Fits a Cox regression, with a baseline hazard for each site.

        Args:
            formula: As in R, such as `"Surv(days, died) ~ arm + age + strata(sex)"`.
            ties: `"efron"` or `"breslow"`.
            weights: As for `glm`.
            cov_type: As for `glm`.
        """
        from covey.report.fits import CoxFit

        settings: dict[str, Any] = {"ties": ties, "weights": weights, "cov_type": cov_type}
        return self._result(lambda x: arguments.cox(x, formula, **settings), findings.Fit, CoxFit)

    def mixed(self, formula: str) -> "MixedFit":
        """Fits a linear model with a random intercept for each site, by REML.

        Args:
            formula: The fixed effects, as in `"pressure ~ age + sex"`.
        """
        from covey.report.fits import MixedFit

        return self._result(lambda x: arguments.mixed(x, formula), findings.Fit, MixedFit)

    def kaplan_meier(
        self, formula: str, *, times: Sequence[float] = (), until: float | None = None
    ) -> "SurvivalCurves":
        """Returns survival curves by group, with their medians and the log-rank test.

        Args:
            formula: Such as `"Surv(days, died) ~ arm"`, or `"Surv(days, died) ~ 1"` for one curve.
            times: Gives the curves at only these times.
            until: The last time to show. The medians and the test still use all times.
        """
        from covey.report.survival_curves import SurvivalCurves

        method = functools.partial(
            arguments.kaplan_meier, formula=formula, times=times, until=until
        )
        return self._result(method, findings.Curves, SurvivalCurves)

    def meta_analysis(
        self, formula: str, family: str | None = None, **settings: Any
    ) -> "MetaAnalysis":
        """Has each site fit a model to its own rows, and combines their estimates.

        Those leave the sites unmasked, so the disclosure rules apply to each site alone.

        Args:
            formula: As for `glm`, or with `Surv` as for `cox`.
            family: As for `glm`.
            **settings: Any other arguments of that method.
        """
        from covey.report.meta_analyses import MetaAnalysis

        settings |= {} if family is None else {"family": family}
        method = functools.partial(arguments.meta_analysis, formula=formula, settings=settings)
        return self._result(method, findings.SiteFits, MetaAnalysis)

    def train(
        self,
        label: str | None = None,
        *,
        positive: Any = None,
        columns: str | Sequence[str] | None = None,
        out: PathLike | None = None,
        on_round: Callback | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> TableRun:
        """Trains a model, and returns its `cv.Run`, which also has its `scores`.

        Args:
            label: The column to predict.
            positive: The value of `label` that is class 1, or a list of them.
            columns: The model's inputs. The default is all other numbers and categories.
            out: A folder for the run, with its report and the model that `covey predict` takes.
            on_round: Called with each line of the history. What it returns is ignored, since a
                model's scores come with its last round.
            progress: Whether to show the rounds as they end, as for `cv.simulate`.
            **settings: The keys of a TOML job's `[model]` and `[train]`, such as `kind` or `folds`.
        """
        _refuse_others(settings, spec.ModelEntry, spec.Train)
        keys = {
            name: asdict(getattr(self._table.spec, name)) for name in ("data", "model", "train")
        }
        if label not in (None, keys["data"]["label"]):
            keys["data"] |= {"label": label} | ({"positive": []} if keys["data"]["label"] else {})
        if not keys["data"]["label"]:
            raise CoveyError("to train, name the column to predict, as `label`")
        keys["data"] |= {} if positive is None else {"positive": positive}
        for name, value in settings.items():
            keys["model" if name in keys["model"] else "train"][name] = value
        given = spec.converted(asdict(self._table.spec) | keys, spec.Spec)
        question = self._table.train(given, _names(columns))
        following = progress_of(on_round, progress, may_stop=False)
        run = self._place.answer(
            self._table, question, None if out is None else Path(out), following
        )
        return TableRun(**vars(run))

    def score(
        self,
        model: Run | PathLike,
        label: str | None = None,
        *,
        threshold: float | None = None,
        by_client: bool | None = None,
    ) -> "ModelScores":
        """Scores a trained model on all of the study's rows. Nothing is trained.

        Args:
            model: What `train` returned, a run's folder, or its `model.safetensors`.
            label: The column with the truth, if it has another name than in training.
            threshold: The probability from which a row counts as positive. The default is 0.5.
            by_client: Whether each site's own scores leave it. By default they do unless sums are
                masked.
        """
        given = {"threshold": threshold, "by_client": by_client}
        keys = asdict(self._table.spec.train) | {n: x for n, x in given.items() if x is not None}
        question = self._table.score(model_of(model), label, spec.converted(keys, spec.Train))
        return scores_in(self._place.answer(self._table, question))

    def _result(
        self,
        method: Callable[[Reader], AnyMethod],
        stored: type[S],
        result: Callable[[Question, S, list[str]], R],
    ) -> R:
        run = self._place.answer(self._table, question := self._table.asked(method))
        found = msgspec.convert(dict(Statistics.of(run)), stored)
        if (sources := self._table.sources).unowned:  # rows at hand that name no site
            found.flow.missing = {str(sources.data.client): sources.unowned, **found.flow.missing}
            found.flow.all = found.flow.all and found.flow.all + sources.unowned
        return result(question, found, run.history[0].get("notes", []))

    def _statistics(self, question: Question) -> Statistics:
        return Statistics.of(self._place.answer(self._table, question))

    def __repr__(self) -> str:
        selection = self._table.everything()
        return f"Study of {selection.rows_in_words}, with {', '.join(selection.columns):.1000}"

    def _repr_html_(self) -> str:
        selection = self._table.everything()
        derived = {name: written(expression) for name, expression in selection.derived.items()}
        rows = [
            [name, column.kind, derived.get(name, "")] for name, column in selection.kinds.items()
        ]
        columns = Table("columns", ["column", "kind", "derived as"], rows)
        return in_html(f"A study of {selection.rows_in_words}", [columns])


def study_of(table: Composer, place: Place) -> Study:
    study = Study.__new__(Study)
    study._table, study._place = table, place
    return study


def _names(columns: str | Sequence[str] | None) -> list[str] | None:
    return (
        None if columns is None else [columns] if isinstance(columns, str) else [*map(str, columns)]
    )


def _refuse_others(given: Mapping[str, Any], *tables: type[Frozen]) -> None:
    keys = [key for table in tables for key in table.__struct_fields__]
    if unknown := given.keys() - keys:
        known = f"There are {', '.join(keys)}."
        advice = f"Use `{other}`." if (other := _OTHER_NAMES.get(min(unknown))) in keys else known
        advice = "Only a TOML job has a privacy budget." if "epsilon" in unknown else advice
        raise CoveyError(f"there is no setting `{min(unknown)}`. {advice}")
