"""Giving whatever goes wrong in a step the one cause that the coordinator may learn."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from covey.errors import CoveyError
from covey.federation.outcomes import Cause, Failure


@contextmanager
def failing_as(cause: Cause) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except MemoryError:
        raise Failure(Cause.MEMORY_LIMIT, traceback.format_exc()) from None
    except CoveyError as error:
        raise Failure(cause, str(error)) from None
    except (Exception, SystemExit):
        raise Failure(cause, traceback.format_exc()) from None
