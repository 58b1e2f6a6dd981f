"""A checkpoint's weights as a safetensors file."""

import numpy as np
import safetensors.numpy

from covey.ir import trees
from covey.ir.trees import Array
from covey.runtime.checkpoint import Checkpoint
from covey.types.analysis import leaves

_NOT_IN_SAFETENSORS = ("str", "complex128")


def model_file(checkpoint: Checkpoint) -> bytes:
    """Each array is named by its path, as in `layers.0.w`."""
    type, arrays = trees.describe(checkpoint.weights, trees.tensor_type)
    named: dict[str, Array] = {}
    for (path, _), array in zip(leaves(type), arrays, strict=True):
        name = path or "weights"
        while name in named or name == "__metadata__":  # a key may hold a dot itself
            name += "_"
        if trees.tensor_type(array).dtype not in _NOT_IN_SAFETENSORS:
            named[name] = np.asarray(array, order="C")
    metadata = {"covey_format": str(checkpoint.format), "round": str(checkpoint.record["round"])}
    return bytes(safetensors.numpy.save(named, metadata))
