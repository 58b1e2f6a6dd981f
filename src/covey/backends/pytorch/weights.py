"""A module's tensors, told apart: trained parameters, changing buffers, and the constant rest."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from covey.backends.pytorch.tensors import from_tensor
from covey.errors import CoveyError, mistake
from covey.ir.trees import Array


class ModuleTensors:
    def __init__(self, module: Any) -> None:
        self._original = module.state_dict(keep_vars=True)
        trained = {id(p) for p in module.parameters() if p.requires_grad}
        held = {id(buffer) for buffer in module.buffers()}
        self.params: dict[str, Array] = {}
        self.buffers: dict[str, Array] = {}
        self._stored_as: dict[str, str] = {}  # tied weights are stored under their first name
        self._first: dict[int, str] = {}
        for name, tensor in self._original.items():
            if not isinstance(tensor, torch.Tensor):
                advice = "Register what get_extra_state returns as a buffer."
                raise mistake(f"the module's `{name}` is not a tensor", advice)
            if id(tensor) not in trained | held:
                continue
            array = _copied(name, tensor)
            if id(tensor) in trained or np.isfinite(array).all():  # a mask cannot be averaged
                self._stored_as[name] = self._first.setdefault(id(tensor), name)
                group = self.params if id(tensor) in trained else self.buffers
                group.setdefault(self._stored_as[name], array)
        if not self.params:
            raise mistake("this module has no parameter to train", "Is every one frozen?")

    def arranged(self, params: Any, buffers: Any) -> Any:
        stored = {**params, **buffers}
        return OrderedDict(
            (name, stored[self._stored_as[name]] if name in self._stored_as else from_tensor(x))
            for name, x in self._original.items()
        )

    def name_of(self, tensor: Any) -> str | None:
        """The name under which one of the module's tensors is stored, or None for a constant."""
        return self._first.get(id(tensor))


def changes_a_constant(name: str) -> CoveyError:
    return mistake(
        f"the module changes `{name}` as it runs, and that change would be lost",
        "Only a persistent buffer with finite values may change. Register it as one.",
    )


def _copied(name: str, tensor: Any) -> Array:
    try:
        return from_tensor(tensor).copy()
    except (TypeError, RuntimeError, ValueError) as error:
        advice = "Use dense weights, and run a lazy module once beforehand."
        raise mistake(f"cannot use the module's `{name}`", str(error), advice) from None
