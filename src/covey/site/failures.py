"""Giving whatever goes wrong in a step the one cause that the coordinator may learn."""

import errno
import sqlite3
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from covey.errors import CoveyError
from covey.federation.outcomes import Cause, Failure

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def failing_as(cause: Cause) -> Iterator[None]:
    """A full disk and a lack of memory have their own causes, whichever step meets them."""
    try:
        yield
    except Failure:
        raise
    except MemoryError:
        raise Failure(Cause.MEMORY_LIMIT, traceback.format_exc()) from None
    except CoveyError as error:
        origin = error.__cause__
        is_disk = isinstance(origin, sqlite3.Error) or getattr(origin, "errno", 0) in _CANNOT_WRITE
        raise Failure(Cause.STORAGE if is_disk else cause, str(error)) from None
    except (Exception, SystemExit):
        raise Failure(cause, traceback.format_exc()) from None
