"""What PyTorch is asked to run: the user's module, and the settings of a loop or of one batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.aten import Graph, Plain
from covey.backends.pytorch.optimizers import Recipe


@dataclass(eq=False)
class UserModule:
    """The user's module and loss, in one mode and for one type of batch.

    `pair` is `(x, y)`, with the position in the batch of each array. Unless it gives its `whole`
    result, it gives only the loss. `cause` says why it is not converted to JAX. If a container in
    it is `growing`, each client needs a new copy.
    """

    objective: Any
    weights: Any
    pair: Any
    training: bool
    whole: bool
    example: list[list[int]]
    fingerprint: str
    cause: str
    growing: str
    export: Callable[["UserModule"], Graph] | None

    @functools.cached_property
    def graph(self) -> Graph | str:
        """Its graph, or else why it has none."""
        if self.growing:
            return f"cannot export `{self.growing}`, which grows with each batch"
        try:
            return self.export(self) if self.export else "was sent to Ray as Python"
        except Unconvertible as error:
            return f"cannot export {error}".partition("\n")[0]

    def __getstate__(self) -> dict[str, Any]:
        """A copy for Ray leaves behind the means to export, which hold the job's rows."""
        return {name: x for name, x in vars(self).items() if name != "graph"} | {"export": None}


class Steps(Plain, frozen=True):
    """How a client steps. With no `optimizer`, the part `step` does so.

    `labels` are positions in the batch. `is_sum` says that the loss is not a mean over rows, and
    `wants_gradient` that the mean of the gradients is among the results.
    """

    optimizer: Recipe | None
    max_grad_norm: float | None
    accumulation_steps: int
    labels: list[int]
    is_sum: bool
    wants_gradient: bool = True


class Wiring(Plain, frozen=True):
    """Where a `BatchBody` finds things among its inputs.

    The part `then` takes the module's `results`, any gradients, the number of rows, and the inputs
    that are `passed`. With `of_row`, the batch is one row, and the loss's gradients are taken.
    """

    weights: list[int]
    batch: list[int]
    key: int
    results: list[int]
    passed: list[int]
    of_row: bool
