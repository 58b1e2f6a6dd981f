"""The round loop, which is the same wherever the clients are."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from covey.errors import warn
from covey.ir import randomness, trees
from covey.ir.outcome import Outcome, reason_for
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.folder import RunFolder
from covey.runtime.job import Job
from covey.types.analysis import leaves

Record = dict[str, Any]

_NAMES_SHOWN = 10


class Population(Protocol):
    """The clients, with their data and their state."""

    def run_round(self, state: list[Array], cohort: Sequence[int], seed: Seeds) -> Outcome:
        """Run the job's round. The outputs are the server's: its new state, then the metrics."""


@dataclass(frozen=True, repr=False)
class Run:
    """A dict for each round, the model's weights in its own form, and the server's whole state."""

    history: list[Record]
    weights: Any
    state: Any

    def __repr__(self) -> str:
        return f"Run of {len(self.history)} rounds, ending with {self.history[-1]}"


def run_rounds(
    job: Job,
    population: Population,
    folder: RunFolder | None,
    on_round: Callable[[Record], Any] | None,
) -> Run:
    state, history = job.initial_state, []
    told: set[str] = set()
    for number in range(1, job.rounds + 1):
        state, record = _one_round(job, population, state, number)
        history.append(record)
        if folder:
            folder.add(record)
        _warn_once(record, told)
        if on_round:
            on_round(record)
    final = trees.unflatten(job.state_type, map(np.array, state))
    model = job.algorithm.model
    weights = (
        model.weights(final["params"], final.get("buffers", model.buffers)) if model else final
    )
    if folder:
        folder.save_model(weights)
    return Run(history, weights, final)


def _one_round(
    job: Job, population: Population, state: list[Array], number: int
) -> tuple[list[Array], Record]:
    start = time.perf_counter()
    cohort, seed = job.sample(number).tolist(), job.round_seed(number)
    outcome = population.run_round(state, cohort, seed)
    metrics_type = job.program.result.parts[-1]
    if outcome.void:
        metrics = trees.unflatten(metrics_type, [None] * len(leaves(metrics_type)))
    else:
        state, measured = outcome.outputs[: len(state)], outcome.outputs[len(state) :]
        metrics = trees.unflatten(metrics_type, (np.asarray(x).tolist() for x in measured))
    tested = job.evaluation(state, randomness.server_seed(seed)) if job.evaluation else {}
    jax.block_until_ready(state)
    record = {
        "round": number,
        "seconds": time.perf_counter() - start,
        "clients": len(cohort) - len(outcome.left_out),
        "train_loss": None,
        **dict(metrics),
        **tested,
        "bytes_up": outcome.bytes_up,
        "bytes_down": outcome.bytes_down,
        "left_out": len(outcome.left_out),
    }
    if outcome.left_out:
        names = defaultdict(list)
        for position, error in sorted(outcome.left_out.items()):
            names[reason_for(error)].append(job.clients.names[cohort[position]])
        record["reasons"] = {reason: who[:_NAMES_SHOWN] for reason, who in names.items()}
    if outcome.void:
        record["skipped"] = str(outcome.void)
    return state, record


def _warn_once(record: Record, told: set[str]) -> None:
    """Say that something went wrong the first time it does. The history has every time."""
    notes = {
        reason: f"round {record['round']} left out client {names[0]}"
        for reason, names in record.get("reasons", {}).items()
    }
    if "skipped" in record:
        notes[record["skipped"]] = f"round {record['round']} changed nothing"
    for reason in notes.keys() - told:
        warn(f"{notes[reason]}: {reason}")
    told.update(notes)
