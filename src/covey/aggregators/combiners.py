"""Combiners, which end a chain by merging the clients' updates: the mean, and robust estimators."""

import abc
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.steps import step_name
from covey.describing.calls import recorded
from covey.errors import number_in, whole_number
from covey.ir.trees import Array
from covey.language import Value


def or_one(weight: Value | None) -> Value:
    return cv.value(1, cv.CLIENTS) if weight is None else weight


def checked(weight: Value | None) -> Value:
    """Return the weight, or 1, and leave out any client whose weight is negative or not finite."""
    if weight is not None:
        is_sound = cv.map(jnp.isfinite, weight) & (weight >= 0)
        cv.require(is_sound, "its weight is negative or not finite")
    return or_one(weight)


def claimed(weight: Value | None) -> Value:
    """Upload the weight and check it at the server. In an unweighted mean it is capped at 1."""
    arrived = checked(memory.upload(or_one(weight)))
    return cv.map(jnp.minimum, arrived, 1) if weight is None else arrived


class Combiner(abc.ABC):
    """The base class for the end of a chain, which merges the clients' updates into one.

    A combiner is written in the federated language, where an update is a `{float32[n]}@CLIENTS`.

    Robust combiners limit the harm of wild updates. They do not stop a backdoor, or faulty clients
    whose updates resemble honest ones, and when clients' data differ they cost accuracy even if all
    are honest. A random cohort often has more than its share of faulty clients, so allow for more.

    The built-in robust combiners count each client whose weight is above zero once, and a job whose
    cohort is too small for one is refused. They need all updates at once, decoded, so the server's
    peak memory is five to six times the cohort's size times the model's. `covey explain` gives the
    bytes for each client.

    Attributes:
        robust: Set it to `True` if the combiner discards outliers. A chain then refuses `zero`,
            `adaptive_zero` and codecs with error feedback, such as `top_k`.

    Examples:
        >>> class Midrange(cv.aggregators.Combiner):
        ...     def combine(self, update, weight):
        ...         return (cv.min(update) + cv.max(update)) / 2
        >>> aggregator = cv.aggregators.chain(Midrange())
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([1.0, 2.0, 9.0]))
        5.0
    """

    robust = False

    @abc.abstractmethod
    def combine(self, update: Value, weight: Value) -> Value:
        """Merge the updates that have reached the server.

        Args:
            update: Each client's vector. `cv.collect` gives all of them at once.
            weight: The weight that each client claims.

        Returns:
            One vector at the server.
        """


@recorded
def mean(*, max_weight: float | None = None) -> Combiner:
    """Combine updates by their weighted mean, as a chain does by default.

    The mean by itself withstands no faulty client. A weight is the client's own claim, so cap it
    when you bound the updates.

    Args:
        max_weight: The most that one client's weight counts for. The default is no limit.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.mean(max_weight=3))
        >>> @cv.federated("{float32}@CLIENTS", "{int32}@CLIENTS")
        ... def aggregate(updates, weights):
        ...     return aggregator(updates, weights)
        >>> float(aggregate([0.0, 8.0], [1, 1000]))
        6.0
    """
    return Mean(None if max_weight is None else number_in("max_weight", max_weight, 1e-30))


@recorded
def median() -> Combiner:
    """Combine updates by the median of each entry.

    It withstands faulty clients that are under half of a round's. Clients whose weight is above
    zero count equally. The server holds all `m` updates at once, and takes time in proportion to
    `m log² m`. See `Combiner` for the limits of robust combiners.

    References:
        Yin et al., 2018, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical
        Rates".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.median())
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([1.0, 2.0, 1000.0]))
        2.0
    """
    return Median(0.5)


@recorded
def trimmed_mean(trim: float = 0.2) -> Combiner:
    """Combine updates by the mean of each entry, without its lowest and highest values.

    It withstands as many faulty clients as it trims from one end. Clients whose weight is above
    zero count equally, and the server holds all updates at once. See `Combiner` for the limits of
    robust combiners.

    Args:
        trim: The share of clients to drop at each end, below 0.5. It is rounded down to whole
            clients, and the cohort must be large enough to trim one.

    References:
        Yin et al., 2018, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical
        Rates".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.trimmed_mean(0.25))
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([-50.0, 1.0, 2.0, 1000.0]))
        1.5
    """
    return TrimmedMean(number_in("trim", trim, 0, 0.5))


@recorded
def krum(faulty: int) -> Combiner:
    """Choose the one update that is closest to its neighbours (Krum).

    Of `m` updates, each is scored by the sum of its squared distances to the `m - faulty - 2`
    nearest others, and the lowest score wins. Clients whose weight is above zero count equally. The
    server holds all updates at once, and takes time in proportion to `m²`. See `Combiner` for the
    limits of robust combiners.

    Args:
        faulty: How many faulty clients to withstand. A round with fewer than `2 * faulty + 3`
            clients is skipped.

    References:
        Blanchard et al., 2017, "Machine Learning with Adversaries: Byzantine Tolerant Gradient
        Descent".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.krum(faulty=1))
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([1.0, 2.0, 3.0, 6.0, 1000.0]))
        2.0
    """
    return multi_krum(faulty, keep=1)


@recorded
def multi_krum(faulty: int, *, keep: int | None = None) -> Combiner:
    """Combine updates by the unweighted mean of those that `krum` ranks best (Multi-Krum).

    Args:
        faulty: How many faulty clients to withstand. A round with fewer than `2 * faulty + 3`
            clients, or fewer than `faulty + keep`, is skipped.
        keep: How many updates to average. The default is all but `faulty`.

    References:
        Blanchard et al., 2017, "Machine Learning with Adversaries: Byzantine Tolerant Gradient
        Descent".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.multi_krum(faulty=1))
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([1.0, 2.0, 3.0, 6.0, 1000.0]))
        3.0
    """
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
        if 0 < self.trim < 0.5:  # the cohort must be large enough to trim one client
            memory.require_cohort(math.ceil(1 / self.trim / (1 + 1e-6)), step_name(self))
        return cv.map(self.middle, *_all_at_once(update, weight, least=1))

    def middle(self, updates: Array, counts: Array) -> Array:
        count, rank = counts.sum(), jnp.arange(updates.shape[0])
        # In float32, 0.29 * 100 falls just short of 29.
        cut = jnp.minimum(jnp.floor(self.trim * (1 + 1e-6) * count), (count - 1) // 2)
        ranked = _sorted_down_columns(jnp.where(counts[:, None], updates, np.inf))
        return _mean_of(ranked, (cut <= rank) & (rank < count - cut))


class Median(TrimmedMean):
    """The median, as a trimmed mean that trims all but the middle one or two values."""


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
        nearest = jnp.sort(jnp.where(counts, distances, np.inf), 1)  # column 0 is to itself
        scores = jnp.where(rank < honest - 1, nearest, 0).sum(1)
        places = jnp.lexsort((scores, ~counts)).argsort()
        return _mean_of(updates, places < (self.keep or honest))


def _all_at_once(update: Value, weight: Value, least: int) -> tuple[Value, Value]:
    """Collect the updates, and flag those with a weight above 0. Weights are otherwise ignored."""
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
    """Sort the columns by a bitonic network on whole rows. XLA sorts one column at a time."""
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
