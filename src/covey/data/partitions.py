"""Ways to partition rows. Each picks one owner for every row, so none is lost or repeated."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.data import lazy_clients, mapped
from covey.data.clients import Clients, loaded_by
from covey.data.columns import Columns, inputs_and_labels, opened, reading
from covey.data.datasets import Collated, exact_column
from covey.data.lazy_data import LazyData, holds_dataset, read_data, read_unless_lazy
from covey.data.table import Table
from covey.errors import mistake, whole_number

MAX_CLIENTS = 10_000_000
Collate = Callable[[list[Any]], Any] | None


def iid(
    data: Any, clients: int, *, seed: int = 0, labels: Any = None, collate: Collate = None
) -> Clients:
    """Partitions rows at random, so that the clients' sizes differ by at most one.

    Args:
        data: The rows: an array, or a tuple or dict of arrays, such as `(x, y)`.
        clients: The number of clients, at most the number of rows.
        seed: Decides the partition.
        labels: Each row's class. With these, a data set is not read until its clients train.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> cv.data.iid(np.arange(10), clients=3).sizes.tolist()
        [4, 3, 3]
    """
    columns, labels = _read(data, labels, collate)
    rows, clients = len(columns), whole_number("clients", clients)
    if clients > rows:
        raise mistake(f"cannot deal {rows} rows to {clients} clients", "Use fewer clients.")
    owners = _generator(seed).permutation(rows) % clients
    return _dealt(columns, owners, range(clients), labels, "iid()")


def dirichlet(
    data: Any,
    clients: int,
    alpha: float,
    *,
    seed: int = 0,
    labels: Any = None,
    balanced: bool = False,
    collate: Collate = None,
) -> Clients:
    """Partitions rows with label skew, splitting each class by its own Dirichlet draw.

    Each row goes to exactly one client.

    Args:
        data: The rows: an array, or a tuple or dict of arrays, such as `(x, y)`.
        clients: The number of clients, at most 10 million.
        alpha: The concentration, above 0. The smaller it is, the fewer classes each client has, and
            some clients may get no rows at all.
        seed: Decides the partition.
        labels: Each row's class. By default, the data's `y`, for which a data set is read through.
        balanced: If true, a client that already holds its even share of all rows gets none of the
            remaining classes, as in NIID-Bench.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> x, y = np.zeros((100, 3), "float32"), np.arange(100) % 2
        >>> clients = cv.data.dirichlet((x, y), clients=2, alpha=1e-6, balanced=True)
        >>> sorted(np.bincount(y, minlength=2).tolist() for _, y in clients)  # rows by class
        [[0, 50], [50, 0]]
    """
    columns, labels = _read(data, labels, collate)
    clients, rng = whole_number("clients", clients), _generator(seed)
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise mistake(f"`alpha` must be a finite number above 0, not {alpha!r}")
    if clients > MAX_CLIENTS:
        raise mistake(f"`clients` may be at most {MAX_CLIENTS:,}")
    # Beyond these the draws no longer change, but would underflow or overflow.
    concentration = np.clip(float(alpha), 1e-30, 1e30)
    classes = _classes(columns, labels)
    owners, held = np.empty(len(classes), np.int64), np.zeros(clients, np.int64)
    takers = np.arange(clients)
    for members in np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1]):
        edges = rng.dirichlet(np.full(len(takers), concentration)).cumsum()
        # Evenly spaced points at a random offset give each client its share to within one row.
        points = (rng.permutation(len(members)) + rng.random()) / max(len(members), 1)
        owners[members] = takers[np.searchsorted(edges[:-1], points * edges[-1], side="right")]
        if balanced:
            held += np.bincount(owners[members], minlength=clients)
            takers = np.flatnonzero(held * clients < len(classes))
    call = f"dirichlet(alpha={float(alpha)}{', balanced=True' * bool(balanced)})"
    return _dealt(columns, owners, range(clients), labels, call)


def shards(
    data: Any,
    clients: int,
    per_client: int = 2,
    *,
    seed: int = 0,
    labels: Any = None,
    collate: Collate = None,
) -> Clients:
    """Partitions rows with label skew, by sorting them into shards (McMahan et al. 2017).

    The rows are sorted by label and cut into `clients * per_client` shards of nearly equal size,
    which are dealt at random. Each row goes to exactly one client.

    Args:
        data: The rows: an array, or a tuple or dict of arrays, such as `(x, y)`.
        clients: The number of clients.
        per_client: How many shards each client gets.
        seed: Decides the partition.
        labels: Each row's class. By default, the data's `y`, for which a data set is read through.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> x, y = np.zeros((60, 3), "float32"), np.arange(60) % 6
        >>> clients = cv.data.shards((x, y), clients=3)
        >>> [len(set(y)) for _, y in clients]  # classes at each client
        [2, 2, 2]
    """
    columns, labels = _read(data, labels, collate)
    rows, clients, rng = len(columns), whole_number("clients", clients), _generator(seed)
    count = clients * whole_number("per_client", per_client)
    if count > rows:
        raise mistake(f"cannot cut {rows} rows into {count} shards", "Use fewer clients or shards.")
    order = np.lexsort((rng.permutation(rows), _classes(columns, labels)))
    owners = np.empty(rows, np.int64)
    owners[order] = (rng.permutation(count) % clients)[np.arange(rows) * count // rows]
    return _dealt(columns, owners, range(clients), labels, f"shards(per_client={per_client})")


def by_key(data: Any, key: Any, *, labels: Any = None, collate: Collate = None) -> Clients:
    """Makes a client for each distinct key, such as a user or a hospital, named after it.

    Args:
        data: The rows: an array, a data frame, or a tuple or dict of arrays.
        key: An array with a key for each row, or the name of a column that holds the keys. The
            column must be in a dict, data frame or data set that is the data or its `x`, and it is
            dropped from the clients' rows.
        labels: Each row's class. With these, a data set is not read until its clients train.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> clients = cv.data.by_key({"site": ["a", "b", "a"], "age": [30, 40, 50]}, key="site")
        >>> clients.names, clients["a"]["age"].tolist()
        (['a', 'b'], [30, 50])
    """
    call = f"by_key(key={str(key)!r})" if isinstance(key, str) else "by_key()"
    if isinstance(key, str) and collate is not None:
        with reading("the data"):
            data, collate = Collated(data, collate, hidden=key), None
        key = _field_of(data, key)
    elif isinstance(key, str):
        data, key = _with_keys(data, key)
    columns, labels = _read(data, labels, collate)
    names, owners = np.unique(_one_a_row(key, len(columns), "key"), return_inverse=True)
    if not len(names):
        raise mistake("the data has no rows, so there are no clients")
    return _dealt(columns, owners, names, labels, call)


def _read(data: Any, labels: Any, collate: Collate) -> tuple[Columns | LazyData, Any]:
    columns = read_data(data, collate=collate, stays_lazy=labels is not None)
    return columns, None if labels is None else _one_a_row(labels, len(columns), "label")


def _field_of(data: Collated, name: str) -> Any:
    if (column := exact_column(data.items, name)) is not None:
        return column
    try:
        return [data.fetched([row])[0][name] for row in range(len(data))]
    except (KeyError, TypeError, IndexError):
        advice = "Name a field of items that are dicts, or give an array with a key for each row."
        raise mistake(f"the data's items have no field {name!r}", advice) from None


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, least=0))


def _dealt(
    columns: Columns | LazyData, owners: NDArray[Any], names: Iterable[Any], labels: Any, call: str
) -> Clients:
    texts = list(map(str, names))
    if isinstance(columns, LazyData):
        clients = lazy_clients.dealing(columns, owners, texts, labels)
    elif mapped.is_mapped(columns) and len(columns):
        clients = loaded_by(mapped.dealing(columns, owners, len(texts)), texts)
    else:
        table = Table.dealing(columns.arrays, owners, len(texts))
        clients = Clients(columns.row, texts, table, columns.headers)
    return replace(clients, partition=call)


def _with_keys(data: Any, name: str) -> tuple[Any, Any]:
    """The data without its column `name`, and that column."""
    if not holds_dataset(data):
        return _without_column(data, name)
    exact = exact_column(data[0] if isinstance(data, tuple) else data, name)
    with reading("the data"):
        data = read_unless_lazy(data)
    if not holds_dataset(data) or not isinstance(read := read_data(data), LazyData):
        rest, keys = _without_column(data, name)
        return rest, keys if exact is None else exact
    rest = read.picking(lambda batch: _without_column(batch, name)[0])
    return rest, read.column(lambda x: _without_column(x, name)[1]) if exact is None else exact


def _without_column(data: Any, name: str) -> tuple[Any, Any]:
    exact, data = exact_column(data, name), opened(data)
    if isinstance(data, tuple) and len(data) == 2:
        x, column = _without_column(data[0], name)
        return (x, data[1]), column
    known = list(data if isinstance(data, Mapping) else getattr(data, "columns", []))
    if name not in known:
        advice = (
            "Name a column of a dict or a data frame, or give an array with a key for each row."
        )
        raise mistake(f"the data has no column {name!r}", f"Its columns are {known}.", advice)
    rest = [other for other in known if other != name]
    key = data[name] if exact is None else exact
    return {c: data[c] for c in rest} if isinstance(data, Mapping) else data[rest], key


def _classes(columns: Columns | LazyData, labels: Any) -> NDArray[np.intp]:
    """Each row's class, numbered from 0."""
    if labels is None:
        labels = (
            columns.column(_labels_in)
            if isinstance(columns, LazyData)
            else _labels_in(columns.nested())
        )
    labels = _one_a_row(labels, len(columns), "label")
    if labels.dtype.kind == "f" and (labels != np.round(labels)).any():
        raise mistake(
            "the labels are not classes, since some are not whole numbers",
            "Sort them into bins, and pass those as labels=.",
        )
    return np.unique(labels, return_inverse=True)[1]


def _labels_in(data: Any) -> Any:
    if (pair := inputs_and_labels(data)) is None:
        raise mistake("cannot tell which column holds the labels", "Pass (x, y), or labels=.")
    return pair[1]


def _one_a_row(values: Any, rows: int, what: str) -> NDArray[Any]:
    values = opened(values)
    array = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
    if array.shape not in ((rows,), (rows, 1)):
        raise mistake(
            f"expected one {what} for each of {rows} rows, but got an array of shape {array.shape}",
            "For one-hot labels, pass labels=y.argmax(1)." if what == "label" else "",
        )
    array = array.reshape(rows)
    missing = np.flatnonzero((array != array) | np.equal(array.astype(object), np.array(None)))
    if len(missing):
        raise mistake(f"row {missing[0]} has no {what}", "Fill it in, or drop the row.")
    return np.array(array.tolist()) if array.dtype == object else array
