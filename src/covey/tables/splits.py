"""Which of a site's rows are held out. Adding, removing or reordering rows moves no other."""

from typing import Annotated, Literal

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.numerics import mixed
from covey.tables.cells import Cells
from covey.tables.schema import Fixed, Schema, name_key

# What a row is for. A tally is no row of the file: it has a text, and how many rows have that.
USED, HELD_OUT, UNLABELLED, TALLY = range(4)
_BLOCK_CELLS = 2**16


class Split(Fixed, frozen=True):
    """Holds out each labelled row with the chance `share`, by a hash of its values and the `seed`.

    Equal rows are told apart by how many came before, so that the held-out part has its share of
    each. A split by "position" is in the jobs that covey 0.1 stored, which keep to their rows.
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
    """Of each row's numbers and categories, in any spelling and any order of columns."""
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
