"""Simulating a job, resuming it from its folder, and scoring the finished run across clients."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from covey.algorithms import Training
from covey.compiler.plan import Plan
from covey.data import Clients
from covey.data.clients import finder
from covey.errors import CoveyError, mistake, require_extra, whole_number
from covey.ir import allocator, trees
from covey.ir.interpreter import interpret
from covey.ir.precision import full_precision
from covey.ir.program import Program
from covey.ir.trees import Array, to_array
from covey.job.evaluation import AtClients, Evaluation, Request, read_test_data
from covey.job.job import Job
from covey.job.scoring import Metrics
from covey.models.forms import names_in
from covey.report import write_report
from covey.runs.checkpoint import RoundRecord
from covey.runs.client_states import StateStore
from covey.runs.folder import NOISE_KEY, RunFolder
from covey.runs.progress import Callback, progress_of
from covey.runs.run import ClientStates, Run
from covey.runs.settings import digests_of, loaders_in, python_in, settings_of
from covey.runs.weights import weights_from, weights_in
from covey.runtime.caches import forget_traces
from covey.runtime.loop import Loop
from covey.simulator import fused
from covey.simulator.caching import keeping_code, keeping_nothing
from covey.simulator.engine import Engine, Simulator
from covey.simulator.needs import workers_that_fit
from covey.simulator.population import BufferedPopulation, SimulatedPopulation, states_of
from covey.simulator.tasks import Threads, Workers
from covey.types import Type
from covey.types.analysis import tensors


def secret_for(job: Job, folder: RunFolder | None) -> bytes | None:
    """The key of a private job's noise, or None if that comes from the seed."""
    if not job.guarantee or job.is_seeded:
        return None
    if folder and (found := folder.read()):
        if folder.settings().has_seeded_noise:
            return None
        if len(key := folder.noise_key()) == 32:
            return key
        if job.guarantee.budget.bands > 1 and _can_go_on(job, len(found[1])):
            raise mistake(
                f"{folder.path} has lost its {NOISE_KEY}, which correlated noise needs to go on",
                "Put it back, or use another folder.",
            )
    return os.urandom(32)


@contextmanager
def resumable(job: Job, secret: bytes | None, folder: RunFolder) -> Iterator[Callback]:
    """Keeps a run folder's noise key and code hashes up to date while the job runs.

    The key is deleted once the budget is spent. A variable that changes during the run, such as a
    log, is not a setting, so its hash is dropped from the record.
    """
    before, is_first = digests_of(job), True

    def forget_what_changed() -> None:
        if before and (now := digests_of(job)) != before:
            settings = folder.settings()
            kept = {n: x for n, x in settings.python.items() if now.get(n) == before.get(n)}
            folder.write_settings(msgspec.structs.replace(settings, python=kept))

    def after_round(record: RoundRecord) -> None:
        nonlocal is_first
        if is_first:  # so that it is done even if the process is killed
            is_first = False
            forget_what_changed()

    if secret:
        folder.keep_noise_key(secret)
    try:
        yield after_round
    finally:
        with suppress(CoveyError):  # as on a full disk, whose own error says more
            forget_what_changed()
    found = secret and folder.read()
    if found and job.guarantee and not job.guarantee.allows(len(found[1]) + 1):
        folder.keep_noise_key(None)


def _can_go_on(job: Job, done: int) -> bool:
    return bool(done < job.rounds and job.guarantee and job.guarantee.allows(done + 1))


def simulate(
    job: Job,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    ray: str | None = None,
    on_round: Callback | None = None,
    progress: bool | None = None,
    tensorboard: bool = False,
    eager: bool = False,
    masking: bool = False,
    vectorize: bool | None = None,
    accept_changes: bool = False,
) -> Run:
    """Runs a job with simulated clients.

    Args:
        job: The `cv.Job` to run.
        out: A run folder, in which each round is saved. Running the same job into the same folder
            resumes it.
        workers: The number of threads. The default is one for each core, or as many as fit in the
            memory that is available. With `ray`, the number of actors.
        ray: The address of a Ray cluster on which to run the clients.
        on_round: Called with each new line of the history, once it is saved. Returning `True` ends
            the run. It is not called again for earlier rounds on resuming, so a stop that it asked
            for is not remembered.
        progress: Whether to show the rounds as they end. By default a notebook or a terminal has a
            bar, unless `eager`. With `True`, any other output gets a line for each round.
        tensorboard: Whether to also write events to `out/tensorboard/covey`, replacing any there.
            This needs `pip install tensorboard`.
        eager: Whether to run local code as plain Python, so that `print` and debuggers work. It is
            slow, and does not work with `ray`, `masking` or a job's `buffer`.
        masking: Whether to run secure sums through the real protocol, without signatures. That
            holds all clients' encoded updates in memory at once. By default, the same integers are
            added without masks, which gives the same bits.
        vectorize: Whether many clients take their steps at once, as one array program. By default
            they do on a GPU, and not on a CPU, where it is usually slower. Results agree to
            rounding. `True` needs a model in JAX or converted to it, and neither `dp_sgd` nor noise
            in shares. Rows with random transforms are still trained on one client at a time.
        accept_changes: Whether to resume the run in `out` although the job's code has changed.

    Returns:
        A `cv.Run` with the history, and the last round's weights and states.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=2)
        >>> print(cv.simulate(job).weights)  # each round halves the distance from 2
        1.5
    """
    if not isinstance(job, Job):
        advice = "For a job's file, run `covey simulate FILE`. For a table, use cv.Study."
        is_file = isinstance(job, str | os.PathLike)
        raise mistake(f"simulate takes a cv.Job, not a {type(job).__name__}", advice * is_file)
    following = progress_of(on_round, False if eager and progress is None else progress)
    if masking and (eager or not any(exchange.masked for exchange in job.plan.exchanges)):
        advice = "End the aggregator with cv.aggregators.secure, and leave `eager` out."
        raise mistake("`masking` needs a secure sum in a compiled plan", advice)
    if tensorboard and out is None:
        raise mistake("TensorBoard output needs a folder", "Give one, with out= or --out.")
    for clients in (job.clients, *job.scored.values()):
        clients.require_at_hand()

    if eager and (job.buffer or ray):
        raise mistake("`eager` runs neither with `buffer` nor on Ray", "Leave one of them out.")
    if vectorize and (eager or ray):
        raise mistake("`vectorize` runs neither with `eager` nor on Ray", "Leave one of them out.")

    folder = None if out is None else RunFolder(out, accept_changes)
    done = _rounds_in(folder)
    if folder and done:  # a run goes on in the way that it began
        job = job.planned_for(folder.settings().horizon)
    compiled = replace(job.compiled, secret=secret_for(job, folder))
    bodies = [body for plan in job.plans for body in plan.program.bodies]
    runs_python = eager or bool(python_in(job) or loaders_in(job))

    def engine(plan: Plan, program: Program) -> Engine:
        if eager:
            return functools.partial(interpret, program, eager=True)
        return simulator(plan)

    def simulator(plan: Plan) -> Simulator:
        made = Simulator(plan, pool, masking, vectorize)
        if vectorize and plan is job.plan and not any(task.is_vectorized for task in made.tasks):
            raise mistake(
                "this job's clients cannot be vectorized",
                "That needs a model in JAX or converted to it, and no dp_sgd or noise in shares.",
                "covey may leave a module in PyTorch, unless from_torch is given native=False.",
                "Change that, or leave `vectorize` out.",
            )
        return made

    with ExitStack() as stack:
        callbacks = [keeping_nothing(stack.enter_context(following(job.rounds)))]
        stack.callback(forget_traces)
        stack.enter_context(keeping_code(bodies, runs_python))
        stack.enter_context(allocator.suited_to(job.state_bytes))
        pool = stack.enter_context(_workers(ray, workers, job, job.rounds - done))
        testing = {str(x.purpose): engine(x.plan, x.plan.program) for x in job.evaluations}
        population = (
            BufferedPopulation(job, simulator(job.plan), testing)
            if job.buffer
            else SimulatedPopulation(job, compiled, engine(job.plan, job.program), testing)
        )
        loop = Loop(compiled, job.initial_state, population)
        about = job, "simulation", bool(compiled.secret), digests_of(job)
        settings = functools.cache(functools.partial(settings_of, *about))
        if folder is None:
            loop.run(callbacks)
        else:
            keeping = functools.partial(resumable, job, compiled.secret)
            loop.run_into(folder, settings(), callbacks, write_report, tensorboard, keeping)
        best = _best_weights(job, loop, folder) if loop.best.round else None
        state = trees.unflatten(job.state_type, map(np.array, loop.state))
    own = ClientStates(job.client_state_type, population.states)
    more = dict(job.settings), functools.partial(_own_weights, job), loop.best.criterion
    last: Any = best, None, folder.settings() if folder else settings
    return Run(loop.history, weights_in(job, state), state, own, loop.by_client, *more, *last)


def _rounds_in(folder: RunFolder | None) -> int:
    return len(found[1]) if folder and (found := folder.read()) else 0


def _best_weights(job: Job, loop: Loop, folder: RunFolder | None) -> Any:
    if folder and loop.best.round < len(loop.history):
        stored = folder.best_weights(job.compiled.laid_out(loop.state)[0])
        return None if stored is None else weights_from(job, loop.state, stored)
    return weights_from(job, loop.state if folder else loop.best_state)


def _workers(
    ray: str | None, count: int | None, job: Job, rounds: int
) -> AbstractContextManager[Workers]:
    """The workers for so many further `rounds`, once those are known to fit in memory."""
    threads = fused.cores() if count is None else whole_number("workers", count)
    if rounds > 0 and not fused.device_memory():
        threads = workers_that_fit(job, rounds, 0 if ray else threads, may_lower=count is None)
    if ray is None:
        return nullcontext(Threads(threads))
    require_extra("ray", "a run on Ray")
    from covey.simulator.cluster import Cluster

    return Cluster(ray, count, [plan for plan in job.plans if plan.exchanges])


def _own_weights(job: Job, run: Run, client: str) -> Any:
    algorithm = job.algorithm
    job.clients[client]  # which refuses a name that is no client's
    if not (algorithm.model and algorithm.own_weights):
        return run.weights
    first = trees.unflatten(job.client_state_type, job.initial_client_state)
    shared = algorithm.weights_in(run.state)
    with full_precision():
        own = algorithm.own_weights(shared, run.client_states.get(client, first))
    return algorithm.model.weights(*trees.mapped(np.array, trees.in_order_of(shared, own)).values())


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
    """Scores a run's last weights on each client's test rows.

    A job's `validation` and `test` give the same scores after each round.

    - `loss` is the model's loss for one row. PyTorch's mean cross-entropy and NLL are pooled as
      PyTorch would, with class weights and `ignore_index`. A loss that doubles when its batch is
      doubled is a sum, and is divided by the rows. Any other is averaged over batches by their
      rows.
    - `accuracy` is given for integer labels with an output for each class, and for one-hot labels.
      Negative labels do not count. With several labels in a row, the classes lie along the outputs'
      second or last axis. If a PyTorch loss shifts or ignores labels for `cross_entropy` or
      `nll_loss`, accuracy uses the labels as those get them. If any other loss shifts them by one,
      it is `None`, so give your own metric. For a single output with labels 0 and 1, or -1 and 1,
      the threshold is 0, or 0.5 if the loss takes probabilities.
    - `r2` is given for other labels of the outputs' shape, unless they are all 0 or 1.

    If the outputs are a dict, `logits` is scored. Other nested outputs get only the loss.

    Under FedBN, Ditto or `local=`, a client is scored with its own weights. Clients are matched by
    name, and one that has not trained uses the server's weights, as test rows at the server always
    do.

    A client with no test rows is skipped, and so is an undefined score. A client at which the model
    raises is left out, with a warning. A metric that raises is undefined at that client, with a
    warning, and is an error if it raises everywhere. In a job, each client's totals reach the
    server. That traffic is `test_bytes_up` and `test_bytes_down`, apart from the round's own. At
    real sites, `test_left_out` counts the sites that gave no scores.

    Args:
        job: The job that was run.
        run: Its run, from `cv.simulate` or `cv.open_run`. It is not changed.
        test: Clients with test rows, as from `clients.split(0.2)`.
        metrics: Further scores as `{"name": function}`, in place of the job's.
            `function(outputs, y)` is plain Python, and returns numbers for each example, or one
            number. It gets NumPy arrays for all of one party's test rows, which must fit in memory.
            Scikit-learn's metrics take the labels first, so wrap them:
            `lambda outputs, y: f1_score(y, outputs.argmax(1), average="macro")`.
        fine_tune: A `cv.algorithms.Training`, with which each client first trains all its weights,
            as in round 1. To tune only some, use `optax.selective_transform`.
        train: The clients whose rows `fine_tune` uses. By default, the job's.
        workers: The number of threads, by default one for each core.

    Returns:
        An object with four dicts. `pooled[name]` is the score of all rows together, or `None` for a
        metric that gives one number for each client. `mean[name]` is the unweighted mean over
        clients. `worst_decile[name]` is the mean over the worst tenth of clients, rounded up, which
        for your own metrics is the tenth with the highest loss. `clients[client]` has that client's
        scores and `rows`. A job's history has the first three as `test_<name>`, `test_<name>_mean`
        and `test_<name>_worst_decile`.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=1)
        >>> run = cv.simulate(job)  # which ends with the weight 1
        >>> test = cv.data.from_clients({"a": (x[:3], 2 * x[:3]), "b": (x[:1], 4 * x[:1])})
        >>> scores = cv.evaluate(job, run, test)  # the losses are 1, 1, 1 at a, and 9 at b
        >>> scores.pooled["loss"], scores.mean["loss"], scores.worst_decile["loss"]
        (3.0, 5.0, 9.0)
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
    scoring = AtClients.of(Request(job.algorithm, test, metrics), types, train, fine_tune)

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
