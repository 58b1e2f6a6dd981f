"""Every use of PyTorch's private names."""

from types import SimpleNamespace
from typing import Any, Self

import torch
from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_unflatten

__all__ = ["BatchNorm", "OpOverload", "tree_leaves", "tree_unflatten"]

copy_on_write = torch._lazy_clone
foreach = SimpleNamespace(add_=torch._foreach_add_, div_=torch._foreach_div_)


class ThreadMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that threads may enter at once. PyTorch's own also sets global flags."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each call goes through a wrapper, whose import takes seconds

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_kernel(operator: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def guards_on(size: Any) -> set[Any]:
    """The SymPy conditions that an export assumed of a symbolic size."""
    return {guard.expr for guard in size.node.shape_env.guards}


def symbol_of(size: Any) -> Any:
    """A symbolic size's own SymPy symbol, as conditions name it."""
    return size.node._expr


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
