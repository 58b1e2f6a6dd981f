"""What each optimising pass is worth, and how compile time grows with a program's length."""

import time
from unittest import mock

import numpy as np
import optax

import covey as cv
from covey import compiler
from covey.ir.schedule import Phase, schedule
from covey.simulator import tasks

CLIENTS = cv.data.iid((np.ones((10_000, 784), "float32"), np.zeros(10_000, "int32")), 500)


def switched_off(name):
    """A context in which the named pass leaves its input as it is."""
    if name == "fuse":
        return mock.patch.object(tasks, "can_fuse", return_value=False)
    return mock.patch.object(
        compiler, name, in_written_order if name == "schedule" else lambda p: p
    )


def in_written_order(program):
    """A schedule that starts a new exchange whenever the program's order goes back a phase."""
    slots, exchange, previous = {}, 0, Phase.SERVER
    for equation, (_, phase) in schedule(program).items():
        exchange += phase < previous
        slots[equation], previous = (exchange, phase), phase
    return slots


def residuals(rows, weights):
    def add(total, row, weights):
        return total + (row[0] @ weights["w"]) ** 2

    return cv.mean(cv.reduce(add, 0.0, rows, cv.broadcast(weights)))


def two_reports(state, rows):
    """Two helpers that each broadcast the weights, as independent code does."""
    weights = {"w": state.w}
    return state, {"a": residuals(rows, weights), "b": residuals(rows, weights)}


def whole_state(state, rows):
    """The whole state is broadcast, though clients read only the weights."""
    return state, {"loss": residuals(rows, state)}


def job_of(one_round):
    state = {name: np.zeros(784, "float32") for name in ("w", "first_moment", "second_moment")}
    return cv.Job(cv.Algorithm(one_round, state), CLIENTS, rounds=1, cohort=1)


def bytes_down(one_round):
    return cv.simulate(job_of(one_round)).history[0]["bytes_down"]


def fedavg_milliseconds():
    loss = optax.softmax_cross_entropy_with_integer_labels
    model = cv.models.from_jax(np.zeros((784, 10), "float32"), lambda w, x: x @ w, loss)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=10)
    history = cv.simulate(cv.Job(algorithm, CLIENTS, rounds=12)).history
    return round(1e3 * np.median([record["seconds"] for record in history[1:]]))


MEASURES = [
    (
        "deduplicate",
        "bytes down, when two helpers broadcast one vector",
        lambda: bytes_down(two_reports),
    ),
    ("prune", "bytes down, when a whole state is broadcast", lambda: bytes_down(whole_state)),
    ("schedule", "exchanges, for two means", lambda: len(job_of(two_reports).plan.exchanges)),
    ("fuse", "milliseconds a round, FedAvg on a linear model", fedavg_milliseconds),
]


def compile_seconds(equations):
    """A chain of exchanges, each a sum, a broadcast and three maps."""
    block = cv.federated("{float32}@CLIENTS")(lambda x: (x - cv.broadcast(cv.sum(x * 2))) / 3)

    @cv.federated("{float32}@CLIENTS")
    def long(x):
        for _ in range(equations // len(block.program.equations)):
            x = block(x)
        return x

    start = time.perf_counter()
    compiler.compile_program(long.program)
    return time.perf_counter() - start


def main():
    print("| pass | measure | on | off |\n| --- | --- | --- | --- |")
    for name, what, measure in MEASURES:
        on = measure()
        with switched_off(name):
            print(f"| {name} | {what} | {on:,} | {measure():,} |")
    times = {size: min(map(compile_seconds, [size] * 3)) for size in (10_000, 100_000)}
    print("\n| equations | seconds to compile |\n| --- | --- |")
    for size, seconds in times.items():
        print(f"| {size:,} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
