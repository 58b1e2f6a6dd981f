"""Running a graph of ATen operators in PyTorch, whose autograd then differentiates it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from covey.backends.pytorch import aten
from covey.backends.pytorch.aten import Argument, Graph, Name, Node, Value
from covey.backends.pytorch.compat import copy_on_write, is_kernel, schema_of
from covey.backends.pytorch.tensors import to_tensor
from covey.errors import CoveyError
from covey.ir.bodies import OtherVersion
from covey.types import Tensor

# New memory could hold another job's rows, so it is cleared.
_CLEARED = {"empty", "empty_like", "new_empty"}
# A graph's sizes cannot be followed past these without its data.
_BY_VALUE = {"_pack_padded_sequence", "bincount", "ctc_loss", "index", "index_put", "index_put_"}
_BY_VALUE |= {"item", "masked_select", "nonzero", "nonzero_numpy", "one_hot", "repeat_interleave"}
_BY_VALUE |= {"tensor_split"}


class Interpreter:
    """A graph, ready to run on one device. Several threads may call it at once.

    A call leaves nothing behind for the next but what it writes to its inputs.
    """

    def __init__(self, graph: Graph, device: Any, constants: bool = True) -> None:
        self._graph, self._device = graph, torch.device(device)
        self._nodes = list(map(_on_its_device, graph.nodes))
        self._functions = list(map(_function_of, graph.nodes))
        arrays = (
            np.frombuffer(x.data, Tensor(x.dtype).numpy).reshape(x.shape)
            for x in graph.constants * constants
        )
        # Only memory of PyTorch's own can be copied on write.
        self._constants = [copy_on_write(to_tensor(x).to(device, copy=True)) for x in arrays]
        last = {
            item.at: number
            for number, node in enumerate(graph.nodes)
            for item in node.items()
            if isinstance(item, Value)
        }
        self._freed: list[list[int]] = [[] for _ in graph.nodes]
        for at in last.keys() - set(graph.outputs):
            self._freed[last[at]].append(at)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = [*inputs, *map(copy_on_write, self._constants)]
        for number in range(len(self._functions)):
            self.step(number, values)
        return [values[at] for at in self._graph.outputs]

    def step(self, number: int, values: list[Any]) -> None:
        node = self._nodes[number]
        args = [self._argument(x, values) for x in node.args]
        kwargs = {name: self._argument(x, values) for name, x in node.kwargs.items()}
        with contextlib.ExitStack() as modes:
            if node.no_grad:
                modes.enter_context(torch.no_grad())
            if node.autocast and self._device.type != "meta":
                dtype = getattr(torch, node.autocast)
                modes.enter_context(torch.autocast(self._device.type, dtype))
            values.append(self._functions[number](*args, **kwargs))
        for at in self._freed[number]:
            values[at] = None

    def _argument(self, argument: Argument, values: list[Any]) -> Any:
        if isinstance(argument, Value):
            return values[argument.at]
        if isinstance(argument, Name):
            return self._device if argument.name == aten.DEVICE else getattr(torch, argument.name)
        if isinstance(argument, list):
            return [self._argument(item, values) for item in argument]
        return argument


def _on_its_device(node: Node) -> Node:
    """The node with the graph's own device, if its operator takes one, whatever it names."""
    if not node.operator.startswith("aten."):
        return node
    names = [x.name for x in schema_of(_operator_of(node.operator)).arguments]
    if "device" not in names:
        return node
    if (at := names.index("device")) < len(node.args):
        return replace(node, args=[*node.args[:at], Name(aten.DEVICE), *node.args[at + 1 :]])
    return replace(node, kwargs=node.kwargs | {"device": Name(aten.DEVICE)})


def _function_of(node: Node) -> Callable[..., Any]:
    if node.operator == aten.PICK:
        return _picked
    if node.operator in aten.ON_SIZES:
        return functools.partial(_on_sizes, aten.ON_SIZES[node.operator])
    operator, packet = _operator_of(node.operator), node.operator.split(".")[1]
    if packet in _CLEARED:
        return lambda *args, **kwargs: operator(*args, **kwargs).zero_()
    if packet == "_pack_padded_sequence":
        return lambda x, lengths, batch_first: operator(x, lengths.cpu(), batch_first)
    return _batch_norm if packet == "batch_norm" else operator


def _operator_of(name: str) -> Any:
    _, packet, overload = name.split(".")
    overloads = getattr(torch.ops.aten, packet, None)
    if overloads is None or overload not in overloads.overloads():
        raise OtherVersion(f"PyTorch {torch.__version__} has no operator {name!r:.80}.")
    operator = getattr(overloads, overload)
    # An overload with no kernel is TorchScript's, and works on Python's lists and texts.
    if not is_kernel(operator) or any(x.is_out for x in schema_of(operator).arguments):
        raise CoveyError(f"Its graph has {name!r:.80}, which is not an operator on tensors.")
    return operator


def _picked(results: Any, position: int) -> Any:
    if not isinstance(results, tuple | list):
        raise TypeError("only an operator's several results can be picked from")
    return results[position]


def _on_sizes(function: Callable[..., Any], *sizes: Any) -> Any:
    if not all(isinstance(size, int | float) and abs(size) < 2**63 for size in sizes):
        raise TypeError("arithmetic on sizes takes only numbers of 64 bits")
    return function(*sizes)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """On one value for each channel, it does as `Replica.taking_one_row` has the module do."""
    normalised = torch.ops.aten.batch_norm.default
    if not rest[0] or x.numel() != x.size(1):
        return normalised(x, weight, bias, mean, variance, *rest)
    unused = None if variance is None else variance.clone()
    return normalised(torch.cat([x, x]), weight, bias, mean, unused, *rest)[:1].clone()


def check_on_shapes(graph: Graph, weights: Sequence[Tensor], batch: Sequence[Tensor]) -> None:
    """Raises unless each operator takes its arguments. It sees no data, and computes none.

    Sizes are followed up to the first that depends on the data, and only signatures from there on.
    """
    interpreter = Interpreter(graph, "meta", constants=False)
    types: list[tuple[str, Any]] = [(type.dtype, type.shape) for type in weights]
    types += [(type.dtype, shape) for type, shape in zip(batch, graph.example, strict=True)]
    types += [(constant.dtype, constant.shape) for constant in graph.constants]
    values = [torch.empty(shape, dtype=getattr(torch, n), device="meta") for n, shape in types]
    inputs, is_followed = values[: graph.inputs], True
    for number, node in enumerate(graph.nodes):
        try:
            _check_signature(node)
            if is_followed:
                is_followed = _stepped(interpreter, number, node, values)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            where = f"Node {number} of its graph ({node.operator})"
            raise CoveyError(f"{where} cannot take its arguments: {cause:.200}") from None
    if any(x.shape != tuple(shape) for x, (_, shape) in zip(inputs, types, strict=False)):
        raise CoveyError("Its graph changes the shape of an input.")
    if is_followed and getattr(values[graph.outputs[0]], "shape", None) != ():
        raise CoveyError("The loss in its graph is not one number.")


def _stepped(interpreter: Interpreter, number: int, node: Node, values: list[Any]) -> bool:
    try:
        interpreter.step(number, values)
    except (RuntimeError, NotImplementedError) as error:
        # Without data, autocast does not act, and so two dtypes may meet.
        needs_data = node.operator.partition(".")[2].partition(".")[0] in _BY_VALUE
        if needs_data or node.autocast or isinstance(error, NotImplementedError):
            return False
        raise
    return True


def _check_signature(node: Node) -> None:
    if not node.operator.startswith("aten."):
        return
    arguments = schema_of(_operator_of(node.operator)).arguments
    positional = [x.name for x in arguments if not x.kwarg_only]
    given = [*positional[: len(node.args)], *node.kwargs]
    needed = {x.name for x in arguments if not x.has_default_value()}
    is_known = len(node.args) <= len(positional) and {x.name for x in arguments}.issuperset(given)
    if not is_known or len(set(given)) < len(given) or not needed.issubset(given):
        raise TypeError(f"it takes {', '.join(x.name for x in arguments)}")
    kinds = {x.name: str(x.type) for x in arguments}
    for name, argument in zip(given, [*node.args, *node.kwargs.values()], strict=True):
        items = argument if isinstance(argument, list) else [argument]
        if "str" not in kinds[name] and any(isinstance(item, str) for item in items):
            raise TypeError(f"its `{name}` cannot be a text")
