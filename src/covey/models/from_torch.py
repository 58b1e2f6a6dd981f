"""Models written in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from covey.backends.pytorch.tensors import from_tensor, to_tensor
from covey.describing.code import code_digest
from covey.describing.models import module_in_words
from covey.errors import mistake, require_extra
from covey.ir.trees import Array
from covey.models.model import Model


def from_torch(
    module: Any, loss: Callable[..., Any], *, native: bool | None = None, autocast: Any = None
) -> Model:
    """Makes a model from a PyTorch module and a loss.

    This needs `pip install torch`. `run.weights` is a `state_dict`, and both it and a run's
    `model.safetensors` load strictly.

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

    PyTorch runs each client's whole loop, unless the module is converted to JAX. The results are
    the same up to rounding and to the random numbers drawn. `covey explain` says which it is and
    why, and so does the logger `covey` at the level `INFO`.

    **In PyTorch.** On a CPU, clients train side by side on replicas, and share PyTorch's threads.
    If PyTorch has a GPU, they take turns on it. On a CPU, a module with under 4 million weights in
    its filters gets channels last, if a trial gives the same results so. A larger one keeps the
    layout that you gave it. Draws from PyTorch's generator follow the job's seed. Other generators
    do not, nor does a draw that the trial batches never reach. Every built-in algorithm works
    except `newton`. Output shapes are learnt from trial batches of two and three rows of ones, so
    they may depend on the shape of a batch but not on its values. On Linux, training a module of
    under 64 MiB tells the process's allocator to keep up to 256 MiB of freed memory for each
    thread.

    **At real sites,** that loop gets the module and the loss as a graph of ATen operators, which
    `torch.export` makes when the job is submitted. The graph is used only if it reproduces eager
    PyTorch's results and gradients, at every size of batch that the module branches on. A site must
    install the module as Python instead if the job has `gaussian`, or if the module has:

    - an operator that sites do not allow, such as `as_strided` or one from another library;
    - a branch on a tensor's value or on a size, or `len(x)` in place of `x.size(0)`;
    - a `torch.autograd.Function`, a hook on a gradient, `.data`, activation checkpointing, or an
      in-place change of a weight under `no_grad`;
    - a draw from any generator but PyTorch's default one.

    **Converted.** A small module spends its time between operators, which compiling saves. covey
    converts one if its count of operators, multiplications and steps says that the whole run would
    be shorter, and for real sites if it is small. A resumed run keeps its first choice. Conversion
    covers linear and convolutional layers, 1-D and 2-D pooling, BatchNorm, GroupNorm, LayerNorm,
    dropout, embeddings, recurrent and transformer layers and the usual losses, but nothing in the
    list above, nor autocast or ragged rows. It is used only if it reproduces eager PyTorch's loss,
    outputs, buffers and gradients on the job's rows, or on those in `like` for real sites. The
    exported graph is checked at every batch size that the clients have or that the module branches
    on, and the compiled code at one size. An embedding's id or a label out of range then gives NaN,
    and not an exception. Recurrent layers have no forward-mode derivative.

    Your own local code that calls `model.loss` gets the converted module if it can be converted.
    If not, JAX calls PyTorch for each batch, on the CPU, and only the loss's first derivative is
    there. Such code does not travel to sites or to Ray.

    Args:
        module: A `torch.nn.Module`, which is left unchanged.
        loss: `loss(outputs, y)`, such as `F.cross_entropy` or `nn.MSELoss()`.
        native: `True` always runs the module in PyTorch. `False` always converts it, and raises if
            it cannot.
        autocast: `torch.bfloat16`, to run the module and the loss under `torch.autocast`.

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
        described=module_in_words(module, loss, weights.params)
        | ({"autocast": str(autocast)} if autocast else {})
        | ({} if native is None else {"native": str(native)}),
        code=code_digest(module=module, loss=loss),
    )
