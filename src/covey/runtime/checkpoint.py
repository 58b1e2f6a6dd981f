"""All that a run must remember after a round, in values that need neither JAX nor the job."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from covey import wire
from covey.ir import trees
from covey.ir.trees import Array
from covey.types.analysis import leaves

Record = dict[str, Any]

_NOT_IN_SAFETENSORS = ("str", "complex128")


@dataclass(frozen=True)
class Checkpoint:
    """`record` is the round's line of the history, and `state` the server's, optimizer included.

    The sampler has no state: the seed and the round's number decide each cohort.
    """

    format: int
    record: Record
    is_best: bool
    state: Any
    weights: Any
    client_state_type: str
    client_states: dict[str, list[Array]]


wire.register(wire.Decomposer(Checkpoint, "covey.checkpoint"))


def plain(tree: Any) -> Any:
    """`tree` in NumPy arrays, dicts, lists and tuples alone."""
    node = trees.open_node(tree)
    if node is None or tree is None:
        return None if tree is None else np.asarray(tree)
    names, children = [name for name, _ in node[0]], [plain(child) for _, child in node[0]]
    if type(tree) is dict:
        keys = [key if type(key) is int else str(key) for key in tree]
        return dict(zip(keys, children, strict=True))
    if names and None not in names:
        return dict(zip(names, children, strict=True))
    return children if type(tree) is list else tuple(children)


def model_file(checkpoint: Checkpoint) -> bytes:
    """The weights as safetensors, each array named by its path, as in `layers.0.w`."""
    type, arrays = trees.describe(checkpoint.weights, trees.tensor_type)
    named: dict[str, Array] = {}
    for (path, _), array in zip(leaves(type), arrays, strict=True):
        name = path or "weights"
        while name in named:  # a key may hold a dot itself
            name += "_"
        if trees.tensor_type(array).dtype not in _NOT_IN_SAFETENSORS:
            named[name] = np.asarray(array, order="C")
    metadata = {"covey_format": str(checkpoint.format), "round": str(checkpoint.record["round"])}
    return bytes(safetensors.numpy.save(named, metadata))
