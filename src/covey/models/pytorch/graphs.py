"""Evaluating a PyTorch module's graph of core operators in JAX."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from covey.data.foreign import from_tensor
from covey.ir.trees import Array
from covey.models.pytorch import Unconvertible
from covey.models.pytorch.exporting import export
from covey.models.pytorch.layers import channels_first, channels_last
from covey.models.pytorch.operators import OPERATORS, RANDOM

_KNOWN = OPERATORS | RANDOM
_IGNORED = ("_assert_", "sym_constrain_range")  # checks on sizes, which the types make already
_IMAGE_LAYERS = ("convolution", "max_pool2d", "batch_norm", "group_norm")
_NOT_ABOUT_VALUES = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, outputs: Any, y: Any) -> Any:
        return self.function(outputs, y)


def as_module(loss: Callable[..., Any]) -> Any:
    return _Function(loss)


class Converted:
    """A module in one mode as a JAX function, exported for each type of input that it meets."""

    def __init__(self, module: Any, training: bool) -> None:
        self._module, self._training = module, training
        self._exported: dict[Any, Any] = {}

    def __call__(
        self, weights: Mapping[str, Array], args: Any, kwargs: Any, key: Array
    ) -> tuple[Any, dict[str, Array]]:
        """The outputs, and the buffers that changed. What `weights` lacks is the module's own."""
        inputs, nesting = _pytree.tree_flatten((tuple(args), dict(kwargs)))
        identity = nesting, *((x.shape[1:], x.ndim, x.dtype) for x in inputs)
        if identity not in self._exported:
            self._exported[identity] = self._export(inputs, nesting)
        program = self._exported[identity]

        given, own = iter(inputs), {**program.state_dict, **program.constants}
        arrays = [
            next(given)
            if spec.kind is InputKind.USER_INPUT
            else jnp.asarray(
                weights[spec.target] if spec.target in weights else from_tensor(own[spec.target])
            )
            for spec in program.graph_signature.input_specs
        ]
        outputs, changed = [], {}
        results = _evaluate(program.graph, arrays, key)
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.kind is OutputKind.BUFFER_MUTATION:
                changed[spec.target] = result
            elif spec.kind is not OutputKind.USER_INPUT_MUTATION:
                raise Unconvertible(f"a change to the parameter `{spec.target}`")
        return _pytree.tree_unflatten(outputs, program.call_spec.out_spec), changed

    def _export(self, inputs: list[Array], nesting: Any) -> Any:
        program = export(self._module.train(self._training), inputs, nesting)
        calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
        if missing := sorted({str(target) for target in calls if _operator(target) is None}):
            raise Unconvertible(f"the PyTorch operator {', nor '.join(missing)}")
        return program


def _operator(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload):  # getitem, and arithmetic on sizes
        return target if getattr(target, "__module__", "") == "_operator" else None
    name = target.overloadpacket.__name__
    if name.startswith(_IGNORED):
        return lambda *args, **kwargs: None
    return _KNOWN.get(target.__name__) or _KNOWN.get(name)


def _evaluate(graph: Any, arrays: list[Array], key: Array) -> list[Array]:
    """Images are held with their channels last, and so is all that is computed pixel by pixel."""
    inputs, draws = iter(arrays), itertools.count()
    values: dict[Any, Any] = {}
    images: set[Any] = set()

    def read(node: Any) -> Any:
        return channels_first(values[node]) if node in images else values[node]

    def read_as_image(node: Any) -> Any:
        if node in images or not getattr(values[node], "ndim", 0):
            return values[node]
        return channels_last(jnp.array(values[node], ndmin=4))

    for node in graph.nodes:
        by_pixel = _is_pointwise(node) and not images.isdisjoint(node.all_input_nodes)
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
        if kwargs.pop("dtype", None) and isinstance(args[0], jax.Array):
            args = (_in_dtype(args[0], expected), *args[1:])  # as in sum(x, dtype=...)
        if function in RANDOM.values():
            args = (jax.random.fold_in(key, next(draws)), *args)
        values[node] = _in_dtype(function(*args, **kwargs), expected)
        if by_pixel:
            images.add(node)
        elif _makes_images(node):
            values[node] = channels_last(values[node])
            images.add(node)
    raise AssertionError("a graph ends with its output")


def _is_image(node: Any) -> bool:
    return bool(getattr(node.meta.get("val"), "ndim", 0) == 4)


def _is_pointwise(node: Any) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and _is_image(node)


def _makes_images(node: Any) -> bool:
    maker = node.args[0] if node.target is operator.getitem else node
    return _is_image(node) and any(name in str(maker.target) for name in _IMAGE_LAYERS)


def _in_dtype(result: Any, expected: Any) -> Any:
    """`result` in the dtype that PyTorch gives it. Indices are as wide as JAX's mode allows."""
    if result is None or not isinstance(expected, torch.Tensor | tuple | list):
        return result
    if isinstance(expected, torch.Tensor):
        dtype = str(expected.dtype).removeprefix("torch.")
        return jnp.asarray(result).astype(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
    return [_in_dtype(part, like) for part, like in zip(result, expected, strict=False)]
