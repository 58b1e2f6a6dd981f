"""The two ways in which a job takes a table: for statistics, and as a model's examples."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tables.cells import OTHER, Cells, Coded
from covey.tables.preparation import Preparation
from covey.tables.schema import MOST_FOUND, TEXT_BYTES, ColumnsByName, Fixed, Schema, Text, TextList
from covey.tables.splits import TALLY, UNLABELLED, USED, Split

Arrays = dict[str, NDArray[Any]]

WORD = 2 + TEXT_BYTES  # a tally's column, and then its text


class Survey(Fixed, frozen=True, tag="survey"):
    """With a `label`, only the rows that a model would be trained on have the role `USED`.

    Of the text columns in `distinct`, rows have a hash. Of all others, only whether they have any.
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
        """No text of fewer than `min_cell` rows is among them, and above 1, no hash."""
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


class Examples(Fixed, frozen=True, tag="examples"):
    """Every row of the file gives one, so that no count of them depends on a cell.

    The survey read the `unused` columns too, and so the split needs them.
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
        """Pairs of the features and the `value` and `role` of the label."""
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
