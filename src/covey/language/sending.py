"""Operations that send values from the server to the clients."""

from typing import Any

import jax
import jax.numpy as jnp

from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.checker import slices_of
from covey.language import context, local
from covey.language.operands import common_placement, gather
from covey.language.values import Value, member_of, placement_of, vars_of
from covey.types import CLIENTS, SERVER, Federated, Tensor, Type
from covey.types.analysis import leaves


def broadcast(value: Any) -> Value:
    """Send a value from the server to every client."""
    sent = _at_server(value, "broadcast")
    type = Federated(member_of(sent), CLIENTS, all_equal=True)
    return Value(type, context.emit(op.BROADCAST, [vars_of(sent)], type))


def select(table: Any, keys: Value, *, private: bool = False) -> Value:
    """Give each client `table[keys]`: its own rows of every array in the server's table.

    The keys go up in one exchange, and only those rows come down in the next. With `private`, the
    server learns no key, because it sends the whole table. A bad key leaves its client out.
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
    return Value(type, context.emit(op.SELECT, [vars_of(table), vars_of(keys)], type))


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
