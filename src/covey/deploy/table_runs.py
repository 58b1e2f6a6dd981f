"""The run of a table's model, with its scores and its export."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from covey.errors import CoveyError
from covey.runs.run import Run
from covey.tabular.exporting import for_xgboost
from covey.tabular.findings import Scores
from covey.tabular.models import Model
from covey.tabular.prediction import load_model
from covey.tabular.preparation import Preparation
from covey.wire import files

if TYPE_CHECKING:  # since pandas takes long to import
    from covey.report.validations import ModelScores


class TableRun(Run):
    """What `Study.train` returns: a `cv.Run` with its model's scores."""

    @property
    def scores(self) -> "ModelScores":
        """The scores on the held-out rows, or of the cross-validation."""
        return scores_in(self)

    @property
    def importance(self) -> dict[str, float]:
        """For trees, each column's share of the gain of all their splits."""
        return dict(self.history[-1].get("importance", {}))

    def to_xgboost(self, path: str | os.PathLike[str]) -> None:
        """Writes the trees as a model that XGBoost loads.

        Args:
            path: A file whose name ends in `.json`.
        """
        export(model_of(self), Path(path))


def scores_in(run: Run) -> "ModelScores":
    from covey.report.validations import ModelScores

    notes = run.history[0].get("notes", [])
    if "scores" not in (last := run.history[-1]):
        why = "".join(
            f"\n  Note: {note}" for note in [*notes, *filter(None, [last.get("skipped")])]
        )
        raise CoveyError(f"the run has no scores, which need `held_out` rows or `folds`{why}")
    return ModelScores(msgspec.convert(last["scores"], Scores), notes)


def model_of(source: Run | str | os.PathLike[str]) -> Model:
    if not isinstance(source, Run):
        return load_model(Path(source))
    if source._preparation is None:
        raise CoveyError("that run is not of a table's model")
    return Model(msgspec.convert(source._preparation, Preparation), source.weights)


def export(model: Model, path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise CoveyError(f"XGBoost knows a model's format by its name, so {path} must end in .json")
    content = for_xgboost(model)
    with files.replacing(path) as file:
        file.write(content)
