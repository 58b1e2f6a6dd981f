"""What goes into a module and comes out of it."""

from collections.abc import Mapping
from typing import Any


def spread(x: Any) -> tuple[Any, Any]:
    """The module's arguments. A tuple gives several, and a dict gives them by name."""
    return ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})


def plain(outputs: Any) -> Any:
    """The tensors in a module's outputs, in dicts and tuples alone."""
    if isinstance(outputs, Mapping):
        return {name: plain(part) for name, part in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(map(plain, outputs))
    return outputs if hasattr(outputs, "shape") else None
