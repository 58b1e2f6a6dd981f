"""Ways to partition rows. Each picks one owner for every row, so none is lost or repeated."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.data import lazy_clients, mapped
from covey.data.clients import Clients, loaded_by
from covey.data.columns import Columns, opened, reading
from covey.data.datasets import Collated, exact_column
from covey.data.held_out import SAME_ROWS
from covey.data.labels import are_fractions, labels_in, one_a_row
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
    given = _Given(data, labels, collate)
    rows, clients = given.rows, whole_number("clients", clients)
    if clients > rows:
        raise mistake(f"cannot deal {rows} rows to {clients} clients", "Use fewer clients.")
    owners = _generator(seed).permutation(rows) % clients
    return given.dealt(owners, range(clients), "iid()", seed)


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
    given = _Given(data, labels, collate)
    clients, rng = _population(clients), _generator(seed)
    concentration = _concentration(alpha)
    classes = given.classes()
    owners, held = np.empty(len(classes), np.int64), np.zeros(clients, np.int64)
    takers = np.arange(clients)
    for members in np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1]):
        owners[members] = takers[_drawn_owners(len(members), len(takers), concentration, rng)]
        if balanced:
            held += np.bincount(owners[members], minlength=clients)
            takers = np.flatnonzero(held * clients < len(classes))
    call = f"dirichlet(alpha={float(alpha)}{', balanced=True' * bool(balanced)})"
    return given.dealt(owners, range(clients), call, seed)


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
    given = _Given(data, labels, collate)
    rows, clients, rng = given.rows, whole_number("clients", clients), _generator(seed)
    count = clients * whole_number("per_client", per_client)
    if count > rows:
        raise mistake(f"cannot cut {rows} rows into {count} shards", "Use fewer clients or shards.")
    order = np.lexsort((rng.permutation(rows), given.classes()))
    owners = np.empty(rows, np.int64)
    owners[order] = (rng.permutation(count) % clients)[np.arange(rows) * count // rows]
    return given.dealt(owners, range(clients), f"shards(per_client={per_client})", seed)


def quantity_skew(
    data: Any,
    clients: int,
    alpha: float,
    *,
    min_rows: int = 10,
    seed: int = 0,
    labels: Any = None,
    collate: Collate = None,
) -> Clients:
    """Partitions rows at random among clients whose sizes follow a Dirichlet draw.

    This is the quantity skew of NIID-Bench (Li et al. 2022). That draws again until each client
    has ten rows, which for many clients never ends. Here each client first gets `min_rows`, and the
    draw divides the rest.

    Args:
        data: The rows: an array, or a tuple or dict of arrays, such as `(x, y)`.
        clients: The number of clients, at most 10 million.
        alpha: The concentration, above 0. The smaller it is, the more the sizes differ.
        min_rows: The fewest rows that a client has, which may be 0.
        seed: Decides the partition.
        labels: Each row's class. With these, a data set is not read until its clients train.
        collate: A function from a list of items to a batch, as a `DataLoader`'s `collate_fn` is.

    Examples:
        >>> sorted(cv.data.quantity_skew(np.arange(100), clients=3, alpha=1e-6).sizes.tolist())
        [10, 10, 80]
    """
    given = _Given(data, labels, collate)
    clients, rng = _population(clients), _generator(seed)
    least = whole_number("min_rows", min_rows, least=0)
    if (rest := given.rows - clients * least) < 0:
        raise mistake(
            f"cannot give each of {clients} clients {least} of {given.rows} rows",
            "Use fewer clients, or a lower min_rows=.",
        )
    more = _drawn_owners(rest, clients, _concentration(alpha), rng)
    owners = rng.permutation(np.r_[np.repeat(np.arange(clients), least), more])
    call = f"quantity_skew(alpha={float(alpha)}, min_rows={least})"
    return given.dealt(owners, range(clients), call, seed)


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
    given = _Given(data, labels, collate, key if isinstance(key, str) else None)
    keys = given.keys if isinstance(key, str) else key
    names, owners = np.unique(one_a_row(keys, given.rows, "key"), return_inverse=True)
    if not len(names):
        raise mistake("the data has no rows, so there are no clients")
    return given.dealt(owners, names, call)


class _Given:
    """The rows to partition, without any column `key`, whose values are `keys`."""

    def __init__(
        self, data: Any, labels: Any, collate: Collate, key: str | None = None, lazy: bool = False
    ) -> None:
        self._form = collate, key
        if key is not None and collate is not None:
            with reading("the data"):
                data, collate = Collated(data, collate, hidden=key), None
            self.keys = _field_of(data, key)
        elif key is not None:
            data, self.keys = _with_keys(data, key)
        self.columns = read_data(data, collate=collate, stays_lazy=lazy or labels is not None)
        self.rows = len(self.columns)
        self._given = None if labels is None else one_a_row(labels, self.rows, "label")
        self._labels = self._given

    def classes(self) -> NDArray[np.intp]:
        """Each row's class, numbered from 0."""
        if self._labels is None:
            self._labels = labels_in(self.columns)
        if are_fractions(self._labels):
            raise mistake(
                "the labels are not classes, since some are not whole numbers",
                "Sort them into bins, and pass those as labels=.",
            )
        return np.unique(self._labels, return_inverse=True)[1]

    def dealt(self, owners: NDArray[Any], names: Iterable[Any], call: str, *seeds: int) -> Clients:
        """The clients, of which number `owners[i]` has row `i`."""
        texts = list(map(str, names))
        clients = _dealt(self.columns, owners, texts, self._given)
        if self._labels is not None and (clients.loader or self._given is not None):
            labels = Table.dealing([self._labels], owners, len(texts))
            clients = replace(clients, known_labels=lambda i: labels.rows(i).columns[0])
        small = owners.astype(np.min_scalar_type(len(texts)))
        remake = functools.partial(_dealt_again, small, texts, *self._form)
        return replace(clients, partition=call, remake=remake, _seeds=seeds)


def _dealt_again(
    owners: NDArray[Any], names: list[str], collate: Collate, key: str | None, data: Any
) -> Clients:
    if (given := _Given(data, None, collate, key, lazy=True)).rows != len(owners):
        what = f"`unaugmented` has {given.rows:,} rows, but {len(owners):,} were partitioned"
        raise mistake(what, SAME_ROWS)
    return _dealt(given.columns, owners, names, None)


def _dealt(
    columns: Columns | LazyData, owners: NDArray[Any], names: list[str], labels: Any
) -> Clients:
    if isinstance(columns, LazyData):
        return lazy_clients.dealing(columns, owners, names, labels)
    if mapped.is_mapped(columns) and len(columns):
        return loaded_by(mapped.dealing(columns, owners, len(names)), names)
    table = Table.dealing(columns.arrays, owners, len(names))
    return Clients(columns.row, names, table, columns.headers)


def _population(clients: int) -> int:
    if whole_number("clients", clients) > MAX_CLIENTS:
        raise mistake(f"`clients` may be at most {MAX_CLIENTS:,}")
    return int(clients)


def _concentration(alpha: float) -> float:
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise mistake(f"`alpha` must be a finite number above 0, not {alpha!r}")
    # Beyond these the draws no longer change, but would underflow or overflow.
    return min(max(float(alpha), 1e-30), 1e30)


def _drawn_owners(
    rows: int, clients: int, concentration: float, rng: np.random.Generator
) -> NDArray[np.intp]:
    """An owner for each row, such that the clients' shares are those of one Dirichlet draw."""
    edges = rng.dirichlet(np.full(clients, concentration)).cumsum()
    # Evenly spaced points at a random offset give each client its share to within one row.
    points = (rng.permutation(rows) + rng.random()) / max(rows, 1)
    return np.asarray(np.searchsorted(edges[:-1], points * edges[-1], side="right"))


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
