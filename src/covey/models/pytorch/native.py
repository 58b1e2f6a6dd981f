"""A module that runs in PyTorch itself, as a function that JAX can call and differentiate."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import xxhash
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from covey.data.foreign import from_tensor, is_tensor, to_tensor
from covey.errors import mistake
from covey.ir import callbacks, trees
from covey.ir.callbacks import Write
from covey.ir.precision import precision_of
from covey.ir.trees import Array
from covey.models.model import rows_in
from covey.models.pytorch.arguments import plain
from covey.models.pytorch.copies import copied
from covey.models.pytorch.inspection import Inspection
from covey.models.pytorch.replica import Replica, seeded
from covey.models.pytorch.weights import Weights


class Native:
    """A model's `run`. Clients that run at the same time each get a replica of the module."""

    def __init__(
        self, module: Any, loss: Callable[..., Any], weights: Weights, seen: Inspection
    ) -> None:
        self._module, self._loss, self._weights = module, loss, weights
        self._idle: list[Replica] = []
        self._seen = seen
        self._cores = torch.get_num_threads()

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        with precision_of(params, buffers, x, y):  # PyTorch needs its int64 labels as they are
            return self._bind(params, buffers, x, y, key, training)

    def _bind(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        outputs, (shell, data) = self._seen.outputs(x, y, training), trees.split((x, y))
        weights = [*params.values(), *buffers.values()]
        seed = jax.random.key_data(key) if self._seen.is_random else np.zeros(2, np.uint32)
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
        module, loss = self._module, self._loss
        parts = [module, *module.state_dict(keep_vars=True).values()]
        if isinstance(loss, torch.nn.Module):
            settings = [x for x in vars(loss).items() if isinstance(x[1], int | float | str)]
            parts += [loss, settings, *loss.buffers()]
        else:
            parts.append(getattr(loss, "__name__", ""))
        digest = xxhash.xxh3_128()
        for part in parts:
            digest.update(from_tensor(part).tobytes() if is_tensor(part) else str(part).encode())
        return digest.hexdigest()

    def _step(
        self, shell: Any, training: bool, gradients: bool, arrays: list[Array], write: Write
    ) -> None:
        if torch.get_num_threads() != (threads := callbacks.cores_each(self._cores)):
            _use_threads(threads, self._cores)
        count = len(self._weights.params) + len(self._weights.buffers)
        seed, *data = arrays[count:]
        batch = trees.unflatten(shell, map(to_tensor, data))
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = Replica(*copied(self._module, self._loss, share_frozen=True), self._weights)
        replica.load(arrays[:count], training)
        with torch.set_grad_enabled(gradients):
            with seeded(seed) if self._seen.is_random else contextlib.nullcontext():
                loss, outputs = replica.forward(batch, len(data[0]))
            middle = replica.gradients(loss) if gradients else trees.split(plain(outputs))[1]
        write(map(from_tensor, (loss, *middle, *replica.buffers())))
        self._idle.append(replica)


def _use_threads(count: int, usual: int) -> None:
    """Set the count for this thread. PyTorch also makes it that of new threads, which is undone."""
    torch.set_num_threads(count)
    undo = threading.Thread(target=torch.set_num_threads, args=[usual])
    undo.start()
    undo.join()


def _only_the_loss() -> Exception:
    return mistake(
        "a module that runs in PyTorch itself has one derivative: of its loss, by its parameters",
        "For any other, write the module so that covey can convert it.",
    )
