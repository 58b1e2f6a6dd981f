"""PyTorch's LSTM, GRU and plain RNN as loops, so that compile time does not grow with length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.layers import Draws, dropped, linear
from covey.ir.trees import Array

State = tuple[Array, ...]  # the hidden state comes first
Cell = Callable[[Array, Array, State], State]  # from the products of the input and of that state


def lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    """One LSTM step. A sigmoid is a scaled tanh, so one tanh computes all four gates."""
    scale = np.repeat([0.5, 0.5, 1, 0.5], state[1].shape[-1]).astype(from_input.dtype)
    gates = jnp.tanh((from_input + from_hidden) * scale) * scale + (1 - scale)
    admit, keep, candidate, show = jnp.split(gates, 4, -1)
    memory = keep * state[1] + admit * candidate
    return show * jnp.tanh(memory), memory


def gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    x, h = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    candidate = jnp.tanh(x[2] + _sigmoid(x[0] + h[0]) * h[2])
    return (candidate + _sigmoid(x[1] + h[1]) * (state[0] - candidate),)


def plain_cell(activation: Callable[[Array], Array]) -> Cell:
    return lambda from_input, from_hidden, state: (activation(from_input + from_hidden),)


def _sigmoid(x: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def recurrent(
    cell: Cell,
    draws: Draws,
    x: Array,
    first: Any,
    weights: Sequence[Array],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Array, ...]:
    """The last layer's outputs, and then each part of the final state, as PyTorch gives them."""
    each, directions = 2 + 2 * has_biases, 1 + bidirectional
    if len(weights) != each * layers * directions:
        raise Unconvertible("an LSTM with proj_size")
    first = first if isinstance(first, list | tuple) else [first]
    x, finals = x.swapaxes(0, 1) if batch_first else x, list[State]()
    for layer in range(layers):
        if layer and training and dropout:
            x = dropped(draws, x, dropout)
        outputs = []
        for backwards in range(directions):
            i = len(finals)
            of_input, of_hidden, *biases = weights[i * each : (i + 1) * each]
            input_bias, hidden_bias = biases or [jnp.zeros(len(of_input), x.dtype)] * 2
            inputs = linear(x, of_input, input_bias)
            state = tuple(part[i] for part in first)
            hidden, final = _loop(cell, bool(backwards), of_hidden, hidden_bias, inputs, state)
            outputs.append(hidden)
            finals.append(final)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loop(
    cell: Cell, backwards: bool, weight: Array, bias: Array, inputs: Array, state: State
) -> tuple[Array, State]:
    return _forward(cell, backwards, weight, bias, inputs, state)[0]


def _forward(
    cell: Cell, backwards: bool, weight: Array, bias: Array, inputs: Array, state: State
) -> tuple[tuple[Array, State], Any]:
    transposed = lax.optimization_barrier(weight.T)

    def step(state: State, from_input: Array) -> tuple[State, Any]:
        from_hidden = state[0] @ transposed + bias
        new = cell(from_input, from_hidden, state)
        return new, (new[0], (from_hidden, state))

    final, (hidden, seen) = lax.scan(step, state, inputs, reverse=backwards)
    return (hidden, final), (weight, inputs, *seen)


def _backward(cell: Cell, backwards: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """The weights' gradient is one large product after the loop, and not a small one each step."""
    (weight, inputs, from_hidden, states), (of_outputs, of_final) = saved, cotangents

    def step(of_state: State, at: Any) -> tuple[State, Any]:
        of_output, *operands = at
        pull_back = jax.vjp(cell, *operands)[1]
        of_input, of_hidden, earlier = pull_back((of_state[0] + of_output, *of_state[1:]))
        return (earlier[0] + of_hidden @ weight, *earlier[1:]), (of_input, of_hidden)

    along = of_outputs, inputs, from_hidden, states
    of_first, (of_inputs, of_hidden) = lax.scan(step, of_final, along, reverse=not backwards)
    of_weight = jnp.einsum("rg,rh->gh", _rows(of_hidden), _rows(states[0]))
    return of_weight, of_hidden.sum((0, 1)), of_inputs, of_first


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


_loop.defvjp(_forward, _backward)
