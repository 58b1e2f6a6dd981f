"""A new kind of local code needs only a subclass of `Body`. This one is a list of NumPy calls."""

from dataclasses import dataclass

import numpy as np
import pytest

import covey as cv
from covey.ir.bodies import DeclaredBody, Saved
from covey.language.body_tracing import DeclaredFunction
from covey.types import parse

ALLOWED = {"dot", "multiply", "subtract"}


class Calls(Saved, tag="numpy", frozen=True):
    parameters: str
    result: str
    calls: tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class NumpyBody(DeclaredBody):
    """Each call takes earlier values by position, and adds one. The last is the result."""

    calls: tuple
    saved_as, is_pure, is_portable = Calls, True, True

    def __call__(self, *arrays):
        values = list(map(np.asarray, arrays))
        for name, operands in self.calls:
            values.append(getattr(np, name)(*(values[i] for i in operands)))
        return [np.asarray(values[-1], self.gives[0].numpy)]

    def saved(self):
        return Calls(str(self.parameters), str(self.result), self.calls)

    @classmethod
    def load(cls, saved, name, jax_version):
        return cls(name, parse(saved.parameters), parse(saved.result), saved.calls)

    def forbidden(self):
        return {name for name, _ in self.calls} - ALLOWED


def least_squares(product="dot"):
    """A round in which each client takes w -= rate (x w - y) x on each of its rows."""
    calls = (product, (1, 0)), ("subtract", (4, 2)), ("multiply", (5, 3)), ("multiply", (6, 1))
    types = parse("<float32[2],<float32[2],float32>,float32>"), parse("float32[2]")
    body = NumpyBody("step", *types, (*calls, ("subtract", (0, 7))))
    step = DeclaredFunction(body, body)

    def one_round(w, rows):
        return cv.mean(cv.reduce(step, cv.broadcast(w), rows, np.float32(0.1))), {}

    return one_round


def test_it_trains_in_the_simulator_and_resumes(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
    clients = cv.data.iid((x, x @ np.float32([2, -3])), 4)
    algorithm = cv.Algorithm(least_squares(), np.zeros(2, "float32"))
    for rounds in (2, 20):
        run = cv.simulate(cv.Job(algorithm, clients, rounds), tmp_path)
    np.testing.assert_allclose(run.state, [2, -3], atol=1e-3)


def saved(path, product):
    types = "float32[2]@SERVER", "{<float32[2],float32>*}@CLIENTS"
    cv.federated(*types)(lambda w, rows: least_squares(product)(w, rows)[0]).save(path)
    return path


def test_it_travels_as_data_and_is_checked_before_it_runs(tmp_path):
    program = cv.load_program(saved(tmp_path / "good", "dot"))
    np.testing.assert_allclose(program([0, 0], [[([1, 2], 10)]]), [1, 2])
    with pytest.raises(cv.CoveyError, match="holds save"):
        cv.load_program(saved(tmp_path / "bad", "save"))
