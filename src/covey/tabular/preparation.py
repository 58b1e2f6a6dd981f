"""How a table's columns become a model's inputs and label, and its rows as examples."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.cells import MISSING, OTHER
from covey.tabular.expressions import Numbers, columns_in
from covey.tabular.schema import Column, ColumnsByName, Frozen, Schema, Text, TextList
from covey.tabular.selection import Derived, Selected, Selection
from covey.tabular.spool import Spool

_FARTHEST = 1e6  # deviations from the centre, beyond which a value is clipped
_BLOCK_ROWS, _BLOCK_CELLS = 2**13, 2**19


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
    encoded. An unknown one sets no input, and neither does a missing one, unless `fills` has a
    category for it. A number label has a scale too. With `positive`, those labels are class 1, and
    all others 0. Features in `derived` are computed from the stored columns in `sources`.
    """

    schema: Schema
    label: Text
    scales: dict[Text, Scale]
    classes: TextList = []
    positive: TextList = []
    fills: dict[Text, Text] = {}
    derived: Derived = {}
    sources: ColumnsByName = {}

    def __post_init__(self) -> None:
        labels = self.schema.of_kind("category" if self.classes else "number")
        if self.label not in labels or self.scales.keys() != self.schema.of_kind("number").keys():
            raise ValueError("its label or its scales are not those of its columns")
        if any(text not in self.categories.get(name, ()) for name, text in self.fills.items()):
            raise ValueError("its fills are not among its categories")

    @property
    def class_names(self) -> list[str]:
        return [self.classes[0], " or ".join(self.positive)] if self.positive else self.classes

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

    def unlabelled(self) -> Selection:
        """The columns that a file needs in order to be scored."""
        names = [name for name in self.schema.columns if name != self.label]
        stored = {name: self.schema.columns[name] for name in names if name not in self.derived}
        return Selection(replace(self.schema, columns=self.sources | stored), names, self.derived)

    def features(self, rows: Selected) -> tuple[Numbers, NDArray[np.int32]]:
        """The inputs that are numbers or flags, and for each category the input it sets, or -1."""
        numbers, flagged, categories = self.numbers, self.flagged, self.categories
        dense = np.empty((len(numbers) + len(flagged), len(rows)))
        for values, name in zip(dense, numbers, strict=False):
            own, ends = rows.numbers(name), self.schema.columns[name].range
            own = own.clip(*ends) if ends and self.schema.clip else own
            np.subtract(own, self.scales[name].center, out=values)
            values /= self.scales[name].spread
        scaled = dense[: len(numbers)]
        dense[len(numbers) :] = (is_missing := np.isnan(scaled))[flagged]
        scaled[is_missing] = 0
        scaled.clip(-_FARTHEST, _FARTHEST, out=scaled)
        places, first = np.empty((len(categories), len(rows)), np.int32), len(dense)
        for place, (name, texts) in zip(places, categories.items(), strict=True):
            codes = rows.coded(name).among(texts)
            if name in self.fills:
                codes[codes == MISSING] = texts.index(self.fills[name])
            place[:], first = np.where(codes < 0, -1, first + codes), first + len(texts)
        return dense, places

    def labels(self, rows: Selected) -> NDArray[Any]:
        """Each row's scaled label or its class. All the rows must have one."""
        if not self.classes:
            scale = self.scales[self.label]
            return (rows.numbers(self.label) - scale.center) / scale.spread
        return classes_of(rows, self.label, self.positive, self.classes)


def classes_of(rows: Selected, label: str, positive: list[str], classes: list[str]) -> NDArray[Any]:
    codes = rows.coded(label).among(positive or classes)
    return (codes != OTHER).astype(np.int32) if positive else codes


def with_derived(preparation: Preparation, selection: Selection) -> Preparation:
    names = (name for name in preparation.schema.columns if name != preparation.label)
    derived = {name: selection.derived[name] for name in names if name in selection.derived}
    sources = {n: selection.schema.columns[n] for x in derived.values() for n in columns_in(x)}
    return replace(preparation, derived=derived, sources=sources)


def require_limits(columns: Mapping[str, Column], but: str = "") -> None:
    used = ((n, c) for n, c in columns.items() if c.kind in ("number", "category") and n != but)
    if open := [name for name, column in used if not (column.range or column.categories)]:
        raise CoveyError(
            f"with an `epsilon`, [columns] must give a `range` or the `categories` of "
            f"{', '.join(open):.300}, since any that came from the rows would tell of them.\n"
            "  `covey schema FILE` drafts them. Or leave a column out, with `ignore`."
        )


class Examples:
    """Rows as a model's inputs `x`, with a last column of ones, and their labels `y`.

    They are kept in compact blocks, and only one block at a time has a column for each category.
    """

    def __init__(self, preparation: Preparation, rows: Selected, is_labelled: bool = True) -> None:
        self._width, self._size, spool = len(preparation.inputs) + 1, len(rows), Spool()
        self._blocks = list[tuple[Any, Any, Any]]()
        for start in range(0, len(rows.cells), _BLOCK_ROWS):
            if len(block := rows[start : start + _BLOCK_ROWS]):
                labels = preparation.labels(block) if is_labelled else np.zeros(len(block))
                dense, places = preparation.features(block)
                self._blocks.append((spool.keep(dense), spool.keep(places), labels))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[tuple[Numbers, NDArray[Any]]]:
        return self.at(None)

    def at(self, rows: NDArray[np.int64] | None) -> Iterator[tuple[Numbers, NDArray[Any]]]:
        """Blocks of the examples at these ascending positions, or of all."""
        first, step = 0, max(_BLOCK_CELLS // self._width, 1)
        for *kept, y in self._blocks:
            start, first = first, first + len(y)
            if rows is None:
                parts: list[Any] = [slice(i, i + step) for i in range(0, len(y), step)]
            else:
                own = rows[slice(*np.searchsorted(rows, [start, first]))] - start
                parts = [own[i : i + step] for i in range(0, len(own), step)]
            dense, places = map(np.asarray, kept) if parts else (y, y)
            for part in parts:
                yield self._inputs(dense[:, part], places[:, part]), y[part]

    def _inputs(self, dense: Numbers, places: NDArray[np.int32]) -> Numbers:
        x = np.empty((self._width, dense.shape[1]))
        x[: len(dense)], x[len(dense) :], x[-1] = dense, 0, 1
        x[places, np.arange(dense.shape[1])] = 1  # where -1 is the column of ones
        return x.T
