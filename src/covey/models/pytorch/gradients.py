"""Keeping what a module says about gradients, which PyTorch drops as it decomposes a graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree

from covey.models.pytorch import Unconvertible

torch.library.define("covey::stop_gradient", "(Tensor x) -> Tensor")
torch.library.impl("covey::stop_gradient", "default", torch.clone)
torch.library.register_fake("covey::stop_gradient", torch.empty_like)


def mark_stopped_gradients(module: Any, stopped: bool = False) -> None:
    """Pass what is detached, or made under `no_grad`, through an operator that lasts."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.detach.default:
            node.target = torch.ops.covey.stop_gradient.default
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            enabled, block = node.args[:2]
            mark_stopped_gradients(getattr(module, block.target), not enabled)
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


def refuse_own_backward(outputs: Any) -> None:
    """An export holds only the forward half of a `torch.autograd.Function` or a backward hook."""
    for step in steps_behind(_pytree.tree_leaves(outputs), set()):
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            raise Unconvertible(f"{type(step).__name__}, a backward pass of the module's own")


def steps_behind(tensors: list[Any], stops: set[Any]) -> Iterator[Any]:
    """The steps of autograd's way back from `tensors`, short of those in `stops`."""
    pending, seen = [getattr(x, "grad_fn", None) for x in tensors], {None, *stops}
    while pending:
        if (step := pending.pop()) not in seen:
            yield step
            seen.add(step)
            pending += [earlier for earlier, _ in getattr(step, "next_functions", ())]
