"""Learning the shapes of a model's outputs by running it, for a model that JAX cannot trace."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from covey.errors import CoveyError, mistake, user_line
from covey.ir import trees
from covey.types import Type
from covey.types.analysis import tensors


class TrialFailed(CoveyError):
    """The model itself raised."""


class Outputs:
    """What `function` gives for data like `data`, from trials on two and three rows of ones."""

    def __init__(self, function: Callable[[Any], Any], data: Any) -> None:
        self.type, self._larger = (_trial(function, data, rows) for rows in (2, 3))

    def shapes(self, rows: Any) -> list[jax.ShapeDtypeStruct]:
        """For a batch of so many rows."""
        shapes = []
        for two, three in zip(tensors(self.type), tensors(self._larger), strict=True):
            sizes = zip(two.fixed_shape or (), three.fixed_shape or (), strict=True)
            shape = [a + (b - a) * (rows - 2) if b != a else a for a, b in sizes]
            shapes.append(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(two.numpy)))
        return shapes


def row_types(data: Any) -> Any:
    """All that a trial on data like this depends on."""
    shell, arrays = trees.split(data)
    return str(shell), *((x.shape[1:], x.dtype) for x in arrays)


def _trial(function: Callable[[Any], Any], data: Any, rows: int) -> Type:
    batch = trees.mapped(lambda x: np.ones((rows, *x.shape[1:]), x.dtype), data)
    try:
        with jax.core.eval_context():
            return trees.type_of(function(batch))
    except CoveyError:
        raise
    except Exception as error:
        failure = mistake(
            f"the model failed on a trial batch of ones, {trees.type_of(batch)}",
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
            "It must take any number of such rows. In PyTorch, give float32 inputs, int64 classes.",
            at=user_line(error),
        )
        raise TrialFailed(failure) from error
