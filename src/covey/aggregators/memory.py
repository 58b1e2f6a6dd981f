"""The state and metrics of aggregator steps, kept without the algorithm having to pass them on.

A job traces its round inside a `Memory`. Steps register what they need there, and the job adds it
to the algorithm's states and metrics.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.errors import mistake
from covey.ir.program import Var
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import vars_of
from covey.privacy.accounting import Budget
from covey.types import CLIENTS, SERVER, Placement

FRESHNESS = "freshness"  # the field of the server's state that discounts a stale update

_current: ContextVar["Memory | None"] = ContextVar("memory", default=None)


class Memory:
    """What a job and its aggregator steps tell each other while one round is traced.

    Attributes:
        first: The initial value of each step's state, by placement and name.
        kept: The value of each step's state for the next round, by placement and name.
        held: This round's values of those states, once the job's states include them.
        tamper: What a simulation's faulty clients do to an update.
        cohort: How many clients a round expects.
        budget: The privacy guarantee that a step asked for.
        multiplier: The noise multiplier to use if the budget sets none.
        is_buffered: Whether an update may come from an earlier round.
        has_room: Whether the server's state is a dict, to which steps can add.
        download_variance: The largest variance of a codec in the round's downloads.
        exposure: Why the server must see each client's update, or "" if it need not.
        movable: The uploads on which the server does only what a client could do for itself.
        has_related_sums: Whether the job's sums are nearly the same from one exchange to the next.
    """

    budget: Budget | None

    def __init__(
        self,
        held: Mapping[Placement, Value],
        tamper: Callable[[Value], Value] | None,
        cohort: int | None,
        multiplier: float,
        is_buffered: bool,
        has_room: bool = True,
    ) -> None:
        self.is_buffered, self.has_room, self.download_variance = is_buffered, has_room, 0.0
        self.held, self.tamper, self.cohort = held, tamper, cohort
        self.multiplier, self.budget = multiplier, None
        self.first: dict[Placement, dict[str, Any]] = {SERVER: {}, CLIENTS: {}}
        self.kept: dict[Placement, dict[str, Any]] = {SERVER: {}, CLIENTS: {}}
        self.metrics: dict[str, Value] = {}
        self.steps: dict[str, None] = {}  # an ordered set of the steps used, in words
        self.exposure, self.movable, self.has_related_sums = "", set[Var](), False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def recall(name: str, first: Any, at: Placement) -> tuple[Value, Callable[[Any], None]]:
    """Register a state that starts as `first`. Return its value and a setter for the next one."""
    if (memory := _current.get()) is None:
        raise mistake(
            f"`{name}` remembers from round to round, so it runs only in a job",
            "Call the aggregator in the round of a cv.Algorithm, or leave this step out.",
        )
    name, kept = _unused(name, memory.first[at]), memory.kept[at]
    memory.first[at][name] = first
    kept[name] = memory.held[at][name] if at in memory.held else cv.value(first, at)
    return kept[name], lambda value: kept.update({name: value})


def report(metrics: Mapping[str, Value]) -> None:
    """Add metrics to the job's history, if there is a job."""
    if memory := _current.get():
        for name, value in metrics.items():
            memory.metrics[_unused(name, memory.metrics)] = value


def mention(steps: Iterable[str]) -> None:
    """Record steps, in words, in the job's settings, if there is a job."""
    if memory := _current.get():
        memory.steps |= dict.fromkeys(steps)


def expose(reason: str) -> None:
    """Record why the server must see each client's update, so that real sites do not mask it."""
    if memory := _current.get():
        memory.exposure = memory.exposure or reason


def upload(values: Value) -> Value:
    """`cv.upload`, for steps that may run at the client instead when its update is masked."""
    arrived = cv.upload(values)
    if memory := _current.get():
        memory.movable.update(vars_of(arrived))
    return arrived


def relate_sums() -> None:
    """Record that two of the job's sums over different clients would reveal their difference."""
    if memory := _current.get():
        memory.has_related_sums = True


def is_buffered() -> bool:
    memory = _current.get()
    return bool(memory and memory.is_buffered)


def cohort() -> int | None:
    """How many clients a round expects, or None outside a job or if the job does not know."""
    memory = _current.get()
    return memory.cohort if memory else None


def has_room() -> bool:
    """Whether this is a job in which the server can remember something."""
    memory = _current.get()
    return bool(memory and memory.has_room)


def note_download(variance: float) -> None:
    if memory := _current.get():
        memory.download_variance = max(memory.download_variance, variance)


def download_variance() -> float:
    memory = _current.get()
    return memory.download_variance if memory else 0.0


def noise_for(budget: Budget) -> float:
    """Register `budget` for the job to account for, and return the noise multiplier."""
    if (memory := _current.get()) is None:
        raise mistake(
            "differential privacy runs only in a job, which keeps the account",
            "Call the aggregator in the round of a cv.Algorithm.",
        )
    if memory.budget not in (None, budget):
        raise mistake("a job has one guarantee, and this asks for two", "Use one setting for all.")
    memory.budget = budget
    return memory.multiplier if budget.multiplier is None else budget.multiplier


def require_cohort(least: int, step: str) -> None:
    if (size := cohort()) and size < least:
        what = f"this {step} needs {least} clients in a round, and has {size}"
        raise mistake(what, "Use more clients, or a larger `cohort`.")


def tampered(update: Value) -> Value:
    memory = _current.get()
    return memory.tamper(update) if memory and memory.tamper else update


def discounted(update: Value) -> Value:
    """In a buffered job, multiply each uploaded update by the runtime's discount for staleness."""
    if (memory := _current.get()) is None or not memory.is_buffered:
        return update
    if FRESHNESS in memory.first[SERVER]:
        raise mistake(
            "`buffer` discounts one update from each client, and this round aggregates several",
            "Use an algorithm such as fedavg, fedadam or fedprox, or leave `buffer` out.",
        )
    weight, _ = recall(FRESHNESS, np.float32(1), SERVER)

    def scaled(update: Any, weight: Array) -> Any:
        return jax.tree.map(lambda x: x * weight.astype(jnp.result_type(x, 1.0)), update)

    return cv.map(scaled, cv.upload(update), cv.broadcast(weight))


def _unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
