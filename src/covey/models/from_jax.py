"""Models written in JAX."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.backends.jax.body import operations_in
from covey.data.columns import rows_in
from covey.describing.calls import in_words
from covey.describing.code import code_digest
from covey.describing.models import model_in_words
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.precision import precision_of
from covey.ir.read_only import read_only
from covey.ir.trees import Array, type_of
from covey.language.constants import Constants, widened
from covey.language.values import is_tracing
from covey.models.model import BatchResult, Model, grows_with_rows, not_one_for_each_example
from covey.models.trials import row_types
from covey.types.analysis import AVERAGEABLE


def from_jax(
    params: Any, apply: Callable[..., Any], loss: Callable[..., Any], *, buffers: Any = None
) -> Model:
    """Makes a model from JAX parameters, a forward function and a loss.

    The batch size is symbolic while the functions are traced, so write `x.shape[0]` and not
    `len(x)`. Class labels count from 0, and a job refuses a negative label that the loss would take
    for another class.

    For running statistics or dropout, pass `buffers`. The model's weights are then the pair
    `(params, buffers)`. Close over a constant such as an attention mask, since an infinite buffer
    cannot be averaged. With the usual libraries:

    - Flax Linen: give `v["params"]` and `{"batch_stats": v["batch_stats"]}`. In `apply`, call
      `module.apply` on `{"params": params, **buffers}`, with `rngs={"dropout": key}` and
      `mutable=["batch_stats"]`.
    - Flax NNX: take both from `nnx.split(module, nnx.Param, nnx.BatchStat)`. In `apply`, call
      `nnx.merge(graph, params, buffers, copy=True)`, then `.train()` or `.eval()`, and return the
      outputs and `nnx.state(module, nnx.BatchStat)`.
    - Equinox: take `params` from `eqx.partition(module, eqx.is_inexact_array)`, and give the
      `eqx.nn.State` as `buffers`. In `apply`, use `eqx.combine` and `eqx.nn.inference_mode`, and
      `jax.vmap` over `x` and `jax.random.split(key, x.shape[0])`.

    Args:
        params: The initial parameters: any pytree of float arrays.
        apply: `apply(params, x)` returns a batch's outputs. With `buffers`,
            `apply(params, buffers, x, key, training)` returns `(outputs, buffers)`.
        loss: `loss(outputs, y)` returns one number for each example, or their mean or sum.
        buffers: The initial buffers, as a pytree. Pass `()` to get `key` and `training` alone.

    Examples:
        >>> model = cv.models.from_jax(
        ...     {"w": np.float32([1, 1])},
        ...     apply=lambda params, x: x @ params["w"],
        ...     loss=lambda outputs, y: (outputs - y) ** 2,
        ... )
        >>> batch = np.float32([[1, 2]]), np.float32([5])
        >>> print(model.loss(model.params, (), batch, None)[0])  # (3 - 5) ** 2
        4.0
    """
    if not callable(apply) or not callable(loss):
        raise mistake("from_jax takes parameters, then apply(params, x), then loss(outputs, y)")
    try:
        inspect.signature(apply).bind(*range(2 if buffers is None else 5))
    except TypeError:
        raise mistake(
            "`apply` takes (params, x), or with buffers= (params, buffers, x, key, training)",
            "For a key and the training mode with no buffers, pass buffers=().",
        ) from None
    params = _copied(params, "parameters")
    if reason := AVERAGEABLE.refusal(trees.type_of(params)):
        advice = "Parameters are floats. Put counters and tables in buffers=."
        raise mistake("cannot train these parameters", reason.splitlines()[0], advice)
    described = {"model": model_in_words(in_words(apply), params), "loss": in_words(loss)}
    code = code_digest(apply=apply, loss=loss)
    if buffers is None:
        run = _Run(lambda p, b, x, *_: (apply(p, x), b), loss, apply)
        return Model(params, (), run, loss, lambda p, b: p, described=described, code=code)

    def with_buffers(params: Any, buffers: Any, x: Any, key: Array, training: bool) -> Any:
        structure = jax.tree.structure(buffers)  # first, since Equinox's state is good for one use
        result = apply(params, buffers, x, key, training)
        if not isinstance(result, tuple) or list(map(jax.tree.structure, result[1:])) != [
            structure
        ]:
            raise mistake(
                "with buffers=, apply must return (outputs, buffers)",
                "The buffers that it returns must have the fields of those that it was given.",
            )
        return result

    run = _Run(with_buffers, loss, apply)
    buffers = _copied(buffers, "buffers")
    return Model(params, buffers, run, loss, lambda p, b: (p, b), described=described, code=code)


class _Run:
    """A model's `run`, from `apply(params, buffers, x, key, training)` and a loss."""

    def __init__(self, apply: Callable[..., Any], loss: Callable[..., Any], own: Any) -> None:
        """`own` is the user's function inside `apply`."""
        self._apply, self._loss, self._own = apply, loss, own
        self._is_wide: dict[Any, bool] = {}
        self._is_sum: dict[Any, bool] = {}

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> BatchResult:
        shell, arrays = trees.split((params, buffers, key, x, y))
        identity = row_types((x, y)), training

        def forward(wide: bool, arrays: list[Array]) -> tuple[Array, Any, Any]:
            params, buffers, key, x, y = trees.unflatten(shell, arrays)
            with widened() if wide else contextlib.nullcontext():
                # Labels are usually int64, which must not make the user's jnp.zeros(...) float64.
                with jax.enable_x64(True) if wide else precision_of(params, buffers, x):
                    outputs, updated = self._apply(params, buffers, x, key, training)
                return jnp.asarray(self._loss(outputs, y)), outputs, updated

        if is_tracing() or identity not in self._is_wide:
            constants = Constants(self._own, self._loss)
            with constants.refusing_draws("apply"):
                result = forward(wide := constants.are_wide, arrays)
                if not wide and constants.made_wide_by(functools.partial(forward, True), [arrays]):
                    result = forward(wide := True, arrays)
            self._is_wide[identity] = wide
        else:
            result = forward(wide := self._is_wide[identity], arrays)
        values, outputs, updated = result
        if values.shape[:1] not in ((), (rows_in(y),)) or _crosses_rows(self._loss, outputs, y):
            raise not_one_for_each_example(f"outputs {type_of(outputs)} and labels {type_of(y)}")

        def loss_of(copies: int) -> Array:
            data = trees.mapped(lambda a: np.ones((2 * copies, *a.shape[1:]), a.dtype), (x, y))
            given = trees.split((params, buffers, key, *data))[1]
            shapes = jax.eval_shape(lambda arrays: forward(wide, arrays)[1], given)
            guesses = jax.tree.map(lambda a: np.full(a.shape, 0.25).astype(a.dtype), shapes)
            with jax.core.eval_context():
                return self._loss(guesses, data[1])

        if identity not in self._is_sum:
            self._is_sum[identity] = not values.ndim and grows_with_rows(loss_of)
        return BatchResult(values, outputs, updated, self._is_sum[identity])


def _crosses_rows(losses: Callable[[Any, Any], Array], outputs: Any, y: Any) -> bool:
    """Whether the loss pairs every output with every label, because one is a column."""
    shapes = {getattr(array, "shape", None) for array in (outputs, y)}
    rows = rows_in(y)
    if isinstance(rows, int) or shapes != {(rows,), (rows, 1)}:
        return False
    equations = operations_in(jax.make_jaxpr(losses)(outputs, y).jaxpr)
    return any(getattr(v.aval, "shape", ()) == (rows, rows) for e in equations for v in e.outvars)


def _copied(tree: Any, what: str) -> Any:
    try:
        type, parts = trees.describe(tree, trees.tensor_type)
    except CoveyError as error:
        advice = "Give a pytree of arrays. Split an Equinox module with eqx.partition."
        raise mistake(f"cannot use these {what}", str(error), advice) from None
    return trees.unflatten(type, (read_only(x, trees.tensor_type(x).numpy) for x in parts))
