"""A client's training in one round, as one loop that PyTorch runs.

It gives what the loops of `local_steps` give. A correction of the gradient, and an Optax optimizer,
are pieces of JAX code that the loop calls.
"""

from typing import Any

from covey import language as cv
from covey.algorithms.local_steps import Descent
from covey.algorithms.optimizers import with_new_keys
from covey.algorithms.torch_optimizers import TorchOptimizer
from covey.backends.pytorch.bodies import TrainingBody
from covey.backends.pytorch.optimizers import STANDARD
from covey.backends.pytorch.requests import Steps, UserModule
from covey.errors import CoveyError
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.program import Group
from covey.ir.trees import Array, type_of
from covey.language import Value
from covey.language.body_tracing import trace_body
from covey.language.operands import apply_locally, conform, make_body
from covey.language.values import member_of, vars_of
from covey.models import trials
from covey.models.model import Model
from covey.types import CLIENTS, Struct, Tensor, Type

_NOISE = "sends it by name under gaussian, since a graph's running time can tell of the rows"


class NeedsTheLoss(CoveyError):
    """The optimizer evaluates the loss itself, as a line search does, so JAX must run the loop."""


def in_pytorch(
    model: Model,
    module: UserModule,
    descent: Descent,
    optimizer: TorchOptimizer | None,
    start: Value,
    batches: Value,
    row: Type,
    context: Any,
    accumulation_steps: int,
    has_noise: bool,
) -> Value:
    """With no `optimizer`, the one in `descent` takes the steps."""
    params, buffers = type_of(model.params), type_of(model.buffers)
    what = "`start` must hold the model's weights"
    weights = conform((start.params, start.buffers), Struct.of([params, buffers]), CLIENTS, what)
    key, parts = cv.key(cv.CLIENTS), dict[str, Any]()
    state: Group = ()
    around: Group = ()
    if correct := descent.correct:
        part, _, around = make_body(correct, [params] * 2, [context], CLIENTS, like=params)
        if part.passes_through() != dict(enumerate(range(len(model.params)))):
            parts["correct"] = part
    if optimizer is None:

        def begin(params: Any, round: Array, key: Array) -> Any:
            return with_new_keys(descent.optimizer(round).init(params), key)

        def step(params: Any, state: Any, gradient: Any, loss: Array, round: Array) -> Any:
            extra = {"value": loss, "value_fn": _no_loss}
            return descent.optimizer(round).step(params, state, gradient, **extra)

        first = cv.map(begin, start.params, start.round, key)
        state, new = vars_of(first), Struct.of([params, member_of(first)])
        takes = [*new.parts, params, Tensor("float32"), member_of(start.round)]
        parts["step"], _ = trace_body(step, takes, "the optimizer's step", like=new)
    recipe = optimizer.recipe if optimizer else None
    is_sum = model.pytorch.inspected(trials.example(row), True).is_sum
    labels = trees.split(module.pair[1])[1]
    settings = Steps(recipe, descent.max_grad_norm, accumulation_steps, labels, is_sum)
    groups = vars_of(batches), vars_of(key), state, vars_of(start.round), around
    members = [Struct.of(var.type.member for var in group) for group in groups[2:]]
    parameters = Struct.of([params, buffers, member_of(batches), member_of(key), *members])
    kind = optimizer.kind if optimizer and recipe and recipe.kind not in STANDARD else None
    by_name = f"cannot export the optimizer {kind.__name__}" if kind else _NOISE * has_noise
    result = TrainingBody.result_of(params, buffers)
    body = TrainingBody(
        "its training loop",
        parameters,
        result,
        module,
        parts,
        settings,
        kind,
        by_name=by_name,
    )
    operands = vars_of(weights) + tuple(var for group in groups for var in group)
    return apply_locally(op.MAP, [operands], result, CLIENTS, [body])


def _no_loss(*_: Any, **__: Any) -> Array:
    raise NeedsTheLoss
