"""Scoring a new file with a table's model."""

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
from covey.tabular.network import Network, Params
from covey.tabular.numbers import as_text
from covey.tabular.preparation import Examples, Preparation
from covey.tabular.schema import Notation
from covey.tabular.selection import Selected, has_value

_FAR = 8  # deviations


class Predictions:
    """A model's predictions for a file, written beside the columns that the model does not use."""

    def __init__(self, run: Path, file: Path, given: Notation, say: Callable[[str], None]) -> None:
        preparation, self._params = _model_in(run / LATEST if run.is_dir() else run)
        self._network, selection = Network(preparation), preparation.unlabelled()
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
                say(f"{lacking:,} of the rows lack `{name}`, and are given its mean")
        for name in preparation.categories:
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
        classes = self._network.preparation.classes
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
        network, preparation = self._network, self._network.preparation
        classes = list(map(as_text, preparation.classes))
        for x, _ in Examples(preparation, self._rows, is_labelled=False):
            outputs = network.apply(self._params, x)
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


def _model_in(path: Path) -> tuple[Preparation, Params]:
    try:
        with safetensors.safe_open(path, "numpy") as model:
            metadata, names = model.metadata() or {}, model.keys()
            if PREPARATION not in metadata:
                raise CoveyError(f"{path} is not from a TOML job, so it cannot read a table")
            if metadata.get("covey_format") != str(FORMAT):
                raise CoveyError(f"{path} has another format, and needs a newer covey")
            preparation = msgspec.json.decode(metadata[PREPARATION], type=Preparation)
            return preparation, {name: model.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise CoveyError(f"cannot read the model {path}: {error}") from None
