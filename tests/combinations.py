"""A small job for any choice of an algorithm, an aggregator, a model and a place."""

import numpy as np
import optax
import torch
from helpers import classification, clients_of, linear_model, with_buffers
from scipy.special import log_softmax, softmax

import covey as cv
from covey import aggregators as a

ALGORITHMS = [
    *("fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "fedprox"),
    *("scaffold", "fednova", "fedbn", "ditto", "fedsgd", "newton"),
]
NOISE = {"noise_multiplier": 0.5, "delta": 1e-5}
CHAINS = {
    "mean": lambda: None,
    "compress": a.compress,
    "top_k": lambda: a.chain(a.top_k(0.5), a.adaptive_clip()),
    "median": lambda: a.chain(a.clip(1.0), a.median()),
    "secure": lambda: a.secure(8.0),
    "central_noise": lambda: a.chain(a.clip(1.0), a.gaussian(**NOISE)),
    "shared_noise": lambda: a.chain(a.clip(1.0), a.gaussian(**NOISE), a.secure()),
}


def in_pytorch(native):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(5, 3))
    return cv.models.from_torch(module, torch.nn.functional.cross_entropy, native=native)


def loss(logits, y):
    return -log_softmax(logits, 1)[np.arange(len(y)), y].mean()


def train(weights, data, correct):
    x, y = data
    logits = x @ weights["w"] + weights["b"]
    errors = (softmax(logits, 1) - np.eye(3, dtype="float32")[y]) / len(y)
    step = correct({"w": x.T @ errors, "b": errors.sum(0)}, weights)
    return {name: weights[name] - 0.1 * step[name] for name in weights}, {"loss": loss(logits, y)}


MODELS = {
    "jax": linear_model,
    "buffers": with_buffers,
    "pytorch": lambda: in_pytorch(native=False),
    "native": lambda: in_pytorch(native=True),
    "python": lambda: cv.models.from_python(
        linear_model().params, train, predict=lambda w, x: x @ w["w"] + w["b"], loss=loss
    ),
}
PLACES = ["resumed", "side_by_side", "buffered", "ray", "sites"]


def job_of(algorithm, chain, model, place, rounds=2):
    arguments, options = [MODELS[model]()], {"aggregator": CHAINS[chain]()}
    if algorithm == "newton":
        options["l2"] = 1.0
    elif model != "python" or algorithm == "fedsgd":
        arguments.append(optax.sgd(0.1))
        options |= {} if algorithm == "fedsgd" else {"batch_size": 4}
    if algorithm == "fedbn":
        options["local"] = ["*.bias" if model in ("pytorch", "native") else "b"]
    made = getattr(cv.algorithms, algorithm)(*arguments, **options)
    test = None if algorithm in ("fedbn", "ditto") else classification(9)
    buffer = 3 if place == "buffered" else None  # all clients, so that none is stale
    return cv.Job(made, clients_of(8, 4, 12), rounds, test=test, buffer=buffer, seed=0)
