"""Local code in which PyTorch runs a model on a batch, and JAX then works on its result."""

from collections.abc import Callable
from typing import Any

import jax

from covey.backends.pytorch.bodies import BatchBody
from covey.backends.pytorch.requests import UserModule, Wiring
from covey.ir import trees
from covey.ir.checker import batch_of
from covey.ir.precision import summed_in
from covey.ir.trees import Array
from covey.language.body_tracing import DeclaredFunction, name_of, trace_body
from covey.models import trials
from covey.models.model import BatchResult, Model, split_batch
from covey.types import Struct, Tensor, Type
from covey.types.analysis import tensors, with_leaves

KEY = Tensor("uint32", (2,))
Then = Callable[[BatchResult, Any, Any, Array], Any]


def after_module(
    model: Model,
    module: UserModule,
    then: Then,
    row: Type,
    parameters: dict[str, Type],
    needs_outputs: bool = False,
) -> DeclaredFunction:
    """A function of `parameters` that gives `then(result, gradient, y, rows)`.

    Among the parameters are `weights`, with its `params` and `buffers`, a `key`, and the `batch`.
    A module in training mode gets one row as its batch, and gives the `gradient` of its loss.
    Unless `then` `needs_outputs`, it gets neither those nor the labels `y`.
    """
    from covey.models.pytorch.choice import result_of

    whole = Struct(tuple(parameters.items()))
    places = trees.unflatten(whole, range(len(tensors(whole))))
    given = places["weights"]
    weights = [
        given[group][name] for group in ("params", "buffers") for name in getattr(model, group)
    ]
    seen = model.pytorch.inspected(trials.example(row), module.training)
    numbered = trees.unflatten(seen.outputs.type, range(len(tensors(seen.outputs.type))))
    found = numbered if needs_outputs else numbered | {"outputs": ()}
    shell, results = trees.split(found)
    types = _output_types(seen.outputs, row, module)
    labels, passed = trees.split(split_batch(places["batch"])[1] if needs_outputs else ())
    gradient = trees.type_of(model.params) if module.training else Struct()

    def after(pair: Any, gradient: Any, rows: Array, y: Any) -> Any:
        result = result_of(pair, (), rows, seen)
        loss = result.loss.astype(summed_in(trees.tensor_type(result.loss)).numpy)
        if needs_outputs:  # so that the outputs' rows and the labels' are known to be as many
            rows = jax.tree.leaves(y)[0].shape[0]
        return then(result._replace(loss=loss), gradient, y, rows)

    taken = [
        with_leaves(shell, (types[at] for at in results)),
        gradient,
        Tensor("int32"),
        with_leaves(labels, (tensors(whole)[at] for at in passed)),
    ]
    body, result = trace_body(after, taken, name_of(then), wide=True)
    batch, key = trees.split(places["batch"])[1], places["key"]
    wiring = Wiring(weights, batch, key, results, passed, module.training)
    declared = BatchBody(
        name_of(then), Struct.of(whole.parts), result, module, {"then": body}, wiring
    )
    return DeclaredFunction(then, declared)


def _output_types(outputs: trials.Outputs, row: Type, module: UserModule) -> list[Tensor]:
    """A size is unknown if it follows the number of rows, or could be a ragged row's length."""
    lengths = {
        size
        for type, shape in zip(tensors(batch_of(row)), module.example, strict=True)
        for known, size in list(zip(type.shape or (), shape, strict=True))[1:]
        if known is None
    }
    pairs = zip(outputs.shapes(2), outputs.shapes(3), tensors(outputs.type), strict=True)
    return [
        Tensor(
            type.dtype,
            tuple(
                None
                if a != b or (axis and lengths and a >= min(lengths) - 1 and two.ndim > 2)
                else a
                for axis, (a, b) in enumerate(zip(two.shape, three.shape, strict=True))
            ),
        )
        for two, three, type in pairs
    ]
