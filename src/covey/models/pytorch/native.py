"""A module in PyTorch itself, as a function that a user's own JAX code can differentiate."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from covey.backends.jax import callbacks
from covey.backends.jax.callbacks import Write
from covey.backends.pytorch.modules import ModuleTensors, Objective
from covey.backends.pytorch.randomness import seeded
from covey.backends.pytorch.replica import Replica, gradients_of
from covey.backends.pytorch.tensors import from_tensor, to_tensor
from covey.backends.pytorch.threads import share_cores
from covey.data.columns import rows_in
from covey.errors import mistake
from covey.ir import trees
from covey.ir.precision import is_wide
from covey.ir.trees import Array
from covey.language.constants import widened
from covey.models.pytorch.inspection import Inspection
from covey.types.analysis import tensors


class Native:
    """Calls a module in PyTorch from traced code. Concurrent clients each get their own replica."""

    def __init__(
        self, objective: Objective, weights: ModuleTensors, fingerprint: Callable[[], str]
    ) -> None:
        self._objective, self._weights, self._fingerprint = objective, weights, fingerprint
        self._idle: list[Replica] = []
        self._cores = torch.get_num_threads()

    def __call__(
        self, params: Any, buffers: Any, batch: Any, key: Array, seen: Inspection, cause: str
    ) -> tuple[Any, Any]:
        """What the objective gives, and the new buffers. `cause` is why it is not converted."""
        wide = is_wide(params, buffers, batch, tensors(seen.outputs.type))
        with widened() if wide else contextlib.nullcontext():
            return self._bind(params, buffers, batch, key, seen, cause)

    def _bind(
        self, params: Any, buffers: Any, batch: Any, key: Array, seen: Inspection, cause: str
    ) -> tuple[Any, Any]:
        outputs, (shell, data) = seen.outputs, trees.split(batch)
        weights = [*params.values(), *buffers.values()]
        seed = jax.random.key_data(key) if seen.is_random else np.zeros(2, np.uint32)
        loss, *others = outputs.shapes(rows_in(batch))
        shapes = [loss, *map(jax.ShapeDtypeStruct.like, weights)]
        count = len(params)

        def call(gradients: bool, params: list[Array], rest: list[Array]) -> list[Array]:
            """The loss, then the gradients or else the outputs, and then the new buffers."""
            step = functools.partial(self._step, shell, seen, gradients)
            results = shapes if gradients else [loss, *others, *shapes[1 + count :]]
            fingerprint = f"{self._fingerprint()} {seen.training}"
            code = {"module": self._objective.module, "loss": self._objective.loss}
            bound = callbacks.Call("PyTorch", fingerprint, step, code, cause)
            return bound.bind(results, *params, *rest)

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
        return trees.unflatten(outputs.type, results), dict(zip(buffers, results, strict=True))

    def _step(
        self, shell: Any, seen: Inspection, gradients: bool, arrays: list[Array], write: Write
    ) -> None:
        share_cores(self._cores)
        count = len(self._weights.params) + len(self._weights.buffers)
        seed, *data = arrays[count:]
        batch = trees.unflatten(shell, map(to_tensor, data))
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = Replica(self._objective, self._weights)
        replica.load(arrays[:count], seen.training)
        with torch.set_grad_enabled(gradients):
            with (
                seeded(seed) if seen.is_random else contextlib.nullcontext(),
                replica.taking_one_row() if len(data[0]) == 1 else contextlib.nullcontext(),
            ):
                found = (replica.objective.loss_alone if gradients else replica.objective)(*batch)
            results = (
                [found, *gradients_of(found, replica.params)]
                if gradients
                else trees.split(found)[1]
            )
        write(map(from_tensor, (*results, *replica.buffers())))
        self._idle += [] if seen.growing else [replica]


def _only_the_loss() -> Exception:
    return mistake(
        "a module that runs in PyTorch itself has one derivative: of its loss, by its parameters",
        "For what needs a derivative beyond that, as newton does,",
        "use a PyTorch module that covey can convert.",
    )
