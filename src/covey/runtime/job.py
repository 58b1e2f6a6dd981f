"""A job: an algorithm, its data, and how long and with whom to run it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.algorithms import Algorithm
from covey.compiler import compile_program
from covey.data import Clients
from covey.errors import mistake, whole_number
from covey.ir import randomness
from covey.ir.randomness import Seeds
from covey.runtime.contract import read_state, trace_round
from covey.runtime.evaluation import Evaluation
from covey.runtime.scores import warn_of_negative_classes
from covey.types.analysis import leaves


class Job:
    """`rounds` rounds of `algorithm`, each with `cohort` clients drawn at random, or with all.

    With `patience`, it stops once so many rounds in a row have not lowered the best loss.
    Building a job traces and compiles its round, so mistakes show before anything runs.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        clients: Clients,
        rounds: int,
        *,
        cohort: int | None = None,
        seed: int = 0,
        test: Any = None,
        patience: int | None = None,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise mistake("a job takes an algorithm first", "Make one with cv.algorithms.fedavg.")
        if not isinstance(clients, Clients):
            advice = "Make them with cv.data.from_clients, cv.data.iid or cv.data.dirichlet."
            raise mistake(f"a job takes clients second, not a {type(clients).__name__}", advice)
        self.algorithm, self.clients = algorithm, clients
        self.rounds = whole_number("rounds", rounds)
        self.seed = whole_number("seed", seed, least=0)
        self.cohort = len(clients) if cohort is None else whole_number("cohort", cohort)
        if self.cohort > len(clients):
            raise mistake(
                f"cannot draw a cohort of {cohort} from {len(clients)} clients",
                "Lower `cohort`, or leave it out to use every client in every round.",
            )
        self.state_type, self.initial_state = read_state(algorithm.state, "state")
        self.client_state_type, self.initial_client_state = read_state(
            algorithm.client_state, "client_state"
        )
        self.program = trace_round(algorithm, self.state_type, self.client_state_type, clients.type)
        self.plan = compile_program(self.program)
        metrics = dict(leaves(self.program.result.parts[-1]))
        self.evaluation = None
        if algorithm.model:
            warn_of_negative_classes(algorithm.model, clients)
        if test is not None:
            if algorithm.model is None:
                raise mistake("test data needs a model", "Give the algorithm one, with model=.")
            self.evaluation = Evaluation(algorithm.model, self.state_type, clients, test)
            if taken := metrics.keys() & self.evaluation.names:
                raise mistake(f"test= already gives `{min(taken)}`", "Rename the round's metric.")
        self.patience = None if patience is None else whole_number("patience", patience)
        if patience and test is None and "train_loss" not in metrics:
            advice = "Give the job test data, or have the round report `train_loss`."
            raise mistake("`patience` needs a loss to watch", advice)

    def round_seed(self, round: int) -> Seeds:
        return randomness.derive(randomness.root_seed(self.seed), round)

    def sample(self, round: int) -> NDArray[np.int64]:
        """The positions of a round's clients, which depend on the seed and the round alone."""
        rng = np.random.default_rng(int(self.round_seed(round)))
        return np.sort(rng.choice(len(self.clients), self.cohort, replace=False))
