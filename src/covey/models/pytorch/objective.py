"""A module together with its loss, as one module that takes a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree


class Objective(torch.nn.Module):  # type: ignore[misc]
    """In training, layers that came in evaluation mode inside a module in training mode stay so.

    That is how BatchNorm is frozen. A module that is itself in evaluation mode is trained whole.
    The loss is left in the mode that it came in.
    """

    def __init__(self, module: Any, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.loss = module, loss
        layers = module.named_modules() if module.training else ()
        self.frozen = [name for name, layer in layers if not layer.training]

    def train(self, mode: bool = True) -> "Objective":
        self.training = mode
        self.module.train(mode)
        for name in self.frozen:
            self.module.get_submodule(name).training = False
        return self

    def forward(self, x: Any, y: Any) -> dict[str, Any]:
        """The `loss`, the `outputs`, and any `weight` and `accuracy` as in a model's `Result`."""
        outputs = self.outputs(x)
        with CrossEntropies() as seen:
            loss = self.loss(outputs, y)
        result = {"loss": _one_number(loss), "outputs": plain(outputs)}
        if id(loss) not in seen.calls:
            return result
        _, scores, target, options = seen.calls[id(loss)]
        return result | _of_classes(scores, target, options, y)

    def loss_alone(self, x: Any, y: Any) -> Any:
        return _one_number(self.loss(self.outputs(x), y))

    def outputs(self, x: Any) -> Any:
        """A tuple gives the module several arguments, and a dict gives them by name."""
        if isinstance(x, dict):
            return self.module(**x)
        return self.module(*x) if isinstance(x, tuple) else self.module(x)


class CrossEntropies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Holds each cross-entropy over integer labels that gives one number, by its identity."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, tuple[Any, Any, Any, dict[str, Any]]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_of_classes = function in (F.cross_entropy, F.nll_loss) and args[1].ndim
        if is_of_classes and not args[1].is_floating_point() and not result.ndim:
            self.calls[id(result)] = result, *args, kwargs
        return result


def plain(outputs: Any) -> Any:
    """The tensors in a module's outputs, in dicts and tuples alone."""
    if isinstance(outputs, Mapping):
        return {name: plain(part) for name, part in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(map(plain, outputs))
    return outputs if hasattr(outputs, "shape") else None


def _one_number(loss: Any) -> Any:
    return loss.mean() if loss.ndim else loss


def _of_classes(scores: Any, target: Any, options: dict[str, Any], y: Any) -> dict[str, Any]:
    """`target` has the labels as the loss took them, which may be `y` shifted or picked from."""
    counts = target != options["ignore_index"]
    weights = counts.float()
    if (by_class := options["weight"]) is not None:
        weights = weights * (by_class / by_class.max()).float()[target.long() * counts]
        counts = weights > 0
    accuracy = ((scores.argmax(1) == target) & counts).sum(), counts.sum()
    labels_in_a_row = max(part.shape[1:].numel() for part in _pytree.tree_leaves(y))
    is_mean = options["reduction"] == "mean"
    return {"accuracy": accuracy} | ({"weight": weights.sum() / labels_in_a_row} if is_mean else {})
