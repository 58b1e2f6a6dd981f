"""Reading a table's model from its file, and predicting a new file's rows with it."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import safetensors
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.runs.folder import LATEST, PREPARATION
from covey.runs.settings import FORMAT
from covey.tabular.loading import read_cells
from covey.tabular.models import Model
from covey.tabular.numbers import as_text
from covey.tabular.preparation import Preparation
from covey.tabular.schema import Notation
from covey.tabular.selection import Selected, has_value

_FAR = 8  # deviations
_BLOCK = 2**16  # rows


class Predictions:
    """A model's predictions for a file, written beside the columns that the model does not use."""

    def __init__(
        self, model: Model, file: Path, given: Notation, say: Callable[[str], None]
    ) -> None:
        self._model = model
        preparation, selection = model.preparation, model.preparation.unlabelled()
        own = (schema := selection.schema).notation
        notation = Notation(
            given.header or own.header,
            given.decimal or own.decimal,
            given.sheet,
            given.subheader or own.subheader,
        )
        site = None if given.decimal else ""  # since the job's sign was for other files
        self._cells = read_cells(file, replace(schema, notation=notation), site=site, others=True)
        for misfit in self._cells.misfits(schema):
            say(misfit)
        self._rows = Selected.of(self._cells, selection)
        for name in preparation.numbers:
            values, scale = self._rows.numbers(name), preparation.scales[name]
            if far := np.count_nonzero(abs(values - scale.center) > _FAR * scale.spread):
                say(f"{far:,} of the rows have a `{name}` far from those that the model has seen")
            if not scale.flagged and (lacking := np.count_nonzero(np.isnan(values))):
                taken = "go the way of most rows" if model.has_trees else "are given its mean"
                say(f"{lacking:,} of the rows lack `{name}`, and {taken}")
        for name in () if model.has_trees else preparation.categories:
            if lacking := np.count_nonzero(~has_value(self._rows.coded(name))):
                taken = (
                    repr(preparation.fills[name])
                    if name in preparation.fills
                    else "none of its categories"
                )
                say(f"{lacking:,} of the rows lack `{name}`, and count as {taken}")

    def __len__(self) -> int:
        return len(self._cells)

    def write(self, file: IO[str]) -> None:
        writer, kept = csv.writer(file, lineterminator="\n"), self._cells.verbatim
        classes = self._model.preparation.classes
        results = ["prediction", *(f"probability_{text}" for text in classes)]
        names = [name for name, _ in kept]
        if taken := set(names).intersection(results):
            raise CoveyError(f"the file has a column `{min(taken)}` already. Rename or remove it.")
        writer.writerow(map(as_text, [*names, *results]))
        copied = (map(as_text, column) for _, column in kept)
        writer.writerows(
            [*row[:-1], *row[-1]] for row in zip(*copied, self._results(), strict=True)
        )

    def _results(self) -> Iterator[list[str]]:
        preparation = self._model.preparation
        classes = list(map(as_text, preparation.classes))
        for start in range(0, len(self), _BLOCK):
            outputs = self._model.outputs(self._rows[start : start + _BLOCK])
            if not classes:
                scale = preparation.scales[preparation.label]
                # Enough digits for the differences too, where those are small beside the values.
                digits = int(np.clip(8 + np.log10(1 + abs(scale.center) / scale.spread), 10, 17))
                values = scale.center + scale.spread * outputs[:, 0]
                yield from ([f"{value:.{digits}g}"] for value in values)
                continue
            logits = outputs if len(classes) > 2 else np.c_[0 * outputs, outputs]
            odds = np.exp(logits - logits.max(1, keepdims=True))
            for row in (odds / odds.sum(1, keepdims=True)).tolist():
                yield [classes[row.index(max(row))], *(f"{chance:.6g}" for chance in row)]


def load_model(path: Path) -> Model:
    """Read a model's file, or that of a run's folder."""
    path = path / LATEST if path.is_dir() else path
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            params = {name: file.get_tensor(name) for name in names}
        if PREPARATION not in metadata:
            raise CoveyError("it is not from a TOML job, so it cannot read a table")
        if metadata.get("covey_format") != str(FORMAT):
            raise CoveyError("it has another format, and needs a newer covey")
        return Model(msgspec.json.decode(metadata[PREPARATION], type=Preparation), params)
    except (OSError, safetensors.SafetensorError, msgspec.DecodeError, CoveyError) as error:
        advice = "Give a run's folder, or its model.safetensors."
        raise CoveyError(f"cannot read the model {path}: {error}. {advice}") from None
