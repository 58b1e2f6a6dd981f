"""Callbacks from traced code into Python, which let a model that JAX cannot trace take part.

Code with such a call compiles and runs like any other, but only in the process that traced it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive

from covey.backends.jax.compat import apply_primitive, buffer_callback, mlir
from covey.errors import CoveyError
from covey.ir.trees import Array

Write = Callable[[Iterable[Array]], None]

_raised: dict[int, BaseException] = {}  # XLA passes on an exception's text alone
_MARK = "covey call failed: "
_side_by_side = [1]


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """A Python function that traced code calls through XLA.

    `function(arrays, write)` passes its results to `write`, and may neither change nor keep the
    arrays. `fingerprint` identifies what it does, in a program's hash. `code` has the user's
    functions and objects that it runs, by name. `cause` says why they were not traced.
    """

    name: str
    fingerprint: str
    function: Callable[[list[Array], Write], None]
    code: Mapping[str, Any]
    cause: str = ""

    def bind(self, results: Sequence[jax.ShapeDtypeStruct], *arrays: Array) -> list[Array]:
        types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
        return list(_CALL.bind(*arrays, callback=self, results=types))

    def __call__(self, context: Any, targets: list[Any], *buffers: Any) -> None:
        def write(results: Iterable[Array]) -> None:
            for target, result in zip(map(np.asarray, targets), results, strict=True):
                if target.shape != result.shape:
                    raise CoveyError(
                        f"{self.name} gave an array of shape {result.shape} in place of "
                        f"{target.shape}. Shapes may depend on the batch's size, not on its values."
                    )
                target[...] = result

        try:
            self.function(list(map(np.asarray, buffers)), write)
        except BaseException as error:
            _raised[id(error)] = error
            raise RuntimeError(f"{_MARK}{id(error)} {error!r}") from None

    def __repr__(self) -> str:
        return f"{self.name} {self.fingerprint}"


def _in_place(*arrays: Array, callback: Call, results: Sequence[Any]) -> list[Array]:
    return list(buffer_callback(callback, list(results))(*arrays))


def _by_copying(*arrays: Array, callback: Call, results: Sequence[Any]) -> list[Array]:
    """The call from an accelerator. Arrays cross as bytes, or JAX would narrow 64-bit ones."""
    dtypes = [(x.dtype, x.shape) for x in arrays]

    def on_host(*given: Array) -> list[Array]:
        targets = [np.empty(x.shape, x.dtype) for x in results]
        pairs = zip(map(np.asarray, given), dtypes, strict=True)
        callback(None, targets, *(x.view(dtype).reshape(shape) for x, (dtype, shape) in pairs))
        return list(map(_bytes_of, targets))

    sizes = [jax.ShapeDtypeStruct([x.size * x.dtype.itemsize], np.uint8) for x in results]
    found = jax.pure_callback(on_host, sizes, *map(_bytes_of, arrays))
    return [x.view(like.dtype).reshape(like.shape) for x, like in zip(found, results, strict=True)]


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


# One operation for every platform, so that a program's hash does not depend on who traced it.
_CALL = Primitive("python_callback")
_CALL.multiple_results = True
_CALL.def_abstract_eval(lambda *_, callback, results: results)
_CALL.def_impl(functools.partial(apply_primitive, _CALL))
mlir.register_lowering(_CALL, mlir.lower_fun(_in_place), "cpu")
mlir.register_lowering(_CALL, mlir.lower_fun(_by_copying))


def call_of(equation: JaxprEqn) -> Call | None:
    callback = equation.params.get("callback")
    return callback if isinstance(callback, Call) else None


def cause_of(error: Exception) -> Exception:
    """What a call raised, if that is what made XLA raise `error`."""
    found = re.search(_MARK + r"(\d+)", str(error))
    cause = _raised.pop(int(found[1]), error) if found else error
    if not isinstance(cause, Exception):  # such as Ctrl-C
        raise cause
    return cause


@contextmanager
def sharing_cores(parties: int) -> Iterator[None]:
    """Declare how many parties run at once, so that their callbacks can divide the cores.

    The setting is global, because XLA runs callbacks on its own threads.
    """
    _side_by_side[0] = max(parties, 1)
    try:
        yield
    finally:
        _side_by_side[0] = 1


def cores_each(cores: int) -> int:
    return max(1, cores // _side_by_side[0])
