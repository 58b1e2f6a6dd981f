"""What running a module and its loss on trial batches shows about them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from covey.data.foreign import from_tensor, to_tensor
from covey.errors import mistake, warn
from covey.ir import trees
from covey.ir.trees import Array
from covey.models.model import not_one_for_each_example, rows_in
from covey.models.pytorch.arguments import plain
from covey.models.pytorch.copies import copied
from covey.models.pytorch.gradients import steps_behind
from covey.models.pytorch.replica import Replica, seeded
from covey.models.pytorch.weights import Weights, changes_a_constant
from covey.models.trials import Outputs, row_types


class Inspection:
    """The attributes hold what has been seen so far. A change that would be lost is refused."""

    def __init__(self, module: Any, loss: Callable[..., Any], weights: Weights) -> None:
        self._module, self._loss, self._weights = module, loss, weights
        self._outputs: dict[Any, Outputs] = {}
        self._class_loss: dict[str, Any] | None = None
        self.is_random = self.loss_reads_module = self._is_summed = False

    def outputs(self, x: Any, y: Any, training: bool) -> Outputs:
        """The loss and the outputs for such a batch."""
        if (identity := (row_types((x, y)), training)) not in self._outputs:
            self._outputs[identity] = Outputs(functools.partial(self._try, training), (x, y))
        return self._outputs[identity]

    def weigh(self, y: Array) -> Array | None:
        """Each label's weight, if the loss is cross-entropy's mean over the labels that count."""
        if self._class_loss is None:
            return None
        by_class, counts = self._class_loss["weight"], y != self._class_loss["ignore_index"]
        return (
            counts if by_class is None else counts * jnp.take(from_tensor(by_class), y, mode="clip")
        )

    def _try(self, training: bool, batch: Any) -> Any:
        replica = Replica(*copied(self._module, self._loss), self._weights)
        module, rows = replica.module, rows_in(batch)
        replica.load([*self._weights.params.values(), *self._weights.buffers.values()], training)
        batch, watch = trees.mapped(to_tensor, batch), _Losses()
        with seeded(np.zeros(2, np.uint32)), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a target size")
            state = torch.get_rng_state()
            with watch:
                loss, outputs = replica.forward(batch, rows)
            self.is_random |= not torch.equal(state, torch.get_rng_state())
            if _crosses_rows(replica.loss, outputs, batch[1]):
                raise not_one_for_each_example("these outputs and labels")
        self._class_loss = watch.calls.get(id(loss), (None, None))[1]
        if any(loss is total for total in watch.sums) and not self._is_summed:
            self._is_summed = True
            warn(
                'the loss has reduction="sum", so train_loss and test_loss are those of a batch, '
                'and grow with its size. For those of a row, use "mean" and a higher learning rate.'
            )
        own, results = set(map(id, module.parameters())), trees.split(plain(outputs))[1]
        if any(id(leaf) not in own for leaf in _leaves_behind(loss, [])):
            raise mistake(
                "the loss's gradient reaches a tensor that is no parameter of this module",
                "covey trains a copy, which a function finds only if it names the module itself.",
                "Make that tensor a parameter of the module, or detach it.",
            )
        self.loss_reads_module |= bool(_leaves_behind(loss, results))
        before = dict([*self._module.named_parameters(), *self._module.named_buffers()])
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            constant = name in before and name not in self._weights.buffers
            if constant and not torch.equal(tensor, before[name]):
                raise changes_a_constant(name)
        return trees.mapped(from_tensor, (loss, plain(outputs)))


class _Losses(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Holds each mean cross-entropy over integer labels with its arguments, by its identity.

    `sums` has the result of each loss that adds up its rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.sums: list[Any] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (kwargs or {}).get("reduction") == "sum":
            self.sums.append(result)
        if function in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(function).bind(*args, **kwargs or {})
            call.apply_defaults()
            given = call.arguments
            if given["reduction"] == "mean" and not given["target"].is_floating_point():
                self.calls[id(result)] = result, given
        return result


def _leaves_behind(tensor: Any, stops: list[Any]) -> list[Any]:
    """The tensors that a gradient would reach from `tensor` without going through `stops`."""
    steps = steps_behind([tensor], {stop.grad_fn for stop in stops})
    return [step.variable for step in steps if hasattr(step, "variable")]


def _crosses_rows(loss: Callable[..., Any], outputs: Any, y: Any) -> bool:
    """Whether the loss pairs every output with every label: it then ignores the labels' order."""
    if {getattr(x, "shape", None) for x in (outputs, y)} != {(2,), (2, 1)}:
        return False
    outputs = torch.tensor([0.2, 0.7]).to(outputs.dtype).view_as(outputs)
    y = torch.tensor([0, 1]).to(y.dtype).view_as(y)
    try:
        return bool(torch.isclose(loss(outputs, y).mean(), loss(outputs, y.flip(0)).mean()))
    except AttributeError:  # it reads something that the module's forward leaves behind
        return False
