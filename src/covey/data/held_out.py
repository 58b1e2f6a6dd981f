"""Choosing the rows that each client holds out. The clients' rows come one client after another."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import mistake

Mask = NDArray[np.bool]
SAME_ROWS = "Give the same rows in the same order, with only the transforms changed."


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The rows that a split holds out.

    `of(client, rows)` marks one client's, where `rows` are its rows if they are loaded already, or
    else None. `whole` marks those of all clients, if they are in memory.
    """

    share: float
    seed: int
    is_stratified: bool
    of: Callable[[int, Any], Mask]
    whole: Mask | None = None

    @property
    def identity(self) -> str:
        """Tells this split from others when a run resumes."""
        return f"{self.share} {self.seed}{' stratified' * self.is_stratified}"

    def among(self, rows: Sized, client: int) -> Mask:
        if len(mask := self.of(client, rows)) != len(rows):
            what = f"client number {client} has {len(mask):,} rows"
            raise mistake(f"{what}, but {len(rows):,} in `unaugmented`", SAME_ROWS)
        return mask

    def for_twin(self) -> "HeldOut":
        """The same choice for another form of the rows, whose own labels must not decide it."""
        return replace(self, of=lambda client, _: self.of(client, None))


def at_once(
    sizes: NDArray[np.int64], labels: NDArray[Any] | None, share: float, seed: int
) -> HeldOut:
    """Chooses for all clients now, and stratifies by any `labels`."""
    rng, bounds = np.random.default_rng(seed), np.r_[0, sizes.cumsum()]
    if labels is None:
        owners, starts = _owners_and_starts(sizes)
        ranks = np.lexsort((rng.random(len(owners)), owners)) - starts
        whole = ranks < how_many(sizes, share)[owners]
    else:
        whole = _stratified(labels, sizes, share, rng)
    return HeldOut(
        share, seed, labels is not None, lambda i, _: whole[bounds[i] : bounds[i + 1]], whole
    )


def on_loading(
    sizes: NDArray[np.int64] | None,
    read: Callable[[int], Sized],
    labels_of: Callable[[int, Any], NDArray[Any]] | None,
    share: float,
    seed: int,
) -> HeldOut:
    """Chooses for each client when it is needed, and stratifies if there is a `labels_of`."""
    found: dict[int, Mask] = {}

    def of(client: int, rows: Any) -> Mask:
        if client in found:
            return found[client]
        rng = np.random.default_rng([seed, client])
        if labels_of is None:
            size = len(read(client) if rows is None else rows) if sizes is None else sizes[client]
            return np.asarray(rng.permutation(size) < how_many(size, share))
        labels = labels_of(client, rows)
        mask = _stratified(labels, np.array([len(labels)]), share, rng)
        if sizes is not None:  # otherwise there may be no end to the clients
            found[client] = mask
        return mask

    return HeldOut(share, seed, labels_of is not None, of)


def how_many(sizes: Any, share: float) -> Any:
    return np.minimum(np.floor(sizes * share + 0.5), sizes - 1).clip(0).astype(np.int64)


def _stratified(
    labels: NDArray[Any], sizes: NDArray[np.int64], share: float, rng: np.random.Generator
) -> Mask:
    """Evenly spaced rows in the order of their labels, from a random start.

    So each label gets its share to within one row, and a rare label's rows are as likely to be held
    out as any others.
    """
    owners, starts = _owners_and_starts(sizes)
    order = np.lexsort((rng.random(len(owners)), labels, owners))
    size, count = sizes[owners], how_many(sizes, share)[owners]
    offset = rng.integers(sizes.clip(1))[owners]
    held = np.empty(len(owners), bool)
    held[order] = ((np.arange(len(owners)) - starts) * count + offset) % size < count
    return held


def _owners_and_starts(sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return np.repeat(np.arange(len(sizes)), sizes), np.repeat(sizes.cumsum() - sizes, sizes)
