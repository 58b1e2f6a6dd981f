"""Models written in PyTorch, converted to portable JAX code where possible."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from covey.backends.pytorch.tensors import from_tensor, to_tensor
from covey.errors import mistake, require_extra
from covey.ir.trees import Array
from covey.models.model import Model


def from_torch(
    module: Any, loss: Callable[..., Any], *, native: bool | None = None, autocast: Any = None
) -> Model:
    """Makes a model from a PyTorch module and a loss.

    This needs `pip install torch`. `run.weights` is a `state_dict`, and both it and a run's
    `model.safetensors` load strictly. The optimizer is always one of Optax's.

    - An `x` that is a tuple or a dict is spread as the module's arguments. Its dtypes must suit the
      module, which must take a batch of any size.
    - Tied weights are trained once, under their first name. Frozen parameters, non-persistent
      buffers and buffers that hold an infinity are constants of the code, and are not exchanged in
      rounds. A module that changes a constant or a parameter as it runs is refused, and so is a
      hook on a parameter's gradient.
    - covey trains a copy. A lambda, hook or loss that names the module or one of its layers gets
      the copy. A gradient that would reach any other tensor is refused.
    - Layers in `eval()` mode inside a module in training mode stay so, which is how to freeze
      BatchNorm. A module that is itself in `eval()` mode, as a pretrained one is, trains in
      training mode. If you wrap a pretrained module in your own, call `train()` on the whole first.
      Scoring always uses evaluation mode.
    - A client starts from the weights alone. A module or loss that carries anything else between
      batches, such as a counter in a plain attribute, is refused. Keep such a value in a buffer.
    - A batch whose labels are all ignored has a zero gradient, and does not count in `train_loss`.
    - On a batch with a single value, where PyTorch's BatchNorm raises, covey's gives its bias and
      keeps the running variance.

    The module is either converted or run natively, with the same results up to rounding.
    `covey explain` says which and why, and so does the logger `covey` at the level `INFO`.

    **Converted.** When the job is built, `torch.export` reduces the module and the loss to
    operators, which covey turns into portable JAX code. That covers linear and convolutional
    layers, 1-D and 2-D pooling, BatchNorm, GroupNorm, LayerNorm, dropout, embeddings, LSTM, GRU,
    plain RNNs, transformer layers and the usual losses. The conversion is used only if it
    reproduces eager PyTorch's loss, outputs, buffers and gradients on the job's rows, or on those
    in `like` for real sites. The exported graph is checked at every batch size that the clients
    have or that the module branches on, and the compiled code at one size. An embedding's id or a
    label out of range gives NaN, which leaves the client out. Recurrent layers have no forward-mode
    derivative.

    **Native.** The module runs in PyTorch itself if it fails that check, or if it has:

    - an unsupported operator, dilated max pooling, `scale_grad_by_freq`, `proj_size`, or a norm of
      infinite order;
    - a branch on a tensor's value or on the batch size, or `len(x)` in place of `x.size(0)`;
    - a `torch.autograd.Function`, a hook on a gradient, `.data`, an in-place change under
      `no_grad`, or autocast;
    - a draw from any generator but PyTorch's default one.

    PyTorch then computes each batch's loss and gradients on the CPU. Every built-in algorithm works
    except `newton` and `dp_sgd`, and so does your own if it needs no other derivative. The program
    cannot be saved, and a real site must install the module. Clients run in parallel on replicas,
    and share PyTorch's threads. Forward passes that draw from PyTorch's generator take turns and
    follow the job's seed. Other generators do not, nor does a draw that the trial batches never
    reach. Output shapes are learnt from trial batches of two and three rows of ones, so they may
    depend on the number of rows but not on their values.

    Args:
        module: A `torch.nn.Module`, which is left unchanged.
        loss: `loss(outputs, y)`, such as `F.cross_entropy` or `nn.MSELoss()`.
        native: `True` always runs the module in PyTorch, and `False` raises if it cannot be
            converted. By default, it is converted if possible.

    Examples:
        >>> import torch
        >>> model = cv.models.from_torch(torch.nn.Linear(3, 2), torch.nn.functional.cross_entropy)
        >>> {name: array.shape for name, array in model.params.items()}
        {'weight': (2, 3), 'bias': (2,)}
    """
    require_extra("torch", "from_torch")
    import torch

    from covey.backends.pytorch.compat import has_hooks
    from covey.backends.pytorch.modules import ModuleTensors, Objective, copied
    from covey.models.pytorch.choice import Choice
    from covey.models.pytorch.inspection import mixing_layer

    if not isinstance(module, torch.nn.Module) or not callable(loss) or isinstance(loss, type):
        raise mistake(
            "from_torch takes a torch.nn.Module, and then a loss",
            "A loss is a function such as F.cross_entropy, or an instance: nn.MSELoss().",
        )
    for name, parameter in module.named_parameters():
        if has_hooks(parameter):  # which a copy loses
            advice = "Remove it, and mask or scale gradients in the optimizer or in forward."
            raise mistake(f"the parameter `{name}` has a hook on its gradient", advice)
    if autocast not in (None, torch.bfloat16):
        raise mistake(
            f"`autocast` may only be torch.bfloat16, not {autocast!r:.40}",
            "float16 needs a GradScaler, whose scale would start anew in each round.",
        )
    objective = copied(Objective(module, loss, autocast)).cpu()
    weights = ModuleTensors(objective.module)

    def in_pytorch(outputs: Any, y: Array) -> Array:
        with torch.no_grad():
            return from_tensor(objective.loss(*jax.tree.map(to_tensor, (outputs, y))))

    run = Choice(objective, weights, native, module.named_parameters())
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
        pytorch=run,
    )
