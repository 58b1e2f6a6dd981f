"""Weights in the form that a user's own functions take."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from covey.backends.pytorch.tensors import is_tensor, to_tensor
from covey.data.foreign import opened
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.conversion import to_array
from covey.ir.trees import Array
from covey.models.names import by_name, matching

_STATISTICS = ("running_mean", "running_var")


class Form:
    """The user's own form of the weights, and covey's: dicts of parameters and buffers by name."""

    def __init__(self, weights: Any, buffers: Iterable[str]) -> None:
        self._shell, parts = trees.split(weights)
        self._in_tensors = any(map(is_tensor, parts))
        try:
            self._arrays = {name: as_numpy(x) for name, x in by_name(weights).items()}
            trees.type_of(self._arrays)
        except CoveyError as error:
            advice = "Give arrays or tensors in dicts, lists and tuples, such as a state_dict()."
            raise mistake("cannot use these weights", str(error), advice) from None
        named = matching(buffers, list(self._arrays), "buffers")
        self.params = {
            name: x
            for name, x in self._arrays.items()
            if jax.numpy.issubdtype(x.dtype, np.floating)
            and not (name in named or name.endswith(_STATISTICS))
        }
        self.buffers = {name: x for name, x in self._arrays.items() if name not in self.params}
        if not self.params:
            raise mistake("these weights hold no floats to train")

    def arranged(self, params: Any, buffers: Any) -> Any:
        return trees.unflatten(self._shell, map({**params, **buffers}.get, self._arrays))

    def weights(self, params: Any, buffers: Any) -> Any:
        return trees.mapped(self.outward, self.arranged(params, buffers))

    def outward(self, array: Array) -> Any:
        return to_tensor(array) if self._in_tensors and array.dtype.kind != "U" else np.array(array)

    def read(self, weights: Any) -> dict[str, Any]:
        """Weights that the user's function returned, as `params` and `buffers`."""
        parts = zip(self._arrays, trees.flatten(weights, self._shell, "weights"), strict=True)
        arrays = {name: self.inward(name, part) for name, (part, _, _) in parts}
        groups = {"params": self.params, "buffers": self.buffers}
        return {group: {name: arrays[name] for name in names} for group, names in groups.items()}

    def inward(self, name: str, value: Any) -> Array:
        array, like = as_numpy(value), self._arrays[name]
        if array.dtype.kind == "f" and name in self.params:
            array = array.astype(like.dtype)
        return to_array(array, trees.tensor_type(like), name)


def as_numpy(value: Any) -> Array:
    return np.array(opened(value))
