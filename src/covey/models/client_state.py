"""What a user's training function knows of its client: the name, and what it kept last time.

Both lie in the client's state as bytes, so they advance, resume and stay at a site as that does.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import wire
from covey.backends.pytorch.tensors import from_tensor, is_tensor, to_tensor
from covey.errors import CoveyError
from covey.ir.trees import Array

NAME, KEPT = "client_name", "kept_bytes"  # in a client's state


class NoBytes:
    """The first value of a field that holds any number of bytes. Its type is `uint8[?]`."""

    dtype, shape = np.dtype(np.uint8), (None,)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.zeros(0, np.uint8)


def with_name(paths: list[str], state: list[Array], name: str) -> list[Array]:
    """A client's first state, with its name in the field for that, if there is one."""
    own = np.frombuffer(name.encode(errors="replace"), np.uint8)
    return [own if path == NAME else x for path, x in zip(paths, state, strict=True)]


@dataclass
class _Tensor:
    array: Array


wire.register(wire.Decomposer(_Tensor, "covey.tensor"))


def packed(state: dict[Any, Any]) -> Array:
    try:
        return np.frombuffer(bytes(wire.dumps(_each(_stored, state))), np.uint8)
    except CoveyError as error:
        raise CoveyError(
            f"`state` may hold numbers, texts, arrays and tensors, in dicts, lists and tuples. "
            f"Keep an object's state_dict(), and not the object. {error}"
        ) from None


def unpacked(array: Array) -> dict[Any, Any]:
    return _each(_restored, wire.loads(array.tobytes())) if len(array) else {}


def _stored(value: Any) -> Any:
    return _Tensor(from_tensor(value)) if is_tensor(value) else value


def _restored(value: Any) -> Any:
    if isinstance(value, _Tensor):
        return to_tensor(value.array)
    return np.array(value) if isinstance(value, np.ndarray) else value


def _each(function: Any, value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return {key: _each(function, part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each(function, part) for part in value)
    return function(value)
