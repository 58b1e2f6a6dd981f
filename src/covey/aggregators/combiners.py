"""The kind of step that ends a chain, by making one update of all."""

import abc
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.steps import step_name
from covey.errors import number_in, whole_number
from covey.ir.trees import Array
from covey.language import Value


def or_one(weight: Value | None) -> Value:
    return cv.value(1, cv.CLIENTS) if weight is None else weight


def checked(weight: Value | None) -> Value:
    """Leaves out a client whose weight could spoil the mean."""
    if weight is not None:
        is_sound = cv.map(jnp.isfinite, weight) & (weight >= 0)
        cv.require(is_sound, "its weight is negative or not finite")
    return or_one(weight)


def claimed(weight: Value | None) -> Value:
    """The weight as it reaches the server. Where there is none, no client can claim more than 1."""
    arrived = checked(cv.upload(or_one(weight)))
    return cv.map(jnp.minimum, arrived, 1) if weight is None else arrived


class Combiner(abc.ABC):
    """Makes the server's vector from the clients', in the federated language.

    `robust` says that it discards outliers, which some steps and algorithms cannot bear.
    """

    robust = False

    @abc.abstractmethod
    def combine(self, update: Value, weight: Value) -> Value:
        """Both have reached the server. `cv.collect` gives all of them at once."""


def mean(*, max_weight: float | None = None) -> Combiner:
    """The weighted mean, in which no client's weight counts for more than `max_weight`."""
    return Mean(None if max_weight is None else number_in("max_weight", max_weight, 1e-30))


def median() -> Combiner:
    """Each entry's median (Yin et al. 2018). The server holds all updates at once."""
    return Median(0.5)


def trimmed_mean(trim: float = 0.2) -> Combiner:
    """Each entry's mean without the lowest and the highest share `trim` (Yin et al. 2018).

    The server holds all updates at once.
    """
    return TrimmedMean(number_in("trim", trim, 0, 0.5))


def krum(faulty: int) -> Combiner:
    """The update that is closest to its n - faulty - 2 nearest others (Blanchard et al. 2017).

    The server holds all updates at once. A round needs 2 faulty + 3 clients.
    """
    return multi_krum(faulty, keep=1)


def multi_krum(faulty: int, *, keep: int | None = None) -> Combiner:
    """The mean of the `keep` updates that Krum ranks best, or of all but `faulty`."""
    keep = None if keep is None else whole_number("keep", keep)
    return Krum(whole_number("faulty", faulty, least=0), keep)


@dataclass(frozen=True)
class Mean(Combiner):
    max_weight: float | None = None

    def combine(self, update: Value, weight: Value) -> Value:
        if self.max_weight is not None:
            weight = cv.map(jnp.minimum, weight, self.max_weight)
        return cv.mean(update, weight)


@dataclass(frozen=True)
class TrimmedMean(Combiner):
    trim: float
    robust = True

    def combine(self, update: Value, weight: Value) -> Value:
        if 0 < self.trim < 0.5:  # or it could never trim one
            memory.require_cohort(math.ceil(1 / self.trim / (1 + 1e-6)), step_name(self))
        return cv.map(self.middle, *_all_at_once(update, weight, least=1))

    def middle(self, updates: Array, counts: Array) -> Array:
        count, rank = counts.sum(), jnp.arange(updates.shape[0])
        # In float32, 0.29 * 100 falls just short of 29.
        cut = jnp.minimum(jnp.floor(self.trim * (1 + 1e-6) * count), (count - 1) // 2)
        ranked = _sorted_down_columns(jnp.where(counts[:, None], updates, np.inf))
        return _mean_of(ranked, (cut <= rank) & (rank < count - cut))


class Median(TrimmedMean):
    """What is left when all that can be trimmed is."""


@dataclass(frozen=True)
class Krum(Combiner):
    faulty: int
    keep: int | None
    robust = True

    def combine(self, update: Value, weight: Value) -> Value:
        least = max(2 * self.faulty + 3, self.faulty + (self.keep or 0))
        memory.require_cohort(least, step_name(self))
        return cv.map(self.closest, *_all_at_once(update, weight, least))

    def closest(self, updates: Array, counts: Array) -> Array:
        honest, rank = counts.sum() - self.faulty, jnp.arange(updates.shape[0])
        distances = lax.map(lambda update: jnp.square(updates - update).sum(1), updates)
        nearest = jnp.sort(jnp.where(counts, distances, np.inf), 1)  # each to itself comes first
        scores = jnp.where(rank < honest - 1, nearest, 0).sum(1)
        places = jnp.lexsort((scores, ~counts)).argsort()
        return _mean_of(updates, places < (self.keep or honest))


def _all_at_once(update: Value, weight: Value, least: int) -> tuple[Value, Value]:
    """The updates, and which of them count. A weight is only a claim, so all above 0 are equal."""
    updates, weights = cv.collect((update, weight))
    counts = weights > 0
    enough = cv.map(jnp.sum, counts) >= least
    cv.require(
        enough, f"too few clients with a weight above zero counted: the aggregator needs {least}"
    )
    return updates, counts


def _mean_of(rows: Array, chosen: Array) -> Array:
    return jnp.where(chosen[:, None], rows / chosen.sum().astype(rows.dtype), 0).sum(0)


def _sorted_down_columns(rows: Array) -> Array:
    """A bitonic network on whole rows. XLA's own sort takes one short column at a time."""
    count = rows.shape[0]
    index = jnp.arange(count, dtype=np.int32)

    def compare(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        run, gap, rows = carry
        partner = index ^ jnp.where(gap == run, 2 * run - 1, gap)
        others = rows[jnp.where(partner < count, partner, index)]
        lower = (index < partner)[:, None]
        rows = jnp.where(lower, jnp.minimum(rows, others), jnp.maximum(rows, others))
        return jnp.where(gap > 1, run, 2 * run), jnp.where(gap > 1, gap // 2, 2 * run), rows

    return lax.while_loop(lambda c: c[0] < count, compare, (np.int32(1), np.int32(1), rows))[2]
