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

_LONGEST = {"epochs": 10**4, "steps": 10**6}  # the order of all their rows is made at once


def batches(
    rows: Value,
    size: int | None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    pad: bool = False,
) -> Value:
    """Stack `rows` into batches of `size`, or into one if it is None, `epochs` times over.

    With `steps` in place of `epochs`, it goes through the rows as often as it takes to give so many
    batches. An epoch's last batch may be short, and no batch is empty. `shuffle` draws a new order
    for each party, round and epoch. With `pad`, a short batch repeats its last row up to `size`,
    and each element is the pair of a batch and which of its rows are real.
    """
    row = _element(rows, "batch")
    if any(tensor.fixed_shape is None for tensor in tensors(row)) or not tensors(row):
        raise mistake(
            f"cannot batch {rows.type}",
            "Only rows of one known shape can be stacked. Is it batched already?",
            "If not, pad the rows to one shape with cv.sequence_map.",
        )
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
    )


def length_of_training(epochs: Any, steps: Any) -> dict[str, Any]:
    """The two settings, checked."""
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
    """Start from `initial`, and take `state = step(state, element, *args)` for each element."""
    element = _element(sequence, "reduce")
    at = common_placement((initial, sequence, args), "reduce")
    body, initial, state, operands = make_step(step, initial, element, args, at, batch=1)
    groups = [vars_of(gather(initial, at)), vars_of(gather(sequence, at)), operands]
    return apply_locally(op.REDUCE, groups, state, at, [body])


def sequence_map(function: Callable[..., Any], sequence: Value, *args: Any) -> Value:
    """The sequence of `function(element, *args)`."""
    element = _element(sequence, "map over")
    at = common_placement((sequence, args), "compute on")
    body, result, operands = make_body(function, [element], args, at, batch=0)
    groups = [vars_of(gather(sequence, at)), operands]
    return apply_locally(op.SEQUENCE_MAP, groups, Sequence(result), at, [body])


def sequence_sum(sequence: Value) -> Value:
    """Add up the elements of a sequence, at the party that holds it."""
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
