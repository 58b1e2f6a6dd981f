"""Clients whose data is read only as they train."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.backends.pytorch import threads
from covey.data.clients import Clients, Loader, conformed
from covey.data.columns import Columns
from covey.data.datasets import spread
from covey.data.lazy_data import PROBES, LazyData, example_of, holds_dataset
from covey.data.table import Table
from covey.describing.code import transforms_digest

_SAMPLE = 256  # the rows on which models are tried, and which are compared when a run resumes


def dealing(data: LazyData, owners: NDArray[Any], names: Sequence[str], labels: Any) -> Clients:
    """The clients of a partition in which row `i` belongs to client `owners[i]`.

    With `labels`, no row has been read yet, and models are tried on a row of each class.
    """
    sizes = np.bincount(owners, minlength=len(names))
    ordered, bounds = data.at(np.argsort(owners, kind="stable")), np.cumsum(np.r_[0, sizes])
    kept: dict[int, Columns | LazyData] = {}

    def load(client: int) -> Columns | LazyData:
        rows = ordered.at(np.arange(bounds[client], bounds[client + 1]))
        if labels is None or not data.fits_in_memory:
            return rows
        return kept[client] if client in kept else kept.setdefault(client, rows.kept())

    identity = xxhash.xxh3_128_hexdigest(owners.tobytes())
    code = transforms_digest([data.data])
    loader = Loader(load, identity, sizes, is_random=True, collate=data.collate, transforms=code)
    if labels is None:
        sample = data.sample(_SAMPLE)
    else:
        sample = data.sample(PROBES, np.unique(labels, return_index=True)[1][:_SAMPLE])
    return Clients(
        data.example.row, names, Table.joining([sample]), data.example.headers, None, loader
    )


def listing(given: Sequence[Columns | LazyData], names: Sequence[str], like: Columns) -> Clients:
    """Clients of which some stay lazy. The others' rows are copied, as usual."""
    held, samples, digest = list[Any](), [], xxhash.xxh3_128()
    for name, data in zip(names, given, strict=True):
        arrays = conformed(example_of(data), name, like, "the first")
        if isinstance(data, LazyData):
            held.append(data)
        else:
            held.append(Columns(like.row, list(map(np.array, arrays)), like.headers))
        samples.append([array[:_SAMPLE] for array in arrays])
        digest.update(b"".join([b"%d " % len(data), *(array.tobytes() for array in arrays)]))
    sizes = np.array(list(map(len, given)))
    collate = next(data.collate for data in given if isinstance(data, LazyData))
    code = transforms_digest(data.data for data in given if isinstance(data, LazyData))
    load, identity = held.__getitem__, digest.hexdigest()
    loader = Loader(load, identity, sizes, is_random=True, collate=collate, transforms=code)
    if collate:  # only rows that are padded alike can be joined
        shapes = [[array.shape[1:] for array in sample] for sample in samples]
        samples = [x for x, shape in zip(samples, shapes, strict=True) if shape == max(shapes)]
    columns = [np.concatenate(parts) for parts in zip(*samples, strict=True)]
    chosen = spread(len(columns[0]), _SAMPLE)
    table = Table.joining([[column[chosen] for column in columns]])
    return Clients(like.row, names, table, like.headers, loader=loader)


@dataclass
class Guarded:
    """A user's loading function. If it gives data sets, it never runs while one is being drawn.

    It may seed or use a global generator itself, which would disturb the draw.
    """

    load: Callable[[int], Any]
    gives_datasets: bool = False

    def __call__(self, client: int) -> Any:
        with threads.GENERATOR_LOCK if self.gives_datasets else nullcontext():
            data = self.load(client)
        self.gives_datasets |= holds_dataset(data)
        return data
