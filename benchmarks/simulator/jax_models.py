"""The workloads' models in plain JAX, for covey and FedJAX."""

import itertools

import jax
import numpy as np

WIDTHS = {"linear": [784, 10], "mlp": [784, 200, 200, 10], "cnn": [256, 120, 84, 10]}


def first_weights(name):
    rng = np.random.default_rng(0)

    def layer(*shape):
        scale = np.prod(shape[:-1]) ** -0.5
        return rng.uniform(-scale, scale, shape).astype("float32"), np.zeros(shape[-1], "float32")

    return {
        "conv": [layer(5, 5, 1, 6), layer(5, 5, 6, 16)] if name == "cnn" else [],
        "dense": [layer(*shape) for shape in itertools.pairwise(WIDTHS[name])],
    }


def apply(params, x):
    if params["conv"]:
        x = x.reshape(-1, 28, 28, 1)
    for w, b in params["conv"]:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, layout) + b)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = x.reshape(x.shape[0], -1)
    *hidden, (last_w, last_b) = params["dense"]
    for w, b in hidden:
        x = jax.nn.relu(x @ w + b)
    return x @ last_w + last_b
