"""The end of a chain that lets the server learn only sums."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory, vectors, weights
from covey.compression.bits import random_bits
from covey.errors import number_in, whole_number
from covey.ir import reasons, trees
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import member_of
from covey.types.analysis import tensors

_WIDTH = 35  # bits of a sum by default, which keeps an upload within 1.1 times float32
_LIMB = 2.0**39  # an exact sum is made of parts, each below this


def secure(
    bound: float | None = None, *, max_weight: float = 2**20, threshold: int | None = None
) -> "Secure":
    """The weighted mean by secure aggregation. Entries are clipped to `bound` on either side of 0.

    A round needs `threshold` clients, or two thirds of the cohort. After `gaussian`, the clients
    add its noise in shares, and its clipping takes the place of `bound` and `max_weight`.
    """
    return Secure(
        None if bound is None else number_in("bound", bound, 1e-30, 1e30),
        number_in("max_weight", max_weight, 1, 2**32 + 1),
        None if threshold is None else whole_number("threshold", threshold, least=2),
    )


@dataclass(frozen=True)
class Secure:
    bound: float | None
    max_weight: float
    least: int | None

    @property
    def threshold(self) -> int:
        threshold = self.least or max(math.ceil(2 * (memory.cohort() or 0) / 3), 2)
        memory.require_cohort(threshold, "secure sum")
        return threshold

    def mean(self, update: Value, weight: Value | None, bits: int | None, gain: float) -> Value:
        """Of vectors that are `gain` times an update's entries, rounded at random to a common grid.

        The grid has 2**bits steps across the bound for each unit of weight.
        """
        assert self.bound
        bound, most = self.bound * gain, 1 if weight is None else self.max_weight
        spare = _WIDTH - math.ceil(math.log2(memory.cohort() or 8)) - math.ceil(math.log2(most))
        half = 2 ** ((bits or min(max(spare, 8), 24)) - 1)
        step, zero = bound / half, math.ceil(half * most)

        def encode(update: Array, weight: Array, key: Array) -> Any:
            was_clipped = (weight > 0) & ((abs(update) > bound).any() | (weight > most))
            weight = jnp.minimum(weight.astype(np.float64), most)
            scaled = jnp.clip(update.astype(np.float64), -bound, bound) * (weight / step)
            chance = (random_bits(key, len(update)) >> 16) / np.float64(2**16)
            codes = jnp.clip(jnp.floor(scaled + chance) + zero, 0, 2 * zero - 1)
            return codes.astype(np.uint32 if zero <= 2**31 else np.int64), weight, was_clipped * 1

        def decode(codes: Array, count: Array, mass: Array) -> Any:
            mean = (codes - count.astype(np.int64) * zero) * (step / mass)
            return mean.astype(tensors(update.type)[0].numpy), (count * step / mass).astype(
                np.float32
            )

        codes, weight, was_clipped = cv.map(
            encode, update, weights.checked(weight), cv.key(cv.CLIENTS)
        )
        count, mass, clipped = self.total((cv.value(1, cv.CLIENTS), weight, was_clipped))
        cv.require(mass > 0, reasons.NO_WEIGHT)
        total = cv.secure_sum(codes, bound=2 * zero - 1, threshold=self.threshold)
        mean, error = cv.map(decode, total, count, mass)
        memory.report({"secure_clipped": clipped, "secure_error": error})
        return mean

    def exact_mean(self, values: Value, weight: Value | None) -> Value:
        """For the few numbers that have no bound, such as metrics and buffers."""
        types = tensors(values.type)

        def weighted(values: Any, weight: Array) -> Any:
            weight = weight.astype(np.float64)
            return [x * weight for x in trees.split(values)[1]], weight

        def divided(sums: Any, mass: Array) -> Any:
            means = ((x / mass).astype(t.numpy) for x, t in zip(sums, types, strict=True))
            return trees.unflatten(member_of(values), means)

        sums, mass = self.total(cv.map(weighted, values, weights.checked(weight)))
        cv.require(mass > 0, reasons.NO_WEIGHT)
        return cv.map(divided, sums, mass)

    def total(self, values: Any, wide: bool = False) -> Value:
        """The sum of any real numbers below 2**78, to within 2**-39 each.

        If `wide`, they may reach 2**195, and are kept to 2**-195.
        """
        values = cv.zip(values)
        units = _LIMB ** (np.arange(4, -6, -1) if wide else np.arange(1, -2, -1))

        def encode(values: Any) -> Any:
            x = vectors.join(values, np.float64)
            fits, limbs = (abs(x) < units[0] * _LIMB).all(), []
            for unit in units:
                limbs.append((jnp.rint if unit == units[-1] else jnp.trunc)(x / unit))
                x -= limbs[-1] * unit
            return (jnp.concatenate([*limbs, np.zeros(1)]) + _LIMB).astype(np.int64), fits

        def decode(sums: Array) -> Any:
            limbs = (sums[:-1] - sums[-1]).astype(np.float64).reshape(len(units), -1)
            total = sum(limb * unit for limb, unit in zip(limbs, units, strict=True))
            return vectors.part(total, member_of(values))

        limbs, fits = cv.map(encode, values)
        most = round(math.log2(units[0] * _LIMB))
        cv.require(fits, f"it gave a secure sum a value that is not finite, or is over 2**{most}")
        return cv.map(decode, cv.secure_sum(limbs, bound=2 * int(_LIMB), threshold=self.threshold))
