"""Who runs an exchange's chunks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import jax

from covey.errors import whole_number
from covey.ir.precision import full_precision
from covey.runtime.stages import Values
from covey.simulator import devices
from covey.simulator.caching import as_here
from covey.simulator.chunks import Chunk, ChunkResult
from covey.simulator.tasks import ClientWork
from covey.types import Tensor


class Workers(Protocol):
    def run(
        self, task: ClientWork, shared: Values, count: int, chunk: Callable[[int], Chunk]
    ) -> Iterator[ChunkResult]:
        """The results of so many chunks, in order, and as a `Tree` takes them."""


class Threads:
    """Rows are loaded on the caller's thread, a few chunks ahead of those that are running."""

    def __init__(self, count: int | None = None) -> None:
        count = devices.cores() if count is None else whole_number("workers", count)
        self._count = 1 if devices.memory() else count  # one chunk fills an accelerator
        self._pool = ThreadPoolExecutor(self._count, "covey")  # which end when it is collected

    def run(
        self, task: ClientWork, shared: Values, count: int, chunk: Callable[[int], Chunk]
    ) -> Iterator[ChunkResult]:
        chunks = (task.loaded(chunk(number)) for number in range(count))
        if task.is_serial:
            yield from (task.run(shared, each) for each in chunks)
            return
        shared, pending = on_device(shared), deque[Future[ChunkResult]]()
        try:
            for _ in range(count):
                for each in itertools.islice(chunks, 3 * self._count - len(pending)):
                    pending.append(self._pool.submit(as_here(task.run), shared, each))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def on_device(shared: Values) -> Values:
    """So that they are copied there once, and not for each chunk."""
    numbers = {
        var: x
        for var, x in shared.items()
        if isinstance(var.type.member, Tensor) and x.dtype.kind != "U"
    }
    with full_precision():
        return shared | dict(zip(numbers, jax.device_put([*numbers.values()]), strict=True))
