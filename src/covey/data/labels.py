"""Telling a model's inputs from its labels."""

from collections.abc import Mapping
from typing import Any

import jax

LABEL_NAMES = ("label", "labels", "target", "y")


def inputs_and_labels(data: Any) -> tuple[Any, Any] | None:
    """`(x, y)` from a tuple that ends in the labels, or from a dict with one field of labels.

    `x` is the one other part, or a tuple or a dict of several.
    """
    if isinstance(data, tuple) and len(data) > 1:
        return data[0] if len(data) == 2 else data[:-1], data[-1]
    if not isinstance(data, Mapping):
        return None
    labels = [name for name in data if str(name).lower() in LABEL_NAMES]
    rest = {name: part for name, part in data.items() if name not in labels}
    if len(labels) != 1 or not rest:
        return None
    return next(iter(rest.values())) if len(rest) == 1 else rest, data[labels[0]]


def rows_in(batch: Any) -> Any:
    return jax.tree.leaves(batch)[0].shape[0]
