"""Errors and warnings, checks of common arguments, and finding the user's line to blame."""

import importlib.util
import inspect
import math
import numbers
import operator
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")),
    "<frozen ",
)


class CoveyError(Exception):
    """The class of every error that covey raises on purpose.

    Where it can, the message gives the line of your code, what went wrong, and how to fix it.

    Examples:
        >>> try:
        ...     cv.data.iid(np.arange(2), clients=3)
        ... except cv.CoveyError as error:
        ...     print(error)
        <...>:2: cannot deal 2 rows to 3 clients
          Use fewer clients.
    """


class CoveyWarning(UserWarning):
    """Warns that a result was computed, but not from exactly what was given.

    For example, a client was left out, or a `float64` argument was rounded to `float32`.

    Examples:
        >>> import warnings
        >>> total = cv.federated("{float32}@CLIENTS")(cv.sum)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     print(total([1.0, 2.0, np.nan]))
        3.0
        >>> caught[0].category.__name__
        'CoveyWarning'
    """


def user_line(error: BaseException | None = None) -> str:
    """The innermost line of user code, as `file:line`, in `error`'s traceback or on the stack."""
    raised = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
    found = _first_of_user(raised) or _first_of_user(traceback.walk_stack(inspect.currentframe()))
    if found is None:
        return ""
    file, line = found
    compiler: Any = getattr(notebook(), "compile", None)  # which names cells from IPython 8.5 on
    cell = hasattr(compiler, "format_code_name") and compiler.format_code_name(file)
    return f"{cell[1] if cell else file.removeprefix(os.getcwd() + os.sep)}:{line}"


def notebook() -> Any:
    """The IPython shell that runs this code, if it is a notebook's kernel."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def mistake(what: str, *advice: str, at: str | None = None) -> CoveyError:
    """Builds an error from the user's line, `what` went wrong, and indented lines of `advice`."""
    at = user_line() if at is None else at
    lines = [f"{at}: {what}" if at else what, *"\n".join(filter(None, advice)).splitlines()]
    return CoveyError("\n  ".join(lines))


def warn(message: str) -> None:
    """Warn at the user's line."""
    found = _first_of_user(traceback.walk_stack(inspect.currentframe()))
    warnings.warn_explicit(message, CoveyWarning, *(found or ("covey", 0)))


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, refused unless it is a whole number of at least `least`."""
    integral = hasattr(value, "__index__") and not isinstance(value, bool)
    if not integral or value < least:
        raise mistake(f"`{name}` must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def number_in(name: str, value: Any, least: float, below: float = math.inf) -> float:
    """`value` as a float, refused unless it is at least `least` and less than `below`."""
    if not isinstance(value, numbers.Real) or not least <= float(value) < below:
        limit = f" and below {below}" * (below < math.inf)
        raise mistake(f"`{name}` must be a number of at least {least}{limit}, not {value!r}")
    return float(value)


def share_of(name: str, value: Any) -> float:
    """`value` as a float, refused unless it is above 0 and at most 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise mistake(f"`{name}` must be a share above 0 and at most 1, not {value!r}")
    return float(value)


def first_of(names: Sequence[str], most: int = 10) -> str:
    """Joins names for a message, with "..." in place of any after the first `most`."""
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def require_extra(name: str, user: str) -> None:
    """Raises unless the optional package `name` is installed. `user` is the feature needing it."""
    if not importlib.util.find_spec(name):
        raise mistake(f"{user} needs the `{name}` extra", f"Install it with: pip install {name}")


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def is_users_file(path: str) -> bool:
    """Whether the file belongs to the user, and not to covey or an installed library."""
    return not path.startswith(_LIBRARIES)


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int] | None:
    for frame, line in frames:
        if is_users(frame):
            return frame.f_code.co_filename, line
    return None
