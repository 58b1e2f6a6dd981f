"""Evaluating a PyTorch module's graph of core operators in JAX."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export.graph_signature import InputKind, OutputKind

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.compat import (
    OpOverload,
    tree_leaves,
    tree_unflatten,
)
from covey.backends.pytorch.exporting import export
from covey.backends.pytorch.layers import Draws, channels_first, channels_last
from covey.backends.pytorch.modules import ModuleTensors, Objective, changes_a_constant
from covey.backends.pytorch.operators import OPERATORS, RANDOM
from covey.backends.pytorch.tensors import from_tensor
from covey.ir.precision import WIDE
from covey.ir.trees import Array

_KNOWN = OPERATORS | RANDOM
_IGNORED = ("_assert_", "sym_constrain_range")  # checks on sizes, which the proof makes
_IMAGE_LAYERS = ("convolution", "max_pool2d", "batch_norm", "group_norm")
_NOT_ABOUT_VALUES = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class Converted:
    """A module and its loss as a JAX function, for one mode (training or not) and one row type.

    If it `is_wide`, some tensor in it has 64 bits, and it must be called in 64-bit mode.
    """

    def __init__(
        self, objective: Objective, weights: ModuleTensors, like: Any, training: bool
    ) -> None:
        self.program = program = export(objective, like, training)
        calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
        if missing := sorted({str(target) for target in calls if _operator(target) is None}):
            raise Unconvertible(f"the PyTorch operator {', nor '.join(missing)}")
        held = (
            f(remove_duplicate=False) for f in (objective.named_parameters, objective.named_buffers)
        )
        self._stored_as = {name: weights.name_of(x) for each in held for name, x in each}
        for spec in program.graph_signature.output_specs:
            if spec.kind is OutputKind.BUFFER_MUTATION and not self._stored_as[spec.target]:
                raise changes_a_constant(spec.target.removeprefix("module."))
            if spec.kind is OutputKind.PARAMETER_MUTATION:
                raise Unconvertible(f"a change to `{spec.target.removeprefix('module.')}`")
        self.is_wide = any(_dtype_of(node.meta.get("val")) in WIDE for node in program.graph.nodes)
        self.squeezes = torch.ops.aten.squeeze.dims in calls

    def __call__(self, params: Any, buffers: Any, batch: Any, draws: Draws) -> tuple[Any, Any]:
        """What the objective gives, and the new buffers."""
        inputs = self._inputs({**params, **buffers}, batch, from_tensor)
        results = _evaluate(self.program.graph, list(map(jnp.asarray, inputs)), draws)
        return self._outputs(results, buffers)

    def in_pytorch(self, params: Any, buffers: Any, batch: Any) -> tuple[Any, Any]:
        """Evaluate the same graph with PyTorch's own kernels."""
        inputs = self._inputs({**params, **buffers}, batch, torch.detach)
        return self._outputs(_InPyTorch(self.program.graph_module).run(*inputs), buffers)

    def _inputs(self, weights: Mapping[str, Any], batch: Any, of_own: Any) -> list[Any]:
        given, own = (
            iter(tree_leaves(batch)),
            self.program.state_dict | self.program.constants,
        )
        return [
            next(given)
            if spec.kind is InputKind.USER_INPUT
            else weights[name]
            if (name := self._stored_as.get(spec.target))
            else of_own(own[spec.target])
            for spec in self.program.graph_signature.input_specs
        ]

    def _outputs(self, results: list[Any], buffers: Any) -> tuple[Any, Any]:
        outputs, buffers = [], dict(buffers)
        for spec, result in zip(self.program.graph_signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.kind is OutputKind.BUFFER_MUTATION:
                buffers[self._stored_as[spec.target]] = result
        return tree_unflatten(outputs, self.program.call_spec.out_spec), buffers


class _InPyTorch(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a graph in PyTorch, with differentiable equivalents for `stop_gradient` and `copy`."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.covey.stop_gradient.default:
            return args[0].detach()
        if target is torch.ops.aten.copy.default:
            return args[0].clone().copy_(args[1])
        return None if _name_of(target).startswith(_IGNORED) else target(*args, **kwargs)


def _name_of(target: Any) -> str:
    return str(getattr(target, "overloadpacket", target).__name__)


def _operator(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, OpOverload):  # getitem, and arithmetic on sizes
        return target if getattr(target, "__module__", "") == "_operator" else None
    if (name := _name_of(target)).startswith(_IGNORED):
        return lambda *args, **kwargs: None
    return _KNOWN.get(target.__name__) or _KNOWN.get(name)


def _evaluate(graph: Any, arrays: list[Array], draws: Draws) -> list[Array]:
    """Evaluate an exported graph in JAX.

    Images are held with their channels last, and so is all that is computed from them elementwise.
    """
    inputs = iter(arrays)
    values: dict[Any, Any] = {}
    images: set[Any] = set()

    def read(node: Any) -> Any:
        return channels_first(values[node]) if node in images else values[node]

    def read_as_image(node: Any) -> Any:
        if node in images or not getattr(values[node], "ndim", 0):
            return values[node]
        return channels_last(jnp.array(values[node], ndmin=4))

    for node in graph.nodes:
        takes_image = not images.isdisjoint(node.all_input_nodes)
        by_pixel = takes_image and _is_elementwise(node) and _is_image(node)
        args, kwargs = torch.fx.node.map_arg(
            (node.args, node.kwargs), read_as_image if by_pixel else read
        )
        if node.op == "output":
            return list(args[0])
        if node.op == "placeholder":
            values[node] = next(inputs)
            continue
        function = _operator(node.target)
        assert function is not None
        kwargs = {k: v for k, v in kwargs.items() if k not in _NOT_ABOUT_VALUES}
        expected = node.meta.get("val")
        args = _promoted(node, args, kwargs.pop("dtype", None) is not None)
        if function in RANDOM.values():
            args = (draws, *args)
        values[node] = _in_dtype(function(*args, **kwargs), expected)
        if by_pixel:
            images.add(node)
        elif _makes_images(node):
            values[node] = channels_last(values[node])
            images.add(node)
    raise AssertionError("a graph ends with its output")


def _is_image(node: Any) -> bool:
    return bool(getattr(node.meta.get("val"), "ndim", 0) == 4)


def _is_elementwise(node: Any) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _makes_images(node: Any) -> bool:
    maker = node.args[0] if node.target is operator.getitem else node
    return _is_image(node) and any(name in str(maker.target) for name in _IMAGE_LAYERS)


def _promoted(node: Any, args: Any, is_asked: bool) -> Any:
    """The operands in the dtype that PyTorch computes in, where JAX would choose another."""
    name, dtype = _name_of(node.target), _dtype_of(node.meta.get("val"))
    if name in _COMPARISONS and dtype:
        given = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in node.args)
        numbers = (0 if isinstance(x, torch.SymInt) else x for x in given)
        dtype = str(torch.result_type(*numbers)).removeprefix("torch.")
    elif not (is_asked or name in ("sum", "cumsum") or (_is_elementwise(node) and dtype != "bool")):
        return args
    first = name == "where"  # whose first operand is its condition
    cast = (x.astype(dtype) if isinstance(x, jax.Array) else x for x in args[first:])
    return *args[:first], *cast


def _dtype_of(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if isinstance(value, torch.Tensor) else ""


def _in_dtype(result: Any, expected: Any) -> Any:
    """`result` in the dtype that PyTorch gives it."""
    if result is None or not isinstance(expected, torch.Tensor | tuple | list):
        return result
    if isinstance(expected, torch.Tensor):
        return jnp.asarray(result).astype(_dtype_of(expected))
    return [_in_dtype(part, like) for part, like in zip(result, expected, strict=False)]
