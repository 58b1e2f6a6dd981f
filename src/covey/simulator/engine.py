"""The simulator: runs a plan for a cohort whose inputs are all at hand."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from covey import types
from covey.compiler.fold import Arrays, Fold, with_secure_sums
from covey.compiler.plan import Exchange, Plan
from covey.data.table import Rows
from covey.errors import whole_number
from covey.ir import intrinsics as op
from covey.ir import randomness
from covey.ir.bodies import PythonBody
from covey.ir.callbacks import sharing_cores
from covey.ir.outcome import Outcome, Unmet
from covey.ir.precision import full_precision
from covey.ir.program import Var
from covey.ir.randomness import Seeds
from covey.privacy.rings import masked_bytes
from covey.privacy.streams import Entropy
from covey.runtime.server import Server
from covey.runtime.stages import Values
from covey.simulator import chunks
from covey.simulator.fused import FusedTask, can_fuse
from covey.simulator.holdings import Holdings
from covey.simulator.masking import masked_sums
from covey.simulator.stepped import SteppedTask
from covey.types import SERVER, Tensor
from covey.types.analysis import tensors

# Runs a program on its inputs, for the clients with these numbers, from a seed and the
# server's entropy.
Engine = Callable[[Sequence[Any], Sequence[int], Seeds, Entropy | None], Outcome]


class Simulator:
    """An engine that keeps its compiled code from one call to the next."""

    def __init__(self, plan: Plan, workers: int | None = None, masking: bool = False) -> None:
        self._plan, self._masking = plan, masking
        self._server = Server(plan)
        workers = _cores() if workers is None else whole_number("workers", workers)
        pool = ThreadPoolExecutor(workers, "covey")  # whose threads end when it is collected
        exchanges = (replace(e, kept=e.kept + e.masked * masking) for e in plan.exchanges)
        self._tasks = [_Task(exchange, pool, workers) for exchange in exchanges]

    def __call__(
        self,
        inputs: Sequence[Any],
        clients: Sequence[int],
        seed: Seeds,
        entropy: Entropy | None = None,
    ) -> Outcome:
        program = self._plan.program
        given = dict(zip(program.inputs, inputs, strict=True))
        at_server = {var: x for var, x in given.items() if var.type.placement is SERVER}
        own = {var: x for var, x in given.items() if var not in at_server}
        cohort = _Cohort(self._tasks, Holdings(randomness.client_seeds(seed, clients), own))
        outcome, entropy = cohort.outcome, entropy or Entropy.simulated(seed)
        outcome.masked = self._masking
        try:
            at_server = self._server.run(at_server, cohort, seed, entropy)
        except Unmet as unmet:
            outcome.void = unmet
            return outcome
        outcome.outputs = [
            at_server[var] if var in at_server else cohort.everyones(var) for var in program.outputs
        ]
        return outcome


class _Task:
    """An exchange's client side, with both ways of running it."""

    def __init__(self, exchange: Exchange, pool: ThreadPoolExecutor, workers: int) -> None:
        self.exchange = exchange
        self._pool, self._workers = pool, workers
        self._fused = FusedTask(exchange) if can_fuse(exchange) else None
        self._stepped = SteppedTask(exchange)
        self.merge = jax.jit(Fold(exchange).merge, donate_argnums=0)

    def run(self, holdings: Holdings, positions: list[int]) -> Iterator[chunks.ChunkResult]:
        stepped = functools.partial(self._stepped, holdings)
        if not positions:
            return iter([stepped([])])
        own = [var for var in self.exchange.work.inputs if var in holdings.own]
        sequences = [
            holdings.own[v] for v in own if isinstance(holdings.own[v][positions[0]], Rows)
        ]
        rows = [sum(len(sequence[p]) for sequence in sequences) for p in positions]
        held = [v for v in (*own, *self.exchange.separate) if isinstance(v.type.member, Tensor)]
        bytes_each = sum(tensors(var.type)[0].nbytes or 0 for var in held)
        capacity = chunks.chunk_capacity(len(holdings.seeds), bytes_each)
        work = (
            self._fused.prepare(holdings, positions, capacity, stepped) if self._fused else stepped
        )
        parts = chunks.cut(positions, rows, capacity)
        if any(isinstance(b, PythonBody) for e in self.exchange.work.equations for b in e.bodies):
            return map(work, parts)  # a user's function may not be safe to run twice at once
        return chunks.in_order(self._pool, work, parts, ahead=3 * self._workers)


class _Cohort:
    """The clients of one run of a plan."""

    def __init__(self, tasks: list[_Task], holdings: Holdings) -> None:
        self._tasks, self._holdings = tasks, holdings
        self.outcome = Outcome()

    def exchange(self, number: int, sent: Values) -> tuple[list[Arrays], list[Values]]:
        task, holdings, outcome = self._tasks[number], self._holdings, self.outcome
        positions = [p for p in range(len(holdings.seeds)) if p not in outcome.left_out]
        self._download(task.exchange, sent, positions)
        total = None
        outputs: dict[Var, dict[int, Any]] = {var: {} for var in task.exchange.separate}
        with sharing_cores(len(positions)), full_precision():
            for result in task.run(holdings, positions):
                total = result.total if total is None else task.merge(total, result.total)
                outcome.left_out |= result.left_out
                outcome.bytes_up += result.bytes_up
                for position, values in result.outputs.items():
                    for var, value in values.items():
                        outputs[var][position] = value
        counted = [position for position in positions if position not in outcome.left_out]
        collected = [{var: outputs[var][p] for var in task.exchange.collected} for p in counted]
        holdings.own |= outputs
        holdings.keep_only((*task.exchange.kept, *task.exchange.requests))
        assert total is not None
        if (exchange := task.exchange).masked:
            outcome.bytes_up += len(counted) * masked_bytes(exchange.summands, len(counted))
        if exchange.masked and outcome.masked:
            held = (holdings.at(position, exchange.masked) for position in counted)
            sums = masked_sums(exchange, [[each[var] for var in exchange.masked] for each in held])
            parts = zip(exchange.aggregations, total, strict=True)
            others = [part for equation, part in parts if equation not in exchange.secure_sums]
            total = with_secure_sums(exchange, others, sums)
        return total, collected

    def everyones(self, var: Var) -> list[Any]:
        return [
            None if position in self.outcome.left_out else self._holdings.at(position, [var])[var]
            for position in range(len(self._holdings.seeds))
        ]

    def _download(
        self, exchange: Exchange, server: Mapping[Var, Any], positions: list[int]
    ) -> None:
        holdings = self._holdings
        holdings.shared |= {var: server[source] for var, source in exchange.context.items()}
        for equation in exchange.downloads:
            for source, var in zip(equation.operands[0], equation.results, strict=True):
                if equation.intrinsic is op.BROADCAST:
                    holdings.shared[var] = server[source]
                    self.outcome.bytes_down += _bytes(var, server[source]) * len(positions)
                    continue
                table, (keys,) = np.asarray(server[source]), equation.operands[1]
                holdings.own[var] = {p: table[holdings.at(p, [keys])[keys]] for p in positions}
                self.outcome.bytes_down += sum(x.nbytes for x in holdings.own[var].values())


def _bytes(var: Var, value: Any) -> int:
    if isinstance(var.type.member, types.Sequence):
        return sum(np.asarray(array).nbytes for element in value for array in element)
    return int(value.nbytes)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
