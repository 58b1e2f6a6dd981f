"""Local code that PyTorch runs: a client's whole training loop, or a module on one batch.

Where the job was written, a body runs the user's own module. Everywhere else it runs the module's
graph, which is exported only once something asks whether the body is portable.
"""

import abc
import functools
import hashlib
import importlib.util
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec

from covey import types
from covey.backends.jax.body import Export, JaxBody
from covey.backends.python import PythonBody
from covey.backends.pytorch import aten
from covey.backends.pytorch.aten import Graph
from covey.backends.pytorch.optimizers import STANDARD
from covey.backends.pytorch.requests import Steps, UserModule, Wiring
from covey.errors import CoveyError
from covey.ir.bodies import Body, DeclaredBody, OtherVersion, Saved
from covey.ir.trees import Array
from covey.types import Struct, Tensor, Type, parse
from covey.types.analysis import leaves, tensors

if TYPE_CHECKING:
    from covey.backends.pytorch.networks import Network

NAME = "PyTorch"  # under which a site's owner allows a module that cannot be exported


class _Saved(Saved, frozen=True):
    parameters: str
    result: str
    graph: Graph
    parts: dict[str, Export]


@dataclass(frozen=True, eq=False)
class TorchBody(DeclaredBody):
    """What both kinds of body share. `parts` are the pieces of JAX code that it calls, by name.

    If there is a reason to send it `by_name`, it travels so although its module could be exported.
    """

    is_pure = True
    module: UserModule | Graph
    parts: Mapping[str, JaxBody]
    settings: Any
    by_name: str = field(default="", kw_only=True)

    @functools.cached_property
    def network(self) -> "Network":
        from covey.backends.pytorch.networks import network_of

        return network_of(self.module, *self.inputs())

    @abc.abstractmethod
    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """The types of the module's weights, and of its batch."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "network"}

    @property
    def _graph(self) -> Graph | str:
        return self.module if isinstance(self.module, Graph) else self.by_name or self.module.graph

    @property
    def is_portable(self) -> bool:
        return isinstance(self._graph, Graph)

    @property
    def why_not_portable(self) -> str:
        return "" if isinstance(self._graph, Graph) else self._graph

    def exported(self) -> Self:
        """This body with its graph in place of the user's module, which must have one."""
        assert isinstance(self._graph, Graph)
        return replace(self, module=self._graph)

    def saved(self) -> Saved:
        if not isinstance(self._graph, Graph):
            return self.sendable().saved()
        parts = {name: part.saved() for name, part in self.parts.items()}
        saved_as: Any = self.saved_as
        fields = str(self.parameters), str(self.result), self._graph, parts, self.settings
        return saved_as(*fields)  # type: ignore[no-any-return]

    def identity(self) -> Any:
        if isinstance(self.module, Graph):
            return self.saved()
        code = [part.saved() for part in self.parts.values()]
        return str(self.parameters), str(self.result), self.module.fingerprint, code, self.settings

    def sendable(self) -> Body:
        if self.is_portable:
            return self
        digest = hashlib.sha256(msgspec.msgpack.encode(self.identity())).hexdigest()[:16]
        return PythonBody(NAME, self.parameters, self.result, self, digest)

    @classmethod
    def load(cls, saved: Any, name: str, jax_version: str) -> Self:
        aten.check(graph := saved.graph)
        parts = {n: JaxBody.load(part, name, jax_version) for n, part in saved.parts.items()}
        if not isinstance(parameters := parse(saved.parameters), Struct):
            raise CoveyError(f"{parameters} stands where a struct type is expected.")
        body = cls(name, parameters, parse(saved.result), graph, parts, saved.settings)
        try:
            weights, batch = body.inputs()
            pairs = zip(batch, graph.example, strict=True)
            fits = all(type.accepts(Tensor(type.dtype, tuple(shape))) for type, shape in pairs)
            fits &= len(weights) == graph.params + graph.buffers and body.is_well_typed(graph)
        except (IndexError, KeyError, ValueError, AttributeError):
            fits = False
        if not fits or any(type.fixed_shape is None for type in weights):
            raise CoveyError(f"The graph of `{name}` does not fit its types.")
        return body

    @abc.abstractmethod
    def is_well_typed(self, graph: Graph) -> bool:
        """Whether its settings and parts fit its types and the graph."""

    def forbidden(self) -> set[str]:
        own = aten.forbidden_in(self._graph) if isinstance(self._graph, Graph) else set()
        return own.union(*(part.forbidden() for part in self.parts.values()))

    def check_runnable(self) -> None:
        if not importlib.util.find_spec("torch"):
            raise OtherVersion("The job needs PyTorch. Install it with: pip install torch")
        from covey.backends.pytorch.interpreter import check_on_shapes

        if isinstance(self.module, Graph):
            check_on_shapes(self.module, *self.inputs())

    @property
    def python_code(self) -> Mapping[str, Any]:
        if isinstance(self.module, Graph):
            return {}
        return {"module": self.module.objective.module, "loss": self.module.objective.loss}

    @property
    def may_hold_array(self) -> bool:
        return any(part.may_hold_array for part in self.parts.values())

    def in_words(self, how: str = "") -> str:
        cause = "" if isinstance(self.module, Graph) else self.module.cause
        words = f"{self.name}{how}, in PyTorch itself" + f" (covey {cause})" * bool(cause)
        if self.is_portable:
            return f"{words}, which travels as a graph of ATen operators"
        return f"{words}, which is not portable (covey {self.why_not_portable})"

    def size(self) -> tuple[int, int]:
        if not isinstance(graph := self._graph, Graph):
            return 0, 0
        stored = (len(x.data) // Tensor(x.dtype).numpy.itemsize for x in graph.constants)
        return len(graph.nodes), sum(stored)


class _SavedTraining(_Saved, tag="pytorch training", frozen=True):
    settings: Steps


COUNTS = "steps", "rows", "scored"


@dataclass(frozen=True, eq=False)
class TrainingBody(TorchBody):
    """A client's whole loop.

    It takes the `params`, the `buffers`, the `batches`, a `key`, the optimizer's first `state` and
    its `schedule`, and a `context`. It gives what `result_of` describes. Its parts may be
    `correct(gradient, params, context)`, which gives the gradient to use, and
    `step(params, state, gradient, loss, schedule)`, which gives the new parameters and state.
    `kind` is the optimizer's class, unless that is a standard one.
    """

    saved_as = _SavedTraining
    is_prunable = True
    settings: Steps
    kind: Any = None

    @staticmethod
    def result_of(params: Type, buffers: Type, wants_gradient: bool = True) -> Struct:
        metrics = Struct((("loss", Tensor("float32")),))
        counts = ((name, Tensor("int32")) for name in COUNTS)
        fields = ("params", params), ("buffers", buffers), *counts, ("metrics", metrics)
        return Struct((*fields, *[("gradient", params)] * wants_gradient))

    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        params, buffers, batches = self.parameters.parts[:3]
        return [*tensors(params), *tensors(buffers)], list(tensors(batches))

    def is_well_typed(self, graph: Graph) -> bool:
        params, buffers, batches, key, _, _, _ = self.parameters.parts
        settings, recipe = self.settings, self.settings.optimizer
        result = self.result_of(params, buffers, settings.wants_gradient)
        stepped = [at for group in recipe.groups for at in group.params] if recipe else []
        return (
            isinstance(batches, types.Sequence)
            and list(tensors(key)) == [Tensor("uint32", (2,))]
            and len(tensors(params)) == graph.params
            and list(self.gives) == list(tensors(result))
            and self.parts.keys() - {"correct"} == (set() if recipe else {"step"})
            and all(0 <= at < graph.params for at in stepped)
            and all(0 <= at < len(graph.example) for at in settings.labels)
            and settings.accumulation_steps > 0
        )

    def __call__(self, *values: Any) -> Sequence[Array]:
        from covey.backends.pytorch.loop import Loop, train

        rest = iter(values)
        groups = (list(itertools.islice(rest, count)) for count in self._counts)
        return train(self.network, Loop(self.settings, self.parts, self.kind), *groups)

    @functools.cached_property
    def _counts(self) -> list[int]:
        return [len(leaves(part)) for part in self.parameters.parts]

    def forbidden(self) -> set[str]:
        recipe = self.settings.optimizer
        is_unknown = recipe and recipe.kind not in STANDARD and isinstance(self.module, Graph)
        return super().forbidden() | ({recipe.kind[:80]} if recipe and is_unknown else set())

    def gives_with(self, outputs: Sequence[bool]) -> list[bool]:
        """Everything is given, but for the mean gradient where nothing reads it."""
        count = len(tensors(self.parameters.parts[0])) * self.settings.wants_gradient
        others = len(outputs) - count
        return [True] * others + [any(outputs[others:])] * count

    def pruned(self, inputs: Sequence[bool], outputs: Sequence[bool]) -> "TrainingBody":
        if all(outputs):
            return self
        params, buffers = self.parameters.parts[:2]
        settings = msgspec.structs.replace(self.settings, wants_gradient=False)
        return replace(self, result=self.result_of(params, buffers, False), settings=settings)


class _SavedBatch(_Saved, tag="pytorch batch", frozen=True):
    settings: Wiring


@dataclass(frozen=True, eq=False)
class BatchBody(TorchBody):
    """The module on one batch, and then JAX code on its results, such as to score them."""

    saved_as = _SavedBatch
    settings: Wiring

    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        wiring, given = self.settings, tensors(self.parameters)
        batch: Iterable[Tensor] = (given[at] for at in wiring.batch)
        if wiring.of_row:
            batch = (Tensor(row.dtype, (None, *(row.shape or ()))) for row in batch)
        return [given[at] for at in wiring.weights], list(batch)

    def is_well_typed(self, graph: Graph) -> bool:
        wiring, then = self.settings, self.parts["then"]
        count = len(wiring.results) + graph.params * wiring.of_row + 1 + len(wiring.passed)
        return (
            all(isinstance(type, Tensor) for type in self.takes)
            and self.takes[wiring.key] == Tensor("uint32", (2,))
            and all(0 <= at < len(graph.outputs) for at in wiring.results)
            and all(0 <= at < len(self.takes) for at in wiring.passed)
            and (len(then.takes), then.gives) == (count, self.gives)
        )

    def __call__(self, *values: Any) -> Sequence[Array]:
        from covey.backends.pytorch.loop import on_batch

        return on_batch(self.network, self.settings, self.parts["then"], values)
