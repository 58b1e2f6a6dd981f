"""A 64-bit value keeps its meaning, by whichever route it reaches local code."""

import functools
import random
from types import SimpleNamespace

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import clients_of, linear_model
from sklearn.preprocessing import MinMaxScaler

import covey as cv

TIMES = [1_700_000_001.0, 1_700_000_031.0]
SCALARS = tuple(map(np.float64, TIMES))
LARGE = 5_000_000_001


class Holder:
    shared = np.array(TIMES)

    def __init__(self, value):
        self.value = value

    def gap(self, zero):
        return jnp.diff(self.value + zero)[0]


def gap(times, zero):
    return jnp.diff(zero + times)[0]


def closing_over(times):
    return lambda zero: gap(times, zero)


def used_before():
    """JAX keeps the 32-bit copy that the user's own compiled function made."""
    times = np.array(TIMES)
    own = jax.jit(lambda zero: zero + times)
    own(0.0)
    return lambda zero: gap(times, zero) + 0 * len([own])


ROUTES = {
    "a closure": lambda: closing_over(np.array(TIMES)),
    "scalars": lambda: lambda zero, t=SCALARS: (zero + t[1]) - t[0],
    "a partial": lambda: functools.partial(gap, np.array(TIMES)),
    "a method": lambda: Holder(np.array(TIMES)).gap,
    "a class": lambda: lambda zero: gap(Holder.shared, zero),
    "a dict in a namespace": lambda: (
        lambda zero, n=SimpleNamespace(d={"t": np.array(TIMES)}): gap(n.d["t"], zero)  # noqa: B008
    ),
    "a compiled function": lambda: jax.jit(closing_over(np.array(TIMES))),
    "a library's object": lambda: (
        lambda zero, s=MinMaxScaler().fit([TIMES]): gap(s.data_min_, zero)  # noqa: B008
    ),
    "a data frame": lambda: (
        lambda zero, f=pd.DataFrame({"t": TIMES}): gap(f["t"].to_numpy(), zero)  # noqa: B008
    ),
    "an array that it makes": lambda: lambda zero: gap(np.array(TIMES), zero),
    "a list": lambda: lambda zero: gap(jnp.asarray(TIMES), zero),
    "a literal": lambda: lambda zero: gap(jnp.array([1_700_000_001.0, 1_700_000_031.0]), zero),
    "a tensor": lambda: (
        lambda zero, t=torch.tensor(TIMES, dtype=torch.float64): gap(t.numpy(), zero)  # noqa: B008
    ),
    "an array in use": used_before,
}


@pytest.mark.parametrize("route", ROUTES)
def test_timestamps_keep_their_gap(route, program):
    function = ROUTES[route]()
    assert program("float32@SERVER")(lambda x: cv.map(function, x))(0.0) == 30


@pytest.mark.parametrize("route", ["a closure", "a method", "an array that it makes", "a list"])
def test_timestamps_keep_their_gap_in_a_model(route):
    function = ROUTES[route]()
    model = cv.models.from_jax(
        np.float32(1), lambda w, x: w * x * function(x[0] * 0), optax.l2_loss
    )
    clients = cv.data.from_clients([(np.float32([1]), np.float32([0]))])
    run = cv.simulate(cv.Job(cv.algorithms.fedavg(model, optax.sgd(1e-3)), clients, 1))
    assert (run.history[0]["train_loss"], run.weights.dtype) == (450, np.float32)


@pytest.mark.parametrize("value", [np.int64(LARGE), np.array(LARGE), np.uint64(LARGE)])
def test_a_large_integer_in_an_attribute_keeps_every_bit(value, program):
    holder = Holder(value)
    add = program("uint32@SERVER")(lambda x: cv.map(lambda x: x + holder.value, x))
    assert add(0) == LARGE


@pytest.mark.parametrize(
    "constant", [np.array([0.1, 0.2]), 1 / np.sqrt(3), np.array([0, -1e30]), np.arange(2)]
)
def test_a_constant_that_is_only_rounded_leaves_the_code_in_32_bits(constant):
    scale = cv.federated("float32@SERVER")(lambda x: cv.map(lambda x: x * np.copy(constant), x))
    assert scale(1.0).dtype == np.float32


def test_python_floats_that_need_64_bits_get_them():
    assert cv.federated(lambda t: cv.max(t) - cv.min(t))(TIMES) == 30
    assert cv.federated(lambda t: cv.map(jnp.diff, t["t"]))({"t": [1, 2.5, 1_700_000_001]})[1] % 1
    clock = cv.Algorithm(lambda now, rows: (now + 30, {}), state=TIMES[0])
    assert cv.simulate(cv.Job(clock, clients_of(1), 1)).state == TIMES[1]


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return {"time": TIMES[i], "both": [0.1, TIMES[i]], "small": 0.1 * i}


@pytest.mark.parametrize(
    "make", [Pairs, lambda: datasets.Dataset.from_list(list(map(Pairs().__getitem__, range(2))))]
)
def test_a_data_set_narrows_only_floats_that_are_merely_rounded(make):
    (rows,) = cv.data.from_clients([make()])
    assert (rows["time"].tolist(), rows["both"][:, 1].tolist()) == (TIMES, TIMES)
    assert rows["small"].dtype == np.float32


def test_an_integer_that_floats_cannot_hold_is_not_put_among_them():
    frame = pd.DataFrame({"id": [2**53 + 1, 2], "x": [0.5, 1]})
    with pytest.raises(cv.CoveyError, match="9007199254740993 among floats"):
        cv.data.iid(frame, 1)


def test_decimals_in_parquet_are_numbers(tmp_path):
    texts = {"price": ["1.250", "2.750"], "count": [str(2**53 + 1), "2"]}
    kinds = pyarrow.decimal128(9, 3), pyarrow.decimal128(18, 0)
    columns = [pyarrow.array(x).cast(kind) for x, kind in zip(texts.values(), kinds, strict=True)]
    pyarrow.parquet.write_table(pyarrow.table(columns, list(texts)), tmp_path / "a.parquet")
    (rows,) = cv.data.from_parquet(tmp_path)
    assert (rows["price"].tolist(), rows["count"].tolist()) == ([1.25, 2.75], [2**53 + 1, 2])


def test_a_python_body_has_the_users_own_precision():
    @cv.python("float64", returns="float64")
    def same(x):
        return jnp.asarray(x)

    jax.config.update("jax_enable_x64", True)
    try:
        assert cv.federated("float64@SERVER")(lambda x: cv.map(same, x))(TIMES[0]) == TIMES[0]
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("source", [np.random, random, np.random.default_rng(0), random.Random(0)])
def test_a_draw_that_tracing_would_freeze_is_refused(source):
    with pytest.raises(cv.CoveyError, match="Every client would get that one draw"):
        cv.federated("{float32}@CLIENTS")(lambda x: cv.map(lambda x: x + source.random(), x))
    first = linear_model()
    model = cv.models.from_jax(
        first.params, lambda p, x: x @ p["w"] * source.random(), first.losses
    )
    with pytest.raises(cv.CoveyError, match="Every client would get that one draw"):
        cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients_of(4), 1)
