"""A generator of random well-typed programs.

A recipe is a list of steps. Each names an operation, and numbers that pick its operands from the
values made so far. Floats pass only through smooth bounded functions, so rounding cannot grow.
"""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import covey as cv
from covey.data.table import Table
from covey.language.tracing import trace
from covey.types import parse

TYPES = ["{float32[2]}@CLIENTS", "{int32}@CLIENTS", "{float32[2]*}@CLIENTS", "float32[2]@SERVER"]


@cv.federated("{float32[2]}@CLIENTS", "float32[2]@SERVER")
def noisy_mean(x, shift):
    noise = cv.map(lambda key: jax.random.uniform(key, (2,)), cv.key(cv.CLIENTS))
    return cv.mean(x + noise + cv.broadcast(shift))


@cv.python("float32[2]", returns="float32[2]")
def in_python(x):
    return np.cos(x)


def blend(a, b):
    return jnp.tanh(a + 2 * b[::-1])


def noise(placement):
    return cv.map(lambda key: jax.random.uniform(key, (2,)), cv.key(placement))


def batched(v):
    size, length = 1 + v.number(3), 1 + v.number(4)
    length = {"epochs": length} if length < 3 else {"steps": length}
    v.batches = cv.batches(v.rows, size, shuffle=v.number(2), **length)
    return v.batches


def trained(v, batches):
    def step(state, batch, shift, ignored):
        return blend(state[0], batch.mean(0) + shift), state[1] + state[0], state[2] + 1

    return cv.reduce(step, (v.client(), v.client(), 0), batches, v.client(), v.client())[
        v.number(2)
    ]


def folded(v):
    def accumulate(total, pair):
        return total[0] + pair[0], jnp.maximum(total[1], pair[1])

    return cv.aggregate((v.client(), v.client()), (0.0, -9.0), accumulate, accumulate)[v.number(2)]


def selected(v):
    keys = cv.map(lambda n: jnp.stack([n % 2, 1]), v.counts)
    return cv.select(v.server(), keys, private=bool(v.number(2)))


def securely_scaled(v):
    total = cv.secure_sum((v.counts * 2, v.counts), bound=(18, 9))[v.number(2)]
    return cv.map(lambda x, n: x / n.astype("float32"), v.server(), total)


def on_arrival(v):
    common = cv.map(jnp.cos, cv.broadcast(v.server()))
    if v.number(2):
        v.at[cv.CLIENTS].append(common)
    arrived = cv.map(blend, cv.upload(v.client() + 0 * common), common)
    if v.number(2):
        cv.require(cv.map(lambda x, n: (x[0] < 2) & (n != 3), arrived, v.counts), "it is the third")
    return cv.mean((arrived, common))[v.number(2)]


STEPS = {
    "upload": on_arrival,
    "collect": lambda v: cv.map(lambda stack: stack.max(0) - stack[0], cv.collect(v.client())),
    "broadcast": lambda v: cv.broadcast(v.server()),
    "broadcast a pair": lambda v: cv.broadcast((v.server(), v.server()))[v.number(2)],
    "map at clients": lambda v: cv.map(blend, v.client(), v.client()),
    "map at server": lambda v: cv.map(blend, v.server(), v.server()),
    "identity": lambda v: cv.map(lambda a, b: (b, a), v.client(), v.client())[v.number(2)],
    "half used": lambda v: cv.map(lambda a, b: (-a, b / 2), v.client(), v.client())[v.number(2)],
    "python": lambda v: cv.map(in_python, v.client()),
    "constant": lambda v: cv.value(np.float32([1, -1]), (cv.CLIENTS, cv.SERVER)[v.number(2)]),
    "noise": lambda v: noise((cv.CLIENTS, cv.SERVER)[v.number(2)]),
    "call": lambda v: noisy_mean(v.client(), v.server()),
    "sum": lambda v: cv.sum((v.client(), v.client()))[v.number(2)] / 4,
    "mean": lambda v: cv.mean(v.client(), v.counts if v.number(2) else None),
    "extreme": lambda v: (cv.min, cv.max)[v.number(2)](v.client()),
    "aggregate": folded,
    "secure sum": securely_scaled,
    "select": selected,
    "train": lambda v: trained(v, batched(v)),
    "train again": lambda v: trained(v, batched(v) if v.batches is None else v.batches),
    "row sum": lambda v: cv.sequence_sum(cv.sequence_map(blend, v.rows, v.client())) / 4,
    "require": lambda v: cv.require(v.counts != 2, "it is the unlucky one"),
}

recipes = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.lists(st.integers(0, 5), min_size=9, max_size=9)),
    min_size=4,
    max_size=12,
)


class Values:
    """What a program has made so far. Picks count back from the newest, so that chains form."""

    def __init__(self, x, counts, rows, shift):
        self.at = {cv.CLIENTS: [x], cv.SERVER: [shift]}
        self.counts, self.rows, self.batches = counts, rows, None
        self.picks = iter(())

    def number(self, below):
        return next(self.picks) % below

    def client(self):
        return self.at[cv.CLIENTS][~self.number(len(self.at[cv.CLIENTS]))]

    def server(self):
        return self.at[cv.SERVER][~self.number(len(self.at[cv.SERVER]))]


def program_from(recipe):
    def random_program(*inputs):
        values = Values(*inputs)
        for name, picks in recipe:
            values.picks = iter(picks)
            if (made := STEPS[name](values)) is not None:
                values.at[made.type.placement].append(made)
        return values.at[cv.CLIENTS][-2:], values.at[cv.SERVER][-2:]

    return trace(random_program, [parse(text) for text in TYPES])


def inputs_for(sizes):
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.uniform(-1, 1, shape).astype("float32")

    table = Table.joining([[floats(size, 2)] for size in sizes])
    counts = [np.int32(1 + i % 3) for i in range(len(sizes))]
    return [
        list(floats(len(sizes), 2)),
        counts,
        list(map(table.rows, range(len(sizes)))),
        floats(2),
    ]
