"""A table's columns as numbers and codes, and which of its rows are held out."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.numerics import mixed
from covey.tabular.schema import Frozen, Schema, Text, in_order, name_key, spelled, text_key
from covey.tabular.spool import Kept

MISSING, OTHER = -1, -2  # codes
_BLOCK = 2**14  # rows, few enough to stay in a processor's cache


@dataclass(frozen=True)
class Coded:
    """A dictionary-encoded text column. Each row has a position in `texts`, or is `MISSING`.

    Letter case tells texts apart only where their key is in `cased`.
    """

    texts: list[str]
    codes: NDArray[np.int32]
    cased: frozenset[str] = frozenset()

    @classmethod
    def merging(
        cls,
        cells: Sequence[str],
        codes: NDArray[Any],
        marks: Collection[str],
        cased: frozenset[str],
    ) -> "Coded":
        """Encode a column, merging a text's spellings into the commonest. `codes` index `cells`."""
        keys, positions, texts = [text_key(c, cased) for c in cells], dict[str, int](), list[str]()
        counts = np.bincount(codes, minlength=len(cells)).tolist()
        for _, cell, key in sorted(zip((-n for n in counts), cells, keys, strict=True)):
            if key not in marks and key not in positions:
                positions[key] = len(texts)
                texts.append(spelled(cell))
        merged = np.array([positions.get(key, MISSING) for key in keys], np.int32)
        return cls(texts, merged[codes], cased)

    @property
    def keys(self) -> list[str]:
        return [text_key(text, self.cased) for text in self.texts]

    def at(self, rows: Any) -> "Coded":
        return replace(self, codes=self.codes[rows])

    def counts(self) -> NDArray[np.int64]:
        """How many rows have each of the `texts`."""
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def among(self, categories: Sequence[str]) -> NDArray[np.int32]:
        """Each row's position in `categories`, or `MISSING`, or `OTHER`."""
        positions = {text_key(category, self.cased): i for i, category in enumerate(categories)}
        found = [positions.get(key, OTHER) for key in self.keys]
        return np.array([*found, MISSING], np.int32)[self.codes]


@dataclass(frozen=True)
class Cells:
    """The columns that were read from a table.

    `numbers` has the numbers, and the dates as days, with NaN for no value. `digests` has a hash of
    each cell of a text column, or 0. `owners` is the column that names each row's client, and the
    rows are sorted by it. `ids` has a hash of each whole row, and `verbatim` has other columns
    unchanged. `unread` counts a column's cells that were no number, and `clipped` those beyond its
    range.
    """

    size: int
    numbers: dict[str, Kept]
    categories: dict[str, Coded]
    digests: dict[str, NDArray[np.uint64]]
    owners: Coded | None = None
    ids: NDArray[np.uint64] | None = None
    verbatim: list[tuple[str, NDArray[np.object_]]] = field(default_factory=list)
    unread: dict[str, int] = field(default_factory=dict)
    clipped: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice) -> "Cells":
        return Cells(
            len(range(self.size)[rows]),
            {name: values[rows] for name, values in self.numbers.items()},
            {name: coded.at(rows) for name, coded in self.categories.items()},
            {name: digests[rows] for name, digests in self.digests.items()},
            ids=None if self.ids is None else self.ids[rows],
        )

    def has(self, name: str) -> NDArray[np.bool]:
        """Which rows have a value in this column."""
        if name in self.categories:
            return np.asarray(self.categories[name].codes != MISSING)
        if name in self.digests:
            return np.asarray(self.digests[name] != 0)
        return np.asarray(~np.isnan(self.numbers[name]))

    def digest(self, names: Collection[str]) -> str:
        """A hash of these columns, whatever the order of the rows."""
        hashes = _hashes(self, names)
        for name in self.digests.keys() & names:
            hashes += mixed(self.digests[name] + hash_of(name_key(name)))
        return f"{len(self)} {int(mixed(hashes).sum()):016x}"

    def misfits(self, schema: Schema) -> Iterator[str]:
        """Describe the cells that were unreadable, clipped or in no listed category."""
        for name, count in self.unread.items():
            yield f"{count:,} of the rows have a `{name}` that is no number, and counts as missing"
        for name, count in self.clipped.items():
            limits = "{:.15g} to {:.15g}".format(*schema.columns[name].range or ())
            yield f"{count:,} of the rows have a `{name}` outside {limits}, which is clipped"
        for name, coded in self.categories.items():
            listed = schema.columns[name].categories
            if listed and (count := int(np.count_nonzero(coded.among(listed) == OTHER))):
                yield f"{count:,} of the rows have a `{name}` that is none of its categories"

    @classmethod
    def blank(cls, schema: Schema) -> "Cells":
        """A table with no rows, such as the coordinator has."""
        return cls(
            0,
            dict.fromkeys(schema.of_kind("number", "date"), np.zeros(0)),
            dict.fromkeys(schema.of_kind("category"), Coded([], np.zeros(0, np.int32))),
            dict.fromkeys(schema.of_kind("text"), np.zeros(0, np.uint64)),
            ids=np.zeros(0, np.uint64),
        )

    def by_owner(self) -> dict[str, "Cells"]:
        """Each client's rows, in the order of the names."""
        assert self.owners
        ends = np.searchsorted(self.owners.codes, np.arange(len(self.owners.texts) + 1)).tolist()
        rows = dict(zip(self.owners.texts, itertools.pairwise(ends), strict=True))
        return {name: self[slice(*rows[name])] for name in in_order(self.owners.texts)}


class Split(Frozen, frozen=True):
    """Holds out each labelled row with the chance `share`, by a hash of its values and the `seed`.

    With a `group`, that column alone decides, in the rows that have it. New questions split by
    "rows". The other two ways are only for stored jobs, which must keep their split.
    """

    share: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    by: Literal["position", "values", "rows"] = "position"
    group: Text | None = None

    def keys(
        self, cells: Cells, names: Collection[str], is_labelled: NDArray[np.bool]
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.bool]]:
        """Each row's hash, how many equal rows come before it, and whether it is in no group.

        Only its values in the numbers and categories among `names` count.
        """
        hashes, before = _hashes(cells, names), np.zeros(len(cells), np.uint64)
        if self.group:
            has_group = cells.has(self.group)
            groups = cells.digests.get(self.group, _hashes(cells, [self.group]))
            hashes[has_group], is_labelled = groups[has_group], is_labelled & ~has_group
        before[is_labelled] = equals_before(hashes[is_labelled])
        return hashes, before, is_labelled

    def draws(self, hashes: NDArray[np.uint64], apart: Any) -> NDArray[np.uint64]:
        """For each row a uniform number, which is the same only if both arguments are."""
        return mixed(mixed(hashes + hash_of(str(self.seed))) + apart)  # type: ignore[no-any-return]

    def held_out(
        self, draws: NDArray[np.uint64], is_labelled: NDArray[np.bool]
    ) -> NDArray[np.bool]:
        if self.by != "position":
            return np.asarray(is_labelled & (draws < np.uint64(self.share * 2**64)))
        rows = np.random.default_rng(self.seed).permutation(np.flatnonzero(is_labelled))
        is_held = np.zeros(len(draws), bool)
        is_held[rows[: min(int(len(rows) * self.share + 0.5), len(rows) - 1)]] = True
        return is_held


def _hashes(cells: Cells, names: Collection[str]) -> NDArray[np.uint64]:
    """A hash of each row's numbers and categories, whatever their spelling or column order."""
    hashes = np.zeros(len(cells), np.uint64)
    for name in cells.numbers.keys() & names:
        for start in range(0, len(cells), _BLOCK):
            block = np.asarray(cells.numbers[name][start : start + _BLOCK])
            bits = np.where(np.isnan(block), np.inf, block + 0.0).view(np.uint64)  # one NaN, one 0
            hashes[start : start + _BLOCK] += mixed(bits + hash_of(name_key(name)))
    for name in cells.categories.keys() & names:
        coded, column = cells.categories[name], name_key(name)
        each = [hash_of(f"{column}\0{key}") for key in coded.keys]
        hashes += np.array([*each, 0], np.uint64)[coded.codes]
    return hashes


def hash_of(text: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode()))


def equals_before(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """For each hash, how many equal ones come before it."""
    order = np.argsort(hashes, kind="stable")
    counts, ordered = np.empty(len(hashes), np.uint64), hashes[order]
    counts[order] = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    return counts
