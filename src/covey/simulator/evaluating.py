"""Scoring a finished run across clients."""

from typing import Any

from covey.algorithms import Training
from covey.data import Clients
from covey.data.clients import finder
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.trees import Array, to_array
from covey.job.evaluation import AtClients, Evaluation, read_test_data
from covey.job.job import Job
from covey.job.scoring import Metrics
from covey.models.forms import names_in
from covey.runs.client_states import StateStore
from covey.runs.run import Run
from covey.runtime.stages import forget_traces
from covey.simulator.engine import Simulator
from covey.simulator.population import states_of
from covey.simulator.tasks import Threads
from covey.types import Type
from covey.types.analysis import tensors


def evaluate(
    job: Job,
    run: Run,
    test: Clients,
    *,
    metrics: Metrics | None = None,
    fine_tune: Training | None = None,
    train: Clients | None = None,
    workers: int | None = None,
) -> Evaluation:
    """Score the last weights of `run`, a run of `job`, on the rows of each client in `test`.

    A client with weights of its own, as under FedBN or Ditto, uses those. With `fine_tune`, it
    first trains them on its rows in `train`, or in the job's clients. Clients are matched by name.
    """
    if not (isinstance(job, Job) and isinstance(run, Run) and isinstance(test, Clients)):
        advice = "Make test clients with clients.split(0.2), or with cv.data.from_clients."
        raise mistake("evaluate takes a job, its run, and the clients to test on", advice)
    if fine_tune is None and train is not None:
        raise mistake("`train` holds the rows for `fine_tune`, which is not given")
    if fine_tune is not None and not isinstance(fine_tune, Training):
        advice = "Make one with cv.algorithms.Training(model, optimizer, epochs=1)."
        raise mistake("`fine_tune` must say how clients train", advice)
    model = job.algorithm.model
    if fine_tune and model and names_in(fine_tune.model.params) != names_in(model.params):
        advice = "To tune only some, freeze the rest with optax.selective_transform."
        raise mistake(
            "`fine_tune` must train a model with the same parameters as the job's", advice
        )
    train = job.clients if train is None else train
    if not isinstance(train, Clients) or (train.row, train.headers) != (
        job.clients.row,
        job.clients.headers,
    ):
        raise mistake(f"`train` must be clients with the job's rows, {job.clients.row}")
    types = job.state_type, job.client_state_type
    metrics = job.metrics if metrics is None else metrics
    test = read_test_data(test, job.clients)
    scoring = AtClients.of(job.algorithm, types, train, test, metrics, fine_tune)

    states = StateStore()
    for name in filter(run.client_states.__contains__, test.names):
        states[name] = _arrays(run.client_states[name], job.client_state_type)
    everyone = range(len(test))
    inputs = [*states_of(job, states, test, everyone), test.rows_of(everyone)]
    if fine_tune:
        positions: list[Any] = list(map(finder(train.names), test.names))
        if strangers := [test.names[i] for i, found in enumerate(positions) if found is None]:
            advice = "Give its training rows with train=."
            raise mistake(f"client {strangers[0]} has no rows to fine-tune on", advice)
        inputs.append(train.rows_of(positions))
    state, seed = _arrays(run.state, job.state_type), job.compiled.round_seed(0)
    simulator = Simulator(scoring.plan, Threads(workers))
    outcome = simulator([*state, *inputs], everyone, seed)
    forget_traces()
    return scoring.summary(outcome)


def _arrays(state: object, type: Type) -> list[Array]:
    try:
        parts = zip(trees.flatten(state, type), tensors(type), strict=True)
        return [to_array(part, tensor, path) for (part, _, path), tensor in parts]
    except CoveyError as error:
        raise mistake("this run is not one of this job", str(error)) from None
