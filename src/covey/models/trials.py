"""Learning about a model by running it on trial batches, which are the job's own rows if it can."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.data import Clients
from covey.data.labels import inputs_and_labels, rows_in
from covey.errors import CoveyError, mistake, user_line
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.program import Equation
from covey.ir.trees import Array
from covey.language import context
from covey.types import Type
from covey.types.analysis import tensors

_MAX_GUESSED_SIZES = 64  # of last batches, for clients whose rows have not been counted
_MAX_GUESSED_ROWS = 1024  # since a huge batch size may only stand for all rows
_MAX_SEARCHED_LABELS = 2**24
_MAX_CLASSES = 1024  # more distinct labels are amounts or tokens


class _Job(NamedTuple):
    clients: Clients
    equations: list[Equation]
    rounds: int


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def on(clients: Clients, rounds: int = 1) -> Iterator[None]:
    """Try models on these rows, in the batches that the program which is being traced makes."""
    equations = context.builder().equations if context.is_tracing() else []
    token = _job.set(_Job(clients, equations, rounds))
    try:
        yield
    finally:
        _job.reset(token)


def rounds() -> int:
    return job.rounds if (job := _job.get()) else 1


def has_job() -> bool:
    return _job.get() is not None


def sizes() -> Any:
    """The distinct numbers of rows that the job's clients have, or None if they are not counted."""
    clients = (job := _job.get()) and job.clients
    if clients is None or (clients.source and not clients.source.stand_ins):
        return None
    return None if clients.loader and clients.loader.sizes is None else clients.expected_sizes


def batch_sizes() -> tuple[set[int], float]:
    """The sizes of batch that the job's clients will have, and the most that any other could."""
    if (job := _job.get()) is None:
        return set(), np.inf
    clients, equations, _ = job
    is_counted = sizes() is not None and not clients.source
    rows, found, most = clients.expected_sizes, set[int](), 2.0
    for size in (e.settings["size"] for e in equations if e.intrinsic is op.BATCHES):
        found.update((rows if size is None else np.r_[rows % size, rows.clip(max=size)]).tolist())
        if size and not is_counted:
            found.update([*range(min(size, _MAX_GUESSED_SIZES)), min(size, _MAX_GUESSED_ROWS)])
        most = max(most, size or np.inf)
    return found - {0}, most


def batch(like: Any, rows: int, seed: int = 0) -> Any:
    """So many of the job's rows as `(x, y)`, if they are of the type of `like`, or else made up.

    Rows with a number that is not finite are passed over.
    """
    if (pair := _rows_like(like)) is None:
        return made_up(like, rows, seed)
    drawn = np.random.default_rng([rows, seed]).integers(rows_in(pair), size=2 * rows)
    shell, columns = trees.split(pair)
    columns = [column[drawn] for column in columns]
    is_finite = np.all([np.isfinite(x).reshape(2 * rows, -1).all(1) for x in columns], 0)
    chosen = np.argsort(~is_finite, kind="stable")[:rows]
    return trees.unflatten(shell, (column[chosen] for column in columns))


def with_each_label(like: Any, rows: int) -> Iterator[Any]:
    """Batches of so many of the job's rows, which hold every class that a draw could miss."""
    if (pair := _rows_like(like)) is None:
        return
    found: list[int] = []
    for labels in trees.split(pair[1])[1]:
        width = max(labels[0].size, 1)
        step = labels.size // _MAX_SEARCHED_LABELS + 1
        firsts = np.unique(labels[::step], return_index=True)[1]
        if len(firsts) <= _MAX_CLASSES:
            found += (firsts // width * step).tolist()
    chosen = np.unique(found)
    drawn = np.random.default_rng(0).integers(rows_in(pair), size=-len(chosen) % rows)
    for positions in np.r_[chosen, drawn].astype(int).reshape(-1, rows):
        yield trees.mapped(operator.itemgetter(positions), pair)


def _rows_like(like: Any) -> Any:
    """The job's rows as `(x, y)`, or None unless it has some of the type of `like`."""
    if (job := _job.get()) is None or not job.clients.table.bounds[-1]:
        return None
    pair = inputs_and_labels(trees.unflatten(job.clients.row, job.clients.table.columns))
    return pair if pair and row_types(pair) == row_types(like) else None


def made_up(like: Any, rows: int, seed: int = 0) -> Any:
    """Rows that most models take: floats between 0 and 1, and otherwise zeros and ones."""
    rng = np.random.default_rng([rows, seed])

    def column(x: Array) -> Array:
        values = rng.random((rows, *x.shape[1:]))
        return (values if jnp.issubdtype(x.dtype, np.inexact) else values > 0.3).astype(x.dtype)

    return trees.mapped(column, like)


def repeated(batch: Any, copies: int) -> Any:
    return trees.mapped(lambda x: np.concatenate([x] * copies), batch)


def without_zeros(params: Any) -> Any:
    """Weights that start at zero would hide all that lies behind them from a trial."""
    rng = np.random.default_rng(0)
    return trees.mapped(
        lambda x: x if x.all() else np.where(x, x, rng.normal(0, 0.05, x.shape)).astype(x.dtype),
        params,
    )


class TrialFailed(CoveyError):
    """The model itself raised."""


class Outputs:
    """What `function` gives for data like `data`, from trials on two and three rows of ones."""

    def __init__(self, function: Callable[[Any], Any], data: Any) -> None:
        self.type, self._larger = (_trial(function, data, rows) for rows in (2, 3))

    def shapes(self, rows: Any) -> list[jax.ShapeDtypeStruct]:
        """For a batch of so many rows."""
        shapes = []
        for two, three in zip(tensors(self.type), tensors(self._larger), strict=True):
            sizes = zip(two.fixed_shape or (), three.fixed_shape or (), strict=True)
            shape = [a + (b - a) * (rows - 2) if b != a else a for a, b in sizes]
            shapes.append(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(two.numpy)))
        return shapes


def row_types(data: Any) -> Any:
    """All that a trial on data like this depends on."""
    shell, arrays = trees.split(data)
    return str(shell), *((x.shape[1:], x.dtype) for x in arrays)


def _trial(function: Callable[[Any], Any], data: Any, rows: int) -> Type:
    batch = trees.mapped(lambda x: np.ones((rows, *x.shape[1:]), x.dtype), data)
    try:
        with jax.core.eval_context():
            return trees.type_of(function(batch))
    except CoveyError:
        raise
    except Exception as error:
        failure = mistake(
            f"the model failed on a trial batch of ones, {trees.type_of(batch)}",
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
            "It must take any number of such rows. In PyTorch, give float32 inputs, int64 classes.",
            at=user_line(error),
        )
        raise TrialFailed(failure) from error
