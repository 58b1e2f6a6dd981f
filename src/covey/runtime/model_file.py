"""A checkpoint's weights as a safetensors file."""

import numpy as np
import safetensors.numpy

from covey.ir import trees
from covey.models.names import by_name
from covey.runtime.checkpoint import Checkpoint

_NOT_IN_SAFETENSORS = ("str", "complex128")


def model_file(checkpoint: Checkpoint) -> bytes:
    """Each array is named by its path, as in `layers.0.w`."""
    named = {
        name: np.asarray(array, order="C")
        for name, array in by_name(checkpoint.weights).items()
        if trees.tensor_type(array).dtype not in _NOT_IN_SAFETENSORS
    }
    metadata = {"covey_format": str(checkpoint.format), "round": str(checkpoint.record["round"])}
    return bytes(safetensors.numpy.save(named, metadata))
