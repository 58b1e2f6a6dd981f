"""The matrix product in a layer's gradient, which adds up over rows, as a CPU runs it quickly."""

from typing import Any

from jax import lax
from jax.extend.core import InconclusiveDimensionOperation

from covey.ir.trees import Array

VECTOR = 16  # float32 numbers in a CPU's widest register
_MANY_ROWS = 8  # for each example


def has_faster_form(shapes: list[Any], params: dict[str, Any]) -> bool:
    """Whether this is `a.T @ b` for a layer with few inputs or outputs, or with many rows."""
    widths = [shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)]
    if params["dimension_numbers"] != (((0,), (0,)), ((), ())) or len(widths) < 2:
        return False
    return min(widths) < VECTOR <= max(widths) or _has_many_rows(shapes[0])


def product_over_rows(a: Array, b: Array, **params: Any) -> Array:
    """`a.T @ b` with its long side last. The barriers keep XLA from undoing the arrangement."""
    if a.shape[1] > b.shape[1]:
        return product_over_rows(b, a, **params).T
    if _has_many_rows(a.shape):
        a = lax.optimization_barrier(a.T)
        params |= {"dimension_numbers": (((1,), (0,)), ((), ()))}
    return lax.optimization_barrier(lax.dot_general_p.bind(a, b, **params))


def _has_many_rows(shape: Any) -> bool:
    """As in a sequence model, whose rows are a multiple of the batch's unknown size."""
    try:
        return not isinstance(shape[0], int) and shape[0] >= _MANY_ROWS
    except InconclusiveDimensionOperation:
        return False
