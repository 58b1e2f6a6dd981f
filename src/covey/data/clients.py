"""`Clients`, a population with its rows, which are in memory, loaded on demand or at real sites."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from covey import types
from covey.data import display, held_out
from covey.data.columns import Columns, Headers
from covey.data.held_out import SAME_ROWS, HeldOut
from covey.data.labels import counted, labels_in, some_labels_in
from covey.data.lazy_data import MAX_KEPT, LazyData, example_of, fixed, read_data
from covey.data.table import Table
from covey.errors import CoveyError, mistake, warn, whole_number
from covey.ir import trees
from covey.ir.random_rows import UnloadedRows
from covey.types import CLIENTS, Federated, Type

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_EMPTY = 1000  # how many clients to search for one that has rows
_PLOTTED = 1000  # clients
_SHOWN, _SHOWN_ROWS = 10, 10**6  # clients in a notebook, and the rows whose labels it counts


@dataclass(frozen=True, eq=False)
class Loader:
    """Loads rows on demand: `load(i)` gives client i's data.

    `identity` tells this source from others when a run resumes. `sizes` are the clients' row
    counts, if known, and `function` is the user's own loading function, if there is one.
    `is_random` says that some client's data is lazy, and so may have random transforms. Unless the
    loader `redraws`, those are drawn alike each time. `collate` is the user's way to make a batch.
    `transforms` is a hash of the code and numbers with which lazy data is read, if that is known.
    """

    load: Callable[[int], Any]
    identity: str
    sizes: NDArray[np.int64] | None = None
    function: Callable[[int], Any] | None = None
    is_random: bool = False
    redraws: bool = True
    collate: Any = None
    transforms: str = ""


@dataclass(frozen=True)
class Numbered(Sequence[str]):
    """The names "0", "1" and so on, which take no memory."""

    size: int

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice) -> list[str]: ...
    def __getitem__(self, position: int | slice) -> str | list[str]:
        found = range(self.size)[position]
        return list(map(str, found)) if isinstance(found, range) else str(found)

    def __contains__(self, name: object) -> bool:
        is_number = isinstance(name, str) and name.isdecimal() and len(name) < 20
        return is_number and str(number := int(str(name))) == name and number < self.size

    def index(self, name: Any, *_: Any) -> int:
        if name not in self:
            raise ValueError(name)
        return int(name)


def finder(names: Sequence[str]) -> Callable[[str], int | None]:
    """A function that looks up a name's position in constant time, or gives None."""
    if isinstance(names, Numbered):
        return lambda name: names.index(name) if name in names else None
    return {name: position for position, name in enumerate(names)}.get


@dataclass(frozen=True)
class Source:
    """A data set at real sites. If `sites` is None, every site that has it takes part.

    With `stand_ins`, the local rows simulate the sites; otherwise they only give the type.
    """

    name: str
    sites: Sequence[str] | None
    stand_ins: bool


@dataclass(frozen=True, eq=False, repr=False)
class Clients:
    """A population of named clients, each with its own rows.

    The functions in `cv.data` create these, so use the class only for annotations and `isinstance`.
    `clients[i]` or `clients["name"]` gives one client's arrays, which you should treat as
    read-only. For a data set with random transforms, they are one draw, which is the same each
    time. `len` and iteration work too.

    Attributes:
        names: The clients' names, in order.
        partition: How covey divided the rows, without any seed, such as `"dirichlet(alpha=0.5)"`.
            It is empty if the rows came divided, or are at real sites.

    Examples:
        >>> clients = cv.data.from_clients({"a": np.int32([1, 2, 3, 4]), "b": np.int32([5, 6])})
        >>> clients.type
        {int32*}@CLIENTS
        >>> train, test = clients.split(0.5)
        >>> clients.sizes.tolist(), test.sizes.tolist()
        ([4, 2], [2, 1])
    """

    row: Type
    names: Sequence[str]
    table: Table  # with a `loader`, only some rows, as an example
    headers: Headers
    source: Source | None = None
    loader: Loader | None = None
    partition: str = ""
    known_labels: Callable[[int], NDArray[Any]] | None = None  # a client's, without reading it
    remake: "Callable[[Any], Clients] | None" = None  # these clients, from other data
    _seeds: tuple[int, ...] = ()  # of the partition and of each split, for a run's settings

    def require_at_hand(self) -> None:
        """Raises if the rows exist only at real sites."""
        if self.source and not self.source.stand_ins:
            raise mistake(
                f"the rows of `{self.source.name}` are at the sites, and not on this machine",
                "Run the job there with `covey jobs submit`. To also run it here, give at_sites "
                "clients that stand in for them, as like=cv.data.iid(...).",
            )

    def rows_of(self, cohort: Iterable[int]) -> list[Any]:
        """The rows of each client in `cohort`, in the form that a program takes."""
        self.require_at_hand()
        make: Any = functools.partial(Unloaded, self) if self.loader else self.table.rows
        return list(map(make, cohort))

    @property
    def is_random(self) -> bool:
        """Whether the rows are known to have random transforms, which each epoch draws anew."""
        return bool(self.loader and self.loader.is_random)

    def read(self, client: int) -> Columns | LazyData:
        """A client's rows, which stay unread if they are lazy."""
        if self.loader is None:
            return Columns(self.row, self.table.rows(client).columns, self.headers)
        like = Columns(self.row, list(self.table.columns), self.headers)
        data, name = self.loader.load(client), self.names[client]
        read = read_data(data, f"the data of client {name}", probes=int(self.is_random))
        arrays = conformed(example_of(read), name, like, "the first")
        if isinstance(read, Columns):
            return Columns(self.row, arrays, self.headers)
        read = replace(read, example=like)
        return read if self.loader.redraws else read.to_score()

    def columns_of(self, client: int) -> list[NDArray[Any]]:
        return fixed(self.read(client)).arrays

    def drawn_once(self) -> "Clients":
        """These clients with one draw of any random transforms, as rows to score."""
        if self.loader is None:
            return self
        each = sum(column[:1].nbytes for column in self.table.columns)
        is_small = self.loader.sizes is not None and each * self.loader.sizes.sum() <= MAX_KEPT
        if not (self.is_random and is_small) or self.loader.collate:
            return replace(self, loader=replace(self.loader, redraws=False))
        table = Table.joining(list(map(self.columns_of, range(len(self)))))
        return replace(self, table=table, loader=None)

    @functools.cached_property
    def expected_sizes(self) -> NDArray[np.int64]:
        """The sizes that are known without loading any more, ascending and without repeats."""
        is_known = self.loader and self.loader.sizes is not None
        return np.unique(self.sizes) if is_known else self.table.distinct_sizes

    @property
    def type(self) -> Federated:
        """The type of the rows in a program, such as `{<float32[784],int64>*}@CLIENTS`."""
        return Federated(types.Sequence(self.row), CLIENTS)

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The number of rows at each client.

        For clients from a function or a folder of Parquet files, this loads every client.
        """
        self.require_at_hand()
        if self.loader is None:
            return np.diff(self.table.bounds)
        if self.loader.sizes is None:
            return np.array([len(self.read(client)) for client in range(len(self))])
        return self.loader.sizes

    def split(
        self, share: float, *, seed: int = 0, stratify: bool = False, unaugmented: Any = None
    ) -> tuple["Clients", "Clients"]:
        """Holds out a random share of each client's rows, as for a validation or a test set.

        Args:
            share: The share to hold out, between 0 and 1. It is rounded to whole rows, and a client
                always keeps at least one. So a very small client may hold out none.
            seed: Decides which rows are held out.
            stratify: Whether both parts of a client have the same mix of labels, to within one row
                of each label. A label's only row is as likely to be held out as any other row.
                Numeric targets are held out evenly over their range. The labels are those that the
                partitioner had, or else the rows' `y`, which is read when a client is first needed.
            unaugmented: The data from which these clients were made, in the same form and order,
                but without random transforms. The held-out rows are read from it.

        Returns:
            The same clients twice: first with the remaining rows, then with the held-out rows.

        Examples:
            >>> x, y = np.zeros((30, 3), "float32"), np.repeat([0, 1], [20, 10])
            >>> train, test = cv.data.from_clients([(x, y)]).split(0.2, stratify=True)
            >>> train.label_counts().values.tolist(), test.label_counts().values.tolist()
            ([[16, 8]], [[4, 2]])
        """
        if not isinstance(share, numbers.Real) or not 0 < share < 1:
            raise mistake(f"`share` must lie between 0 and 1, not {share!r}")
        if not isinstance(stratify, bool):
            advice = "To stratify by other labels than `y`, give those to the partitioner."
            raise mistake("`stratify` is True or False", advice)
        if self.source:
            advice = "Have each site name a second data set, and ask for that with at_sites."
            raise mistake("cannot split rows that are at real sites", advice)
        seed = whole_number("seed", seed, least=0)
        if self.loader:
            labels_of = self._labels_of if stratify else None
            held = held_out.on_loading(self.loader.sizes, self.read, labels_of, share, seed)
        else:
            labels = self._labels_at(range(len(self)))[0] if stratify else None
            held = held_out.at_once(self.sizes, labels, share, seed)
        rest = self._part(held, False)
        if unaugmented is None:
            out = self._part(held, True)
        else:
            out = self._twin(unaugmented)._part(held.for_twin(), True)
        call = f"{self.partition}.split({float(share)}{', stratify=True' * stratify})"
        seeds = *self._seeds, seed
        return (
            replace(rest, partition=self.partition and f"{call}[0]", _seeds=seeds),
            replace(out, partition=self.partition and f"{call}[1]", _seeds=seeds),
        )

    def _part(self, held: HeldOut, is_held: bool) -> "Clients":
        if self.loader:
            part = self._loaded_part(self.loader, held, is_held)
        else:
            each = (held.among(self.read(i), i) for i in range(len(self)))
            kept = (np.concatenate(list(each)) if held.whole is None else held.whole) == is_held
            owners = np.repeat(np.arange(len(self)), self.sizes)[kept]
            columns = [column[kept] for column in self.table.columns]
            part = replace(self, table=Table.dealing(columns, owners, len(self)))
        # These do not refer to `self`, so that its rows can be freed.
        labels, remake = self.known_labels, self.remake
        return replace(
            part,
            known_labels=labels and (lambda i: labels(i)[held.of(i, None) == is_held]),
            remake=remake and (lambda data: remake(data)._part(held.for_twin(), is_held)),
        )

    def _loaded_part(self, loader: Loader, held: HeldOut, is_held: bool) -> "Clients":
        def load(client: int) -> Any:
            read = self.read(client)
            kept = held.among(read, client) == is_held
            if isinstance(read, LazyData):
                return read.at(kept)
            return trees.unflatten(self.row, (column[kept] for column in read.arrays))

        sizes = loader.sizes
        if sizes is not None:
            count = held_out.how_many(sizes, held.share)
            sizes = count if is_held else sizes - count
        identity = f"{loader.identity} split {held.identity} {is_held}"
        part = loaded_by(replace(loader, load=load, identity=identity, sizes=sizes), self.names)
        return replace(part, headers=self.headers)

    def _twin(self, data: Any) -> "Clients":
        """These clients with their rows taken from `data`."""
        if self.remake is None:
            raise mistake("these clients have no transforms to do without", "Drop unaugmented=.")
        twin = self.remake(data)
        both = self._known_sizes, twin._known_sizes
        is_known = both[0] is not None and both[1] is not None
        if twin.names != self.names or (is_known and not np.array_equal(self.sizes, twin.sizes)):
            raise mistake("`unaugmented` has other clients, or other numbers of rows", SAME_ROWS)
        first = int(np.argmax(self.sizes > 0)) if is_known else 0
        if not np.array_equal(some_labels_in(self.read(first)), some_labels_in(twin.read(first))):
            warn(f"`unaugmented` has other labels, so it may hold out trained rows. {SAME_ROWS}")
        return replace(twin, known_labels=self.known_labels, remake=self.remake)

    def label_counts(self) -> "pd.DataFrame":
        """Returns a data frame with a row for each client, and its number of rows of each label.

        The labels are those that the partitioner had, or else the rows' `y`, for which every client
        is read. Numeric targets are counted in up to ten intervals of about equally many rows. Such
        are fractions with more than ten values, and whole numbers with more than 1,000.

        Examples:
            >>> clients = cv.data.by_key(([1, 2, 3], ["cat", "dog", "cat"]), key=["a", "a", "b"])
            >>> clients.label_counts().loc["a"].to_dict()
            {'cat': 1, 'dog': 1}
        """
        return self._counts_at(range(len(self)))

    def plot(self) -> "Figure":
        """Returns a Matplotlib figure of each client's number of rows and mix of labels.

        It shows `label_counts`, as stacked bars for up to ten labels, or else as a heat map of up
        to the 100 commonest. Of more than 1,000 clients, it reads and shows 1,000 at random.
        """
        rng = np.random.default_rng(0)
        some = np.sort(rng.choice(len(self), min(len(self), _PLOTTED), replace=False)).tolist()
        counts = self._counts_at(range(len(self)) if len(some) == len(self) else some)
        if not counts.size:
            raise mistake("these clients have no rows to plot")
        return display.figure_of(counts, self.partition, len(self))

    def _counts_at(self, some: Sequence[int]) -> "pd.DataFrame":
        self.require_at_hand()
        return counted(*self._labels_at(some), [self.names[client] for client in some])

    def _labels_at(self, some: Sequence[int]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The labels of some clients, one client after another, and how many each has."""
        if len(some) == len(self) and not (self.loader or self.known_labels):
            return labels_in(Columns(self.row, list(self.table.columns), self.headers)), self.sizes
        each = list(map(self._labels_of, some))
        return np.concatenate(each), np.array(list(map(len, each)))

    def _labels_of(self, client: int, rows: Any = None) -> NDArray[Any]:
        if self.known_labels:
            return self.known_labels(client)
        return labels_in(self.read(client) if rows is None else rows)

    @property
    def _known_sizes(self) -> NDArray[np.int64] | None:
        return self.loader.sizes if self.loader else self.sizes

    def _repr_html_(self) -> str:
        """Loads no client, and so has only the sizes and labels that are known already."""
        if self.source or (sizes := self._known_sizes) is None:
            return display.paragraph_of(repr(self))
        first, counts = range(len(self))[:_SHOWN], None
        if (self.known_labels or not self.loader) and sizes[first].sum() <= _SHOWN_ROWS:
            with contextlib.suppress(CoveyError):  # as for rows without labels
                counts = self._counts_at(first)
        return display.table_of(self.names[:_SHOWN], sizes, str(self.row), self.partition, counts)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, client: int | str) -> Any:
        """A client's arrays, by its position or its name."""
        self.require_at_hand()
        if isinstance(client, slice):
            raise mistake("clients cannot be sliced", "To train only some, name them in cohort=.")
        try:
            index = (
                self.names.index(client) if isinstance(client, str) else range(len(self))[client]
            )
        except (ValueError, IndexError):
            raise mistake(f"there is no client {client!r} among these {len(self)}") from None
        return trees.unflatten(self.row, self.columns_of(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        if self.source:
            return f"the data set `{self.source.name}` at the sites, with rows of {self.row}"
        if self.loader:
            return f"{len(self)} clients, loaded as they are needed, with rows of {self.row}"
        sizes = self.sizes
        return f"{len(self)} clients with {sizes.min()} to {sizes.max()} rows of {self.row}"


@dataclass(slots=True)
class Unloaded(UnloadedRows):
    """One client's rows, as a sequence that loads them."""

    clients: Clients
    client: int

    @property
    def size(self) -> int | None:
        """The number of rows, if that is known without loading them."""
        sizes = self.clients.loader.sizes if self.clients.loader else None
        return None if sizes is None else int(sizes[self.client])

    def load(self) -> LazyData | list[NDArray[Any]]:
        read = self.clients.read(self.client)
        return read if isinstance(read, LazyData) else read.arrays

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self.clients.columns_of(self.client), strict=True)


def loaded_by(loader: Loader, names: Sequence[str]) -> Clients:
    """Clients that load their rows on demand. The first one with any rows gives their type."""
    start = 0 if loader.sizes is None else int(np.argmax(loader.sizes > 0))
    for client in range(start, len(names))[:_MOST_EMPTY]:
        if len(read := read_data(loader.load(client), f"the data of client {names[client]}")):
            loader = replace(loader, is_random=loader.is_random or isinstance(read, LazyData))
            is_large = isinstance(read, LazyData) and not read.fits_in_memory
            first = example_of(read) if is_large else fixed(read)
            table = Table.joining([first.arrays])
            return Clients(first.row, names, table, first.headers, loader=loader)
    raise mistake(f"none of the first {min(len(names), _MOST_EMPTY):,} clients has any rows")


def conformed(columns: Columns, name: str, like: Columns, whose: str) -> list[NDArray[Any]]:
    """A client's arrays in the order of `like`, refused unless its rows are of the same type."""
    if columns.row == like.row and columns.headers == like.headers:
        return columns.arrays
    try:
        ordered = columns.in_order_of(like.row, like.headers)
        if len(ordered) and (reason := like.row.refusal(ordered.row)):
            raise CoveyError(reason)
    except CoveyError as error:
        raise mistake(
            f"the rows of client {name} are not like those of {whose}",
            str(error),
            "All clients need the same fields, dtypes and row shapes. Convert with .astype.",
        ) from None
    return ordered.arrays if len(ordered) else [x[:0] for x in like.arrays]
