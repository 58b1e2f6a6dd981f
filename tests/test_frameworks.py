"""Data and models as other libraries hold them."""

import datasets
import equinox as eqx
import flax.linen
import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from helpers import assert_close, assert_same_bits, classification, linear_model, without_times
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import covey as cv
from covey.data.columns import inputs_and_labels

X, Y = classification(1500)
LOSS = optax.softmax_cross_entropy_with_integer_labels


class Items(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(Y)

    def __getitem__(self, i):
        return self.item(i)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


class Halved(TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x / 2, y


def tensors():
    return torch.from_numpy(X).requires_grad_(), torch.from_numpy(Y)


def table():
    return datasets.Dataset.from_dict({"features": X, "label": Y})


FORMS = {
    "tensors": tensors,
    "lists of tensors": lambda: tuple(map(list, tensors())),
    "dict": lambda: dict(zip("xy", tensors(), strict=True)),
    "TensorDataset": lambda: TensorDataset(*tensors()),
    "its subclass": lambda: Halved(tensors()[0] * 2, tensors()[1]),
    "Subset": lambda: Subset(TensorDataset(*tensors()), range(len(Y))),
    "Dataset": lambda: Items(lambda i: [torch.from_numpy(X[i]), int(Y[i])]),
    "Dataset of dicts": lambda: Items(lambda i: {"labels": Y[i], "pixels": X[i].tolist()}),
    "IterableDataset": Stream,
    "Hugging Face": table,
    "Hugging Face for PyTorch": lambda: table().with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_clients_that_arrays_give(form):
    clients, expected = (cv.data.dirichlet(data, 3, 0.5) for data in (FORMS[form](), (X, Y)))
    assert_same_bits([inputs_and_labels(client) for client in clients], list(expected))


def test_a_hugging_face_data_set_trains_and_tests_as_it_is():
    def record(clients, test):
        algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), batch_size=250)
        return without_times(cv.simulate(cv.Job(algorithm, clients, 1, test=test)).history)

    owner = 1.7e9 + np.arange(len(Y)) % 2
    by_column = cv.data.by_key(table().add_column("owner", owner), "owner")
    assert record(by_column, table()) == record(cv.data.by_key((X, Y), owner), (X, Y))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: DataLoader(TensorDataset(*tensors())), r"Give its \.dataset"),
        (lambda: datasets.DatasetDict(train=table()), r"splits \['train'\]"),
        (lambda: table().to_iterable_dataset(), "stream"),
        (lambda: datasets.Dataset.from_dict({"ids": [[1], [1, 2]]}), "`ids` has rows that differ"),
        (lambda: Items(lambda i: torch.zeros(1 + i % 2)), "differ in shape"),
        (lambda: Items(lambda i: torch.zeros(1 + (i >= 1024))), "differ in shape"),
    ],
)
def test_data_that_cannot_be_read_is_explained(data, message):
    with pytest.raises(cv.CoveyError, match=message):
        cv.data.iid(data(), 1)


class Linen(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x, training):
        x = flax.linen.BatchNorm(not training, momentum=0.0)(x)
        return flax.linen.Dense(3)(flax.linen.Dropout(0.1, deterministic=not training)(x))


def with_linen():
    module = Linen()
    variables = module.init(jax.random.key(0), X[:2], training=False)

    def apply(params, buffers, x, key, training):
        variables = {"params": params, **buffers}
        return module.apply(variables, x, training, rngs={"dropout": key}, mutable=["batch_stats"])

    buffers = {"batch_stats": variables["batch_stats"]}
    return cv.models.from_jax(variables["params"], apply, LOSS, buffers=buffers)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(5, momentum=0.0, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x, rngs):
        return self.head(self.dropout(self.norm(x), rngs=rngs))


def with_nnx():
    graph, params, buffers = nnx.split(Network(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)

    def apply(params, buffers, x, key, training):
        module = nnx.merge(graph, params, buffers, copy=True)
        module.train() if training else module.eval()
        return module(x, nnx.Rngs(dropout=key)), nnx.state(module, nnx.BatchStat)

    return cv.models.from_jax(params, apply, LOSS, buffers=buffers)


def with_equinox():
    def build():
        norm = eqx.nn.BatchNorm(5, "batch", momentum=0.0, mode="ema")
        head = eqx.nn.Linear(5, 3, key=jax.random.key(0))
        return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.1), head])

    module, state = eqx.nn.make_with_state(build)()
    params, static = eqx.partition(module, eqx.is_inexact_array)

    def apply(params, state, x, key, training):
        module = eqx.nn.inference_mode(eqx.combine(params, static), not training)
        each = jax.vmap(lambda x, k: module(x, state, key=k), out_axes=(0, None), axis_name="batch")
        return each(x, jax.random.split(key, x.shape[0]))

    return cv.models.from_jax(params, apply, LOSS, buffers=state)


@pytest.mark.parametrize("build", [with_linen, with_nnx, with_equinox])
def test_jax_libraries_with_state_and_dropout(build, tmp_path):
    model, clients = build(), cv.data.iid((X + 5, Y), 3)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(2.0), batch_size=None)
    job = cv.Job(algorithm, clients, 20, test=(X + 5, Y))
    run = cv.simulate(job, tmp_path)
    assert run.history[-1]["test_accuracy"] > 0.9
    assert run.history[-1]["test_loss"] < run.history[-1]["train_loss"]  # which has dropout
    assert jax.tree.structure(run.weights) == jax.tree.structure((model.params, model.buffers))
    means = [x for x in jax.tree.leaves(run.weights[1]) if x.mean() > 4]
    assert_close(means, [X.mean(0) + 5])
    assert_same_bits(cv.simulate(job, tmp_path).weights, run.weights)


@pytest.mark.parametrize("build", [with_linen, with_nnx])
def test_fedbn_finds_flax_s_batch_norm(build):
    kept = cv.algorithms.fedbn(build(), optax.sgd(0.1)).client_state["local"]["params"]
    assert [x.shape for x in kept.values()] == [(5,), (5,)]
