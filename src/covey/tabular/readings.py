"""The two ways in which a job takes a table: for statistics, and prepared as a model's examples."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.cells import MISSING, OTHER, TALLY, UNLABELLED, USED, Cells, Coded, Split
from covey.tabular.schema import (
    MOST_FOUND,
    TEXT_BYTES,
    ColumnsByName,
    Frozen,
    Schema,
    Text,
    TextList,
)

_FARTHEST = 1e6  # deviations from the centre, which keeps a model's sums within float32
Arrays = dict[str, NDArray[Any]]
WORD = 2 + TEXT_BYTES  # a tally's column, and then its text


class Scale(Frozen, frozen=True):
    """How a number is standardised: (value - center) / spread, or 0 if it is missing.

    If `flagged`, the model has a further input that says whether it is missing.
    """

    center: float
    spread: float
    flagged: bool = False


class Preparation(Frozen, frozen=True):
    """How a table's columns become a model's inputs and label.

    `schema` has the label and the features, with all their categories. A category is one-hot
    encoded, and an unknown or missing one sets no input. A number label has a scale too. With
    `positive`, those labels are class 1, and all others 0.
    """

    schema: Schema
    label: Text
    scales: dict[Text, Scale]
    classes: TextList = []
    positive: TextList = []

    def __post_init__(self) -> None:
        labels = self.schema.of_kind("category" if self.classes else "number")
        if self.label not in labels or self.scales.keys() != self.schema.of_kind("number").keys():
            raise ValueError("its label or its scales are not those of its columns")

    @property
    def numbers(self) -> list[str]:
        return [name for name in self.schema.of_kind("number") if name != self.label]

    @property
    def categories(self) -> dict[str, list[str]]:
        columns = self.schema.of_kind("category").items()
        return {name: column.categories or [] for name, column in columns if name != self.label}

    @property
    def flagged(self) -> list[int]:
        return [i for i, name in enumerate(self.numbers) if self.scales[name].flagged]

    @property
    def inputs(self) -> list[str]:
        """A name for each input of the model."""
        flags = (f"{self.numbers[i]} is missing" for i in self.flagged)
        texts = (f"{name} = {text}" for name, texts in self.categories.items() for text in texts)
        return [*self.numbers, *flags, *texts]

    def unlabelled(self) -> Schema:
        """The columns that a file needs in order to be scored."""
        columns = {name: c for name, c in self.schema.columns.items() if name != self.label}
        return msgspec.structs.replace(self.schema, columns=columns)

    def features(self, cells: Cells) -> dict[str, NDArray[Any]]:
        """The scaled `numbers`, NaN if missing, and the one-hot inputs that are `set`, by index."""
        features = {}
        if numbers := self.numbers:
            features["numbers"] = scaled = np.empty((len(cells), len(numbers)), np.float32)
            center, spread = np.array(
                [msgspec.structs.astuple(self.scales[n])[:2] for n in numbers]
            ).T
            for start in range(0, len(cells), 2**14):
                block = cells.numbers[start : start + 2**14]
                if block.shape[1] > len(numbers):
                    block = np.delete(block, self._label_position(), 1)
                scaled[start : start + 2**14] = ((block - center) / spread).clip(
                    -_FARTHEST, _FARTHEST
                )
        first, positions = 0, []
        for name, texts in self.categories.items():
            codes = cells.categories[name].among(texts)
            positions.append(np.where(codes < 0, -1, first + codes).astype(np.int32))
            first += len(texts)
        return features | ({"set": np.column_stack(positions)} if positions else {})

    def labels(self, cells: Cells) -> tuple[NDArray[Any], NDArray[np.bool]]:
        """Each row's scaled label or class (`OTHER` if unknown), and whether it has a label."""
        if not self.classes:
            values, scale = cells.numbers[:, self._label_position()], self.scales[self.label]
            return ((values - scale.center) / scale.spread).astype(np.float32), ~np.isnan(values)
        codes = cells.categories[self.label].among(self.positive or self.classes)
        return (codes != OTHER).astype(np.int32) if self.positive else codes, codes != MISSING

    def _label_position(self) -> int:
        return list(self.schema.of_kind("number")).index(self.label)


class Survey(Frozen, frozen=True, tag="survey"):
    """How a table is read for its statistics.

    With a `label`, only the rows that a model would be trained on have the role `USED`. A text
    column gives only whether each cell is filled, and a hash of it if the column is in `distinct`.
    """

    schema: Schema
    label: Text | None = None
    split: Split = Split()
    distinct: TextList = []

    @property
    def listed(self) -> dict[str, list[str]]:
        columns = self.schema.of_kind("category").items()
        return {name: column.categories for name, column in columns if column.categories}

    @property
    def unlisted(self) -> list[str]:
        return [name for name in self.schema.of_kind("category") if name not in self.listed]

    @property
    def mixes_rows(self) -> bool:
        return bool(self.unlisted or self.split.share)

    def arrays(self, cells: Cells, min_cell: int) -> Arrays:
        """The plan's rows, with a tally for each unlisted text of at least `min_cell` rows.

        If `min_cell` is above 1, the hashes are all 0.
        """
        role = np.full(len(cells), USED, np.int8)
        if self.label:
            role = self.split.roles(cells, self.schema, self.label)
        is_used = role == USED
        codes = (cells.categories[name].among(each) for name, each in self.listed.items())
        digests = (cells.digests[name] * (min_cell <= 1) for name in self.distinct)
        filled = (cells.has(name, self.schema) for name in self.schema.of_kind("category", "text"))
        arrays: Arrays = {
            "numbers": cells.numbers,
            "codes": _side_by_side(codes, len(cells), np.int16),
            "filled": _side_by_side(filled, len(cells), np.bool),
            "digests": _side_by_side(digests, len(cells), np.uint64),
        }
        arrays = {name: array for name, array in arrays.items() if array.shape[1]} | {"role": role}
        return self._with_tallies(arrays, cells, is_used, min_cell) if self.unlisted else arrays

    def _with_tallies(
        self, arrays: Arrays, cells: Cells, is_used: NDArray[np.bool], min_cell: int
    ) -> Arrays:
        words, counts = list[bytes](), list[int]()
        for column, name in enumerate(self.unlisted):
            coded = cells.categories[name]
            found = Coded(coded.texts, coded.codes[is_used]).counts()
            for code in np.argsort(-found, kind="stable")[:MOST_FOUND]:
                if found[code] >= max(min_cell, 1):
                    words.append(column.to_bytes(2) + coded.texts[code].encode())
                    counts.append(found[code])
        arrays = {
            name: np.pad(x, [(0, len(words)), *[(0, 0)] * (x.ndim - 1)])
            for name, x in arrays.items()
        }
        arrays["role"][len(cells) :] = TALLY
        spelled = np.array(words, f"S{WORD}").view(np.uint8).reshape(-1, WORD)
        return arrays | {
            "word": np.pad(spelled, [(len(cells), 0), (0, 0)]),
            "count": np.pad(np.array(counts, np.int32), (len(cells), 0)),
        }


class Examples(Frozen, frozen=True, tag="examples"):
    """How a table is read as a model's examples.

    Every row of the file gives one, so that their count depends on no cell. The `unused` columns
    are read only so that the split comes out as it did in the survey.
    """

    preparation: Preparation
    split: Split = Split()
    unused: ColumnsByName = {}

    @property
    def schema(self) -> Schema:
        schema = self.preparation.schema
        return msgspec.structs.replace(schema, columns=schema.columns | self.unused)

    @property
    def mixes_rows(self) -> bool:
        return bool(self.split.share)

    def arrays(self, cells: Cells, min_cell: int) -> Any:
        """The features, and a dict of each row's label `value` and `role`."""
        roles = self.split.roles(cells, self.schema, self.preparation.label)
        cells = cells.narrowed(self.schema, self.preparation.schema)
        values, _ = self.preparation.labels(cells)
        # Held-out rows are the same as in the survey, which did not know the classes yet.
        roles[(values == OTHER) & bool(self.preparation.classes)] = UNLABELLED
        values = np.where(roles == UNLABELLED, 0, values).astype(values.dtype)
        return self.preparation.features(cells), {"value": values, "role": roles}


Reading = Survey | Examples


def decode_reading(message: bytes) -> Reading:
    try:
        reading: Reading = msgspec.json.decode(message, type=Reading)
    except msgspec.DecodeError as error:
        raise CoveyError(f"its way of reading the table is not valid: {error}") from None
    return reading


def _side_by_side(columns: Any, rows: int, dtype: Any) -> NDArray[Any]:
    return np.column_stack([np.empty((rows, 0), dtype), *columns]).astype(dtype)
