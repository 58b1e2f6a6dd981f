"""Explaining why JAX could not trace a user's function."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.extend.core import InconclusiveDimensionOperation

from covey.backends.jax.callbacks import cause_of
from covey.errors import CoveyError, mistake, user_line
from covey.language.values import explaining_misuse

PYTHON_BODY = "or declare the function with @cv.python, which runs it as plain Python."
NARROWED = "Explicitly requested dtype"  # how JAX's warning begins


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
    if "Buffer callbacks do not support" in cause:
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
