"""A module's graph for real sites, which is used only if it gives what eager PyTorch gives."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.aten import Graph
from covey.backends.pytorch.capturing import captured
from covey.backends.pytorch.exporting import Watch, doubtful_shapes
from covey.backends.pytorch.interpreter import check_on_shapes
from covey.backends.pytorch.networks import Runner, runners_of
from covey.backends.pytorch.randomness import ConstantDraws, repeatably
from covey.backends.pytorch.replica import gradients_of
from covey.backends.pytorch.requests import UserModule
from covey.backends.pytorch.tensors import from_tensor, to_tensor
from covey.errors import CoveyError
from covey.ir import trees
from covey.ir.trees import Array
from covey.models import trials
from covey.models.pytorch.proof import MAX_DOUBTFUL_ROWS, first_apart
from covey.types import Tensor


def graph_of(batch: Sequence[Tensor], rows: Any, most: float, module: UserModule) -> Graph:
    """Raises `Unconvertible` unless the graph gives eager PyTorch's results and gradients.

    It is tried on some of the job's `rows`, which are `(x, y)`, at every size up to `most` rows on
    which the export made an assumption.
    """
    weights = [*trials.without_zeros(module.weights.params).values()]
    weights += module.weights.buffers.values()
    types = list(map(trees.tensor_type, weights))
    columns = dict(zip(trees.split(module.pair)[1], trees.split(rows)[1], strict=True))
    eager = runners_of(module, types, "cpu", False)()

    def shaped(count: int, width: int | None) -> list[Array]:
        return [_resized(columns[at], type, count, width) for at, type in enumerate(batch)]

    with warnings.catch_warnings(action="ignore"):
        _results(eager, weights, shaped(2, None), module, Watch() if module.training else None)
        graph, program = captured(module, batch)
        try:
            check_on_shapes(graph, types, batch)
        except CoveyError as error:
            raise Unconvertible(f"what a site would refuse: {error}") from None
        exported, is_tried = runners_of(graph, types, "cpu", False)(), False
        shapes = [(2, None), (1, None), *doubtful_shapes(program)]
        shapes += [(2, 1), (3, 2)] * any(None in (type.shape or ())[1:] for type in batch)
        for count, width in dict.fromkeys(shape for shape in shapes if shape[0] <= most):
            if max(count, (width or 0) // 16) > MAX_DOUBTFUL_ROWS:
                raise Unconvertible("a branch on the size of the batch")
            arrays = shaped(count, width)
            if (expected := _results(eager, weights, arrays, module)) is None:
                continue
            found, is_tried = _results(exported, weights, arrays, module), True
            if name := first_apart(found, expected, expected) if found else "what it raises":
                size = f"{count} rows" + f" of length {width}" * bool(width)
                raise Unconvertible(f"a step that changes {name} in a batch of {size}")
    if not is_tried:
        raise Unconvertible("a module that failed on every trial batch")
    return graph


def _resized(column: Array, type: Tensor, rows: int, width: int | None) -> Array:
    for axis, size in enumerate(type.shape or ()):
        if size is None and (wanted := width if axis else rows):
            column = column.take(np.arange(wanted), axis, mode="wrap")
    return column


def _results(
    runner: Runner, weights: list[Array], batch: list[Array], module: UserModule, watch: Any = None
) -> dict[str, Array] | None:
    """What a batch gives, by name, or None if it raises."""
    runner.load(weights)
    try:
        with repeatably(), torch.set_grad_enabled(module.training), ConstantDraws():
            with watch or contextlib.nullcontext():
                loss, *others = runner(list(map(to_tensor, batch)))
            if watch:
                watch.refuse_any(loss)
            gradients = gradients_of(loss, runner.params) if module.training else []
    except Unconvertible:
        raise
    except Exception:
        return None
    names = module.weights
    named = {"the loss": loss, **{f"output {i + 1}": x for i, x in enumerate(others)}}
    named |= {f"`{name}`": x for name, x in zip(names.buffers, runner.buffers(), strict=True)}
    named |= {f"the gradient of `{n}`": x for n, x in zip(names.params, gradients, strict=False)}
    return {name: np.array(from_tensor(x)) for name, x in named.items()}
