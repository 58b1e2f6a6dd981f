"""Secure aggregation as the end of a chain: encoding floats as integers for masked sums."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import combiners, memory, steps
from covey.compiler.secure_sums import SecureSum
from covey.compression.bits import random_bits
from covey.describing.calls import recorded
from covey.errors import mistake, number_in, whole_number
from covey.ir import intrinsics as op
from covey.ir import outcome, trees
from covey.ir.intrinsics import Intrinsic
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import member_of
from covey.types import Tensor
from covey.types.analysis import tensors

_NARROW = 35  # bits of a sum with `max_weight`, which keeps an upload within 1.1 times float32
_WEIGHT_BITS = 32  # without `max_weight`, the bits reserved for the total weight
_LIMB = 2.0**39  # an exact sum splits each number into limbs below this


@recorded
def secure(
    bound: float | None = None, *, max_weight: float | None = None, threshold: int | None = None
) -> "Secure":
    """End a chain in the weighted mean by secure aggregation, so that the server sees only sums.

    Three or more real sites mask their updates by default. Use this step to demand it everywhere,
    to set a threshold, or to send fewer bits. The sum itself is revealed, so add `gaussian` to
    limit what it tells of one client.

    With no `bound`, it does what real sites do by default. Nothing is clipped, numbers may have any
    size, and a large update takes 62 bits an entry and a second exchange. The tables and limits
    below then do not apply.

    With a `bound`, each client multiplies its update by its weight, and rounds it at random to a
    common grid. Nobody needs to know the clients' sizes in advance.

    | Mean | Bits across `bound`, per unit of weight | Bits sent per entry |
    | --- | --- | --- |
    | Weighted | 16, or 30 for `float64` | 48, or 62 |
    | Unweighted | 24, or 30 for `float64` | 32 + log2(clients), or 6 more |
    | With `max_weight` | 8 to 24, as many as fit | 35, or more if 8 bits do not fit |

    Without `max_weight` nothing is clipped. The clients' weights times their largest entries may
    add up to 2^32 times `bound`, and in an unweighted mean the largest entries may average 256
    times `bound`. The clients also sum how much of that room each uses, and a round that could
    overflow is skipped. So is one whose weights are so far below 1 that the usual error would
    exceed 1/128 of `bound`.

    The history gains `secure_error`, the most by which rounding can have moved an entry of the mean
    (the usual error is far less, and unbiased); `secure_clipped`, how many clients had an entry or
    their weight clipped, with a warning the first time; and `masked`, whether the masking protocol
    ran.

    The built-in algorithms also send metrics, weights and buffers through secure sums, in the same
    run of the protocol. Those take about 16 bytes a number, are exact to 2^-39, and may reach 2^78.
    A total that overflows its type, or an integer of 2^53 or more, is an error. In a round of your
    own, use `Aggregator.mean` and `Aggregator.sum`, or `cv.secure_sum` for integers.
    `covey explain` lists whatever still leaves in the clear, such as scores at the clients.

    Steps before `secure` run at the client, which could skip them or send any number, since a
    masked value cannot be checked. Combiners are refused, and only two codecs may come first:

    - `sparsify(keep)` sends only the entries of the shared mask.
    - `quantize(bits)` sets the bits across `bound`, and has no blocks or rotation here. An entry of
      a weighted mean then takes `bits + 32` bits, or `bits + log2(max_weight) + log2(clients)` with
      `max_weight`.

    Args:
        bound: The expected size of an update's largest entries, which sets the grid.
            `max_weight` and `quantize` need it.
        max_weight: Makes the sums narrower by clipping. A weight, which in training is a client's
            rows times its epochs, counts as at most this, and an entry times its weight as at most
            this times `bound`. From 1 to 2^32.
        threshold: The fewest clients in a sum, at least 2. The default is two thirds of the cohort,
            and at least 3 if the cohort has as many. With fewer, the round changes nothing and no
            sum is revealed. Real sites also need a majority of those that began.

    References:
        Bonawitz et al., 2017, "Practical Secure Aggregation for Privacy-Preserving Machine
        Learning".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.secure())
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> round(float(aggregate([0.1, 0.2, 0.6])), 3)
        0.3
    """
    return Secure(
        None if bound is None else number_in("bound", bound, 1e-30, 1e30),
        None if max_weight is None else number_in("max_weight", max_weight, 1, 2**32 + 1),
        None if threshold is None else whole_number("threshold", threshold, least=2),
    )


@dataclass(frozen=True)
class Secure:
    """The settings that `secure` returns, and the masked sums and means that use them."""

    bound: float | None
    max_weight: float | None
    least: int | None

    @property
    def threshold(self) -> int:
        cohort = memory.cohort() or 0
        threshold = self.least or max(math.ceil(2 * cohort / 3), min(cohort, 3), 2)
        memory.require_cohort(threshold, "secure sum")
        return threshold

    def unbounded(self, intrinsic: Intrinsic, values: Value, weight: Value | None = None) -> Value:
        """Return `cv.sum` or `cv.mean` of numbers of any size, by secure sums."""
        return SecureSum(intrinsic, values, weight, self.threshold).result()

    def mean(self, update: Value, weight: Value | None, bits: int | None, gain: float) -> Value:
        """Return the weighted mean of vectors that are rounded at random to a common grid.

        The vectors hold an update's entries times `gain`. The grid has 2**bits steps across the
        bound for each unit of weight.
        """
        if self.bound is None:
            return self.unbounded(op.MEAN, update, weight)
        (vector,), bound = tensors(update.type), self.bound * gain
        cohort_bits = math.ceil(math.log2(memory.cohort() or 8))
        if self.max_weight is None:
            room = 8 + cohort_bits if weight is None else _WEIGHT_BITS
            grid = bits or (30 if vector.dtype == "float64" else 24 if weight is None else 16)
            summed = functools.partial(self._whole, modulus=2 ** min(grid + room, 62))
        else:
            most = 1 if weight is None else self.max_weight
            grid = bits or min(max(_NARROW - cohort_bits - math.ceil(math.log2(most)), 8), 24)
            summed = functools.partial(self._clipped, zero=math.ceil(2 ** (grid - 1) * most))
        step = bound / 2 ** (grid - 1)

        def encode(update: Array, weight: Array, key: Array) -> Any:
            counted = jnp.minimum(weight.astype(np.float64), self.max_weight or np.inf)
            chance = (random_bits(key, len(update)) >> 16) / np.float64(2**16)
            codes = jnp.floor(update.astype(np.float64) * (counted / step) + chance)
            return codes, counted, counted < weight

        def decode(codes: Array, count: Array, mass: Array) -> Any:
            mean, error = codes * (step / mass), count * step / mass
            is_fine = jnp.sqrt(count) * step / mass <= bound / 128
            return mean.astype(vector.numpy), error.astype(np.float32), is_fine

        encoded = cv.map(encode, update, combiners.checked(weight), cv.key(cv.CLIENTS))
        codes, count, mass, clipped = summed(*encoded)
        cv.require(mass > 0, outcome.NO_WEIGHT)
        mean, error, is_fine = cv.map(decode, codes, count, mass)
        if not bits:
            cv.require(is_fine, "the weights are too small for secure's grid: use counts of rows")
        memory.report({"secure_clipped": clipped, "secure_error": error})
        return mean

    def _whole(self, codes: Value, weight: Value, _: Value, modulus: int) -> tuple[Value, ...]:
        """Sum the codes without clipping, and skip the round if the sum could wrap around.

        Returns the total, the number of clients, their total weight, and the number clipped: 0.
        """

        def encode(codes: Array) -> Any:
            half = modulus // 2
            wrapped = jnp.clip(codes, -half, half).astype(np.int64) & (modulus - 1)
            return wrapped, jnp.minimum(abs(codes).max() / half, 1)

        def signed(total: Array) -> Array:
            return jnp.where(total < modulus // 2, total, total - modulus)

        wrapped, used = cv.map(encode, codes)
        count, mass, used = self.total((cv.value(1, cv.CLIENTS), weight, used))
        cv.require(used < 0.9999, "the weighted updates overflow secure's sum: raise its `bound`")
        total = cv.secure_sum(wrapped, modulus=modulus, threshold=self.threshold)
        return cv.map(signed, total), count, mass, cv.value(0, cv.SERVER)

    def _clipped(self, codes: Value, weight: Value, capped: Value, zero: int) -> tuple[Value, ...]:
        """Sum as `_whole` does, after clipping each client's codes to within `zero` of 0."""

        def encode(codes: Array, capped: Array) -> Any:
            kept = jnp.clip(codes + zero, 0, 2 * zero - 1)
            was_clipped = capped | (abs(codes) > zero + 1).any()
            return kept.astype(np.uint32 if zero <= 2**31 else np.int64), was_clipped * 1

        def signed(total: Array, count: Array) -> Array:
            return total - count.astype(np.int64) * zero

        kept, was_clipped = cv.map(encode, codes, capped)
        count, mass, clipped = self.total((cv.value(1, cv.CLIENTS), weight, was_clipped))
        total = cv.secure_sum(kept, bound=2 * zero - 1, threshold=self.threshold)
        return cv.map(signed, total, count), count, mass, clipped

    def exact_mean(self, values: Value, weight: Value | None) -> Value:
        """Return the weighted mean of a few numbers with no bound, such as metrics and buffers."""
        types = tensors(values.type)

        def weighted(values: Any, weight: Array) -> Any:
            weight = weight.astype(np.float64)
            return [x * weight for x in trees.split(values)[1]], weight

        def divided(sums: Any, mass: Array) -> Any:
            means = ((x / mass).astype(t.numpy) for x, t in zip(sums, types, strict=True))
            return trees.unflatten(member_of(values), means)

        sums, mass = self.total(cv.map(weighted, values, combiners.checked(weight)))
        cv.require(mass > 0, outcome.NO_WEIGHT)
        return cv.map(divided, sums, mass)

    def total(self, values: Any, wide: bool = False) -> Value:
        """Securely sum real numbers below 2**78, each to within 2**-39.

        If `wide`, they may reach 2**195, and are kept to 2**-195. Integers must stay below 2**53.
        """
        values = cv.zip(values)
        types = tensors(values.type)
        if any(type.numpy.kind == "c" for type in types):
            what = f"a secure sum takes real numbers, not {values.type}"
            raise mistake(what, "Give the real and the imaginary part as two arrays.")
        units = _LIMB ** (np.arange(4, -6, -1) if wide else np.arange(1, -2, -1))
        ends = np.cumsum([math.prod(type.fixed_shape or ()) for type in types])

        def is_held(x: Array) -> Array:
            """Whether each part of the vector is exact in float64, and fits its own type."""
            parts = zip(jnp.split(x, ends[:-1]), map(_range_of, types), strict=True)
            return jnp.array([((low <= x) & (x <= high)).all() for x, (low, high) in parts]).all()

        def encode(values: Any) -> Any:
            x = steps.join(values, np.float64)
            fits, limbs = (abs(x) < units[0] * _LIMB).all() & is_held(x), []
            for unit in units:
                limbs.append((jnp.rint if unit == units[-1] else jnp.trunc)(x / unit))
                x -= limbs[-1] * unit
            return (jnp.concatenate([*limbs, np.zeros(1)]) + _LIMB).astype(np.int64), fits

        def decode(sums: Array) -> Any:
            limbs = (sums[:-1] - sums[-1]).astype(np.float64).reshape(len(units), -1)
            total = sum(limb * unit for limb, unit in zip(limbs, units, strict=True))
            return steps.part(total, member_of(values)), is_held(total)

        limbs, fits = cv.map(encode, values)
        most = f"2**{round(math.log2(units[0] * _LIMB))}"
        most += ", or 2**53 for an integer" * any(type.dtype.endswith("int64") for type in types)
        cv.require(fits, f"it gave a secure sum a value that is not finite, or is over {most}")
        sums = cv.secure_sum(limbs, bound=2 * int(_LIMB), threshold=self.threshold)
        total, fits = cv.map(decode, sums)
        cv.require(
            fits, "the total of a secure sum overflows its type, or is an integer over 2**53"
        )
        return total


def _range_of(type: Tensor) -> tuple[float, float]:
    if jnp.issubdtype(type.numpy, jnp.floating):
        most = float(jnp.finfo(type.numpy).max)  # type: ignore[no-untyped-call]
        return -most, most
    if type.dtype == "bool":
        return 0, 1
    return max(np.iinfo(type.numpy).min, 1 - 2.0**53), min(np.iinfo(type.numpy).max, 2.0**53 - 1)
