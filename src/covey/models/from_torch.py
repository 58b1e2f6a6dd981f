"""Models written in PyTorch, turned into portable JAX code where that can be done."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from covey.backends.pytorch.tensors import from_tensor, to_tensor
from covey.errors import mistake, require_extra
from covey.ir.trees import Array
from covey.models.model import Model


def from_torch(module: Any, loss: Callable[..., Any], *, native: bool | None = None) -> Model:
    """A model from a `torch.nn.Module`, which is left as it is, and `loss(outputs, y)`.

    Its weights are a `state_dict`. Frozen parameters are part of the code, and do not travel.
    It is converted to portable code if that gives eager PyTorch's results on the job's rows, and
    otherwise runs in PyTorch itself. `native=True` asks for that, and `native=False` forbids it.
    """
    require_extra("torch", "from_torch")
    import torch

    from covey.backends.pytorch.compat import has_hooks
    from covey.backends.pytorch.modules import ModuleTensors, Objective, copied
    from covey.models.pytorch.inspection import mixing_layer
    from covey.models.pytorch.proof import Choice

    if not isinstance(module, torch.nn.Module) or not callable(loss) or isinstance(loss, type):
        raise mistake(
            "from_torch takes a torch.nn.Module, and then a loss",
            "A loss is a function such as F.cross_entropy, or an instance: nn.MSELoss().",
        )
    for name, parameter in module.named_parameters():
        if has_hooks(parameter):  # which a copy loses
            advice = "Remove it, and mask or scale gradients in the optimizer or in forward."
            raise mistake(f"the parameter `{name}` has a hook on its gradient", advice)
    objective = copied(Objective(module, loss)).cpu()
    weights = ModuleTensors(objective.module)

    def in_pytorch(outputs: Any, y: Array) -> Array:
        with torch.no_grad():
            return from_tensor(objective.loss(*jax.tree.map(to_tensor, (outputs, y))))

    run = Choice(objective, weights, native)
    mixing = functools.partial(mixing_layer, objective, weights)
    return Model(
        weights.params,
        weights.buffers,
        run,
        in_pytorch,
        weights.arranged,
        to_tensor,
        mixing,
        may_lack_loss=True,
    )
