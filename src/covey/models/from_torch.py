"""Models written in PyTorch, turned into portable JAX code where that can be done."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from covey.data.foreign import from_tensor, to_tensor
from covey.errors import CoveyError, mistake, require_extra, warn
from covey.ir.trees import Array
from covey.language.failures import NARROWED
from covey.models.model import Model, composed
from covey.models.pytorch import Unconvertible
from covey.models.pytorch.arguments import plain, spread
from covey.models.trials import TrialFailed


def from_torch(module: Any, loss: Callable[..., Any], *, native: bool | None = None) -> Model:
    """A model from a `torch.nn.Module`, which is left as it is, and `loss(outputs, y)`.

    Its weights are a `state_dict`. Frozen parameters are part of the code, and do not travel.
    A module that cannot be converted runs in PyTorch itself, with a warning that gives the cause.
    `native=True` asks for that, and `native=False` makes it an error.
    """
    require_extra("torch", "from_torch")
    import torch

    from covey.models.pytorch.copies import copied
    from covey.models.pytorch.graphs import Converted, as_module
    from covey.models.pytorch.inspection import Inspection
    from covey.models.pytorch.native import Native
    from covey.models.pytorch.weights import Weights, changes_a_constant

    if not isinstance(module, torch.nn.Module) or not callable(loss) or isinstance(loss, type):
        raise mistake(
            "from_torch takes a torch.nn.Module, and then a loss",
            "A loss is a function such as F.cross_entropy, or an instance: nn.MSELoss().",
        )
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:  # which a copy of the module would lose
            advice = "Remove it, and mask or scale gradients in the optimizer or in forward."
            raise mistake(f"the parameter `{name}` has a hook on its gradient", advice)
    for name, layer in module.named_modules():
        if module.training and not layer.training and hasattr(layer, "running_mean"):
            warn(f"`{name}` is in evaluation mode, but covey trains with module.train()")
            break
    module, loss = copied(module, loss)
    module.cpu()
    weights = Weights(module)
    forward = {mode: Converted(module, mode) for mode in (True, False)}
    losses = Converted(as_module(loss), training=False)

    def apply(params: Any, buffers: Any, x: Any, key: Array, training: bool) -> tuple[Any, Any]:
        outputs, changed = forward[training](
            weights.by_every_name(params, buffers), *spread(x), key
        )
        if lost := changed.keys() - weights.stored_as.keys():
            raise changes_a_constant(min(lost))
        return outputs, buffers | {weights.stored_as[name]: x for name, x in changed.items()}

    converted = composed(apply, lambda outputs, y: losses({}, (outputs, y), {}, None)[0])
    seen = Inspection(module, loss, weights)
    run = _Choice(converted, Native(module, loss, weights, seen), seen, native)

    def in_pytorch(outputs: Any, y: Array) -> Array:
        with torch.no_grad():
            return from_tensor(loss(*jax.tree.map(to_tensor, (outputs, y))))

    return Model(
        weights.params, weights.buffers, run, in_pytorch, weights.arranged, to_tensor, seen.weigh
    )


class _Choice:
    """A model's `run`. Whether it can be converted shows only when it is traced, mode by mode."""

    def __init__(self, converted: Any, in_pytorch: Any, seen: Any, native: bool | None) -> None:
        self._converted, self._in_pytorch, self._seen = converted, in_pytorch, seen
        self._native, self._native_modes = native, set[bool]()

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> Any:
        args = params, buffers, x, y, key, training
        if self._native or training in self._native_modes:
            return self._in_pytorch(*args)
        with contextlib.suppress(TrialFailed):  # conversion needs no trial
            self._seen.outputs(x, y, training)
        try:
            if self._seen.loss_reads_module:
                raise Unconvertible("a loss that reads the module beside its outputs")
            losses, outputs, buffers = self._converted(*args)
            return losses, plain(outputs), buffers
        except CoveyError:
            raise
        except Exception as error:
            if NARROWED in str(error):  # which makes the caller trace again, in 64-bit mode
                raise
            result = self._in_pytorch(*args)  # if that fails too, its error is the one to show
            known = isinstance(error, Unconvertible)
            cause = f"cannot convert {error if known else repr(error)}".partition("\n")[0]
            if self._native is False:
                raise mistake(cause, "Without native=False, it runs in PyTorch itself.") from error
        if not self._native_modes:
            warn(f"{cause}, so the module runs in PyTorch itself, which is not portable")
        self._native_modes.add(training)
        return result
