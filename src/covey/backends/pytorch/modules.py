"""A user's module: copying it, telling its tensors apart, and joining it with its loss."""

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from covey.backends.pytorch.compat import (
    tree_leaves,
)
from covey.backends.pytorch.tensors import from_tensor
from covey.errors import CoveyError, mistake
from covey.ir.read_only import read_only, taken_over
from covey.ir.trees import Array
from covey.wire.layout import aligned_bytes

# These methods use only the shape, the dtype or the device of their second argument.
_TAKE_ONLY_THE_FORM = {
    getattr(torch.Tensor, name) for name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
}


def copied(module: Any, shared: Iterable[Any] = ()) -> Any:
    """A deep copy of `module`, whose lambdas and hooks refer to the copy's own layers.

    `deepcopy` alone leaves functions as they are, so they would still use the original's. The
    `shared` parameters are not copied.
    """
    memo: dict[int, Any] = {id(parameter): parameter for parameter in shared}
    for parameter in module.parameters():
        if id(parameter) not in memo and _suits_huge_pages(parameter):
            memory = torch.from_numpy(aligned_bytes(parameter.nbytes))
            values = memory.view(parameter.dtype).view(parameter.shape).copy_(parameter.detach())
            memo[id(parameter)] = torch.nn.Parameter(values, parameter.requires_grad)
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # as weight_norm leaves
                memo[id(value)] = value.detach().clone()
    module = copy.deepcopy(module, memo)
    twins = dict(memo)

    def rebind(holder: Any) -> None:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            holder[key] = _rebound(holder[key], twins)

    for layer in module.modules():
        for holder in (vars(layer), *vars(layer).values()):  # hooks are held in dicts
            if isinstance(holder, dict | list):
                rebind(holder)
    return module


def _suits_huge_pages(parameter: Any) -> bool:
    """NumPy asks for huge pages from 4 MiB, which fill several times as fast as PyTorch's."""
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return bool(
        is_plain and parameter.is_cpu and parameter.is_contiguous() and parameter.nbytes >= 2**22
    )


def _rebound(function: Any, twins: dict[int, Any]) -> Any:
    """A copy of `function` that refers to the `twins` of the objects that it names."""
    if not inspect.isfunction(function):
        return function
    scope, cells = function.__globals__, list(function.__closure__ or ())
    named = (name for name in function.__code__.co_names if name in scope)
    renamed = {name: twins[id(scope[name])] for name in named if id(scope[name]) in twins}
    for position, cell in enumerate(cells):
        with contextlib.suppress(ValueError, KeyError):  # not assigned yet, or not the module's
            cells[position] = CellType(twins[id(cell.cell_contents)])
    defaults = tuple(twins.get(id(value), value) for value in function.__defaults__ or ())
    scope = scope | renamed if renamed else scope
    twin = FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class ModuleTensors:
    """A module's trainable parameters and persistent buffers, as read-only arrays by name.

    The parameters share the module's memory, so only copies of the module may be run.
    """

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
            array = _as_array(name, tensor, is_shared=id(tensor) in trained)
            if id(tensor) in trained or np.isfinite(array).all():  # a mask cannot be averaged
                self._stored_as[name] = self._first.setdefault(id(tensor), name)
                group = self.params if id(tensor) in trained else self.buffers
                group.setdefault(self._stored_as[name], array)
        if not self.params:
            raise mistake("this module has no parameter to train", "Is every one frozen?")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors of a pickled copy have other ids."""
        vars(self).update(state)
        self._first = {id(self._original[name]): first for name, first in self._stored_as.items()}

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


def _as_array(name: str, tensor: Any, is_shared: bool) -> Array:
    try:
        array = from_tensor(tensor)
    except (TypeError, RuntimeError, ValueError) as error:
        advice = "Use dense weights, and run a lazy module once beforehand."
        raise mistake(f"cannot use the module's `{name}`", str(error), advice) from None
    is_shared &= array.flags.c_contiguous
    return taken_over(array) if is_shared else read_only(array, array.dtype)


class Objective(torch.nn.Module):  # type: ignore[misc]
    """A user's module together with its loss function.

    If the module came in training mode, any of its layers that came in evaluation mode stay so,
    which is how BatchNorm is frozen. A module that came in evaluation mode is trained whole. The
    loss keeps the mode that it came in. With an `autocast` dtype, both run under `torch.autocast`.
    """

    def __init__(self, module: Any, loss: Callable[..., Any], autocast: Any = None) -> None:
        super().__init__()
        self.module, self.loss, self.autocast = module, loss, autocast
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
        with self._precision(y):
            outputs = self.outputs(x)
            with CrossEntropies(outputs, y) as seen:
                loss = self.loss(outputs, y)
        result = {"loss": _one_number(loss), "outputs": plain(outputs, self.autocast)}
        if counts := [call.accuracy() for call in seen.calls]:
            result["accuracy"] = tuple(map(sum, zip(*counts, strict=True)))
        for call in seen.calls:
            if call.loss is loss and call.options["reduction"] == "mean":
                labels_in_a_row = max(part.shape[1:].numel() for part in tree_leaves(y))
                result["weight"] = call.weights().sum() / labels_in_a_row
        return result

    def loss_alone(self, x: Any, y: Any) -> Any:
        with self._precision(y):
            return _one_number(self.loss(self.outputs(x), y))

    def _precision(self, y: Any) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(tree_leaves(y)[0].device.type, self.autocast)  # type: ignore[no-any-return]

    def outputs(self, x: Any) -> Any:
        """Call the module on `x`. A tuple gives it several arguments, and a dict keywords."""
        if isinstance(x, dict):
            return self.module(**x)
        return self.module(*x) if isinstance(x, tuple) else self.module(x)


class CrossEntropy(NamedTuple):
    """One recorded cross-entropy call. `target` may be a shifted or selected part of the labels."""

    loss: Any
    scores: Any
    target: Any
    options: dict[str, Any]

    def weights(self) -> Any:
        """Each label's weight: 0 if it is ignored, else its class's relative to the largest."""
        counts = self.target != self.options["ignore_index"]
        if (by_class := self.options["weight"]) is None:
            return counts.float()
        return counts.float() * (by_class / by_class.max()).float()[self.target.long() * counts]

    def accuracy(self) -> tuple[Any, Any]:
        counts = self.weights() > 0
        return ((self.scores.argmax(1) == self.target) & counts).sum(), counts.sum()


class CrossEntropies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records each cross-entropy call whose targets derive from the labels and not the outputs."""

    def __init__(self, outputs: Any, y: Any) -> None:
        super().__init__()
        self.calls: list[CrossEntropy] = []
        self._from_outputs, self._from_labels = _by_id(plain(outputs)), _by_id(y)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = _by_id((args, kwargs))
        made = _by_id(args[0] if function is torch.Tensor.__setitem__ else result)
        if function in _TAKE_ONLY_THE_FORM:
            given = _by_id(args[0])
        for derived in (self._from_outputs, self._from_labels):
            if given.keys() & derived.keys():
                derived.update(made)
        if function in (F.cross_entropy, F.nll_loss):
            scores, target = args
            is_label = id(target) in self._from_labels and id(target) not in self._from_outputs
            if is_label and target.ndim and not target.is_floating_point():
                self.calls.append(CrossEntropy(result, scores, target, kwargs))
        return result


def plain(outputs: Any, narrow: Any = None) -> Any:
    """A module's outputs as plain dicts and tuples, with None for whatever is not a tensor.

    Tensors of the dtype `narrow` become `float32`.
    """
    if isinstance(outputs, Mapping):
        return {name: plain(part, narrow) for name, part in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(plain(part, narrow) for part in outputs)
    if not hasattr(outputs, "shape"):
        return None
    return outputs.float() if narrow and outputs.dtype is narrow else outputs


def _one_number(loss: Any) -> Any:
    return loss.mean() if loss.ndim else loss


def _by_id(tree: Any) -> dict[int, Any]:
    return {id(x): x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
