"""Checks on the values that traced code closes over, which become constants of its program.

In 32-bit mode JAX silently narrows a 64-bit constant, so code with one is traced in 64-bit mode.
Tracing would also freeze a draw from NumPy's or Python's generators, so such a draw is refused.
"""

import contextlib
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from covey.errors import is_users_file, mistake
from covey.ir.precision import needs_64_bits
from covey.language import closures
from covey.language.values import is_tracing


class Constants:
    """The constants that the user's `functions` can reach. `are_wide` says if any needs 64 bits."""

    def __init__(self, *functions: Any) -> None:
        found = closures.reachable({"its argument": functions})
        wide = [(path, x) for path, x in found if _is_in_numpy(x) and needs_64_bits(x)]
        for path, array in wide:
            _forget_narrowed_copy(path, array)
        self.are_wide = bool(wide)
        self._generators = [x for _, x in found if isinstance(x, closures.GENERATORS)]
        self._may_make_wide = any(_makes_arrays(x) or _holds_wide_floats(x) for _, x in found)

    def made_wide_by(self, function: Callable[..., Any], arguments: Sequence[Any]) -> bool:
        """Whether `function`, which calls the user's functions, creates a 64-bit constant.

        Call this only after tracing it in 32-bit mode, or JAX would reuse this trace's arrays
        there.
        """

        def attempt(*arguments: Any) -> Any:
            with contextlib.suppress(Exception):  # what came before a failure still shows
                return list(filter(closures.is_array, jax.tree.leaves(function(*arguments))))

        if not self._may_make_wide:
            return False
        with jax.enable_x64(True):
            made = _constants_in(jax.make_jaxpr(attempt)(*arguments))
        return any(needs_64_bits(x) and not _is_limit(x) for x in made)

    @contextlib.contextmanager
    def refusing_draws(self, name: str) -> Iterator[None]:
        def states() -> list[Any]:
            _, bits, *rest = np.random.get_state()
            own = map(closures.fingerprint, self._generators)
            return [random.getstate(), np.asarray(bits).tobytes(), rest, *own]

        before = states()
        yield
        if states() != before:
            raise mistake(
                f"`{name}` draws from NumPy's or Python's random numbers while it is traced",
                "Every client would get that one draw, in every round. Use jax.random with a key,",
                "as from cv.key. For a fixed draw, make it outside the function.",
            )


def widened() -> contextlib.AbstractContextManager[Any]:
    """A context that enables 64-bit mode. A 32-bit trace in progress is restarted in that mode."""
    if is_tracing():
        jnp.zeros((), np.int64)  # whose warning in 32-bit mode is what `trace_body` waits for
    return jax.enable_x64(True)  # type: ignore[no-any-return]


def _is_in_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "to_numpy")


def _makes_arrays(value: Any) -> bool:
    """Whether it is NumPy, pandas or PyTorch, or one of their functions."""
    is_code = isinstance(value, ModuleType) or callable(value)
    home = getattr(value, "__module__", None) or getattr(value, "__name__", "") if is_code else ""
    return str(home).partition(".")[0] in ("numpy", "pandas", "torch")


def _holds_wide_floats(value: Any) -> bool:
    """Whether this tensor, or the Python floats in this value or code, may need 64 bits."""
    if closures.is_array(value):
        return str(getattr(value, "dtype", "")) in ("torch.float64", "torch.int64")
    if isinstance(value, CodeType):
        return any(map(_holds_wide_floats, closures.constants_in(value)))
    items = value if isinstance(value, list | tuple) else [value]
    return bool(floats := [x for x in items if isinstance(x, float)]) and needs_64_bits(floats)


def _forget_narrowed_copy(path: str, array: Any) -> None:
    """Drops JAX's cached 32-bit copy of `array`, which it would reuse even in 64-bit mode."""

    def is_narrowed() -> bool:
        with jax.enable_x64(True):
            return bool(jax.make_jaxpr(lambda: array)().out_avals[0].dtype != array.dtype)

    if type(array) is np.ndarray and is_narrowed():
        jax.clear_caches()
        gc.collect()
        if is_narrowed():
            raise mistake(
                f"`{path}` needs 64 bits, but JAX has a copy of it in 32 that it would use",
                "Give this code an array of its own, with .copy().",
            )


def _constants_in(closed: ClosedJaxpr) -> Iterator[Any]:
    """A jaxpr's constants, except weakly typed numbers and those in library functions."""
    yield from (np.asarray(x) for x in closed.consts if isinstance(x, np.ndarray))
    atoms = (atom for equation in closed.jaxpr.eqns for atom in equation.invars)
    for atom in (*atoms, *closed.jaxpr.outvars):
        if isinstance(atom, Literal) and not getattr(atom.aval, "weak_type", True):
            yield np.asarray(atom.val)
    for equation in closed.jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            source = isinstance(inner, ClosedJaxpr) and inner.jaxpr.debug_info.func_filename
            if source and is_users_file(source):
                yield from _constants_in(inner)


def _is_limit(array: Any) -> bool:
    """Whether `array` is a limit of its dtype, such as `finfo.max`, and so needs no widening."""
    limits = np.iinfo(array.dtype) if array.dtype.kind in "iu" else np.finfo(array.dtype)
    return array.size == 1 and array.item() in (limits.min, limits.max, getattr(limits, "tiny", 0))
