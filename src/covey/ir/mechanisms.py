"""The intrinsics of differential privacy. A site trusts this code to clip and add noise."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.ir import intrinsics as op
from covey.ir import repeatable
from covey.ir.bodies import Body
from covey.ir.precision import full_precision
from covey.ir.program import Equation
from covey.ir.random_rows import RandomRows
from covey.ir.randomness import stacked
from covey.ir.trees import Array
from covey.privacy import noise
from covey.privacy.noise import Entropy, Stream

NOISY = (op.NOISE, op.NOISY_SHARE, op.NOISY_STEPS)
COUNT_PART = 0.25  # of the bound goes to counting a row, which leaves 96.8% for its result

_ROWS = 64  # at a time, so that one compiled loop serves every size of sample


def clipped(arrays: Sequence[Array], bound: float) -> list[Array]:
    """Scale `arrays` down to a joint L2 norm of `bound`, or to zeros if the norm is not finite.

    JAX traces this, in full precision.
    """
    norm = jnp.sqrt(sum(jnp.square(x.astype(np.float64)).sum() for x in arrays))
    factor = bound / jnp.maximum(norm, bound)
    return [jnp.where(jnp.isfinite(norm), x * factor.astype(x.dtype), 0) for x in arrays]


def carry_out(
    equation: Equation,
    groups: list[list[Any]],
    entropy: Entropy,
    columns_of: Callable[[Any], Sequence[Array]],
) -> Sequence[Array]:
    """The results of a noisy intrinsic. `columns_of` stacks the rows of a sequence."""
    settings = dict(equation.settings)
    draw, operand = settings.pop("draw"), next(iter(groups[0]), None)
    if equation.intrinsic is op.NOISE:
        return [noise.noised(operand, *noise.correlated(entropy, draw, **settings))]
    if equation.intrinsic is op.NOISY_SHARE:
        return [noise.share(operand, stream=entropy.stream(draw), **settings)]
    state, (rows,), context = groups
    with full_precision():
        rows = rows if isinstance(rows, RandomRows) else columns_of(rows)
        return _steps(equation, state, rows, context, entropy.stream(draw))


def _steps(
    equation: Equation,
    state: Sequence[Array],
    data: RandomRows | Sequence[Array],
    context: Sequence[Array],
    stream: Stream,
) -> Sequence[Array]:
    (of_row, step), settings = equation.bodies, equation.settings
    bound, multiplier = settings["bound"], settings["multiplier"]
    adding = _adding if of_row.is_traceable else _adding_in_turn
    add_rows = adding(of_row, bound * math.sqrt(1 - COUNT_PART**2))
    for _ in range(settings["steps"]):
        sample = _sampled(data, settings["rate"], stream)
        totals: Any = [np.zeros(type.fixed_shape or ()) for type in of_row.gives]
        for start in range(0, len(sample), _ROWS):
            keys = stream.words(2 * _ROWS, np.uint32).reshape(-1, 2)  # unrelated to row order
            totals = add_rows(totals, state, sample[start : start + _ROWS], context, keys)
        sums = [
            noise.noised(total, (multiplier * bound, stream)).astype(type.numpy)
            for total, type in zip(totals, of_row.gives, strict=True)
        ]
        size = noise.noised(float(len(sample)), (multiplier / COUNT_PART, stream))
        state = step(*state, *sums, size.astype(np.float32), *context)
    return state


def _sampled(data: RandomRows | Sequence[Array], rate: float, stream: Stream) -> list[list[Array]]:
    """The rows of a Poisson sample.

    Random rows are drawn one at a time, from a secret seed. If the seed were known or a draw were
    shared, one row's presence would change the others by more than the noise allows for.
    """
    if not isinstance(data, RandomRows):
        sample = stream.sample(len(data[0]) if data else 0, rate)
        return [[column[row] for column in data] for row in sample]
    sample = stream.sample(len(data), rate)
    rows = data.draw(np.reshape(sample, (-1, 1)), stream.words(1)[0])
    return [[column[0] for column in row] for row in rows]


@functools.lru_cache(8)
def _adding(of_row: Body, bound: float) -> Callable[..., list[Array]]:
    """A compiled loop that adds up each row's clipped result of `of_row`.

    The job's code sees one row at a time, and can carry nothing over to the next.
    """

    def add_rows(
        totals: Any, state: Any, rows: Any, context: Any, keys: Array, count: Array
    ) -> Any:
        def add(i: Array, totals: list[Array]) -> list[Array]:
            results = of_row.stage(*state, *(column[i] for column in rows), *context, keys[i])
            return _plus_clipped(totals, results, bound)

        return lax.fori_loop(0, count, add, totals)

    compiled = repeatable.jit(add_rows)

    def padded(totals: Any, state: Any, rows: Any, context: Any, keys: Array) -> Any:
        columns = stacked((rows * _ROWS)[:_ROWS])
        return compiled(totals, state, columns, context, keys, len(rows))

    return padded


def _adding_in_turn(of_row: Body, bound: float) -> Callable[..., list[Array]]:
    """As `_adding`, for code that JAX cannot trace. A row at which it raises adds nothing."""

    def add_rows(totals: Any, state: Any, rows: Any, context: Any, keys: Array) -> Any:
        for row, key in zip(rows, keys, strict=False):
            try:
                results = of_row(*state, *row, *context, key)
            except Exception:  # since a failure would tell of this row
                continue
            totals = _add_clipped(totals, list(results), bound)
        return totals

    return add_rows


def _plus_clipped(totals: list[Array], results: Sequence[Array], bound: float) -> list[Array]:
    return list(map(jnp.add, totals, clipped([x.astype(np.float64) for x in results], bound)))


_add_clipped = repeatable.jit(_plus_clipped)
