"""PyTorch's tensors as arrays and back. This does not import PyTorch."""

import sys
from typing import Any

import ml_dtypes
import numpy as np


def from_tensor(tensor: Any) -> Any:
    """A tensor's values in NumPy, with no copy if it is on the CPU."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    is_plain = tensor.is_cpu and not tensor.requires_grad
    return tensor.numpy(force=not is_plain)  # forcing costs time even where it does nothing


def to_tensor(array: Any) -> Any:
    """A tensor with a copy of an array's values."""
    torch, array = sys.modules["torch"], np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` for classes given by name, without importing their `module`.

    The classes may be missing, as when a user's own module has the library's name.
    """
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)
