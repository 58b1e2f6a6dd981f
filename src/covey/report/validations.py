"""A model's scores as tables and as a figure."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from covey.errors import CoveyError
from covey.plotting import Drawing, shown_figure
from covey.report import scores
from covey.report.figures import draw_scores
from covey.report.pages import in_words
from covey.report.results import Result, frame_of, table_of
from covey.report.statistics import Table
from covey.tabular.findings import Estimate, Flow, Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIELDS = ["value", "lower", "upper", "error"]


class ModelScores(Result):
    """How well a model predicts. `scores["auc"]` is one score's value, or None if undefined."""

    def __init__(self, found: Scores, notes: list[str], model: str = "") -> None:
        self._found, self._model = found, model
        flow = Flow(found.sites, found.rows, least=found.least)
        super().__init__(flow, [*notes, *scores.notes_on(found)])

    def __getitem__(self, name: str) -> float | None:
        if name not in (known := self._found.estimates):
            why = "".join(f"\n  Note: {note}" for note in self.notes)
            raise CoveyError(f"there is no score `{name}`. There are {', '.join(known)}.{why}")
        return known[name].value

    @property
    def table(self) -> pd.DataFrame:
        """Each score's `value` with its 95% limits `lower` and `upper`. It is within `error` of
        the exact score of the pooled rows.
        """
        rows = [[name, *_cells(x)] for name, x in self._found.estimates.items()]
        return frame_of(Table("", ["score", *_FIELDS], rows), 1)

    @property
    def roc(self) -> pd.DataFrame:
        """The `sensitivity`, `specificity` and `precision` of calling each row positive whose
        probability is at least `threshold`.
        """
        heading = ["threshold", "sensitivity", "specificity", "precision"]
        return frame_of(Table("", heading, list(scores.roc_points(self._found))))

    @property
    def calibration(self) -> pd.DataFrame:
        """Groups of `rows`, with their mean `predicted` probability and their `observed` share."""
        rows = [[x.rows, x.predicted, *_cells(x.observed)[:3]] for x in self._found.calibration]
        return frame_of(Table("", ["rows", "predicted", "observed", "lower", "upper"], rows))

    @property
    def by_site(self) -> pd.DataFrame:
        """As `table`, for each site whose own scores were asked for and may be shown."""
        sites = self._found.by_site.items()
        rows = [[site, name, *_cells(x)] for site, each in sites for name, x in each.items()]
        return frame_of(Table("", ["site", "score", *_FIELDS], rows), 2)

    def plot(self) -> "Figure":
        """Returns the ROC, precision-recall and calibration curves."""
        if not (drawings := self._drawings()):
            raise CoveyError("only exact scores of two classes have curves, unless suppressed")
        return shown_figure(drawings["curves"])

    def _headline(self) -> str:
        return scores.headline_of(self._found)

    def _opening(self) -> Iterator[str]:
        if not self._model:
            yield f"This asks how well a trained model predicts {self._found.label}."
        yield in_words("table_scores.html", "outcome", self._found)

    def _flow_table(self) -> Table:
        return Table("flow", ["step", "rows"], [["Scored", self.nobs]], "Flow of rows")

    def _tables(self) -> Iterator[Table]:
        heading, *rows = scores.score_rows(self._found)
        yield Table("table", heading, rows, "Scores")
        if by_site := scores.site_rows(self._found):
            yield Table("sites", by_site[0], by_site[1:], "Scores by site")

    def _data(self) -> Iterator[Table]:
        names = {
            "estimates": "table",
            "roc": "roc",
            "calibration": "calibration",
            "by_site": "by_site",
        }
        frames = {name: getattr(self, attribute) for name, attribute in names.items()}
        return (table_of(name, frame) for name, frame in frames.items() if len(frame))

    def _methods(self) -> Iterator[str]:
        found = self._found
        yield from filter(None, [self._model])
        yield f"The model of {found.label} was scored on {found.rows:,} {found.of}."
        if found.has_noise:
            yield "Each site added Gaussian noise to its sums, for differential privacy."
        elif found.classes:
            yield "The AUC has DeLong's interval, and proportions have Wilson's."
        if len(found.classes) == 2 and "calibration_slope" in found.estimates:
            yield (
                "Calibration was assessed by logistic regression on the predicted log-odds, with "
                "the slope fixed at 1 for the intercept."
            )

    def _drawings(self) -> dict[str, Drawing]:
        curves = scores.curves_of(self._found)
        return {"curves": functools.partial(draw_scores, curves=curves)} if curves else {}


def _cells(estimate: Estimate) -> list[Any]:
    return [estimate.value, estimate.low, estimate.high, estimate.error]
