"""A job: an algorithm, its data, and how long and with whom to run it."""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from covey.aggregators.faulty import FLAG, Faults
from covey.algorithms.algorithm import Algorithm
from covey.compiler import compile_program
from covey.compiler.plan import Plan
from covey.data import Clients
from covey.errors import mistake, warn, whole_number
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.trees import Array
from covey.job.buffering import MAX_STALENESS, Buffer
from covey.job.compiled import CompiledJob, layout_of
from covey.job.contract import DONE, MEMORY, done_in, trace_round
from covey.job.evaluation import AtClients, AtServer, Evaluator, read_test_data
from covey.job.guarantee import Guarantee
from covey.job.sampling import MAX_COHORT, CohortChoice, Durations, Sampler, by_number
from covey.job.scoring import Metrics, refuse_negative_classes

SEEDED = (
    "In simulation, this job's noise comes from its seed, so it protects nobody. "
    "What follows holds only with no seed, or at real sites."
)


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    """What reports say about a job.

    `facts` are its settings in words, and `privacy` is its guarantee. `summary` and `preparation`
    are for a job on a table: covey.tabular's types, or plain data once they are stored.
    """

    title: str = ""
    facts: dict[str, str] = {}
    privacy: str = ""
    notes: list[str] = []
    summary: Any = None
    preparation: Any = None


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
        test: Data to score after each round: rows at the server, or clients that each score their
            own. `cv.evaluate` describes the scores.
        metrics: Further scores on the test data, as `{"name": function}`. See `cv.evaluate`.
        patience: Stops the run this many rounds after its best. The best round has the lowest test
            loss or, with no test data, the lowest training loss.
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
        test: Any = None,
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
        for name, everyone in (("faults", clients if faults else ()), ("test", test)):
            if isinstance(everyone, Clients) and len(everyone) > MAX_COHORT:
                what = f"`{name}` goes through every client, and takes at most {MAX_COHORT:,}"
                raise mistake(what, f"These are {len(everyone):,}. Give it a smaller population.")
        self.faulty = frozenset(faults.among(clients.names, self.seed) if faults else ())
        self.buffer = None if buffer is None else Buffer.of(buffer, max_staleness)
        self.durations = None if durations is None else by_number(durations, clients.names)
        self.guarantee = self._compile(noise=1.0)
        if self.guarantee:
            self.guarantee = self._within_budget(self.guarantee, test)
        self.description = Description(facts=self._facts())
        reported = set(self.plan.round.metrics.paths)
        if DONE in reported and done_in(self.plan.round.state):
            what = f"the history has `{DONE}` from the state, which ends the run"
            raise mistake(what, "Give the metric another name.")
        if algorithm.model:
            refuse_negative_classes(algorithm.model, clients)
        self.test = None if test is None else read_test_data(test, clients)
        self.evaluation = self._evaluation(isinstance(test, Clients))
        if self.evaluation and (taken := reported & set(self.evaluation.names)):
            raise mistake(f"test= already gives `{min(taken)}`", "Rename the round's metric.")
        if self.evaluation and (
            twice := [n for n, k in Counter(self.evaluation.names).items() if k > 1]
        ):
            raise mistake(f"the history would have `{twice[0]}` twice", "Rename your metric.")
        self.patience = None if patience is None else whole_number("patience", patience)
        if patience and test is None and "train_loss" not in reported:
            advice = "Give the job test data, or have the round report `train_loss`."
            raise mistake("`patience` needs a loss to watch", advice)

    def _facts(self) -> dict[str, str]:
        maker = getattr(self.algorithm.round, "__qualname__", "").split(".")[0]
        name = self.algorithm.name or maker * maker.isidentifier()
        facts = {"algorithm": str(name), "aggregator": ", ".join(self._steps)}
        return {fact: text for fact, text in facts.items() if text}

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

    def _within_budget(self, guarantee: Guarantee, test: Any) -> Guarantee:
        if isinstance(test, Clients):
            what = "scores at the clients would tell of their rows without noise"
            raise mistake(what, "Give test= rows that the server may see.")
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
        return CompiledJob(
            self.plan, *settings, layout, self.evaluation, self.guarantee, self.buffer
        )

    @property
    def plans(self) -> list[Plan]:
        """The plan of the round, and then that of the test, if there is one."""
        return [self.plan, self.evaluation.plan] if self.evaluation else [self.plan]

    @property
    def test_clients(self) -> Clients | None:
        """The clients that score their own rows, unless the test is at the server."""
        return self.test if self.evaluation and self.evaluation.clients else None

    def first_state_of(self, client: str) -> list[Array]:
        return self._faulty_state if client in self.faulty else self.initial_client_state

    @functools.cached_property
    def _faulty_state(self) -> list[Array]:
        state = trees.unflatten(self.client_state_type, self.initial_client_state)
        state[MEMORY][FLAG] = np.array(True)
        return trees.split(state)[1]

    def rebuilt(self, algorithm: Algorithm, clients: Clients, test: Clients | None) -> "Job":
        """A copy of this job with another algorithm, other clients and, if given, other `test`."""
        job = Job(
            algorithm,
            clients,
            self.rounds,
            cohort=self.cohort,
            sampling=self._sampling[0],
            dropouts=self._sampling[1],
            faults=self.faults,
            seed=self.seed if self.is_seeded else None,
            test=test if test is not None else self.test and self.test[0],
            metrics=self.metrics,
            patience=self.patience,
            buffer=self.buffer.size if self.buffer else None,
            max_staleness=self.buffer.max_staleness if self.buffer else MAX_STALENESS,
            masking=self.masking,
            settings=self.settings,
        )
        job.description = self.description
        job.exposure, job.has_related_sums = self.exposure, self.has_related_sums
        return job

    def _evaluation(self, at_clients: bool) -> Evaluator | None:
        if self.test is None:
            if self.metrics:
                raise mistake("`metrics` are computed on test data", "Give some, with test=.")
            return None
        if at_clients:
            states = self.state_type, self.client_state_type
            return AtClients.of(self.algorithm, states, self.clients, self.test, self.metrics)
        if self.algorithm.own_weights:
            warn(
                "test= scores the server's weights, but here each client has weights of its own. "
                "To score those, give the test data as clients, as clients.split(0.2) does."
            )
        return AtServer.of(self.algorithm, self.state_type, self.test, self.metrics)


def _checked_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings after a round trip through JSON, with non-finite numbers as text."""
    try:
        text = json.dumps(dict(settings or {}), default=lambda value: value.tolist())
        return dict(json.loads(text, parse_constant=str))
    except (AttributeError, TypeError, ValueError):
        advice = 'Give numbers, texts and lists by name, as in settings={"alpha": 0.5}.'
        raise mistake("`settings` cannot be recorded", advice) from None
