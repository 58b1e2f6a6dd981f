"""A module that runs in PyTorch itself, as a function that JAX can call and differentiate."""

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import xxhash
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from torch.nn.modules.batchnorm import _BatchNorm

from covey.data.foreign import from_tensor, to_tensor
from covey.errors import mistake
from covey.ir import callbacks, trees
from covey.ir.precision import precision_of
from covey.ir.trees import Array
from covey.models.model import not_one_for_each_example, rows_in
from covey.models.pytorch.arguments import plain, spread
from covey.models.pytorch.weights import Weights, changes_a_constant
from covey.models.trials import Outputs, row_types

_GENERATOR = threading.Lock()  # PyTorch has one for the whole process


class Native:
    """A model's `run`. Clients that run at the same time each get a replica of the module."""

    def __init__(self, module: Any, loss: Callable[..., Any], weights: Weights) -> None:
        self._module, self._loss, self._weights = module, loss, weights
        self._idle: list[_Replica] = []
        self._outputs: dict[Any, Outputs] = {}
        self._is_random = False
        self._cores = torch.get_num_threads()

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        with precision_of(params, buffers, x, y):  # PyTorch needs its int64 labels as they are
            return self._bind(params, buffers, x, y, key, training)

    def _bind(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        identity = row_types((x, y)), training
        if identity not in self._outputs:
            self._outputs[identity] = Outputs(functools.partial(self._try, training), (x, y))
        outputs = self._outputs[identity]
        names, (shell, data) = list(params), trees.split((x, y))
        seed = np.zeros(2, np.uint32) if key is None else jax.random.key_data(key)
        shapes = [*outputs.shapes(rows_in(y)), *map(jax.ShapeDtypeStruct.like, buffers.values())]

        def call(gradients: bool, params: list[Array], rest: list[Array]) -> list[Array]:
            step = functools.partial(self._step, shell, training, gradients)
            more = list(map(jax.ShapeDtypeStruct.like, params)) * gradients
            fingerprint = f"{self._fingerprint} {training}"
            return callbacks.Call("PyTorch", fingerprint, step).bind(shapes + more, *params, *rest)

        def with_gradients(params: Any, rest: Any) -> tuple[list[Array], list[Array]]:
            if any(array.perturbed for array in rest):
                raise _only_the_loss()
            results = call(True, *custom_vjp_primal_tree_values((params, rest)))
            return results[: len(shapes)], results[len(shapes) :]

        def pull_back(gradients: list[Array], cotangents: list[Array]) -> Any:
            if not all(isinstance(other, SymbolicZero) for other in cotangents[1:]):
                raise _only_the_loss()
            return [g * cotangents[0].astype(g.dtype) for g in gradients], None

        run = jax.custom_vjp(functools.partial(call, False))
        run.defvjp(with_gradients, pull_back, symbolic_zeros=True)
        results = iter(run(list(map(params.get, names)), [*buffers.values(), seed, *data]))
        loss, given = trees.unflatten(outputs.type, results)
        return loss, given, dict(zip(buffers, results, strict=True))

    @functools.cached_property
    def _fingerprint(self) -> str:
        loss = self._loss
        name = loss if isinstance(loss, torch.nn.Module) else getattr(loss, "__name__", "")
        digest = xxhash.xxh3_128(f"{self._module} {name}".encode())
        constants = self._module.state_dict().items()
        for tensor in (x for name, x in constants if name not in self._weights.stored_as):
            digest.update(from_tensor(tensor).tobytes())
        return digest.hexdigest()

    def _step(self, shell: Any, training: bool, gradients: bool, *arrays: Array) -> list[Array]:
        if torch.get_num_threads() != (threads := callbacks.share_of(self._cores)):
            torch.set_num_threads(threads)  # which holds for this thread alone
        count = len(self._weights.params) + len(self._weights.buffers)
        seed, *data = arrays[count:]
        batch = trees.unflatten(shell, map(to_tensor, data))
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = _Replica(self._module, self._loss, self._weights)
        replica.load(arrays[:count], training)
        with torch.set_grad_enabled(gradients):
            with _seeded(seed) if self._is_random else contextlib.nullcontext():
                results = trees.split(replica.forward(batch))[1]
            tensors = [*results, *(buffer.clone() for buffer in replica.buffers())]
            if gradients:
                tensors += replica.gradients(results[0])
        self._idle.append(replica)
        return list(map(from_tensor, tensors))

    def _try(self, training: bool, batch: Any) -> Any:
        """Run once, and learn whether the module draws random numbers or changes a constant."""
        replica = _Replica(copy.deepcopy(self._module), self._loss, self._weights)
        module = replica.module.train(training)
        held = [*module.named_parameters(), *module.named_buffers()]
        before = {name: x.detach().clone() for name, x in held if name not in self._weights.buffers}
        shell, arrays = trees.split(batch)
        with _seeded(np.zeros(2, np.uint32)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a target size")
            state = torch.get_rng_state()
            batch = trees.unflatten(shell, map(to_tensor, arrays))
            loss, outputs = replica.forward(batch)
            if _crosses_rows(self._loss, outputs, batch[1]):
                raise not_one_for_each_example("these outputs and labels")
            self._is_random |= not torch.equal(state, torch.get_rng_state())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if name in before and not torch.equal(tensor, before[name]):
                raise changes_a_constant(name)
        shell, results = trees.split((loss, outputs))
        return trees.unflatten(shell, map(from_tensor, results))


class _Replica:
    """A copy of a module, which shares the frozen parameters of the original."""

    def __init__(self, module: Any, loss: Callable[..., Any], weights: Weights) -> None:
        frozen = {id(p): p for p in module.parameters() if not p.requires_grad}
        self.module, self._loss = copy.deepcopy(module, frozen), loss
        self._params = list(map(self.module.get_parameter, weights.params))
        # A module may put a new tensor in a buffer's place, so they are looked up each time.
        places = [name.rpartition(".") for name in weights.buffers]
        self._buffers = [(self.module.get_submodule(owner), name) for owner, _, name in places]
        self._training: bool | None = None

    def buffers(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self._buffers]

    def load(self, arrays: Any, training: bool) -> None:
        for tensor, array in zip((*self._params, *self.buffers()), arrays, strict=True):
            from_tensor(tensor)[...] = array
        if training != self._training:
            self._training = self.module.train(training) and training

    def forward(self, batch: Any) -> tuple[Any, Any]:
        """The mean loss and the outputs."""
        (args, kwargs), y, rows = spread(batch[0]), batch[1], rows_in(batch)
        with contextlib.ExitStack() as hooks:
            if rows == 1 and self._training:
                self._training = None
                for layer in self.module.modules():
                    if isinstance(layer, _BatchNorm) and layer.training:
                        hooks.enter_context(layer.register_forward_pre_hook(_spare_single_value))
            outputs = self.module(*args, **kwargs)
        loss = self._loss(outputs, y)
        return loss.mean() if loss.ndim else loss, plain(outputs)

    def gradients(self, loss: Any) -> list[Any]:
        if loss.requires_grad:
            loss.backward()
        found = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._params]
        for parameter in self._params:
            parameter.grad = None
        return found


def _crosses_rows(loss: Callable[..., Any], outputs: Any, y: Any) -> bool:
    """Whether the loss pairs every output with every label: it then ignores the labels' order."""
    if {getattr(x, "shape", None) for x in (outputs, y)} != {(2,), (2, 1)}:
        return False
    outputs, y = (
        torch.tensor(values).to(x.dtype).view_as(x)
        for values, x in (([0.2, 0.7], outputs), ([0, 1], y))
    )
    return bool(torch.isclose(loss(outputs, y).mean(), loss(outputs, y.flip(0)).mean()))


def _spare_single_value(layer: Any, args: Any) -> None:
    """BatchNorm refuses to train on one value a channel, as a short last batch may have."""
    layer.train(args[0].numel() > layer.num_features)


@contextlib.contextmanager
def _seeded(key: Array) -> Iterator[None]:
    generator = torch.default_generator
    with _GENERATOR:
        state = generator.get_state()
        generator.manual_seed(int(key[0]) << 32 | int(key[0] ^ key[1]))
        try:
            yield
        finally:
            generator.set_state(state)


def _only_the_loss() -> Exception:
    return mistake(
        "a module that runs in PyTorch itself has one derivative: of its loss, by its parameters",
        "For any other, write the module so that covey can convert it.",
    )
