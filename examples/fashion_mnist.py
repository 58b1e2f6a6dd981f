"""The 784-200-200-10 network of McMahan et al. (2017) on Fashion-MNIST (Xiao et al. 2017).

The images come from Debian's package `dataset-fashion-mnist`, or from the folder that the variable
FASHION_MNIST names. Run with `covey simulate`.
"""

import gzip
import itertools
import os
from pathlib import Path

import jax
import numpy as np
import optax

import covey as cv

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part):
    def read(name, header):
        return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images / np.float32(255), read(f"{part}-labels-idx1-ubyte.gz", 8).astype("int32")


def apply(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


if not FOLDER.is_dir():
    raise SystemExit(f"{FOLDER} is missing. Run: apt-get install dataset-fashion-mnist")

rng = np.random.default_rng(0)
layers = [
    {"w": rng.normal(0, (2 / m) ** 0.5, (m, n)).astype("float32"), "b": np.zeros(n, "float32")}
    for m, n in itertools.pairwise([784, 200, 200, 10])
]
model = cv.models.from_jax(layers, apply, optax.softmax_cross_entropy_with_integer_labels)
algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=10)
job = cv.Job(algorithm, cv.data.iid(load("train"), 100), rounds=100, cohort=10, test=load("t10k"))
