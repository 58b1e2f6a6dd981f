"""Local code: functions from a flat list of tensors to another, which know no placement."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from covey import types
from covey.errors import mistake
from covey.ir import cpu_forms, trees
from covey.ir.callbacks import Call, call_of
from covey.ir.conversion import to_array
from covey.ir.precision import full_precision
from covey.ir.trees import Array
from covey.types import Struct, Tensor, Type
from covey.types.analysis import leaves, tensors

PLATFORMS = ("cpu", "cuda")


@dataclass(frozen=True, eq=False)
class TracedBody:
    """A function traced by JAX. Unless it `calls` Python, it is portable, and runs as an export.

    `function` is the Python that was traced, and `wide` says that it was traced in 64-bit mode.
    A body that was loaded keeps the bytes that it was `stored` as, and only calls that export.
    """

    name: str
    jaxpr: ClosedJaxpr
    wide: bool
    function: Callable[..., Sequence[Array]]
    stored: bytes | None = None

    @functools.cached_property
    def takes(self) -> tuple[Tensor, ...]:
        return tuple(map(trees.tensor_type, self.jaxpr.in_avals))

    @functools.cached_property
    def gives(self) -> tuple[Tensor, ...]:
        return tuple(map(trees.tensor_type, self.jaxpr.out_avals))

    @functools.cached_property
    def calls(self) -> tuple[Call, ...]:
        return tuple(filter(None, map(call_of, operations_in(self.jaxpr.jaxpr))))

    @property
    def holds_array(self) -> bool:
        """Whether its code has an array as a constant. That of a loaded body cannot be seen."""
        return self.stored is not None or any(map(np.ndim, _constants_in(self.jaxpr)))

    @functools.cached_property
    def exported(self) -> jax.export.Exported:
        def body(*arrays: Array) -> list[Array]:
            return cpu_forms.evaluate(self.jaxpr.jaxpr, self.jaxpr.consts, arrays)

        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.jaxpr.in_avals]
        with jax.enable_x64(self.wide):
            return jax.export.export(jax.jit(body), platforms=PLATFORMS)(*shapes)

    def stage(self, *arrays: Array) -> Sequence[Array]:
        """Call the body from inside a function that JAX is tracing in full precision."""
        if self.calls:
            return self.eagerly(*arrays)
        for array, type in zip(arrays, self.takes, strict=True):
            if any(
                a == 0 and b is None for a, b in zip(array.shape, type.shape or (), strict=True)
            ):
                return self.eagerly(*arrays)  # an export's unknown sizes cannot be zero
        exported = self.exported
        try:
            return exported.call(*arrays)  # type: ignore[no-any-return]
        except ValueError as error:
            given = ", ".join(str(trees.tensor_type(array)) for array in arrays)
            raise mistake(
                f"`{self.name}` cannot take {given}",
                "It combines these arrays in a way that needs their unknown sizes to be equal.",
                at="",
            ) from error

    @functools.cached_property
    def _compiled(self) -> Callable[..., Sequence[Array]]:
        return jax.jit(self.stage)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        with full_precision():
            return self._compiled(*arrays)

    def eagerly(self, *arrays: Array) -> Sequence[Array]:
        """Run the Python function itself."""
        with jax.enable_x64(self.wide):
            results = self.function(*map(jnp.asarray, arrays))
            return [jnp.asarray(r, t.numpy) for r, t in zip(results, self.gives, strict=True)]

    def needs(self, outputs: Sequence[bool]) -> list[bool]:
        """Which inputs the chosen outputs depend on. One of unknown size may lend its size."""
        _, used = dce_jaxpr(self.jaxpr.jaxpr, list(outputs))
        return [use or t.fixed_shape is None for use, t in zip(used, self.takes, strict=True)]

    def pruned(self, inputs: Sequence[bool], outputs: Sequence[bool]) -> "TracedBody":
        """This body with only the chosen inputs and outputs."""
        if all(inputs) and all(outputs):
            return self
        jaxpr, _ = dce_jaxpr(self.jaxpr.jaxpr, list(outputs), instantiate=list(inputs))

        def function(*arrays: Array) -> list[Array]:
            given = iter(arrays)
            padded = [
                next(given) if kept else jnp.zeros(aval.shape, aval.dtype)
                for kept, aval in zip(inputs, self.jaxpr.in_avals, strict=True)
            ]
            return list(compress(self.function(*padded), outputs))

        return TracedBody(self.name, ClosedJaxpr(jaxpr, self.jaxpr.consts), self.wide, function)

    def passes_through(self) -> dict[int, int]:
        """For each output that is simply an input, the position of that input."""
        inputs = {id(var): i for i, var in enumerate(self.jaxpr.jaxpr.invars)}
        outputs = enumerate(map(id, self.jaxpr.jaxpr.outvars))
        return {position: inputs[var] for position, var in outputs if var in inputs}

    def count_operations(self) -> int:
        """A loaded body is counted in StableHLO, which has more for the same work."""
        return sum(
            e.params["exported"].mlir_module().count(" = stablehlo.")
            if "exported" in e.params
            else 1
            for e in operations_in(self.jaxpr.jaxpr)
        )


def operations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The array operations in `jaxpr`, those inside calls and loops included."""
    pending = [jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            inner = list(jaxprs_in_params(equation.params))
            pending += inner
            if not inner:
                yield equation


def _constants_in(code: ClosedJaxpr | Jaxpr) -> Iterator[Array]:
    jaxpr = code.jaxpr if isinstance(code, ClosedJaxpr) else code
    yield from getattr(code, "consts", ())
    atoms = (atom for equation in jaxpr.eqns for atom in equation.invars)
    yield from (atom.val for atom in (*atoms, *jaxpr.outvars) if isinstance(atom, Literal))
    for inner in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if isinstance(inner, ClosedJaxpr | Jaxpr):
            yield from _constants_in(inner)


@dataclass(frozen=True, eq=False)
class PythonBody:
    """Any Python function, with declared types. It gets copies, and its result is checked."""

    name: str
    parameters: Struct
    result: Type
    function: Callable[..., Any]

    @property
    def takes(self) -> tuple[Type, ...]:
        return tuple(leaf for _, leaf in leaves(self.parameters))

    @property
    def gives(self) -> tuple[Tensor, ...]:
        return tuple(tensors(self.result))

    def __call__(self, *values: Any) -> Sequence[Array]:
        copies = [_copy(value, type) for value, type in zip(values, self.takes, strict=True)]
        with jax.enable_x64(jax.enable_x64.get_global()):  # as the user has it
            result = self.function(*trees.unflatten(self.parameters, copies))
        parts = zip(trees.flatten(result, self.result, "result"), self.gives, strict=True)
        return [np.array(to_array(part, type, path)) for (part, _, path), type in parts]

    eagerly = __call__

    def needs(self, outputs: Sequence[bool]) -> list[bool]:
        return [True] * len(self.takes)


def _copy(value: Any, type: Type) -> Any:
    if isinstance(type, types.Sequence):
        return [trees.unflatten(type.element, _copies(element)) for element in value]
    return _copies([value])[0]


def _copies(arrays: Iterable[Array]) -> list[Any]:
    return [np.array(array)[()] for array in arrays]


Body = TracedBody | PythonBody


def is_portable(body: Body) -> bool:
    """Whether it runs with no Python, and so at a party that has installed nothing."""
    return isinstance(body, TracedBody) and not body.calls
