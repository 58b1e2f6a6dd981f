"""Splitting the rows: each one's random draw, and the folds of a cross-validation."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.cells import Split, hash_of
from covey.tabular.disclosure import Flags, is_small
from covey.tabular.pool import Pool
from covey.tabular.preparation import Preparation, Scale
from covey.tabular.schema import text_key
from covey.tabular.selection import Selected
from covey.tabular.spec import MAX_FOLDS
from covey.tabular.sums import Steps, collected, summed

_MOST_TWINS = 0.1  # equal rows that a row has on average, from which they are dealt apart


def draws_of(pool: Pool, split: Split, is_labelled: Flags) -> Steps[NDArray[np.uint64]]:
    """The uniform number that decides each row's part, its fold and the samples that it is in.

    While equal rows are rare, a draw depends on the row's values alone, and so not on its site.
    Otherwise each row needs its own, since a model does worse than chance on rows whose equals,
    label and all, it has never seen.
    """
    cells, selection, site = (
        pool.rows.cells,
        pool.rows.selection,
        hash_of(text_key(pool.party.name)),
    )
    if split.by == "rows" and pool.rules.noise:
        # One more row shifts the draws of those that the split takes for equal. That changes the
        # sums by only one row if the model takes them for equal too.
        filled = {name: cells.has(name) * 1.0 for name in cells.digests}
        cells = dataclasses.replace(cells, numbers=cells.numbers | filled)
        is_labelled = is_labelled & pool.rows.kept
    hashes, before, is_single = split.keys(cells, selection.sources(selection.columns), is_labelled)
    if split.by != "rows":
        return split.draws(hashes, before)

    def are_common(totals: Any) -> bool:
        twins, pairs, rows = totals.tolist()
        return bool(rows > 1 and 2 * twins * (rows - 1) >= _MOST_TWINS * pairs)

    rows = int(np.count_nonzero(is_single := is_single & pool.rows.kept))
    own = np.array([before[is_single].sum(), rows * (rows - 1), rows], np.int64)
    if pool.rules.noise or (yield from summed(own, bits=64, then=are_common)):
        return split.draws(hashes, (before + site) * is_single)
    return split.draws(hashes, np.uint64(0))


@dataclass(frozen=True)
class Folds:
    """`places` has the fold of each row in the table, and `sizes` each fold's pooled rows.

    A site `is_grouped` if it shares its turn with others, since one of them has too few rows.
    """

    rows: Selected
    places: NDArray[np.int64]
    sizes: list[int]
    is_grouped: bool = False

    def inside(self, fold: int) -> Selected:
        return self.rows.within(self.places == fold)

    def outside(self, fold: int) -> Selected:
        return self.rows.within(self.places != fold)


def of_rows(pool: Pool, rows: Selected, draws: NDArray[np.uint64], count: int) -> Steps[Folds]:
    places = (draws // np.uint64(2**64 // count + 1)).astype(np.int64)
    own = np.bincount(places[rows.kept], minlength=count)
    if (yield from pool.judged(own, functools.partial(is_small, least=pool.least))).any():
        raise CoveyError(f"the model is refused, since a fold has {pool.few}. Lower `folds`.")
    (sizes,) = yield from summed(own)
    if not sizes.all():
        raise CoveyError("a fold has no rows. Lower `folds`, or choose a `group` with more values.")
    return Folds(rows, places, sizes.tolist())


def of_sites(pool: Pool, rows: Selected, count: int) -> Steps[Folds]:
    """Each site has a turn. Those with a small count of rows share one, of enough rows in all."""

    def turns(sizes: dict[str, int]) -> dict[str, int]:
        found = {site: size for site, size in sizes.items() if size}
        if found and is_small(count - sum(found.values()), pool.least):
            del found[min(found, key=found.__getitem__)]
        return found

    own = yield from collected(0 if is_small(len(rows), pool.least) else len(rows), turns)
    sizes = [*own.values(), *filter(None, [count - sum(own.values())])]
    if not 2 <= len(sizes) <= MAX_FOLDS:
        raise CoveyError(
            f'folds = "sites" needs 2 to {MAX_FOLDS} sites with enough rows, and there are '
            f"{len(sizes):,}. Give a number of folds, or join sites into regions."
        )
    if len(sizes) > len(own):
        pool.notes.append(
            "the smallest sites are left out together, and have no scores of their own"
        )
    place = list(own).index(name) if (name := pool.party.name) in own else len(own)
    return Folds(rows, np.full(len(rows.cells), place), sizes, name not in own)


def thin_cells(
    pool: Pool, folds: Folds, tables: Mapping[str, Partition]
) -> Steps[dict[str, Flags]]:
    """By column, the cells with a small count in some fold, whose sums follow by subtraction."""
    count, kept, sizes = len(folds.sizes), folds.rows.kept, [x.size for x in tables.values()]
    cells = (
        (x.labels[kept].astype(np.int64) - 1) * count + folds.places[kept] for x in tables.values()
    )
    own = [np.bincount(x, minlength=size * count) for x, size in zip(cells, sizes, strict=True)]

    def rule(counts: Any) -> Any:
        return is_small(counts, pool.least).reshape(-1, count).any(1)

    found = yield from pool.judged(np.concatenate(own), rule)
    return dict(zip(tables, np.split(found, np.cumsum(sizes)), strict=False))


def rescaled(preparation: Preparation, folds: Folds) -> Steps[list[Preparation]]:
    """For each fold, the preparation with the means and deviations of the other folds' rows."""
    names, count = preparation.numbers, len(folds.sizes)
    own = np.zeros((3, len(names), count))
    for i, name in enumerate(names):
        scale = preparation.scales[name]
        z = (folds.rows.numbers(name) - scale.center) / scale.spread
        places, z = folds.places[folds.rows.kept][~np.isnan(z)], z[~np.isnan(z)]
        own[:, i] = [np.bincount(places, z**power, count) for power in range(3)]
    ((sizes, firsts, seconds),) = yield from summed(own.sum(2, keepdims=True) - own)
    means = firsts / sizes.clip(1)
    variances = (seconds - firsts * means) / (sizes - 1).clip(1)
    deviations = np.sqrt(np.where(variances > 1e-9, variances, 1))

    def scales(fold: int) -> dict[str, Scale]:
        olds = (preparation.scales[name] for name in names)
        each = zip(names, olds, means[:, fold].tolist(), deviations[:, fold].tolist(), strict=True)
        return {n: Scale(x.center + x.spread * m, x.spread * d, x.flagged) for n, x, m, d in each}

    return [replace(preparation, scales=preparation.scales | scales(i)) for i in range(count)]
