"""A data set's random transforms are drawn anew in each epoch, and follow the job's seed."""

import asyncio
import pickle
import random
from collections import Counter

import datasets
import numpy as np
import optax
import pytest
import torch
from bench import Bench
from deployment import Deployment
from helpers import assert_close, assert_same_bits, slow_except, without_times
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

import covey as cv
from covey.simulator import fused

ROWS = 12
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("float32")
Y = np.arange(ROWS) % 2
HALVES = [range(0, ROWS, 2), range(1, ROWS, 2)]
MODULE_GENERATOR = np.random.default_rng()


class Noisy(Dataset):
    """Adds noise to each item, and records each row and value that it gives."""

    def __init__(self, noise=lambda: torch.rand(()).item(), rows=range(ROWS)):
        self.noise, self.rows, self.given = noise, rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        x = X[self.rows[i]] + np.float32(self.noise())
        self.given.append((self.rows[i], x))
        return x, int(Y[self.rows[i]])


class Stream(IterableDataset):
    def __init__(self, dataset, shuffle=False):
        self.dataset, self.shuffle = dataset, shuffle

    def __iter__(self):
        rows = range(len(self.dataset))
        return map(
            self.dataset.__getitem__, random.sample(rows, len(rows)) if self.shuffle else rows
        )


class Once(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


def hugging_face(noisy, **columns):
    def transform(batch):
        x, y = zip(*map(noisy.__getitem__, batch.pop("row")), strict=True)
        return batch | {"x": list(x), "y": list(y)}

    return datasets.Dataset.from_dict({"row": range(ROWS), **columns}).with_transform(transform)


class Inputs(Subset):
    def __getitem__(self, i):
        return self.dataset[i][0]

    def __getitems__(self, rows):
        return list(map(self.__getitem__, rows))


def halves(noisy):
    return [Subset(noisy, rows) for rows in HALVES]


MODEL = cv.models.from_jax(np.zeros(3, "float32"), lambda w, x: x @ w, optax.l2_loss)


def job_of(clients, rounds=2, seed=None, test=None, **options):
    algorithm = cv.algorithms.fedavg(MODEL, optax.sgd(0.1), **{"batch_size": 6} | options)
    return cv.Job(algorithm, clients, rounds, seed=seed, test=test)


def seen_in(clients, rounds=2, seed=0, **batching):
    """The inputs that the clients' own code got in each round, with no model to compile."""
    seen = []

    def one_round(state, rows):
        batches = cv.batches(rows, 4, **{"epochs": 2, "shuffle": True} | batching)

        @cv.python(batches.type.member, returns="int32")
        def look(batches):
            seen.extend(x for b in batches for x in (b["x"] if isinstance(b, dict) else b[0]))
            return 0

        return state, {"zero": cv.sum(cv.map(look, batches))}

    cv.simulate(cv.Job(cv.Algorithm(one_round, 0), clients, rounds, seed=seed))
    return np.array(seen)


def assert_fresh(seen, times):
    """Each row was seen so many `times`, with other noise each time."""
    rows = np.abs(np.diff(seen)[:, None] - np.diff(X)).sum(-1).argmin(1)  # the noise cancels
    assert Counter(rows.tolist()) == dict.fromkeys(range(ROWS), times)
    assert len(np.unique(np.round(seen[:, 0] - X[rows, 0], 6))) == ROWS * times


def global_states():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


ROUTES = {
    "iid": lambda d: cv.data.iid(d, 2),
    "dirichlet": lambda d: cv.data.dirichlet(d, 5, 0.01),
    "shards": lambda d: cv.data.shards(d, 2),
    "by_key": lambda d: cv.data.by_key(d, Y),
    "by a column": lambda d: cv.data.by_key(hugging_face(d, site=list("ab") * 6), "site"),
    "Hugging Face": lambda d: cv.data.dirichlet(hugging_face(d), 2, 1.0),
    "beside an array": lambda d: cv.data.shards((Inputs(d, range(ROWS)), Y), 2),
    "ConcatDataset": lambda d: cv.data.iid(ConcatDataset(halves(d)), 2),
    "list": lambda d: cv.data.from_clients(halves(d)),
    "dict of streams": lambda d: cv.data.from_clients(dict(enumerate(map(Stream, halves(d))))),
    "function": lambda d: cv.data.from_function(halves(d).__getitem__, 2),
    "stand-ins": lambda d: cv.data.at_sites("scans", like=cv.data.iid(d, 2)),
}
QUICK_ROUTES = {"dirichlet", "Hugging Face", "ConcatDataset", "dict of streams", "function"}


@pytest.mark.parametrize("route", slow_except(ROUTES, QUICK_ROUTES))
def test_each_epoch_of_each_round_has_its_own_draw(route):
    before = global_states()
    assert_fresh(seen_in(ROUTES[route](Noisy())), 4)
    assert global_states() == before


@pytest.mark.parametrize("plain", [None, 0, 1])
def test_random_rows_are_drawn_where_others_would_train_side_by_side(plain, monkeypatch):
    parts = [Noisy(lambda: 0, r) if i == plain else Noisy(rows=r) for i, r in enumerate(HALVES)]
    job = job_of(cv.data.from_function(parts.__getitem__, 2), seed=0, epochs=2)
    monkeypatch.setattr(fused, "device_memory", lambda: 2**30)
    assert_close(cv.simulate(job).weights, cv.simulate(job, eager=True).weights)


class Holder:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self):
        return float(self.draw())


class MadeLate:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


def from_torch_generator():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand((), generator=generator).item()


SOURCES = {
    "NumPy": lambda: lambda: np.random.rand(),
    "Python": lambda: random.random,
    "Generator": lambda: Holder(np.random.default_rng().random),
    "RandomState": lambda: Holder(np.random.RandomState().rand),
    "Random": lambda: Holder(random.Random().random),
    "torch.Generator": from_torch_generator,
    "a module's": lambda: lambda: MODULE_GENERATOR.random(),
    "made late": MadeLate,
}


@pytest.mark.parametrize("source", slow_except(SOURCES, {"NumPy", "Generator", "torch.Generator"}))
def test_the_jobs_seed_decides_the_draws_of_any_generator(source):
    def seen(seed):
        random.random(), np.random.rand(), MODULE_GENERATOR.random()
        before = global_states(), MODULE_GENERATOR.bit_generator.state
        found = seen_in(cv.data.iid(Noisy(SOURCES[source]()), 2), 1, seed)
        assert (global_states(), MODULE_GENERATOR.bit_generator.state) == before
        return found

    assert_fresh(np.concatenate([first := seen(1), seen(2)]), 4)
    assert_same_bits(seen(1), first)


def test_training_equals_a_pytorch_loop_over_the_same_draws():
    module = torch.nn.Linear(3, 2)
    model = cv.models.from_torch(module, torch.nn.CrossEntropyLoss(), native=True)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=5, epochs=3)
    job = cv.Job(algorithm, cv.data.iid(noisy := Noisy(), 1), 2)
    noisy.given.clear()
    run = cv.simulate(job)
    rows, x = map(np.array, zip(*noisy.given, strict=True))
    assert_fresh(x, 6)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for epoch in torch.arange(len(rows)).split(ROWS):
        for batch in epoch.split(5):
            optimizer.zero_grad()
            outputs = module(torch.from_numpy(x)[batch])
            torch.nn.functional.cross_entropy(outputs, torch.from_numpy(Y[rows])[batch]).backward()
            optimizer.step()
    assert_close(dict(run.weights), dict(module.state_dict()))


def test_the_interpreter_makes_the_same_draws():
    totals = cv.federated(lambda rows: (cv.batches(rows, 5, epochs=2), cv.sequence_sum(rows)))
    clients = cv.data.iid(Noisy(), 2)
    assert_close(totals.using(eager=True)(clients), totals(clients))


def test_a_run_repeats_on_any_threads_and_resumes(tmp_path):
    def one_round(state, rows):
        batches = cv.batches(rows, 2, steps=3, shuffle=True)
        return state + cv.mean(cv.reduce(lambda t, b: t / 2 + b[0].sum(), 0.0, batches)), {}

    def job(rounds, **noise):
        torch.rand(1)
        return cv.Job(cv.Algorithm(one_round, 0.0), cv.data.iid(Noisy(**noise), 6), rounds)

    whole = cv.simulate(job(3), workers=1)
    cv.simulate(job(1), tmp_path, workers=4)
    assert_same_bits(cv.simulate(job(3), tmp_path, workers=3).state, whole.state)
    with pytest.raises(cv.CoveyError, match="the clients' names or rows"):
        cv.simulate(job(4, noise=random.random), tmp_path)


@pytest.mark.slow
def test_scores_repeat_when_a_run_resumes(tmp_path):
    def job(rounds):
        torch.rand(1)
        return job_of(cv.data.iid(Noisy(), 6), rounds, test=Noisy(), steps=3)

    whole = cv.simulate(job(3), workers=1)
    cv.simulate(job(1), tmp_path, workers=4)
    resumed = cv.simulate(job(3), tmp_path, workers=3)
    assert_same_bits(resumed.weights, whole.weights)
    assert without_times(resumed.history) == without_times(whole.history)


@pytest.mark.slow
def test_dropout_and_transforms_do_not_disturb_each_other():
    layers = torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
    model = cv.models.from_torch(
        torch.nn.Sequential(*layers), torch.nn.CrossEntropyLoss(), native=True
    )

    def load(client):
        torch.manual_seed(client)
        return Noisy()

    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=2, epochs=3)
    job = cv.Job(algorithm, cv.data.from_function(load, 32), 2)
    assert_same_bits(*(cv.simulate(job, workers=count).state for count in (1, 4)))


def test_one_random_client_among_others_is_drawn_anew():
    parts = [Noisy(lambda: 0, HALVES[0]), Noisy(rows=HALVES[1])]
    for clients in (cv.data.from_clients(parts), cv.data.from_function(parts.__getitem__, 2)):
        assert len(np.unique(seen_in(clients), axis=0)) == 6 + 6 * 4
    parts[1].given.clear()
    weights = cv.simulate(job_of(clients, 1)).weights  # one step each, from zero
    rows, x = map(np.array, zip(*parts[1].given[-6:], strict=True))
    assert_close(weights, 0.1 * (Y[rows] @ x) / ROWS)


class Long(Dataset):
    def __init__(self, random_rows):
        self.random_rows, self.reads = random_rows, 0

    def __len__(self):
        return 2000

    def __getitem__(self, i):
        self.reads += 1
        return np.float32(i + (i in self.random_rows and random.random() < 1e-9)), i % 2


def test_only_a_data_set_that_draws_stays_lazy():
    clients = cv.data.iid(plain := Long(()), 2)
    assert (repr(clients), plain.reads) == (
        repr(cv.data.iid((np.float32([0] * 2000), [0] * 2000), 2)),
        2064,
    )
    assert cv.data.iid(Long({7}), 2).is_random  # though it is one row, which hardly ever changes
    cv.data.dirichlet(lazy := Long(range(2000)), 2, 1.0, labels=np.arange(2000) % 2)
    assert lazy.reads < 400


def test_held_out_rows_are_drawn_once_and_the_rest_anew():
    train, held = cv.data.iid(noisy := Noisy(), 2).split(0.5)
    job = job_of(train, 3, test=held)
    noisy.given.clear()
    cv.simulate(job)
    assert sorted(Counter(row for row, _ in noisy.given).values()) == [3] * 6
    assert len({x.tobytes() for _, x in noisy.given}) == 18
    assert_same_bits(held[0], held[0])


def test_a_training_function_and_a_loop_over_rows_get_a_draw_in_each_round():
    seen = []

    def train(weights, data):
        seen.extend(data[0])
        return weights, {"loss": 0}

    clients = cv.data.iid(Noisy(), 2)
    cv.simulate(
        cv.Job(cv.algorithms.fedavg(cv.models.from_python(np.float32(0), train)), clients, 3)
    )
    assert_fresh(np.array(seen), 3)

    def one_round(state, rows):
        return state, {"total": cv.sum(cv.sequence_sum(rows))[0]}

    first, second = cv.simulate(cv.Job(cv.Algorithm(one_round, 0), clients, 2)).history
    assert first["total"] != second["total"]


def test_padded_batches_are_those_of_arrays():
    padded = cv.federated(lambda rows: cv.batches(rows, 5, steps=4, shuffle=True, pad=True))
    lazy = cv.data.iid(Noisy(lambda: 0 * random.random()), 1)
    assert lazy.is_random
    assert_same_bits(padded(lazy), padded(cv.data.iid((X, Y), 1)))


@pytest.mark.slow
def test_dp_sgd_draws_each_row_anew_from_the_secret_of_its_noise():
    privacy = cv.algorithms.dp_sgd(1.0, sample_rate=1.0, noise_multiplier=1.0, delta=1e-5)
    job = job_of(cv.data.iid(noisy := Noisy(), 1), 1, batch_size=32, epochs=2, privacy=privacy)
    noisy.given.clear()
    for _ in range(2):  # with no seed, so that the runs must differ
        cv.simulate(job)
    assert_fresh(np.array([x for _, x in noisy.given]), 4)


def test_a_stream_that_only_shuffles_or_cannot_restart_is_read_once():
    for stream in (Stream(Noisy(lambda: 0), shuffle=True), Once(zip(X, Y, strict=True))):
        (x, _), _ = clients = cv.data.shards(stream, 2, 1, labels=np.arange(ROWS))
        assert (clients.is_random, np.isin(x, X).all(), len(x)) == (False, True, 6)


def mapping_first():
    def one_round(state, rows):
        batches = cv.batches(cv.sequence_map(lambda row: row[0], rows), 4, epochs=2)
        return state, {"n": cv.sum(cv.reduce(lambda n, x: n + x.sum(), 0.0, batches))}

    return cv.Job(cv.Algorithm(one_round, 0), cv.data.iid(Noisy(), 2), 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cv.data.iid(Stream(Noisy()), 2), "cannot divide an IterableDataset"),
        (lambda: cv.data.iid(Noisy(lambda: np.random.default_rng().random()), 2), "no seed"),
        (lambda: cv.data.iid((Noisy(), Y[:5]), 2), r"differ in length: \[5, 12\]"),
        (lambda: cv.data.from_clients([Once(map(Noisy().__getitem__, range(3)))]), "only once"),
        (mapping_first, "would all see one draw"),
    ],
)
def test_what_cannot_be_drawn_anew_is_refused(make, message):
    with pytest.raises(cv.CoveyError, match=rf"(?s)test_augmentation.py:\d+: .*{message}"):
        make()


LOADER = """
import torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return torch.rand(())
"""


def test_a_sites_loader_is_drawn_anew_and_keeps_its_job_after_a_restart(tmp_path):
    def one_round(state, rows):
        def push(seen, batch):
            return seen.at[1:].set(seen[:-1]).at[0].set(batch.sum())

        seen = cv.reduce(push, np.zeros(4, "float32"), cv.batches(rows, 1, epochs=2))
        return state, {"seen": cv.sum(seen)}

    async def run(bench):
        clients = cv.data.at_sites("rows", np.float32([0]), sites=["north"])
        await bench.offer(cv.Job(cv.Algorithm(one_round, 0), clients, 9))
        first = await bench.do()
        await bench.restart()
        return first, await bench.do()

    with Deployment(tmp_path) as federation:
        bench = Bench(federation, data={"rows": {"loader": "noise.py:Noise", "row": "float32"}})
        (bench.settings.folder / "noise.py").write_text(LOADER)
        first, again = asyncio.run(run(bench))
    assert len(set(first[0].tolist())) == 4
    assert_same_bits(again, first)
