"""Turning a user's function into a body, by tracing it or from the types that it declares.

A body is the local code of an equation. Errors raised during tracing are explained here too.
"""

import functools
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from covey import types
from covey.backends.jax.body import JaxBody, operations_in
from covey.backends.jax.callbacks import cause_of
from covey.backends.jax.compat import counting_unknown_sizes, refusing_equal_sizes
from covey.backends.python import PythonBody
from covey.errors import CoveyError, mistake, user_line
from covey.ir import trees
from covey.ir.bodies import DeclaredBody
from covey.ir.precision import as_local_code, is_wide
from covey.ir.trees import Array
from covey.language.constants import Constants
from covey.language.values import Value, explaining_misuse, inside
from covey.types import Struct, Tensor, Type, contains_only, parse
from covey.types.analysis import leaves, tensors, with_leaves
from covey.types.kinds import subject

PYTHON_BODY = "or declare the function with @cv.python, which runs it as plain Python."
NARROWED = "Explicitly requested dtype"  # how JAX's warning begins
Shapes = list[jax.ShapeDtypeStruct]


@contextmanager
def explaining_failure(what: str) -> Iterator[None]:
    """Give any error in the user's function its line, its cause and a way out."""
    try:
        with explaining_misuse():
            yield
    except CoveyError:
        raise
    except Exception as error:
        if NARROWED in str(error):  # which makes the caller trace again, in 64-bit mode
            raise
        cause = cause_of(error)
        raise mistake(what, *_explain(cause), at=user_line(cause)) from cause


def _explain(error: Exception) -> list[str]:
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return [
            "It branches on an array, whose value is not known while it is traced.",
            f"Use jnp.where or jax.lax.cond, {PYTHON_BODY}",
        ]
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return [
            "It indexes with a mask, so the size of the result would depend on the data.",
            f"Use jnp.where(mask, x, 0) or x.mean(where=mask), {PYTHON_BODY}",
        ]
    if isinstance(error, jax.errors.JAXTypeError):
        return [
            "It gives an array to NumPy or to Python, but only JAX can see inside a traced one.",
            f"Use jax.numpy in place of numpy, math and float(), {PYTHON_BODY}",
        ]
    if isinstance(error, InconclusiveDimensionOperation) or "_DimExpr" in str(error):
        return [
            cause,
            "A size written `?`, such as that of a batch, is not known while tracing.",
            "Write x.shape[0] for len(x), and compare it as jnp.asarray(x.shape[0]) == 1,",
            PYTHON_BODY,
        ]
    if "Differentiation rule for 'python_callback'" in cause:
        return [
            "Like newton, it needs a derivative that a model running in Python does not give.",
            "Use a model in JAX, or a PyTorch module that covey can convert.",
        ]
    if re.search("unsupported operand.*'(dict|tuple|list)'", cause):
        return [cause, "In local code, arithmetic on nested arrays needs jax.tree.map."]
    if isinstance(error, OverflowError):
        return [
            "It uses a Python integer that does not fit in 32 bits.",
            'Convert the array with .astype("int64") first, or write the number as a float.',
        ]
    return [cause, "Local code runs on arrays of these types. Check its shapes and its arguments."]


def trace_body(
    function: Callable[..., Any],
    parameters: Sequence[Type],
    name: str,
    *,
    like: Type | None = None,
    batch: int | None = None,
    wide: bool = False,
    constants: Constants | None = None,
) -> tuple[JaxBody, Type]:
    """Traces `function`, and returns its body and the type of its result.

    With `like`, the result's fields are put in that type's order. `batch` is the position of a
    parameter whose leading unknown sizes are all equal. `wide` forces 64-bit mode, and `constants`
    are those of the user's code inside `function`.
    """
    everything = Struct.of(parameters)
    _check_parameters(everything, name)
    result_type: Type = Struct()
    given = ", ".join(map(str, parameters)) or "no arguments"
    what = f"`{name}` failed on {textwrap.shorten(given, 300, placeholder='its arguments')}"

    def call(*arrays: Array) -> Any:
        with (
            inside("local code"),
            explaining_failure(what),
            refusing_equal_sizes(),
            counting_unknown_sizes(),
        ):
            return function(*trees.unflatten(everything, arrays))

    def flat(*arrays: Array) -> list[Array]:
        nonlocal result_type
        result = call(*arrays)
        result_type, results = _describe_result(result, like, name)
        return results

    constants = constants or Constants()

    def traced(shapes: Shapes) -> JaxBody:
        body = _trace(flat, shapes, wide or constants.are_wide, name)
        is_narrowed = not body.wide and constants.made_wide_by(call, shapes)
        return _trace(flat, shapes, True, name) if is_narrowed else body

    wide = wide or is_wide(tensors(everything))
    *earlier, last = _candidate_shapes(parameters, batch)
    with constants.refusing_draws(name):
        for shapes in earlier:
            try:
                return traced(shapes), result_type
            except CoveyError:  # perhaps it needs some of the unknown sizes to be equal
                continue
        return traced(last), result_type


def name_of(function: Any) -> str:
    if not callable(function) or isinstance(function, Value):
        raise mistake(
            f"expected a function, but got {function!r:.80}",
            "The function comes first, as in cv.map(function, value).",
        )
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _trace(flat: Callable[..., list[Array]], shapes: Shapes, wide: bool, name: str) -> JaxBody:
    """Trace in JAX's usual 32-bit mode unless that would narrow something."""
    try:
        with as_local_code(wide), warnings.catch_warnings():
            warnings.filterwarnings("error", NARROWED)
            jaxpr = jax.make_jaxpr(flat)(*shapes)
    except UserWarning:
        if wide:
            raise
        return _trace(flat, shapes, True, name)
    body = JaxBody(name, jaxpr, wide, flat)
    callbacks = sum("callback" in e.primitive.name for e in operations_in(jaxpr.jaxpr))
    if jaxpr.effects or callbacks > len(body.calls):
        raise mistake(
            f"`{name}` calls back into Python, as jax.debug.print does, so it cannot be exported",
            f"Use a plain print and run with eager=True, {PYTHON_BODY}",
        )
    return body


def _check_parameters(parameters: Struct, name: str) -> None:
    for number, parameter in enumerate(parameters.parts, 1):
        for path, leaf in leaves(parameter):
            if isinstance(leaf, types.Sequence):
                advice = f"Go through a sequence with cv.reduce or cv.sequence_map, {PYTHON_BODY}"
            elif isinstance(leaf, Tensor) and (leaf.dtype == "str" or leaf.shape is None):
                advice = f"JAX needs numbers, and a known rank. Change the type, {PYTHON_BODY}"
            else:
                continue
            what = f"`{name}` cannot take {parameter} as argument {number}"
            raise mistake(what, f"{subject(path)} is {leaf}.", advice)


def _candidate_shapes(parameters: Sequence[Type], batch: int | None) -> list[Shapes]:
    """Symbolic shapes to try: unknown sizes all distinct, equal within an argument, all equal."""
    candidates: dict[tuple[Any, ...], Shapes] = {}
    scope = jax.export.SymbolicScope()
    for tied in range(3):
        symbols: dict[tuple[int, ...], Any] = {}
        shapes = []
        for position, parameter in enumerate(parameters):
            for leaf, tensor in enumerate(tensors(parameter)):
                sizes: list[Any] = list(tensor.shape or ())
                for axis in (axis for axis, size in enumerate(sizes) if size is None):
                    shared = max(tied, position == batch and axis == 0)
                    identity = (axis, position, leaf)[: 3 - shared]
                    (symbol,) = jax.export.symbolic_shape(f"n{len(symbols)}", scope=scope)
                    sizes[axis] = symbols.setdefault(identity, symbol)
                shapes.append(jax.ShapeDtypeStruct(tuple(sizes), tensor.numpy))
        candidates[tuple(str(shape.shape) for shape in shapes)] = shapes
        if not symbols:
            break
    return list(candidates.values())


def _describe_result(result: Any, like: Type | None, name: str) -> tuple[Type, list[Array]]:
    try:
        if like is None:
            shell, parts = trees.split(result)
            paths = [path for path, _ in leaves(shell)]
        else:
            found = list(trees.flatten(result, like))
            shell, parts, paths = like, [part for part, _, _ in found], [p for _, _, p in found]
        arrays = list(map(_as_array, parts, paths))
    except CoveyError as error:
        raise mistake(f"`{name}` cannot return this", str(error)) from None
    return with_leaves(shell, map(trees.tensor_type, arrays)), arrays


def _as_array(part: Any, path: str) -> Array:
    if isinstance(part, Value):
        raise CoveyError(f"{subject(path)} is federated. Pass it in as an argument instead.")
    if jax.export.is_symbolic_dim(part):
        return jnp.asarray(part).astype(np.int32)
    type = trees.tensor_type(part, path)
    if type.dtype == "str":
        raise CoveyError(f"{subject(path)} is text. Return numbers, {PYTHON_BODY}")
    return jnp.asarray(part, type.numpy)


class DeclaredFunction:
    """Local code with declared types. Called directly, it is just `function`."""

    def __init__(self, function: Callable[..., Any], body: DeclaredBody) -> None:
        functools.update_wrapper(self, function)
        self._function, self.body = function, body

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def python(
    *parameters: str | Type, returns: str | Type
) -> Callable[[Callable[..., Any]], DeclaredFunction]:
    """Declares a function that runs as plain Python, without being traced.

    Use it as a decorator, on a function for `cv.map`, `cv.eval`, `cv.reduce` or `cv.sequence_map`.
    The function may use text and any library. It gets NumPy copies of its arguments, with a
    sequence as a list, and the simulator calls it for one client at a time. Only its name travels
    with a program, so a real site must install and allow it.

    A client at which it raises, or returns the wrong type, is left out. If it raises at every
    client, that is an error, though in a job only when the cohort has three clients or all of them.
    At the server, its exception is raised unchanged.

    Args:
        *parameters: The type of each argument, with no placement: tensors, structs or sequences.
        returns: The type of the result: a tensor or a struct.

    Examples:
        >>> @cv.python("str", returns="int32")
        ... def count_words(text):
        ...     return len(str(text).split())
        >>> @cv.federated("{str}@CLIENTS")
        ... def total_words(texts):
        ...     return cv.sum(cv.map(count_words, texts))
        >>> print(total_words(["to be or", "not to be"]))
        6
    """
    takes, gives = [as_type(parameter) for parameter in parameters], as_type(returns)
    if not contains_only(Struct.of(takes), Struct, Tensor, types.Sequence) or not contains_only(
        gives, Struct, Tensor
    ):
        raise mistake(
            "a Python body takes tensors, structs and sequences, and returns tensors and structs",
            'It runs at one party, so write "float32" where a program has "{float32}@CLIENTS".',
        )
    return lambda function: DeclaredFunction(
        function, PythonBody(name_of(function), Struct.of(takes), gives, function)
    )


def as_type(type: str | Type) -> Type:
    return type if isinstance(type, Type) else parse(type)
