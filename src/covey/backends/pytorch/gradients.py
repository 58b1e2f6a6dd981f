"""Keeping what a module says about gradients, or noticing that an export would drop it."""

from collections.abc import Iterator
from typing import Any

import torch

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.compat import (
    saves_through_hooks,
    tree_leaves,
    version_of,
)
from covey.errors import user_line

torch.library.define("covey::stop_gradient", "(Tensor x) -> Tensor")
torch.library.impl("covey::stop_gradient", "default", torch.clone)
torch.library.register_fake("covey::stop_gradient", torch.empty_like)

# Ways to autograd's own record, which an export has no part of.
_INTO_AUTOGRAD = {
    torch.Tensor.register_hook: "a hook on a gradient",
    torch.Tensor.grad_fn.__get__: "a use of grad_fn, as by a backward hook",
    torch.Tensor.grad.__get__: "a use of .grad",
    torch.Tensor.data.__get__: "a use of .data",
    torch.Tensor.data.__set__: "a use of .data",
    torch.Tensor.detach_: "detach_",
    torch.detach_: "detach_",
    torch.Tensor.requires_grad_: "a change of requires_grad",
    torch.Tensor.requires_grad.__set__: "a change of requires_grad",
    torch.Tensor.backward: "a backward pass inside the forward pass",
    torch.autograd.backward: "a backward pass inside the forward pass",
    torch.autograd.grad: "a backward pass inside the forward pass",
}


def mark_stopped_gradients(module: Any, stopped: bool = False) -> None:
    """Pass what is detached, or made under `no_grad`, through an operator that lasts."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.detach.default:
            node.target = torch.ops.covey.stop_gradient.default
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            enabled, block = node.args[:2]
            if enabled and stopped:
                raise Unconvertible("enable_grad inside no_grad")
            mark_stopped_gradients(getattr(module, block.target), not enabled)
        elif node.target is torch.ops.higher_order.wrap_with_autocast:
            device, _, enabled, _, block = node.args[:5]
            if enabled and device == "cpu":
                raise Unconvertible("autocast, whose rounding is PyTorch's own")
            mark_stopped_gradients(getattr(module, block.target))
        elif node.op == "output" and stopped:
            with graph.inserting_before(node):
                node.args = torch.fx.node.map_arg(node.args, lambda x: _stopped(graph, x))
    module.recompile()


def _stopped(graph: Any, node: Any) -> Any:
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return node
    marked = graph.call_function(torch.ops.covey.stop_gradient.default, (node,))
    marked.meta = dict(node.meta)
    return marked


class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Watches an eager forward pass for whatever changes its gradient and is no operator.

    A comparison would miss one that does nothing on the trial batch, as a hook that clips may.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cause = ""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        tracked = [(x, version_of(x)) for x in tensors if x.requires_grad]
        result = function(*args, **kwargs or {})
        cause = _INTO_AUTOGRAD.get(function) if tensors else None
        if not torch.is_grad_enabled() and any(version_of(x) != version for x, version in tracked):
            cause = "a change in place under no_grad"
        elif tracked and torch.is_inference_mode_enabled():
            cause = "inference_mode"
        elif tracked and saves_through_hooks():
            cause = "hooks on saved tensors, as in activation checkpointing"
        if cause and not self._cause:
            self._cause = f"{cause} at {user_line()}"
        return result

    def refuse_any(self, loss: Any) -> None:
        """An export also holds only the forward half of a `torch.autograd.Function`."""
        for step in steps_behind([loss]):
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                raise Unconvertible(f"{type(step).__name__}, a backward pass of the module's own")
        if self._cause:
            raise Unconvertible(self._cause)


def steps_behind(tensors: list[Any]) -> Iterator[Any]:
    """The steps of autograd's way back from `tensors`."""
    pending, seen = [getattr(x, "grad_fn", None) for x in tensors], {None}
    while pending:
        if (step := pending.pop()) not in seen:
            yield step
            seen.add(step)
            pending += [earlier for earlier, _ in getattr(step, "next_functions", ())]
