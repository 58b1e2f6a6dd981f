"""The run of a table's model, with its scores and its export."""

import io
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.federation.records import printable_lines
from covey.runs.run import Run
from covey.tabular.exporting import for_xgboost
from covey.tabular.findings import Scores
from covey.tabular.models import Model
from covey.tabular.prediction import Predictions, load_model
from covey.tabular.preparation import Preparation
from covey.tabular.schema import Notation, name_key
from covey.wire import files

if TYPE_CHECKING:  # since pandas takes long to import
    import pandas as pd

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

    def predict(self, rows: "pd.DataFrame | str | os.PathLike[str]") -> "pd.DataFrame":
        """Returns each row's `prediction` and class probabilities, as `covey predict` gives them.

        Args:
            rows: A data frame or a file with the model's columns.
        """
        import pandas as pd

        model, text = model_of(self), io.StringIO()
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(rows, pd.DataFrame):
                wanted = set(map(name_key, model.preparation.unlabelled().schema.columns))
                own = rows.loc[:, [name_key(str(name)) in wanted for name in rows]]
                own = own if own.shape[1] == len(wanted) else rows  # for the error to list them
                own.rename(columns=str).to_parquet(path := Path(scratch, "rows"), index=False)
            else:
                path = Path(rows)
            Predictions(model, path, Notation(), tell).write(text)
        classes, _ = model.preparation.classes, text.seek(0)
        found = pd.read_csv(text).iloc[:, -1 - len(classes) :]
        if classes:  # as they are, and as numbers only if that loses nothing
            are_whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", each) for each in classes)
            names = np.array(classes, int if are_whole else str)
            found["prediction"] = names[found.iloc[:, 1:].to_numpy().argmax(1)]
        return found.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else found

    def to_xgboost(self, path: str | os.PathLike[str]) -> None:
        """Writes the trees as a model that XGBoost loads.

        Args:
            path: A file whose name ends in `.json`.
        """
        export(model_of(self), Path(path))


def with_scores(run: Run) -> Run:
    """`run` as a `TableRun`, if it is of a table's model."""
    return run if run._preparation is None else TableRun(**vars(run))


def tell(note: str) -> None:
    logging.getLogger("covey").warning("note: %s", printable_lines(note))


def scores_in(run: Run, model: str = "") -> "ModelScores":
    """`model` describes it for a paragraph on methods."""
    from covey.report.validations import ModelScores

    notes = run.history[0].get("notes", [])
    if "scores" not in (last := run.history[-1]):
        why = "".join(
            f"\n  Note: {note}" for note in [*notes, *filter(None, [last.get("skipped")])]
        )
        raise CoveyError(f"the run has no scores, which need `held_out` rows or `folds`{why}")
    return ModelScores(msgspec.convert(last["scores"], Scores), notes, model)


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
