"""Forms of some operations that a CPU runs faster. Other platforms keep the originals."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from covey.ir.convolutions import convolution
from covey.ir.products import has_faster_form, product_over_rows
from covey.ir.trees import Array

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}


def evaluate(jaxpr: Jaxpr, consts: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    """Evaluate `jaxpr`, which must need no further differentiation, with a CPU's forms added."""
    values: dict[Var, Array] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arrays], strict=True)
    )

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = list(map(read, equation.invars))
        original = functools.partial(primitive.bind, **primitive.get_bind_params(params))
        if form := _form_of(equation):
            on_cpu = functools.partial(form, **params)
            results = [lax.platform_dependent(*operands, cpu=on_cpu, default=original)]
        elif _calls_any_with_form(equation):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            inner = inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())
            results = evaluate(inner.jaxpr, inner.consts, operands)
        else:
            with equation.ctx.manager:
                result = original(*operands)
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _calls_any_with_form(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _CALLS and any(
        _form_of(inner) or _calls_any_with_form(inner)
        for jaxpr in jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )


def _form_of(equation: JaxprEqn) -> Callable[..., Array] | None:
    primitive, params = equation.primitive, equation.params
    shapes = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if primitive is lax.conv_general_dilated_p:
        return convolution
    if primitive is lax.dot_general_p and has_faster_form(shapes, params):
        return product_over_rows
    if primitive is lax.select_and_scatter_add_p and _is_tiled_maximum(shapes[1], params):
        return _pooling_gradient
    return None


def _is_tiled_maximum(shape: Any, params: dict[str, Any]) -> bool:
    """Whether this is the gradient of max pooling whose windows cover each entry once."""
    window = params["window_dimensions"]
    return (
        params["select_prim"] is lax.ge_p
        and window == params["window_strides"]
        and not any(map(any, params["padding"]))
        and all(
            w == 1 or (isinstance(n, int) and n % w == 0)
            for n, w in zip(shape, window, strict=True)
        )
    )


def _pooling_gradient(gradient: Array, x: Array, window_dimensions: Any, **_: Any) -> Array:
    """Send each window's gradient to its first greatest entry, with no scatter.

    The windows' entries go first, so that `argmax` runs along whole images however few channels
    they have. Comparisons in its place would be fused, and then repeated for each entry.
    """
    pairs = list(zip(gradient.shape, window_dimensions, strict=True))
    tiles = x.reshape([size for pair in pairs for size in pair])
    across, within = range(0, tiles.ndim, 2), range(1, tiles.ndim, 2)
    ranks = np.arange(math.prod(window_dimensions), dtype=np.int32)
    entries = tiles.transpose(*within, *across).reshape(len(ranks), *gradient.shape)
    first = jnp.expand_dims(lax.argmax(entries, 0, np.int32), within)
    chosen = first == np.expand_dims(ranks.reshape(window_dimensions), tuple(across))
    return jnp.where(chosen, jnp.expand_dims(gradient, within), 0).reshape(x.shape)
