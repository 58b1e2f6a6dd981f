"""Every use of PyTorch's private names."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten

__all__ = [
    "BatchNorm",
    "OpOverload",
    "TorchDispatchMode",
    "guards_on",
    "has_hooks",
    "is_composite",
    "saves_through_hooks",
    "tree_leaves",
    "tree_unflatten",
    "version_of",
]


def guards_on(size: Any) -> set[Any]:
    """The SymPy conditions that an export assumed of a symbolic size."""
    return {guard.expr for guard in size.node.shape_env.guards}


def has_hooks(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_composite(operator: Any) -> bool:
    """Whether autograd differentiates `operator` through its decomposition."""
    return bool(operator._can_decompose())


def saves_through_hooks() -> bool:
    """Whether hooks on saved tensors are in force."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def version_of(tensor: Any) -> int:
    """How many times it has been changed in place."""
    return int(tensor._version)
