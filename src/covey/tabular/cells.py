"""A table's columns in memory as numbers and codes, and which of its rows are held out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.numerics import mixed
from covey.tabular.schema import Frozen, Schema, in_order, name_key, spelled, text_key

MISSING, OTHER = -1, -2  # codes
# A row's role. A tally is not a row of the file: it has a text, and how many rows have that.
USED, HELD_OUT, UNLABELLED, TALLY = range(4)
_BLOCK_CELLS = 2**16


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

    `numbers` is a matrix of the number columns, with NaN for no value. `digests` has a hash of each
    cell of a text column, or 0. `owners` is the column that names each row's client, and `verbatim`
    has other columns unchanged. `unread` counts a column's cells that were no number, and `clipped`
    those beyond its range.
    """

    numbers: NDArray[np.float64]
    categories: dict[str, Coded]
    digests: dict[str, NDArray[np.uint64]]
    owners: Coded | None = None
    verbatim: list[tuple[str, NDArray[np.object_]]] = field(default_factory=list)
    unread: dict[str, int] = field(default_factory=dict)
    clipped: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def at(self, rows: NDArray[np.int64]) -> "Cells":
        categories = {n: replace(c, codes=c.codes[rows]) for n, c in self.categories.items()}
        return Cells(
            self.numbers.take(rows, 0), categories, {n: x[rows] for n, x in self.digests.items()}
        )

    def has(self, name: str, schema: Schema) -> NDArray[np.bool]:
        """Which rows have a value in this column."""
        if name in self.categories:
            return np.asarray(self.categories[name].codes != MISSING)
        if name in self.digests:
            return np.asarray(self.digests[name] != 0)
        return np.asarray(~np.isnan(self.numbers[:, list(schema.of_kind("number")).index(name)]))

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

    def narrowed(self, read: Schema, wanted: Schema) -> "Cells":
        """These cells, which were `read` by one schema, cut to the number columns of `wanted`."""
        places = {name: i for i, name in enumerate(read.of_kind("number"))}
        kept = [places[name] for name in wanted.of_kind("number")]
        if kept == list(range(len(kept))):
            return replace(self, numbers=self.numbers[:, : len(kept)])
        return replace(self, numbers=self.numbers[:, kept])

    @classmethod
    def blank(cls, schema: Schema) -> "Cells":
        """A table with no rows, which is enough to find the rows' type."""
        categories = dict.fromkeys(schema.of_kind("category"), Coded([], np.zeros(0, np.int32)))
        digests = dict.fromkeys(schema.of_kind("text"), np.zeros(0, np.uint64))
        return cls(np.zeros((0, len(schema.of_kind("number")))), categories, digests)

    def by_owner(self) -> dict[str, NDArray[np.int64]]:
        """The numbers of each client's rows, in the order of the names."""
        assert self.owners
        order = np.argsort(self.owners.codes, kind="stable")
        ends = np.bincount(self.owners.codes + 1, minlength=len(self.owners.texts) + 1).cumsum()
        rows = dict(zip(self.owners.texts, np.split(order, ends)[1:], strict=False))
        return {name: rows[name] for name in in_order(self.owners.texts)}


class Split(Frozen, frozen=True):
    """Holds out each labelled row with the chance `share`, by a hash of its values and the `seed`.

    Equal rows are told apart by how many came before, so that the held-out part has its share of
    each. A split by "position" is only for jobs that covey 0.1 stored, which must keep their split.
    """

    share: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    by: Literal["position", "values"] = "position"

    def roles(self, cells: Cells, schema: Schema, label: str) -> NDArray[np.int8]:
        roles = np.where(cells.has(label, schema), USED, UNLABELLED).astype(np.int8)
        rows = np.flatnonzero(roles == USED)
        if self.by == "position":
            rows = np.random.default_rng(self.seed).permutation(rows)
            roles[rows[: min(int(len(rows) * self.share + 0.5), len(rows) - 1)]] = HELD_OUT
        elif self.share:
            hashes = _hashes(cells, schema)[rows]
            draws = mixed(mixed(hashes + _hash(str(self.seed))) + _equals_before(hashes))
            roles[rows[draws < np.uint64(self.share * 2**64)]] = HELD_OUT
        return roles


def _hashes(cells: Cells, schema: Schema) -> NDArray[np.uint64]:
    """A hash of each row's numbers and categories, whatever their spelling or column order."""
    salts = np.array([_hash(name_key(name)) for name in schema.of_kind("number")], np.uint64)
    hashes, size = np.empty(len(cells), np.uint64), _BLOCK_CELLS // (len(salts) + 1)
    for start in range(0, len(cells), size):
        block = cells.numbers[start : start + size]
        bits = np.where(np.isnan(block), np.inf, block + 0.0).view(np.uint64)  # one NaN, and one 0
        hashes[start : start + size] = mixed(bits + salts).sum(1, np.uint64)
    for name in schema.of_kind("category"):
        coded, column = cells.categories[name], name_key(name)
        each = [_hash(f"{column}\0{key}") for key in coded.keys]
        hashes += np.array([*each, 0], np.uint64)[coded.codes]
    return hashes


def _hash(text: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode()))


def _equals_before(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    order = np.argsort(hashes, kind="stable")
    counts, ordered = np.empty(len(hashes), np.uint64), hashes[order]
    counts[order] = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    return counts
