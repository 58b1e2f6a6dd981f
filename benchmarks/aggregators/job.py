"""FedAvg on Fashion-MNIST: 100 clients at Dirichlet 0.5, and 10 a round."""

import functools
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import covey as cv

sys.path.append(str(Path(__file__).resolve().parents[1] / "results"))
from fashion_images import load
from lenet import lenet


def apply(layers, x):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def mlp(seed):
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(0, (2 / m) ** 0.5, (m, n)).astype("float32"), np.zeros(n, "float32"))
        for m, n in itertools.pairwise([784, 200, 200, 10])
    ]
    return cv.models.from_jax(layers, apply, optax.softmax_cross_entropy_with_integer_labels)


def job(seed, rounds=100, test=True, faults=None, small=False, **options):
    """The model is 784-200-200-10, or if `small` LeNet, with about 20 steps a round."""
    model, batch = (lenet(seed), 32) if small else (mlp(seed), 10)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.05), batch_size=batch, **options)
    clients = cv.data.dirichlet(images("train"), clients=100, alpha=0.5, seed=seed)
    rows = images("t10k") if test else None
    return cv.Job(algorithm, clients, rounds, cohort=10, seed=seed, test=rows, faults=faults)


images = functools.cache(load)
