"""The reference interpreter: one equation and one client at a time, adding up in NumPy.

It defines what programs mean, so every faster path is tested against it. It also serves eager
mode, in which bodies run as the Python functions that they were traced from.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.ir import intrinsics as op
from covey.ir import mechanisms, outcome, randomness
from covey.ir.bodies import Body, cause_of
from covey.ir.outcome import Outcome, Unmet
from covey.ir.program import Equation, Program, Values
from covey.ir.random_rows import RandomRows, operand_for
from covey.ir.randomness import Seeds, row_order, stacked
from covey.ir.schedule import Phase, schedule
from covey.privacy.noise import Entropy
from covey.privacy.protocol import too_few
from covey.types import SERVER
from covey.types.analysis import tensors
from covey.types.kinds import COMPLEX, INTEGERS


def interpret(
    program: Program,
    inputs: Sequence[Any],
    clients: Sequence[int],
    seed: Seeds,
    entropy: Entropy | None = None,
    eager: bool = False,
) -> Outcome:
    """Run `program`. An input at the clients is a list; `clients` numbers them for random draws."""
    run = _Run(clients, seed, entropy or Entropy.simulated(seed), eager)
    for var, value in zip(program.inputs, inputs, strict=True):
        if var.type.placement is SERVER:
            run.server[var] = value
        else:
            for position, values in run.clients.items():
                values[var] = value[position]
    slots = schedule(program)
    in_order = sorted(program.equations, key=slots.__getitem__)
    try:
        for (_, phase), equations in itertools.groupby(in_order, slots.__getitem__):
            run.phase(phase, list(equations))
    except Unmet as unmet:
        return Outcome(left_out=run.left_out, void=unmet)
    outputs = [
        run.server[var]
        if var.type.placement is SERVER
        else [run.clients.get(position, {}).get(var) for position in range(len(clients))]
        for var in program.outputs
    ]
    return Outcome(outputs, run.left_out)


class _Run:
    """The state of one interpreted run: the values at the server and at each remaining client."""

    def __init__(self, clients: Sequence[int], seed: Seeds, entropy: Entropy, eager: bool) -> None:
        self.server: Values = {}
        self.clients: dict[int, Values] = {position: {} for position in range(len(clients))}
        self.left_out: dict[int, Exception] = {}
        self.server_seed = randomness.server_seed(seed)
        self.client_seeds = [randomness.client_seeds(seed, client) for client in clients]
        self.entropy, self.eager = entropy, eager

    def phase(self, phase: Phase, equations: list[Equation]) -> None:
        if phase is Phase.SERVER:
            for equation in equations:
                _store(self.server, equation, self.local(equation, self.server, self.server_seed))
            return
        for position, values in list(self.clients.items()):
            try:
                for equation in equations:
                    if phase is Phase.DOWN:
                        _store(values, equation, self.download(equation, values))
                    elif phase is not Phase.UP:
                        seed = self.client_seeds[position]
                        _store(values, equation, self.local(equation, values, seed))
                    else:
                        _screen(equation, values)
            except Exception as error:
                self.left_out[position] = cause_of(error)
                del self.clients[position]
        if phase is Phase.UP:
            for equation in equations:
                _store(self.server, equation, self.aggregation(equation))

    def call(self, body: Body, *values: Any) -> list[Any]:
        return [np.asarray(x) for x in (body.eagerly if self.eager else body)(*values)]

    def local(self, equation: Equation, values: Values, seed: Seeds) -> list[Any]:
        groups = [[operand_for(equation, values[v], seed) for v in g] for g in equation.operands]
        settings = equation.settings
        if equation.intrinsic is op.KEY:
            return [randomness.keys(seed, settings["draw"])]
        if equation.intrinsic is op.UPLOAD:
            return groups[0]
        if equation.intrinsic is op.REQUIRE:
            if not groups[0][0]:
                raise Unmet.at(equation, settings["reason"])
            return []
        if equation.intrinsic is op.BATCHES:
            if isinstance(rows := groups[0][0], RandomRows):
                return [list(rows.batches(seed, **settings))]
            return [_batches(list(rows), seed, **settings)]
        if equation.intrinsic in mechanisms.NOISY:
            entropy = self.entropy if values is self.server else self.entropy.of_client(seed)
            return list(mechanisms.carry_out(equation, groups, entropy, stacked))
        (body,) = equation.bodies
        if equation.intrinsic is op.MAP:
            return self.call(body, *groups[0])
        if equation.intrinsic is op.SEQUENCE_MAP:
            (sequence,), context = groups
            return [[tuple(self.call(body, *element, *context)) for element in sequence]]
        carry, (sequence,), context = groups
        for element in sequence:
            carry = self.call(body, *carry, *element, *context)
        return carry

    def download(self, equation: Equation, values: Values) -> list[Any]:
        sent = [self.server[var] for var in equation.operands[0]]
        if equation.intrinsic is op.BROADCAST:
            return sent
        return [table[values[equation.operands[1][0]]] for table in sent]

    def aggregation(self, equation: Equation) -> list[Any]:
        given = [[values[var] for var in equation.reads] for values in self.clients.values()]
        if equation.intrinsic is op.AGGREGATE:
            zero, accumulate, _, report = equation.bodies
            total = self.call(zero)
            for arrays in given:
                total = self.call(accumulate, *total, *arrays)
            return self.call(report, *total)
        if equation.intrinsic is op.COLLECT:
            if not given:
                raise Unmet.at(equation, outcome.no_clients(op.COLLECT))
            return [np.stack(arrays) for arrays in zip(*given, strict=True)]
        if len(given) < (threshold := equation.settings.get("threshold", 0)):
            raise Unmet.at(equation, too_few(threshold, len(given)))
        if equation.intrinsic is op.CLIPPED_SUM:
            given = [[_clipped(x, equation.settings["bound"])] for (x,) in given]
        weights = [float(arrays[-1]) if len(equation.operands) > 1 else 1.0 for arrays in given]
        return [
            _combine(equation, leaf, [arrays[leaf] for arrays in given], weights)
            for leaf in range(len(equation.results))
        ]


def _store(values: Values, equation: Equation, results: list[Any]) -> None:
    values.update(zip(equation.results, results, strict=True))


def _batches(
    rows: list[Any],
    seed: Seeds,
    size: int | None,
    epochs: int,
    steps: int | None,
    draw: int | None,
    pad: bool,
    drop_last: bool = False,
) -> list[Any]:
    batches, epochs = [], steps or epochs  # every epoch has a batch at least
    for order in np.split(row_order(seed, len(rows), np.array([epochs]), draw), epochs):
        for start in range(0, len(rows), size or max(len(rows), 1)):
            batches.append([rows[row] for row in order[start : size and start + size]])
    batches = [chosen for chosen in batches if len(chosen) == size or not drop_last]
    if pad and size:
        batches = [
            [(*chosen[min(i, len(chosen) - 1)], i < len(chosen)) for i in range(size)]
            for chosen in batches
        ]
    return [tuple(stacked(chosen)) for chosen in batches[:steps]]


def _clipped(array: Any, bound: float) -> Any:
    array = np.asarray(array, float)
    norm = math.hypot(*array.flat)
    return array * bound / max(norm, bound) if math.isfinite(norm) else np.zeros(array.shape)


def _screen(equation: Equation, values: Values) -> None:
    """Raise `Unmet` if a client's values may not enter this aggregation, as a NaN may not."""
    intrinsic = equation.intrinsic
    arrays = [np.asarray(values[var]) for var in equation.operands[0]]
    if intrinsic in (op.SUM, op.MEAN) and not all(np.isfinite(x).all() for x in arrays):
        raise Unmet.at(equation, outcome.not_finite(intrinsic))
    if intrinsic in (op.MIN, op.MAX) and any(np.isnan(x).any() for x in arrays):
        raise Unmet.at(equation, outcome.not_a_number(intrinsic))
    if intrinsic is op.MEAN and len(equation.operands) > 1:
        weight = float(values[equation.operands[1][0]])
        if not 0 <= weight < np.inf:
            raise Unmet.at(equation, outcome.BAD_WEIGHT)
    if intrinsic is op.SECURE_SUM:
        for x, bound in zip(arrays, equation.settings["bounds"], strict=True):
            if not all(0 <= int(entry) <= bound for entry in x.flat):
                raise Unmet.at(equation, outcome.OUT_OF_BOUNDS)


def _combine(equation: Equation, leaf: int, given: list[Any], weights: list[float]) -> Any:
    """One tensor of a sum, mean, min or max, computed in Python's integers or in 64-bit floats."""
    intrinsic, (type,) = equation.intrinsic, tensors(equation.results[leaf].type)
    if intrinsic in (op.MIN, op.MAX):
        if not given:
            raise Unmet.at(equation, outcome.no_clients(intrinsic))
        return np.asarray(
            functools.reduce(np.minimum if intrinsic is op.MIN else np.maximum, given)
        )
    exact = object if type.dtype in INTEGERS else complex if type.dtype in COMPLEX else float
    terms = [np.asarray(x).astype(exact) for x in given]
    if intrinsic is op.MEAN:
        if not sum(weights):
            raise Unmet.at(equation, outcome.NO_WEIGHT)
        terms = [x * weight / sum(weights) for x, weight in zip(terms, weights, strict=True)]
    total: Any = sum(terms, np.zeros(type.fixed_shape or (), exact))
    if equation.settings.get("modular"):
        total %= equation.settings["bounds"][leaf] + 1
    try:
        with np.errstate(over="ignore"):
            result = np.array(np.asarray(total).tolist(), type.numpy).reshape(np.shape(total))
    except OverflowError:
        raise Unmet.at(equation, outcome.overflow(intrinsic)) from None
    if not np.isfinite(result).all():
        raise Unmet.at(equation, outcome.overflow(intrinsic))
    return result
