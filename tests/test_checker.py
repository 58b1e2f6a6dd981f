"""Corrupt a valid program, and see that the checker says where and why."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

import covey as cv
from covey.ir import intrinsics as op
from covey.ir.checker import check
from covey.ir.program import Var
from covey.types import parse


@cv.federated("{float32*}@CLIENTS", "float32@SERVER", "{int32}@CLIENTS")
def valid(rows, start, n):
    shared = cv.broadcast(start)
    batches = cv.batches(rows, 2, shuffle=True)
    total = cv.reduce(lambda total, batch: total + batch.sum(), shared, batches)
    scaled = cv.map(jnp.multiply, total, n)
    return cv.mean(scaled, n), cv.secure_sum(n, bound=5), cv.key(cv.SERVER)


ROWS, START, N = valid.program.inputs
BROADCAST, BATCHES, REDUCE, MAP, MEAN, SECURE_SUM, KEY = valid.program.equations


def result(text):
    return {"results": (Var(parse(text)),)}


def test_the_printed_form_is_stable():
    lines = [line.partition("  #")[0] for line in str(valid).splitlines()]
    assert (
        lines[0]
        == "program valid(v0: {float32*}@CLIENTS, v1: float32@SERVER, v2: {int32}@CLIENTS):"
    )
    assert lines[4] == "  v6: {float32}@CLIENTS = map[multiply](v5, v2)"
    assert lines[-1] == "  return v7, v8, v9"
    check(valid.program)


@pytest.mark.parametrize(
    ("equation", "change", "message"),
    [
        (BROADCAST, {"operands": (MEAN.results,)}, "used before it is defined"),
        (BROADCAST, {"results": (N,)}, "defined twice"),
        (BROADCAST, {"operands": ((N,),)}, "fits no signature of broadcast"),
        (BROADCAST, result("int32@CLIENTS"), "T cannot be at once <float32> .* and <int32>"),
        (BATCHES, result("{float32[?,1]*}@CLIENTS"), "batches cannot have the type"),
        (BATCHES, {"settings": {**BATCHES.settings, "size": 0}}, "`size` cannot be 0"),
        (BATCHES, {"settings": {}}, "batches takes"),
        (REDUCE, {"operands": ((N,), *REDUCE.operands[1:])}, "fits no signature of reduce"),
        (MAP, {"operands": ((START, N),)}, "mixes the server's with the clients'"),
        (MAP, {"bodies": ()}, "fits no signature of map"),
        (MAP, result("float32@CLIENTS"), "fits no signature of map"),
        (MAP, {**result("float32@SERVER"), "placement": cv.SERVER}, "fits no signature of map"),
        (MEAN, {"operands": ((N,),), **result("int32@SERVER")}, "does not hold floats"),
        (MEAN, {"operands": (MAP.results, (ROWS,))}, "mean cannot have the type"),
        (MEAN, {"intrinsic": op.SUM}, "fits no signature of sum"),
        (SECURE_SUM, result("int8@SERVER"), "secure_sum cannot have the type"),
        (
            SECURE_SUM,
            {"settings": {"bounds": (-1,), "modular": False, "threshold": 0}},
            "`bounds` cannot be",
        ),
        (KEY, {"settings": {"draw": BATCHES.settings["draw"]}}, "random draw is defined twice"),
    ],
)
def test_a_corrupt_equation_is_found(equation, change, message):
    equations = [replace(e, **change) if e is equation else e for e in valid.program.equations]
    with pytest.raises(cv.CoveyError, match=message) as caught:
        check(replace(valid.program, equations=tuple(equations)))
    (marked,) = (line for line in str(caught.value).splitlines() if line.startswith("  >"))
    assert marked.endswith(equation.source)


def test_outputs_must_have_the_declared_type():
    with pytest.raises(cv.CoveyError, match="output variables do not have the type"):
        check(replace(valid.program, outputs=(N, *valid.program.outputs[1:])))
