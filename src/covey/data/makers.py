"""Clients from data that is divided among them already, here or at real sites."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.data import lazy_clients, mapped
from covey.data.clients import Clients, Loader, Numbered, Source, conformed, loaded_by
from covey.data.columns import read_columns
from covey.data.lazy_data import PROBES, LazyData, example_of, joined, read_data
from covey.data.partitions import Collate
from covey.data.table import Table
from covey.errors import mistake, whole_number
from covey.types import Type

MAX_LOADED = 2**40  # clients


def from_clients(clients: Iterable[Any] | Mapping[Any, Any], *, collate: Collate = None) -> Clients:
    """Makes clients from data that is already divided among them.

    Args:
        clients: A list with each client's data, such as `[(x0, y0), (x1, y1)]`, or a dict of it by
            name. In a list, clients are named by position. All must have the same fields, dtypes
            and row shapes.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> clients = cv.data.from_clients({"north": np.int32([1, 2, 3]), "south": np.int32([4])})
        >>> clients
        2 clients with 1 to 3 rows of int32
        >>> clients["north"].tolist()
        [1, 2, 3]
    """
    if not isinstance(clients, Iterable):
        raise mistake("from_clients takes a list with each client's data, or a dict of it by name")
    named = list(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    names = [str(name) for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise mistake("from_clients needs at least one client, and a different name for each")
    probes = min(max(8 * PROBES // len(names), 2), PROBES)  # many clients share the cost
    given = [read_data(data, f"the data of client {name}", probes, collate) for name, data in named]
    if collate:
        row = functools.reduce(joined, (example_of(each).row for each in given))
        given = [_of_type(each, row) for each in given]
    read = list(map(example_of, given))
    # An empty list has no dtype or shape of its own, so a client with rows sets the type.
    first = max(range(len(read)), key=lambda i: len(read[i]) > 0)
    like, whose = read[first], f"client {names[first]}"
    parties = [conformed(each, name, like, whose) for name, each in zip(names, read, strict=True)]
    if any(isinstance(each, LazyData) for each in given):
        made = lazy_clients.listing(given, names, like)
    elif any(map(mapped.is_mapped, read)) and len(like):
        made = loaded_by(mapped.listing(read), names)
    else:
        made = Clients(like.row, names, Table.joining(parties), like.headers)
    return replace(made, remake=functools.partial(from_clients, collate=collate))


def _of_type(data: Any, row: Type) -> Any:
    return replace(data, example=replace(data.example, row=joined(data.example.row, row)))


def from_function(load: Callable[[int], Any], clients: int) -> Clients:
    """Makes clients whose rows are loaded by a function, only when they are drawn.

    `load` is called on one thread, a little ahead of training, once for each exchange that reads
    the rows. It must give the same rows each time, or the same data set, whose transforms may be
    random. If it raises, that client is left out. The first client with any rows is also loaded at
    once, to find their type.

    - The clients' sizes are not known ahead. Once two differ, a step that cannot be padded is
      compiled for every batch size up to `batch_size`, which slows the first round.
    - Clients given to a job as `test` are all scored in every round, so use a smaller population
      there.
    - When a run resumes, covey compares the first client's rows and the code of `load`. It notices
      no other change in the data.

    Args:
        load: `load(i)` returns the data of client number `i`, such as `(x, y)`.
        clients: The number of clients, at most 2^40. They are named "0", "1" and so on.

    Examples:
        >>> clients = cv.data.from_function(lambda i: np.int32([i, i + 1]), clients=10**9)
        >>> len(clients), clients[500].tolist()
        (1000000000, [500, 501])
    """
    if not callable(load):
        raise mistake("from_function takes a function from a client's number to its data")
    if whole_number("clients", clients) > MAX_LOADED:
        raise mistake(f"`clients` may be at most {MAX_LOADED:,}")
    loader = Loader(lazy_clients.Guarded(load), "a function", function=load)
    remake = functools.partial(from_function, clients=clients)
    return replace(loaded_by(loader, Numbered(int(clients))), remake=remake)


def from_parquet(
    path: str | os.PathLike[str], client: str | None = None, *, columns: Iterable[str] | None = None
) -> Clients:
    """Makes clients from Parquet files, which are read only when a client is drawn.

    A row is a dict of its columns. A column of lists gives an array, so its lists must have one
    length. Only floats may be missing, and they become NaN.

    When a run resumes, covey compares the first client's rows, and the file's size or the names in
    the folder. It notices no other change in the data.

    Args:
        path: A folder or a file. In a folder, each `.parquet` file is a client, and so is each
            subfolder of them, such as `user=7`.
        client: For a file, the column that names each row's client. Sort the file by it, or each
            client may read every row group. The index takes 8 bytes of memory for each row.
        columns: The columns to read. By default, all but `client`.

    Examples:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> table = pa.table({"user": ["ann", "ann", "bo"], "steps": [10, 20, 30]})
        >>> pq.write_table(table, "steps.parquet")
        >>> clients = cv.data.from_parquet("steps.parquet", client="user")
        >>> clients.names, clients["ann"]["steps"].tolist()
        (['ann', 'bo'], [10, 20])
    """
    from covey.data.parquet import clients_in  # which takes a while

    return clients_in(Path(path).expanduser().absolute(), client, columns)


def at_sites(name: str, like: Any, *, sites: Iterable[str] | None = None) -> Clients:
    """Refers to a data set that real sites hold under a name.

    To score at the sites, give the job another `at_sites` as `validation` or `test`. Rows for the
    server to score are sent to the coordinator. A job with ordinary clients needs no `at_sites`: it
    runs at the sites of the same names, on their data sets `train`, `validation` and `test`.

    Args:
        name: The name by which sites know the data set.
        like: Data that gives the type of the rows. If it is clients, they stand in for the sites
            when the job is simulated or rehearsed. If it is a few rows, such as `(x[:2], y[:2])`,
            the job runs only at real sites. Its labels choose between accuracy and R², so make them
            typical. These rows are not sent, though R² puts their mean label in the job's code.
        sites: The names of the sites. By default, all that have connected with such a data set when
            the job is submitted.

    Examples:
        >>> x, y = np.zeros((2, 3), "float32"), np.int32([0, 1])
        >>> cv.data.at_sites("visits", like=(x, y))
        the data set `visits` at the sites, with rows of <float32[3],int32>
    """
    if not isinstance(name, str) or not name:
        raise mistake("at_sites takes the name of a data set, and then like=")
    names = None if sites is None else [sites] if isinstance(sites, str) else list(map(str, sites))
    if names is not None and not 0 < len(names) == len(set(names)):
        raise mistake("`sites` needs at least one site, and a different name for each")
    if isinstance(like, Clients):
        like.require_at_hand()
        return replace(like, source=Source(name, names, stand_ins=True), partition="")
    example = read_columns(like, "the rows in like=")
    if not len(example):
        raise mistake("like= has no rows", "Give a few, with typical labels.")
    table, source = Table.joining([example.arrays]), Source(name, names, stand_ins=False)
    return Clients(example.row, names or [], table, example.headers, source)
