"""From a table's cells to a model's inputs, alike at every site and for every new file."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.tables.cells import MISSING, OTHER, Cells
from covey.tables.schema import Fixed, Schema, Text, TextList

_FARTHEST = 1e6  # deviations from the centre, which keeps a model's sums within float32


class Scale(Fixed, frozen=True):
    """A value becomes (value - center) / spread. No value becomes 0, and may be `flagged`."""

    center: float
    spread: float
    flagged: bool = False


class Preparation(Fixed, frozen=True):
    """`schema` has the label and the features, with all their categories.

    A category is one input for each listed text, and an unknown or missing one sets none.
    A number label has a scale too. With `positive`, those labels are class 1, and all others 0.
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
        """Scaled `numbers` with their NaN, and the positions of the inputs that are `set`."""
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
        """Scaled numbers, or classes with `OTHER` for an unknown one; and which rows have any."""
        if not self.classes:
            values, scale = cells.numbers[:, self._label_position()], self.scales[self.label]
            return ((values - scale.center) / scale.spread).astype(np.float32), ~np.isnan(values)
        codes = cells.categories[self.label].among(self.positive or self.classes)
        return (codes != OTHER).astype(np.int32) if self.positive else codes, codes != MISSING

    def _label_position(self) -> int:
        return list(self.schema.of_kind("number")).index(self.label)
