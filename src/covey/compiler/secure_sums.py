"""`cv.sum` and `cv.mean` as secure sums, for numbers of any size and with nothing clipped.

Integers are added exactly. So are a sum's smaller arrays of floats, as fixed-point numbers that
span the whole range of their dtype. A larger array takes 62 bits an entry, on a grid that the
clients first agree on by adding up its largest entries. That costs one more exchange.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import language as cv
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir import outcome, trees
from covey.ir.checker import MAX_MODULUS
from covey.ir.intrinsics import Intrinsic
from covey.ir.trees import Array
from covey.language import Value, totals
from covey.language.local import guard
from covey.language.values import member_of
from covey.types import Tensor
from covey.types.analysis import ALL_REAL, tensors
from covey.types.kinds import INTEGERS

_LIMB = 2.0**39  # a fixed-point number is split into limbs below this
_MAX_LIMBS = 2**14  # in one sum, which is about 90 kB
_FEW = 16  # entries. The largest of so few would tell nearly as much as the array itself.
_GRID_BITS = 59  # which leaves a bit each for the sign, the scale's mantissa and rounding
_EXPONENT = np.float64(np.inf).view(np.int64)


class SecureSum:
    """One `cv.sum` or `cv.mean`, which leaves out the same clients as the plain one does.

    `steps` has the grid's step for each large array, at the clients. It is None if there is none.
    """

    def __init__(
        self, intrinsic: Intrinsic, values: Value, weight: Value | None, threshold: int
    ) -> None:
        if reason := ALL_REAL.refusal(values.type):
            raise mistake(f"cannot securely sum {values.type}", reason)
        self._intrinsic, self._threshold, self._operands = intrinsic, threshold, (values, weight)
        self._types = types = tensors(values.type)
        is_wide = any(t.dtype == "float64" for t in tensors(cv.zip(self._operands).type))
        self._units = _LIMB ** (np.arange(26, -27, -1) if is_wide else np.arange(4, -6, -1))
        self._integers = [i for i, type in enumerate(types) if type.dtype in INTEGERS]
        self._small, self._large, limbs = list[int](), list[int](), 0
        for size, i in sorted(
            (_size(t), i) for i, t in enumerate(types) if t.dtype not in INTEGERS
        ):
            limbs += size * len(self._units)
            (self._small if size <= _FEW or limbs <= _MAX_LIMBS else self._large).append(i)
        self._screen(values, weight)
        self._steps = self._agreed_steps() if self._large else None
        self.steps = None if self._steps is None else cv.broadcast(self._steps)

    def result(self, after: Value | None = None) -> Value:
        """The total or the mean. No part of it is sent before the clients have the `after` steps.

        That keeps all the sums of an exchange over the same clients.
        """
        after = self.steps if after is None else after
        limbs, wrapped = cv.map(self._encode, *self._operands, self.steps, after)
        sums: tuple[Value, Any] = (
            self._sum_of_limbs(limbs),
            cv.secure_sum(wrapped, modulus=MAX_MODULUS, threshold=self._threshold)
            if tensors(wrapped.type)
            else [],
        )
        result, fits, mass = cv.map(self._decode, *sums, self._steps)
        if self._intrinsic is op.MEAN:
            cv.require(mass > 0, outcome.NO_WEIGHT)
        cv.require(fits, outcome.overflow(self._intrinsic))
        return result

    def _screen(self, values: Value, weight: Value | None) -> None:
        def is_finite(values: Any) -> Array:
            return totals.all_finite(trees.split(values)[1])

        def is_weight(weight: Array) -> Array:
            return jnp.isfinite(weight) & (weight >= 0)

        def fits(values: Any, weight: Array | None) -> Array:
            arrays, mass = _weighted(values, weight)
            largest = [abs(arrays[i]).max(initial=0) for i in (*self._small, *self._large)]
            return jnp.stack([mass, *largest]).max() / _LIMB < self._units[0]

        if self._small or self._large:
            guard(cv.map(is_finite, values), outcome.not_finite(self._intrinsic), self._operands)
        if weight is not None:
            guard(cv.map(is_weight, weight), outcome.BAD_WEIGHT, self._operands)
            cv.require(cv.map(fits, values, weight), "its weight times its values is too large")

    def _agreed_steps(self) -> Value:
        def largest(values: Any, weight: Array | None) -> Array:
            arrays, _ = _weighted(values, weight)
            return self._limbs(jnp.stack([abs(arrays[i]).max() for i in self._large]))

        def steps(limbs: Array) -> Array:
            power = lax.bitcast_convert_type(self._joined(limbs), np.int64) & _EXPONENT
            step = lax.bitcast_convert_type(power, np.float64) * 2.0**-_GRID_BITS
            return jnp.maximum(step, max(self._units[-1] * 2.0**-30, 2.0**-1020))

        return cv.map(steps, self._sum_of_limbs(cv.map(largest, *self._operands)))

    def _encode(self, values: Any, weight: Array | None, steps: Any, after: Any) -> Any:
        arrays, mass = _weighted(values, weight)
        limbs = self._limbs(
            jnp.concatenate([mass[None], *(arrays[i].ravel() for i in self._small)])
        )
        codes = [jnp.rint(arrays[i] / steps[n]).astype(np.int64) for n, i in enumerate(self._large)]
        codes += [_halves(arrays[i]) for i in self._integers]
        zero = 0 if after is None else (after[0] < 0).astype(np.int64)
        return limbs + zero, [(x + zero) & (MAX_MODULUS - 1) for x in codes]

    def _decode(self, limbs: Array, wrapped: list[Array], steps: Any) -> Any:
        ends = np.cumsum([1, *(_size(self._types[i]) for i in self._small)])
        (mass,), *small = jnp.split(self._joined(limbs), ends[:-1])
        codes = [jnp.where(x < MAX_MODULUS // 2, x, x - MAX_MODULUS) for x in wrapped]
        sums: dict[int, Any] = {
            i: x.reshape(self._types[i].shape) for i, x in zip(self._small, small, strict=True)
        }
        sums |= {i: codes[n] * steps[n] for n, i in enumerate(self._large)}
        if self._intrinsic is op.MEAN:
            sums = {i: x / mass for i, x in sums.items()}
        for i, halves in zip(self._integers, codes[len(self._large) :], strict=True):
            whole: Any = sum(x << 32 * n for n, x in enumerate(halves))
            sums[i] = (
                whole.astype(self._types[i].numpy),
                sum(x * 2.0 ** (32 * n) for n, x in enumerate(halves)),
            )
        results, fits = totals.finish([sums[i] for i in sorted(sums)], self._types)
        return trees.unflatten(member_of(self._operands[0]), results), fits, mass

    def _limbs(self, vector: Array) -> Array:
        """Each number's limbs, raised to be positive. A last limb of 0 carries that offset."""
        units = self._units[:, None]
        below = jnp.fmod(vector, np.vstack([[np.inf], units[:-1]]))
        return (jnp.append(jnp.trunc(below / units), 0) + _LIMB).astype(np.int64)

    def _sum_of_limbs(self, limbs: Value) -> Value:
        return cv.secure_sum(limbs, bound=2 * int(_LIMB), threshold=self._threshold)

    def _joined(self, sums: Array) -> Array:
        limbs = (sums[:-1] - sums[-1]).astype(np.float64).reshape(len(self._units), -1)
        terms = limbs * self._units[:, None]
        return lax.scan(lambda total, x: (total + x, None), jnp.zeros_like(terms[0]), terms)[0]


def _size(type: Tensor) -> int:
    return math.prod(type.fixed_shape or ())


def _weighted(values: Any, weight: Array | None) -> tuple[list[Array], Array]:
    """The arrays, with floats weighted and in float64, and the weight."""
    mass = jnp.asarray(1 if weight is None else weight).astype(np.float64)
    arrays = trees.split(values)[1]
    return [x if x.dtype.name in INTEGERS else x.astype(np.float64) * mass for x in arrays], mass


def _halves(array: Array) -> Array:
    """An array of integers in parts of 32 bits, the lowest first, along a new first axis."""
    if array.dtype.itemsize < 8:
        return array[None].astype(np.int64)
    unit = array.dtype.type(2**32)
    return jnp.stack([lax.rem(array, unit), lax.div(array, unit)]).astype(np.int64)
