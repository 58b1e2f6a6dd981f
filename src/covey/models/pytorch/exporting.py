"""Exporting a PyTorch module to its core operators, if that keeps what the module does."""

import contextlib
import io
import logging
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from covey.data.foreign import to_tensor
from covey.errors import user_line
from covey.ir.trees import Array
from covey.models.pytorch import Unconvertible
from covey.models.pytorch.copies import copied
from covey.models.pytorch.gradients import mark_stopped_gradients, refuse_own_backward

_EXAMPLE_ROWS = 3  # PyTorch fixes a size of 0 or 1 in the graph
_MAX_TRIED_ROWS = 1024


def export(module: Any, inputs: list[Array], nesting: Any) -> Any:
    """The module's graph for any number of rows like those of `inputs`."""

    def examples(rows: int) -> list[Any]:
        return [to_tensor(np.zeros((rows, *x.shape[1:])[: x.ndim], x.dtype)) for x in inputs]

    given, sizes = examples(_EXAMPLE_ROWS), torch.export.ShapesCollection()
    for example in (x for x in given if x.ndim):
        sizes[example] = {0: torch.export.Dim.DYNAMIC}
    generators = _python_generators()
    with _quietly():
        try:
            arguments = _pytree.tree_unflatten(given, nesting)
            program = torch.export.export(
                copied(module, None, True)[0], *arguments, dynamic_shapes=sizes
            )
            mark_stopped_gradients(program.graph_module)
            program = program.run_decompositions(_decompositions())
            outputs, calls = _run(module, given, nesting)
        except Exception as error:
            raise Unconvertible(_in_words(error)) from error
        refuse_own_backward(outputs)
        if _python_generators() != generators:
            raise Unconvertible("a draw from Python's or NumPy's random numbers")
        # An export takes a test such as `x.size(0) > 1` for a fact about every batch.
        limits = [r.upper for r in program.range_constraints.values() if r.upper < _MAX_TRIED_ROWS]
        for rows in (1, 2, *(int(limit) + 1 for limit in limits)):
            try:
                others = _run(module, examples(rows), nesting)[1]
            except (RuntimeError, ValueError, IndexError):  # as BatchNorm does for one row
                continue
            if others != calls:
                raise Unconvertible("a branch on the size of the batch")
    return program


def _in_words(error: Exception) -> str:
    text, where = f"{type(error).__name__}: {error}".strip(), user_line(error)
    where = "" if where.startswith("<") else f" at {where}"
    if "GuardOnDataDependent" in text:
        return f"a step that depends on a tensor's value{where}"
    if "Constraints violated" in text:
        return "a fixed batch size, as len(x) gives where x.size(0) would not"
    return f"what torch.export stops on{where} ({text.partition(chr(10))[0]:.120})"


class _Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lists the functions that make tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.names.append(function.__name__)
        return result


def _run(module: Any, examples: list[Any], nesting: Any) -> tuple[Any, list[str]]:
    """The outputs of a copy of `module`, with autograd's record, and the calls that made them."""
    module = copied(module, None, share_frozen=True)[0]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        inputs = [x.clone().requires_grad_(x.is_floating_point()).clone() for x in examples]
        args, kwargs = _pytree.tree_unflatten(inputs, nesting)
        with _Calls() as calls:
            return module(*args, **kwargs), calls.names


def _python_generators() -> Any:
    """Their states. An export would repeat the first draw for ever."""
    _, bits, *rest = np.random.get_state()
    return random.getstate(), np.array(bits).tobytes(), rest


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs and prints pages of graph when an export fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _decompositions() -> Any:
    """PyTorch's own, but for loops, and for a loss whose pieces have no curvature at zero."""
    table, aten = torch.export.default_decompositions(), torch.ops.aten
    loops = [loop.input for loop in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)]
    for kept in (*loops, aten.linear.default, aten.binary_cross_entropy_with_logits.default):
        table.pop(kept)
    return table
