"""Operations on a sequence, such as a client's rows. The runtime owns the loop."""

from collections.abc import Callable
from typing import Any

from covey.errors import mistake, whole_number
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.checker import batch_of, padded_batch_of
from covey.language import local, totals
from covey.language.operands import apply_locally, common_placement, gather, make_body, make_step
from covey.language.values import Value, current_builder, member_of, placement_of, vars_of
from covey.types import Sequence, Type
from covey.types.analysis import SUMMABLE, tensors

_LONGEST = {"epochs": 10**4, "steps": 10**6}  # a round's row order is held in memory whole


def batches(
    rows: Value,
    size: int | None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    pad: bool = False,
    drop_last: bool = False,
) -> Value:
    """Stacks a sequence of rows into a sequence of batches.

    Type: `{T*}@CLIENTS -> {B*}@CLIENTS`, where `B` is `T` with a new first axis. It also works at
    the server.

    The last batch of an epoch may be short, and no batch is empty.

    Args:
        rows: A sequence whose elements have a known shape.
        size: The rows in a batch, or `None` for one batch of all rows.
        epochs: How many passes to make over the rows: 1 by default, and at most 10,000.
        steps: In place of `epochs`, how many batches to give, from as many passes as that takes. At
            most a million.
        shuffle: Whether to draw a new order for each party, round and epoch. The order comes from
            the seed, as `cv.key` does.
        pad: Whether to fill a short batch by repeating its last row, so that only one size is
            compiled. Each element is then `(batch, is_real)`, with a flag for each row.
        drop_last: Whether to leave out each epoch's short last batch. A party with fewer than
            `size` rows then has no batch.

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def in_pairs(rows):
        ...     return cv.batches(rows, 2)
        >>> first, second = in_pairs([[1, 2, 3], [4]])
        >>> [batch.tolist() for batch in first]
        [[1, 2], [3]]
    """
    row = _element(rows, "batch")
    is_ragged = any(tensor.fixed_shape is None for tensor in tensors(row))
    if not tensors(row) or (is_ragged and (pad or row not in current_builder().collated)):
        raise mistake(
            f"cannot batch {rows.type}",
            "Only rows of one known shape can be stacked. Is it batched already?",
            "If not, pad the rows to one shape with cv.sequence_map.",
        )
    if drop_last and (pad or size is None):
        raise mistake("`drop_last` needs a batch size, and leaves no short batch to pad")
    optional: dict[str, Any] = {"drop_last": True} if drop_last else {}
    size = None if size is None and not pad else whole_number("size", size)
    return apply_locally(
        op.BATCHES,
        [vars_of(rows)],
        Sequence(padded_batch_of(row, size) if pad and size else batch_of(row)),
        placement_of(rows),
        size=size,
        pad=bool(pad),
        **length_of_training(epochs, steps),
        draw=next(current_builder().draws) if shuffle else None,
        **optional,
    )


def length_of_training(epochs: Any, steps: Any) -> dict[str, Any]:
    """Checks `epochs` and `steps`, and returns them as the settings of a `batches` equation."""
    if epochs is not None and steps is not None:
        raise mistake("give either epochs= or steps=, and not both")
    length = {
        "epochs": 1 if epochs is None else whole_number("epochs", epochs),
        "steps": None if steps is None else whole_number("steps", steps),
    }
    for name, most in _LONGEST.items():
        if (length[name] or 0) > most:
            raise mistake(
                f"`{name}` may be at most {most:,} in a round", "Use more rounds instead."
            )
    return length


def reduce(step: Callable[..., Any], initial: Any, sequence: Value, *args: Any) -> Value:
    """Folds a sequence into a state, at the party that holds the sequence.

    Type: `<(<U,T> -> U),{U}@CLIENTS,{T*}@CLIENTS> -> {U}@CLIENTS`, and likewise at the server.

    This is the language's loop, as used for local training. Within one element, the leading unknown
    sizes of all arrays are taken to be equal, as in a batch.

    Args:
        step: `step(state, element, *args)` returns the next state, of the same type.
        initial: The first state. A Python number in it takes the dtype and shape that `step` gives
            it.
        sequence: The elements, such as a client's rows or batches.
        *args: Further values and constants for `step`, as for `cv.map`.

    Returns:
        The state after the last element.

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def sum_of_squares(rows):
        ...     return cv.reduce(lambda total, x: total + x * x, 0, rows)
        >>> print(*sum_of_squares([[1, 2, 3], [4]]))
        14 16
    """
    element = _element(sequence, "reduce")
    at = common_placement((initial, sequence, args), "reduce")
    body, initial, state, operands = make_step(step, initial, element, args, at, batch=1)
    groups = [vars_of(gather(initial, at)), vars_of(gather(sequence, at)), operands]
    return apply_locally(op.REDUCE, groups, state, at, [body])


def sequence_map(function: Callable[..., Any], sequence: Value, *args: Any) -> Value:
    """Applies a function to each element of a sequence, at the party that holds it.

    Type: `<(T -> U),{T*}@CLIENTS> -> {U*}@CLIENTS`, and likewise at the server.

    Args:
        function: `function(element, *args)` returns the new element.
        sequence: The elements, such as a client's rows or batches.
        *args: Further values and constants for `function`, as for `cv.map`.

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def doubled(rows):
        ...     return cv.sequence_map(lambda x: 2 * x, rows)
        >>> first, second = doubled([[1, 2, 3], [4]])
        >>> print(*first)
        2 4 6
    """
    element = _element(sequence, "map over")
    at = common_placement((sequence, args), "compute on")
    body, result, operands = make_body(function, [element], args, at, batch=0)
    groups = [vars_of(gather(sequence, at)), operands]
    return apply_locally(op.SEQUENCE_MAP, groups, Sequence(result), at, [body])


def sequence_sum(sequence: Value) -> Value:
    """Adds up the elements of a sequence, at the party that holds it.

    Type: `{T*}@CLIENTS -> {T}@CLIENTS`, and likewise at the server.

    A total that overflows or is not finite counts as a failed `cv.require`.

    Args:
        sequence: Elements that hold numbers, in tensors of known shape.

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def own_totals(rows):
        ...     return cv.sequence_sum(rows)
        >>> print(*own_totals([[1, 2, 3], [4]]))
        6 4
    """
    element = _element(sequence, "add up")
    if reason := SUMMABLE.refusal(element):
        raise mistake(f"cannot add up {sequence.type}", reason.replace("cv.map", "cv.sequence_map"))
    types = tensors(element)

    def add(total: Any, item: Any) -> Any:
        return totals.add(total, [part for part, _, _ in trees.flatten(item, element)])

    def finish(total: Any) -> Any:
        results, fits = totals.finish(total, types)
        return trees.unflatten(element, results), fits

    result, fits = local.map(finish, reduce(add, totals.zeros(types), sequence))
    local.require(fits, "the total in cv.sequence_sum is not finite, or overflows its dtype")
    return result


def _element(sequence: Any, verb: str) -> Type:
    current_builder()
    member = member_of(sequence) if isinstance(sequence, Value) else None
    if not isinstance(member, Sequence):
        given = sequence.type if isinstance(sequence, Value) else f"a {type(sequence).__name__}"
        raise mistake(
            f"cannot {verb} {given}",
            "This needs a sequence, whose type ends in *, such as {float32*}@CLIENTS.",
            "For an array, use cv.map. The order in cv.reduce is step, initial, sequence.",
        )
    return member.element
