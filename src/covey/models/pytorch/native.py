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

from covey.data.foreign import from_tensor, to_tensor
from covey.errors import mistake
from covey.ir import callbacks, trees
from covey.ir.callbacks import Write
from covey.ir.precision import precision_of
from covey.ir.trees import Array
from covey.models.model import not_one_for_each_example, rows_in
from covey.models.pytorch.arguments import plain
from covey.models.pytorch.replica import Replica
from covey.models.pytorch.weights import Weights, changes_a_constant
from covey.models.trials import Outputs, row_types

_GENERATOR = threading.Lock()  # PyTorch has one for the whole process


class Native:
    """A model's `run`. Clients that run at the same time each get a replica of the module."""

    def __init__(self, module: Any, loss: Callable[..., Any], weights: Weights) -> None:
        self._module, self._loss, self._weights = module, loss, weights
        self._idle: list[Replica] = []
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
        outputs, (shell, data) = self._outputs[identity], trees.split((x, y))
        weights = [*params.values(), *buffers.values()]
        seed = jax.random.key_data(key) if self._is_random else np.zeros(2, np.uint32)
        loss, *others = outputs.shapes(rows_in(y))
        shapes = [loss, *map(jax.ShapeDtypeStruct.like, weights)]
        count = len(params)

        def call(gradients: bool, params: list[Array], rest: list[Array]) -> list[Array]:
            """The loss, then the gradients or else the outputs, and then the new buffers."""
            step = functools.partial(self._step, shell, training, gradients)
            results = shapes if gradients else [loss, *others, *shapes[1 + count :]]
            fingerprint = f"{self._fingerprint} {training}"
            return callbacks.Call("PyTorch", fingerprint, step).bind(results, *params, *rest)

        def with_gradients(params: Any, rest: Any) -> tuple[list[Array], list[Array]]:
            if any(array.perturbed for array in rest):
                raise _only_the_loss()
            arrays = custom_vjp_primal_tree_values((params, rest))
            value, *results = call(True, *arrays)
            given = call(False, *arrays)[1 : 1 + len(others)]  # made only if something reads them
            return [value, *given, *results[count:]], results[:count]

        def pull_back(gradients: list[Array], cotangents: list[Array]) -> Any:
            if not all(isinstance(other, SymbolicZero) for other in cotangents[1:]):
                raise _only_the_loss()
            return [g * cotangents[0].astype(g.dtype) for g in gradients], None

        run = jax.custom_vjp(functools.partial(call, False))
        run.defvjp(with_gradients, pull_back, symbolic_zeros=True)
        results = iter(run(weights[:count], [*weights[count:], seed, *data]))
        value, given = trees.unflatten(outputs.type, results)
        return value, given, dict(zip(buffers, results, strict=True))

    @functools.cached_property
    def _fingerprint(self) -> str:
        loss = self._loss
        name = loss if isinstance(loss, torch.nn.Module) else getattr(loss, "__name__", "")
        digest = xxhash.xxh3_128(f"{self._module} {name}".encode())
        constants = self._module.state_dict().items()
        for tensor in (x for name, x in constants if name not in self._weights.stored_as):
            digest.update(from_tensor(tensor).tobytes())
        return digest.hexdigest()

    def _step(
        self, shell: Any, training: bool, gradients: bool, arrays: list[Array], write: Write
    ) -> None:
        if torch.get_num_threads() != (threads := callbacks.share_of(self._cores)):
            torch.set_num_threads(threads)  # which holds for this thread alone
        count = len(self._weights.params) + len(self._weights.buffers)
        seed, *data = arrays[count:]
        batch = trees.unflatten(shell, map(to_tensor, data))
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = Replica(self._module, self._loss, self._weights)
        replica.load(arrays[:count], training)
        with torch.set_grad_enabled(gradients):
            with _seeded(seed) if self._is_random else contextlib.nullcontext():
                loss, outputs = replica.forward(batch, len(data[0]))
            middle = replica.gradients(loss) if gradients else trees.split(plain(outputs))[1]
        write(map(from_tensor, (loss, *middle, *replica.buffers())))
        self._idle.append(replica)

    def _try(self, training: bool, batch: Any) -> Any:
        """Run once, and learn whether the module draws random numbers or changes a constant."""
        replica = Replica(copy.deepcopy(self._module), self._loss, self._weights)
        module = replica.module.train(training)
        held = [*module.named_parameters(), *module.named_buffers()]
        before = {name: x.detach().clone() for name, x in held if name not in self._weights.buffers}
        shell, arrays = trees.split(batch)
        with _seeded(np.zeros(2, np.uint32)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a target size")
            state = torch.get_rng_state()
            batch = trees.unflatten(shell, map(to_tensor, arrays))
            loss, outputs = replica.forward(batch, len(arrays[0]))
            if _crosses_rows(self._loss, outputs, batch[1]):
                raise not_one_for_each_example("these outputs and labels")
            self._is_random |= not torch.equal(state, torch.get_rng_state())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if name in before and not torch.equal(tensor, before[name]):
                raise changes_a_constant(name)
        shell, results = trees.split((loss, plain(outputs)))
        return trees.unflatten(shell, map(from_tensor, results))


def _crosses_rows(loss: Callable[..., Any], outputs: Any, y: Any) -> bool:
    """Whether the loss pairs every output with every label: it then ignores the labels' order."""
    if {getattr(x, "shape", None) for x in (outputs, y)} != {(2,), (2, 1)}:
        return False
    outputs, y = (
        torch.tensor(values).to(x.dtype).view_as(x)
        for values, x in (([0.2, 0.7], outputs), ([0, 1], y))
    )
    return bool(torch.isclose(loss(outputs, y).mean(), loss(outputs, y.flip(0)).mean()))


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
