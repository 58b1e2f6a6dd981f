"""A question as the round loop runs it: its exchanges, its rounds and its run's settings."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from covey.compiler.plan import Exchange, Stage
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.outcome import Outcome
from covey.ir.program import Equation, Group, Var
from covey.job.guarantee import Guarantee
from covey.job.job import Description
from covey.privacy.accounting import Budget
from covey.privacy.rings import Summand
from covey.runs.settings import FORMAT, SECRET_NOISE, RunSettings, installed_versions
from covey.tabular.keys import keys_of
from covey.tabular.methods.fitting import Fitting
from covey.tabular.methods.method import Answer, State
from covey.tabular.methods.train import Train
from covey.tabular.question import Question
from covey.types import CLIENTS, SERVER, Federated, Placement, Tensor

STEPS = "newton_steps"  # in the settings of a run whose rounds are only steps to its result


def exchange_of(summands: Sequence[Summand], threshold: int) -> Exchange:
    """One step of a question as an exchange of a plan.

    A question has no whole plan, since the size of each sum follows from the counts before it. Each
    party's own code makes what it sends, so the stages are empty.
    """

    def vectors(dtype: str, sizes: Sequence[int | None], at: Placement) -> Group:
        return tuple(Var(Federated(Tensor(dtype, (size,)), at)) for size in sizes)

    def moving(intrinsic: Any, dtype: str, sizes: Any, to: Placement, **settings: Any) -> Equation:
        source = vectors(dtype, sizes, SERVER if to is CLIENTS else CLIENTS)
        return Equation(intrinsic, to, (source,), vectors(dtype, sizes, to), (), settings)

    sizes, bounds = [each.size for each in summands], tuple(each.bound for each in summands)
    masks = moving(
        op.SECURE_SUM, "int64", sizes, SERVER, bounds=bounds, modular=True, threshold=threshold
    )
    task, server = (Stage(at, (), (), ()) for at in (CLIENTS, SERVER))
    down, up = (
        moving(op.BROADCAST, "uint8", [None], CLIENTS),
        moving(op.COLLECT, "uint8", [None], SERVER),
    )
    return Exchange((down,), task, task, {}, (masks,) * bool(summands), (up,), (), (), server)


@dataclass(eq=False)
class QuestionRounds:
    """What the round loop needs of a question that is prepared. All of `names` are in each round.

    A round's outcome has its state and its metrics. `secret` is as in a `CompiledJob`.
    """

    question: Question
    answer: Answer
    names: Sequence[str]
    notes: list[str]
    secret: bytes | None = field(default=None, repr=False)
    patience, evaluations, score_every, client_state_type = None, (), 1, "<>"

    @property
    def best(self) -> str | None:
        return self.answer.best

    @property
    def rounds(self) -> int:
        return self.answer.rounds

    @property
    def is_masked(self) -> bool:
        return bool(self.question.rules.threshold)

    @property
    def has_best_round(self) -> bool:
        return not self.answer.has_steps

    @functools.cached_property
    def guarantee(self) -> Guarantee | None:
        if (noise := self.question.rules.noise) is None:
            return None
        charges = tuple(self.question.method.charges(noise.multiplier))
        last = self.rounds, tuple(self.question.method.last_charges(noise.multiplier))
        budget = Budget(noise.multiplier, noise.epsilon, noise.delta)
        return Guarantee(budget, "row", False, charges, last=last)

    def cohort_of(self, round: int) -> tuple[list[int], list[int]]:
        return list(range(len(self.names))), []

    def state_after(self, outcome: Outcome) -> State:
        return outcome.outputs[0]  # type: ignore[no-any-return]

    def metrics_of(self, round: int, outcome: Outcome, asked: Sequence[int]) -> dict[str, Any]:
        metrics = outcome.outputs[1] if outcome.outputs else {}
        return metrics | ({"notes": self.notes} if self.notes and round == 1 else {})

    def is_done(self, state: State) -> bool:
        return bool(state.get("done"))

    def laid_out(self, state: State) -> tuple[Any, State]:
        return self.answer.weights(state), state

    def resumed(self, stored: State, first: State, accept_changes: bool) -> State:
        return self.answer.resumed(trees.mapped(np.array, stored))

    def settings(
        self, place: str, title: str, rows: str = "", notes: Sequence[str] = ()
    ) -> RunSettings:
        """`rows` is a hash of the rows, if they are at hand, and `notes` are about their files."""
        answer, method, noise = self.answer, self.question.method, self.question.rules.noise
        seed = method.settings.seed if isinstance(method, Train) else None
        if isinstance(method, Train):
            method = replace(method, settings=replace(method.settings, rounds=None))
        identity: dict[str, Any] = {
            "place": place,
            "seed": (seed or 0) if (seed or 0) < 2**53 else str(seed),
            "settings": {},
            "clients": len(self.names),
            "delta": noise and noise.delta,
            "data": _digest([list(self.names), answer.summary, rows]),
            "question": _digest(replace(self.question, method=method)),
            "program": "",
        }
        identity |= {STEPS: True} if answer.has_steps else {}
        identity |= {SECRET_NOISE: True} if self.secret and place == "simulation" else {}
        privacy = self.guarantee.in_words(self.rounds) if self.guarantee else ""
        about = privacy, [*notes, *self.notes], answer.summary, answer.preparation
        keys = keys_of(self.question, answer.pool.least) if isinstance(answer, Fitting) else {}
        description = Description(title, answer.facts, *about, keys)
        rest = identity, installed_versions(), description
        return RunSettings(FORMAT, self.rounds, None, *rest, best=self.best)


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value))
