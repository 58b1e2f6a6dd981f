"""Models written in PyTorch, turned into JAX so that they run as portable code."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.errors import mistake
from covey.ir.trees import Array
from covey.models.model import Model

if TYPE_CHECKING:
    from covey.models.pytorch.graphs import Converted


def from_torch(module: Any, loss: Callable[..., Any]) -> Model:
    """A model from a `torch.nn.Module`, which is left as it is, and `loss(outputs, y)`.

    Its weights are a `state_dict`. Frozen parameters are part of the code, and do not travel.
    """
    try:
        import torch
    except ImportError:
        advice = "In covey's folder, run: pip install '.[torch]'"
        raise mistake("from_torch needs the `torch` extra", advice) from None
    from covey.models.pytorch.graphs import Converted, as_module

    if not isinstance(module, torch.nn.Module) or not callable(loss) or isinstance(loss, type):
        raise mistake(
            "from_torch takes a torch.nn.Module, and then a loss",
            "A loss is a function such as F.cross_entropy, or an instance: nn.MSELoss().",
        )
    module = copy.deepcopy(module).cpu()
    weights = _Weights(module)
    forward = {mode: Converted(module, mode) for mode in (True, False)}
    losses = Converted(as_module(loss), training=False)

    def apply(params: Any, buffers: Any, x: Any, key: Array, training: bool) -> tuple[Any, Any]:
        return weights.through(forward[training], params, buffers, x, key)

    return Model(
        weights.params,
        weights.buffers,
        apply,
        lambda outputs, y: losses({}, (outputs, y), {}, None)[0],
        weights.state_dict,
    )


class _Weights:
    """A module's tensors: trained parameters, changing buffers, and the constant rest."""

    def __init__(self, module: Any) -> None:
        self._original = module.state_dict(keep_vars=True)
        trained = {id(p) for p in module.parameters() if p.requires_grad}
        held = {id(buffer) for buffer in module.buffers()}
        self.params: dict[str, Array] = {}
        self.buffers: dict[str, Array] = {}
        self._stored_as: dict[str, str] = {}  # tied weights are stored under their first name
        first: dict[int, str] = {}
        for name, tensor in self._original.items():
            if id(tensor) not in trained | held:
                continue
            array = _to_numpy(name, tensor)
            if id(tensor) in trained or np.isfinite(array).all():  # a mask cannot be averaged
                self._stored_as[name] = first.setdefault(id(tensor), name)
                group = self.params if id(tensor) in trained else self.buffers
                group.setdefault(self._stored_as[name], array)
        if not self.params:
            raise mistake("this module has no parameter to train", "Is every one frozen?")

    def through(
        self, forward: "Converted", params: Any, buffers: Any, x: Any, key: Array
    ) -> tuple[Any, Any]:
        """The outputs for `x`, and the new buffers. A tuple or a dict is spread as arguments."""
        args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        outputs, changed = forward(self._by_every_name(params, buffers), args, kwargs, key)
        if lost := changed.keys() - self._stored_as.keys():
            raise mistake(
                f"the module changes `{min(lost)}`, which is taken for a constant",
                "Register it as a persistent buffer, with finite values.",
            )
        return outputs, buffers | {self._stored_as[name]: x for name, x in changed.items()}

    def state_dict(self, params: Any, buffers: Any) -> Any:
        import torch

        arrays = self._by_every_name(params, buffers)
        return OrderedDict(
            (
                name,
                torch.from_numpy(np.array(arrays[name])) if name in arrays else x.detach().clone(),
            )
            for name, x in self._original.items()
        )

    def _by_every_name(self, params: Any, buffers: Any) -> dict[str, Array]:
        stored = {**params, **buffers}
        return {name: stored[first] for name, first in self._stored_as.items()}


def _to_numpy(name: str, tensor: Any) -> Array:
    try:
        return tensor.detach().numpy().copy()
    except (TypeError, RuntimeError, ValueError) as error:
        advice = "Use dense float32 or float64 weights, and run a lazy module once beforehand."
        raise mistake(f"cannot use the module's `{name}`", str(error), advice) from None
