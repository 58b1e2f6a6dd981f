"""A job: an algorithm, its data, and how long and with whom to run it."""

import copy
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import msgspec
import numpy as np

from covey.aggregators.faulty import FLAG, Faults
from covey.algorithms.algorithm import Algorithm
from covey.compiler import compile_program
from covey.compiler.explaining import in_words
from covey.compiler.plan import Plan
from covey.data import Clients
from covey.describing.calls import recorded_call, shortened
from covey.errors import mistake, warn, whole_number
from covey.federation.messages import Purpose
from covey.ir import allocator, trees
from covey.ir import intrinsics as op
from covey.ir.trees import Array
from covey.job.best import criterion_of
from covey.job.buffering import MAX_STALENESS, Buffer
from covey.job.compiled import CompiledJob, layout_of
from covey.job.contract import DONE, MEMORY, done_in, trace_round
from covey.job.evaluation import AtClients, AtServer, Evaluator, Request, read_test_data
from covey.job.explaining import Explanation, in_html, masks_in_words
from covey.job.guarantee import Guarantee
from covey.job.sampling import MAX_COHORT, CohortChoice, Durations, Sampler, by_number
from covey.job.scores import refuse_negative_classes
from covey.job.scoring import Metrics
from covey.models.client_state import with_name

SEEDED = (
    "In simulation, this job's noise comes from its seed, so it protects nobody. "
    "What follows holds only with no seed, or at real sites."
)


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    """What reports say about a job.

    `facts` are its main settings in words, and `privacy` is its guarantee. `summary` and
    `preparation` are for a job on a table: covey.tabular's types, or plain data once they are
    stored. `arguments` are all else that is known of it, as its user would write that. They tell
    runs apart, and never decide whether one resumes.
    """

    title: str = ""
    facts: dict[str, str] = {}
    privacy: str = ""
    notes: list[str] = []
    summary: Any = None
    preparation: Any = None
    arguments: dict[str, str] = {}


class Job:
    """An algorithm, its clients, and the settings for a run.

    Building a job traces and compiles its round, so mistakes show before anything runs. Run it with
    `cv.simulate`, or submit it to real sites.

    **Asynchronous rounds.** With `buffer`, `cohort` clients work at once, and a round ends when
    `buffer` of them have answered (FedBuff; Nguyen et al. 2022). An update's staleness is the
    number of rounds that have ended since its client was asked. Each update is multiplied by
    `1 / sqrt(1 + staleness)`, and the history gains the round's mean `staleness`.

    - A client answers at most once in a round, so with fewer fast clients than `buffer`, each round
      waits for a slow one.
    - A round ends with fewer updates if no client is left to ask, or once `cohort` clients have
      failed in it.
    - Fast clients answer most often, so their data weighs more. A `max_staleness` below the usual
      staleness of slow clients shuts their data out.
    - `buffer` is refused with secure sums, differential privacy, several exchanges, SCAFFOLD, or a
      round that calls no aggregator. At real sites, it is also refused with scores at the clients
      or over-selection.

    Args:
        algorithm: A `cv.Algorithm`, such as one from `cv.algorithms`.
        clients: The population, from `cv.data`.
        rounds: The number of rounds to run.
        cohort: How many clients each round draws, without replacement: all by default, and at most
            10 million. It may also be a list of names, or a function from the round's number to
            names. At real sites, such a function may name at most 500,000 clients in all.
        sampling: `"fixed"`, or `"poisson"`, with which each client takes part independently and
            `cohort` is the expected number.
        dropouts: The probability that a chosen client does not answer. It is sent nothing, and
            counts as left out.
        faults: Makes a share of simulated clients lie. See `cv.aggregators.faults`.
        seed: Decides the cohorts, dropouts, faulty clients, shuffles and keys, which by default are
            those of seed 0. Giving a seed also fixes a simulation's privacy noise, which then
            protects nobody.
        validation: Data to score after each round, by which to stop early and to choose the best
            round: rows at the server, or clients that each score their own. `cv.evaluate` describes
            the scores.
        test: Data that is scored in the same way, and never decides anything.
        score_every: Scores only every so many rounds, and the last.
        best: The score in the history that decides the best round, whose weights are kept. The
            default is `"validation_loss"`, or without validation data `"train_loss"`. Naming
            `"validation_auc"` adds the AUC to the scores. If a name does not tell whether higher
            is better, begin it with `max:` or `min:`.
        metrics: Further scores on the validation and test data, as `{"name": function}`. See
            `cv.evaluate`.
        patience: Stops the run at the first scored round that is this many or more after its best.
        buffer: How many updates make an asynchronous round. At most `cohort`.
        max_staleness: With `buffer`, a client whose update would be staler than this is given up,
            and counts as left out.
        durations: Each simulated client's seconds for a round, as a list, a dict by name, or a
            function of its number. The default is 1 each, and real sites ignore it. A synchronous
            round takes as long as its slowest client. With this or `buffer`, a simulation's history
            has `clock`, the virtual seconds so far.
        masking: With `False`, real sites send their updates unmasked, unless the aggregator has
            `secure`. By default, three or more sites mask every sum and mean where the aggregator
            allows it, and a round then needs at least three of them. A simulation ignores this.
        settings: Numbers and texts by name that covey cannot see, such as the alpha of a partition.
            They are recorded, shown in reports, and must be the same for a run to resume.

    Attributes:
        faulty: The names of the clients that `faults` makes lie.
        settings: The `settings`, as they are recorded in JSON.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=2, cohort=1)
        >>> [(line["clients"], line["train_loss"]) for line in cv.simulate(job).history]
        [(1, 4.0), (1, 1.0)]
    """

    def __init__(
        self,
        algorithm: Algorithm,
        clients: Clients,
        rounds: int,
        *,
        cohort: CohortChoice = None,
        sampling: str = "fixed",
        dropouts: float = 0.0,
        faults: Faults | None = None,
        seed: int | None = None,
        validation: Any = None,
        test: Any = None,
        score_every: int = 1,
        best: str | None = None,
        metrics: Metrics | None = None,
        patience: int | None = None,
        buffer: int | None = None,
        max_staleness: int = MAX_STALENESS,
        durations: Durations | None = None,
        masking: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise mistake("a job takes an algorithm first", "Make one with cv.algorithms.fedavg.")
        if not isinstance(clients, Clients):
            advice = "Make them with cv.data.from_clients, cv.data.iid or cv.data.dirichlet."
            raise mistake(f"a job takes clients second, not a {type(clients).__name__}", advice)
        if not isinstance(masking, bool):
            raise mistake(f"`masking` is True or False, not {masking!r:.40}")
        self.algorithm, self.clients, self.metrics = algorithm, clients, metrics
        self.masking = masking
        self.settings = _checked_settings(settings)
        self.rounds = whole_number("rounds", rounds)
        self.is_seeded = seed is not None
        self.seed = 0 if seed is None else whole_number("seed", seed, least=0)
        self.cohort = list(cohort) if isinstance(cohort, Iterator) else cohort
        self._sampling = sampling, dropouts
        if not isinstance(faults, Faults | None):
            raise mistake(
                '`faults` must be made as in cv.aggregators.faults(0.2, "flip", scale=10)'
            )
        self.faults = faults
        given: dict[Purpose, Any] = {"validation": validation, "test": test}
        for name, everyone in (("faults", clients if faults else ()), *given.items()):
            if isinstance(everyone, Clients) and len(everyone) > MAX_COHORT:
                what = f"`{name}` goes through every client, and takes at most {MAX_COHORT:,}"
                raise mistake(what, f"These are {len(everyone):,}. Give it a smaller population.")
        self.faulty = frozenset(faults.among(clients.names, self.seed) if faults else ())
        self.buffer = None if buffer is None else Buffer.of(buffer, max_staleness)
        self.durations = None if durations is None else by_number(durations, clients.names)
        self.patience = None if patience is None else whole_number("patience", patience)
        self.score_every, self._best = whole_number("score_every", score_every), best
        self._at_clients = [name for name, data in given.items() if isinstance(data, Clients)]
        self.scored = {n: read_test_data(x, clients, n) for n, x in given.items() if x is not None}
        self.horizon: float | None = self.rounds  # within which converting a module must pay
        self._build()
        self.description = self._described()
        if algorithm.model:
            refuse_negative_classes(algorithm.model, clients)
        if algorithm.own_weights and (names := self.scored.keys() - self._at_clients):
            warn(
                f"{max(names)}= scores the server's weights, but here each client has weights of "
                "its own. To score those, give the data as clients, as clients.split(0.2) does."
            )
        if patience and best is None and self.scored.keys() == {"test"}:
            warn(
                "`patience` watches train_loss, and never the test rows. Give it validation= rows."
            )

    def _build(self) -> None:
        with allocator.suited_to(self.state_bytes):
            self._trace()

    def _trace(self) -> None:
        """Traces and compiles the round and its scoring."""
        for cached in ("sampler", "compiled", "_faulty_state"):
            vars(self).pop(cached, None)
        self.guarantee = self._compile(noise=1.0)
        if self.guarantee:
            self.guarantee = self._within_budget(self.guarantee)
        reported = self.plan.round.metrics.paths
        if DONE in reported and done_in(self.plan.round.state):
            what = f"the history has `{DONE}` from the state, which ends the run"
            raise mistake(what, "Give the metric another name.")
        if self.metrics and not self.scored:
            advice = "Give some, with validation= or test=."
            raise mistake("`metrics` are computed on test data", advice)
        self.evaluations = list(map(self._evaluation, self.scored))
        for each in self.evaluations:
            if taken := set(reported) & set(each.names):
                what = f"{each.purpose}= already gives `{min(taken)}`"
                raise mistake(what, "Rename the round's metric.")
            if twice := [name for name, count in Counter(each.names).items() if count > 1]:
                raise mistake(f"the history would have `{twice[0]}` twice", "Rename your metric.")
        names = [*reported, *(name for each in self.evaluations for name in each.names)]
        self.best = criterion_of(self._best, names)
        if self.patience and self.best.partition(":")[2] not in names:
            advice = "Give the job validation= rows, or have the round report `train_loss`."
            raise mistake("`patience` needs a loss to watch", advice)

    def _described(self) -> Description:
        maker = getattr(self.algorithm.round, "__qualname__", "").split(".")[0]
        name = self.algorithm.name or maker * maker.isidentifier()
        steps = dict.fromkeys(step.partition("(")[0] for step in self._steps)
        facts = {"algorithm": str(name), "aggregator": ", ".join(steps)}
        arguments = {"algorithm": recorded_call(self.algorithm) or str(name)}
        arguments |= self.algorithm.model.described if self.algorithm.model else {}
        arguments |= self.algorithm._arguments(self.rounds)
        arguments |= {"aggregator": ", ".join(self._steps), "faults": recorded_call(self.faults)}
        return Description(
            facts={fact: text for fact, text in facts.items() if text},
            arguments={argument: shortened(text) for argument, text in arguments.items() if text},
        )

    def _compile(self, noise: float) -> Guarantee | None:
        sampler = self._sampler(1) if len(self.clients) else None  # real sites may come later
        size = self.buffer.size if self.buffer else sampler.size if sampler else None
        self.program, state, client_state, asked = trace_round(
            self.algorithm,
            self.clients,
            self.rounds,
            self.faults,
            size,
            noise,
            self.buffer is not None,
            self.horizon and self.horizon * (size or 1),
        )
        budget, self._steps = asked.budget, list(asked.steps)
        uploads = {v for e in self.program.equations if e.intrinsic is op.UPLOAD for v in e.results}
        self.exposure = asked.exposure or "the round calls cv.upload" * bool(
            uploads - asked.movable
        )
        self.has_related_sums = asked.has_related_sums
        self.state_type, self.initial_state = state
        self.client_state_type, self.initial_client_state = client_state
        self.plan = compile_program(self.program)
        if self.buffer:
            self.buffer.check(self.plan, sampler, is_private=budget is not None)
        if budget is None:
            return None
        return Guarantee.of(self.plan, budget, self._sampler(budget.bands) if sampler else None)

    def _within_budget(self, guarantee: Guarantee) -> Guarantee:
        for purpose in self._at_clients:
            what = "scores at the clients would tell of their rows without noise"
            raise mistake(what, f"Give {purpose}= rows that the server may see.")
        guarantee.check_delta(self.clients)
        if guarantee.budget.multiplier is None:
            noise = guarantee.factor_for(self.rounds)
            guarantee = self._compile(noise) or guarantee
            guarantee = replace(guarantee, budget=replace(guarantee.budget, multiplier=noise))
        if not guarantee.allows(1):
            raise mistake(
                f"one round has an epsilon of {guarantee.epsilon(1):.4g}, which is over the budget",
                "Raise `noise_multiplier`, or leave it out to have it worked out.",
            )
        return guarantee

    def _sampler(self, turns: int) -> Sampler:
        return Sampler(self.clients.names, self.cohort, *self._sampling, turns)

    @functools.cached_property
    def sampler(self) -> Sampler:
        return self._sampler(self.guarantee.budget.bands if self.guarantee else 1)

    @functools.cached_property
    def compiled(self) -> CompiledJob:
        layout = layout_of(self.algorithm, trees.unflatten(self.state_type, self.initial_state))
        settings = self.sampler, self.rounds, self.seed, self.patience
        parts = layout, self.evaluations, self.guarantee, self.buffer
        return CompiledJob(self.plan, *settings, *parts, self.best, self.score_every)

    @property
    def state_bytes(self) -> int:
        """The size of the server's state, as the algorithm gives it."""
        return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(self.algorithm.state))

    @property
    def plans(self) -> list[Plan]:
        """The plan of the round, and then those of any validation and test."""
        return [self.plan, *(each.plan for each in self.evaluations)]

    @property
    def scored_at_clients(self) -> dict[Purpose, Clients]:
        """The validation and test data that clients score themselves."""
        return {purpose: self.scored[purpose] for purpose in self._at_clients}

    @property
    def explanation(self) -> Explanation:
        lines = [in_words(self.plan), *masks_in_words(self.plan, self.evaluations)]
        if self.guarantee:
            lines.append(f"{SEEDED} " * self.is_seeded + self.guarantee.in_words(self.rounds))
        return Explanation("\n".join(lines))

    def __repr__(self) -> str:
        source = self.clients.source
        who = f"the sites with `{source.name}`" if source else f"{len(self.clients):,} clients"
        return f"Job of {self.rounds:,} rounds with {who}"

    def _repr_html_(self) -> str:
        cohort = "a function" if callable(self.cohort) else self.cohort or "all"
        facts = self.description.arguments | {"partition": self.clients.partition or "as given"}
        facts |= {"cohort": str(cohort), "seed": str(self.seed)} | self.settings
        return in_html(repr(self), facts, self.explanation)

    def first_state_of(self, client: str) -> list[Array]:
        state = self._faulty_state if client in self.faulty else self.initial_client_state
        return with_name(self.plan.round.client_state.paths, state, client)

    @functools.cached_property
    def _faulty_state(self) -> list[Array]:
        state = trees.unflatten(self.client_state_type, self.initial_client_state)
        state[MEMORY][FLAG] = np.array(True)
        return trees.split(state)[1]

    def rebuilt(self, algorithm: Algorithm, clients: Mapping[Purpose, Clients]) -> "Job":
        """A copy of this job for real sites, with another algorithm and these clients."""
        job = copy.copy(self)
        job.algorithm, job.clients, job.durations = algorithm, clients["train"], None
        job.scored = {purpose: clients.get(purpose, rows) for purpose, rows in self.scored.items()}
        job._build()
        job.exposure, job.has_related_sums = self.exposure, self.has_related_sums
        return job

    def planned_for(self, horizon: float | None) -> "Job":
        """This job, with a PyTorch module converted only if that pays within so many rounds.

        With None, it is converted wherever that is proved equal.
        """
        if horizon == self.horizon or not (self.algorithm.model and self.algorithm.model.pytorch):
            return self
        job = copy.copy(self)
        job.horizon = horizon
        job._build()
        return job

    def for_sites(self) -> "Job":
        """This job as real sites run it, whatever its rounds and their rows.

        A small module is converted, so that they need no PyTorch. A private job's is converted if
        it can be, since a site with a privacy budget refuses a graph.
        """
        return self.planned_for(None if self.guarantee else math.inf)

    def _evaluation(self, purpose: Purpose) -> Evaluator:
        with_auc = bool(
            re.fullmatch("(m..:)?validation_auc(_mean|_worst_decile)?", str(self._best))
        )
        times = self.horizon and self.horizon / self.score_every
        request = Request(
            self.algorithm, self.scored[purpose], self.metrics, purpose, with_auc, times
        )
        if purpose in self._at_clients:
            return AtClients.of(request, (self.state_type, self.client_state_type), self.clients)
        return AtServer.of(request, self.state_type)


def _checked_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings after a round trip through JSON, with non-finite numbers as text."""
    try:
        text = json.dumps(dict(settings or {}), default=lambda value: value.tolist())
        return dict(json.loads(text, parse_constant=str))
    except (AttributeError, TypeError, ValueError):
        advice = 'Give numbers, texts and lists by name, as in settings={"alpha": 0.5}.'
        raise mistake("`settings` cannot be recorded", advice) from None
