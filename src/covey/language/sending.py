"""Operations that send values from the server to the clients."""

from typing import Any

import jax
import jax.numpy as jnp

from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.checker import slices_of
from covey.language import local
from covey.language.operands import (
    common_placement,
    gather,
)
from covey.language.values import Value, emit, member_of, placement_of, vars_of
from covey.types import CLIENTS, SERVER, Federated, Tensor, Type
from covey.types.analysis import leaves


def broadcast(value: Any) -> Value:
    """Sends a value from the server to every client.

    Type: `T@SERVER -> T@CLIENTS`.

    Args:
        value: A value at the server, a constant, or a tuple, list or dict of those.

    Examples:
        >>> @cv.federated("int32@SERVER", "{int32}@CLIENTS")
        ... def count_above(limit, readings):
        ...     is_above = readings > cv.broadcast(limit)
        ...     return cv.sum(cv.map(lambda flag: flag.astype("int32"), is_above))
        >>> print(count_above(10, [5, 20, 30]))
        2
    """
    sent = _at_server(value, "broadcast")
    type = Federated(member_of(sent), CLIENTS, all_equal=True)
    return Value(type, emit(op.BROADCAST, [vars_of(sent)], type))


def select(table: Any, keys: Value, *, private: bool = False) -> Value:
    """Gives each client `table[keys]`: the rows that it asks for from a table at the server.

    Type: `<T@SERVER,{int32[?]}@CLIENTS> -> {U}@CLIENTS`, where `U` is `T` with one row for each
    key.

    The keys go up in one exchange, and only the chosen rows come down in the next. A client with a
    key out of range is left out.

    Args:
        table: An array at the server, or a struct of arrays with the same known number of rows.
        keys: Each client's row numbers, as an `int32` vector.
        private: If true, the server sends the whole table, so that no key leaves a client.

    Examples:
        >>> @cv.federated("int32[3]@SERVER", "{int32[?]}@CLIENTS")
        ... def look_up(table, keys):
        ...     return cv.select(table, keys)
        >>> [rows.tolist() for rows in look_up([10, 20, 30], [[0, 2], [1]])]
        [[10, 30], [20]]
    """
    table, keys = _at_server(table, "select from"), local.zip(keys)
    wanted, rows = member_of(keys), _rows(member_of(table))
    vector = isinstance(wanted, Tensor) and Tensor("int32", (None,)).accepts(wanted)
    if not isinstance(wanted, Tensor) or not vector or placement_of(keys) is not CLIENTS:
        raise mistake(f"cv.select takes keys of type {{int32[?]}}@CLIENTS, not {keys.type}")
    in_range = local.map(lambda k: jnp.all((k >= 0) & (k < rows)), keys)
    local.require(in_range, f"it gave cv.select a key outside 0 to {rows - 1}")
    if private:
        return local.map(_look_up, broadcast(table), keys)
    type = Federated(slices_of(member_of(table), wanted), CLIENTS)
    return Value(type, emit(op.SELECT, [vars_of(table), vars_of(keys)], type))


def _look_up(table: Any, keys: Any) -> Any:
    return jax.tree.map(lambda array: array[keys], table)


def _rows(table: Type) -> int:
    lengths = {t.shape[0] if isinstance(t, Tensor) and t.shape else None for _, t in leaves(table)}
    if len(lengths) != 1 or (rows := lengths.pop()) is None:
        raise mistake(
            f"cannot select from {table}", "A table's arrays all have one known number of rows."
        )
    return rows


def _at_server(value: Any, verb: str) -> Value:
    if common_placement(value, verb) is CLIENTS:
        raise mistake(
            f"cannot {verb} {local.zip(value).type}",
            "It is at the clients already, and only the server sends to them.",
            "Use it as it is, or bring it to the server first with cv.sum or cv.mean.",
        )
    return gather(value, SERVER)
