"""`cv.upload` and `cv.collect`: what the server does with each client's message."""

import jax.numpy as jnp
import numpy as np
import pytest

import covey as cv

NUMBERS = "{float32}@CLIENTS"


@cv.python("float32", returns="float32")
def in_python(x):
    return x


def test_only_what_is_uploaded_travels():
    @cv.federated("{uint8}@CLIENTS", "float32[100]@SERVER")
    def spread(code, table):
        return cv.sum(cv.map(jnp.multiply, cv.upload(code), cv.broadcast(table) + 1))

    assert (spread([1, 2], np.ones(100, "float32")) == 6).all()
    assert "each client receives nothing and sends 1 byte" in cv.explain(spread)


def test_a_check_on_an_upload_leaves_its_client_out_of_the_whole_exchange(program):
    @program(NUMBERS)
    def small(x):
        cv.require(cv.upload(x) < 5, "it is large")
        return cv.sum(x), cv.collect(x)

    with pytest.warns(cv.CoveyWarning, match="it is large"):
        total, stack = small([1.0, 9.0, 2.0])
    assert (total, stack.tolist()) == (3, [1, 2])


def test_collecting_from_nobody_is_void(program):
    @program(NUMBERS)
    def none(x):
        cv.require(x > 5, "it is small")
        return cv.collect(x)

    with pytest.raises(cv.CoveyError, match="no client counted"):
        none([1.0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cv.upload(x) + 1, "a client cannot keep"),
        (lambda x: cv.sum(cv.map(in_python, cv.upload(x))), "cannot take what comes of cv.upload"),
        (
            lambda x: cv.sum((up := cv.upload(x)) - cv.broadcast(cv.mean(up))),
            "an aggregation of the same exchange",
        ),
    ],
)
def test_an_upload_stays_at_the_server_and_in_its_exchange(function, message):
    with pytest.raises(cv.CoveyError, match=message):
        cv.federated(NUMBERS)(function)([1.0])
