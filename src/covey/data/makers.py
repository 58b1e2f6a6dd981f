"""Clients from data that is divided among them already, here or at real sites."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.data import mapped
from covey.data.clients import Clients, Loader, Numbered, Source, conformed, loaded_by
from covey.data.columns import read_columns
from covey.data.table import Table
from covey.errors import mistake, whole_number

MAX_LOADED = 2**40  # clients


def from_clients(clients: Iterable[Any] | Mapping[Any, Any]) -> Clients:
    """Clients from a list of their data, such as `[(x0, y0), (x1, y1)]`, or a dict by name."""
    if not isinstance(clients, Iterable):
        raise mistake("from_clients takes a list with each client's data, or a dict of it by name")
    named = list(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    names = [str(name) for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise mistake("from_clients needs at least one client, and a different name for each")
    read = [read_columns(data, f"the data of client {name}") for name, data in named]
    # An empty list has no dtype or shape of its own, so a client with rows sets the type.
    first = max(range(len(read)), key=lambda i: len(read[i]) > 0)
    like, whose = read[first], f"client {names[first]}"
    parties = [conformed(each, name, like, whose) for name, each in zip(names, read, strict=True)]
    if any(map(mapped.is_mapped, read)) and len(like):
        return loaded_by(mapped.listing(read), names)
    return Clients(like.row, names, Table.joining(parties), like.headers)


def from_function(load: Callable[[int], Any], clients: int) -> Clients:
    """So many clients, of whom number `i` has the data `load(i)`, such as `(x, y)`.

    It is called when the client is needed, on one thread, and must give the same rows each time.
    The first client with any rows is also loaded now, for their type.
    """
    if not callable(load):
        raise mistake("from_function takes a function from a client's number to its data")
    if whole_number("clients", clients) > MAX_LOADED:
        raise mistake(f"`clients` may be at most {MAX_LOADED:,}")
    return loaded_by(Loader(load, "a function", function=load), Numbered(int(clients)))


def from_parquet(
    path: str | os.PathLike[str], client: str | None = None, *, columns: Iterable[str] | None = None
) -> Clients:
    """Clients whose rows are dicts of these `columns`, or of all, and stay on disk until needed.

    `path` is a folder with a file or a folder for each client, or a file with a `client` column.
    """
    from covey.data.parquet import clients_in  # which takes a while

    return clients_in(Path(path).expanduser().absolute(), client, columns)


def at_sites(name: str, like: Any, *, sites: Iterable[str] | None = None) -> Clients:
    """The data set that each of `sites`, or each site that has one, knows as `name`.

    `like` is a few typical rows, which give the type. It may instead be clients, which then stand
    in for the sites when the job is simulated or rehearsed.
    """
    if not isinstance(name, str) or not name:
        raise mistake("at_sites takes the name of a data set, and then like=")
    names = None if sites is None else [sites] if isinstance(sites, str) else list(map(str, sites))
    if names is not None and not 0 < len(names) == len(set(names)):
        raise mistake("`sites` needs at least one site, and a different name for each")
    if isinstance(like, Clients):
        like.require_at_hand()
        return replace(like, source=Source(name, names, stand_ins=True))
    example = read_columns(like, "the rows in like=")
    if not len(example):
        raise mistake("like= has no rows", "Give a few, with typical labels.")
    table, source = Table.joining([example.arrays]), Source(name, names, stand_ins=False)
    return Clients(example.row, names or [], table, example.headers, source)
