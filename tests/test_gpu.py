"""What a GPU needs in order to give a CPU's results. These tests run with or without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_bits, clients_of, linear_model

import covey as cv
from covey.backends.jax import callbacks


def precisions_in(job):
    """The precision of each matrix product in the code that a site would get."""
    texts = [body.exported.mlir_module() for body in job.program.bodies]
    lines = [line for text in texts for line in text.splitlines() if "stablehlo.dot_gen" in line]
    return {"".join(re.findall(r"precision = \[(\w+)", line)) for line in lines}


def linear_job():
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), batch_size=4)
    return cv.Job(algorithm, clients_of(4), rounds=1)


def test_products_keep_all_their_digits_unless_jax_is_told_otherwise():
    assert precisions_in(linear_job()) == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions_in(linear_job()) == {"HIGH"}


def test_many_additions_to_one_place_repeat_bit_for_bit():
    @cv.federated("{float32[100000]}@CLIENTS")
    def totals(values):
        def by_kind(x):
            return jnp.zeros(3).at[jnp.arange(len(x)) % 3].add(x)

        return cv.sum(cv.map(by_kind, values)), cv.map(by_kind, cv.sum(values))

    values = list(np.random.default_rng(0).normal(size=(4, 100_000)).astype("float32"))
    first = totals(values)
    for _ in range(5):
        assert_same_bits(totals(values), first)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "float64", "int64", "complex64"])
def test_arrays_that_are_copied_to_python_and_back_keep_their_bits(dtype):
    arrays = [(np.arange(6).reshape(2, 3) * 2**33 / 7).astype(jnp.dtype(dtype)), np.float64(0.1)]
    seen = []

    def echo(given, write):
        seen.extend(map(np.array, given))
        write(given)

    call = callbacks.Call("echo", "", echo, {})
    with jax.enable_x64(True):
        found = jax.jit(lambda *x: callbacks._by_copying(*x, callback=call, results=x))(*arrays)
    assert_same_bits([list(map(np.asarray, found)), seen], [arrays, arrays])
