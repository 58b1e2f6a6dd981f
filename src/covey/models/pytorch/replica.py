"""A copy of a module that takes one batch at a time, with the weights that it is handed."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from covey.data.foreign import from_tensor
from covey.ir.trees import Array
from covey.models.pytorch.arguments import spread
from covey.models.pytorch.weights import Weights

_GENERATOR = threading.Lock()  # PyTorch has one for the whole process


class Replica:
    """Each batch finds the plain attributes as they were, so none passes between clients."""

    def __init__(self, module: Any, loss: Callable[..., Any], weights: Weights) -> None:
        self.module, self.loss = module, loss
        self._attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
        self._params = list(map(self.module.get_parameter, weights.params))
        # A module may put a new tensor in a buffer's place, so they are looked up each time.
        places = [name.rpartition(".") for name in weights.buffers]
        self._buffers = [(self.module.get_submodule(owner), name) for owner, _, name in places]
        self._views: list[tuple[int, Array]] = [(-1, None)] * (len(self._params) + len(places))
        self._training: bool | None = None

    def buffers(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._buffers]

    def load(self, arrays: Sequence[Array], training: bool) -> None:
        for i, tensor in enumerate((*self._params, *self.buffers())):
            if (address := tensor.data_ptr()) != self._views[i][0]:
                self._views[i] = address, from_tensor(tensor)
            self._views[i][1][...] = arrays[i]
        for attributes, saved in self._attributes:
            attributes.clear()
            attributes.update(saved)
        if training != self._training:
            self.module.train(training)
            self._attributes = [
                (attributes, dict(attributes)) for attributes, _ in self._attributes
            ]
            self._training = training

    def forward(self, batch: Any, rows: int) -> tuple[Any, Any]:
        """The mean loss and the outputs."""
        (args, kwargs), hooks = spread(batch[0]), []
        if rows == 1 and self._training:
            norms = (layer for layer in self.module.modules() if isinstance(layer, _BatchNorm))
            hooks = [n.register_forward_pre_hook(_spare_single_value) for n in norms if n.training]
        outputs = self.module(*args, **kwargs)
        for hook in hooks:
            hook.remove()
        loss = self.loss(outputs, batch[1])
        return loss.mean() if loss.ndim else loss, outputs

    def gradients(self, loss: Any) -> list[Any]:
        if loss.requires_grad:
            loss.backward()
        found = []
        for parameter in self._params:
            gradient, parameter.grad = parameter.grad, None
            gradient = torch.zeros_like(parameter) if gradient is None else gradient
            found.append(gradient.to_dense() if gradient.is_sparse else gradient)
        return found


@contextlib.contextmanager
def seeded(key: Array) -> Iterator[None]:
    generator = torch.default_generator
    with _GENERATOR:
        state = generator.get_state()
        generator.manual_seed(int(key[0]) << 32 | int(key[0] ^ key[1]))
        try:
            yield
        finally:
            generator.set_state(state)


def _spare_single_value(layer: Any, args: Any) -> None:
    """BatchNorm refuses to train on one value a channel, as a short last batch may have."""
    layer.train(args[0].numel() > layer.num_features)
