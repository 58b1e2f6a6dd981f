"""Each algorithm against a calculation by hand, and all of them against one contract."""

import copy
from functools import partial

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, classification, linear, linear_model, slow_except
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

import covey as cv
from covey import algorithms
from covey.ir.checker import forbidden_in
from covey.ir.interpreter import interpret
from covey.ir.trees import split, unflatten
from covey.simulator.population import SimulatedPopulation

HALF = optax.sgd(0.5)


def point():
    """One weight w, from 0, with the loss (w - y)² / 2. Its gradient is w - mean(y)."""
    return cv.models.from_jax(np.float32(0), lambda w, x: w + x, optax.l2_loss)


def labelled(*labels):
    return cv.data.from_clients([(np.zeros(len(y), "float32"), np.float32(y)) for y in labels])


def run(algorithm, clients, rounds=1, **options):
    return cv.simulate(cv.Job(algorithm, clients, rounds, **options))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("fedadam", {"b1": 0.9, "b2": 0.99}, 0.232749),  # case 6, after 0.099010
        # v is 0.01 and then 0.02, and m is 0.1 and then 0.19.
        ("fedyogi", {"b1": 0.9, "b2": 0.99}, 0.01 / 0.101 + 0.019 / (0.02**0.5 + 0.001)),
        ("fedadagrad", {}, 0.1 / 1.001 + 0.1 / (2**0.5 + 0.001)),
        ("fedavgm", {"momentum": 0.9}, 0.1 + 0.19),
    ],
)
def test_two_rounds_with_a_mean_update_of_one(name, options, expected):
    model = cv.models.from_jax(np.float32(0), lambda w, x: w + x, lambda outputs, y: -outputs)
    algorithm = getattr(algorithms, name)(model, optax.sgd(1.0), server_rate=0.1, **options)
    assert run(algorithm, labelled([0]), 2).weights == pytest.approx(expected, abs=1e-6)


def test_fedsgd():
    # The pooled mean is 4: w goes 0, 2, 3.
    assert run(algorithms.fedsgd(point(), HALF), labelled([1], [5, 5, 5]), 2).weights == 3


def test_fedprox():
    # u goes 0, 2, and then the gradient is (2 - 4) + 0.5 (2 - 0) = -1.
    assert run(algorithms.fedprox(point(), HALF, mu=0.5, steps=2), labelled([4])).weights == 2.5


def test_scaffold_with_one_of_two_clients_a_round():
    # Round 1: client 0 has the gradients -4 and -2. So w = 3, c_0 = -3 and c = -3 / 2.
    # Round 2: client 1 has the gradients 3 and 2.25, less 1.5 each. So w = 3 - 0.75 - 0.375.
    algorithm = algorithms.scaffold(point(), HALF, steps=2)
    result = run(algorithm, labelled([4], [0]), 2, cohort=lambda round: [round - 1])
    controls = [result.client_states[name]["control"] for name in "01"]
    assert (result.weights, controls) == (1.875, [-3, 2.625])
    assert result.state["control"] == (-3 + 2.625) / 2


@pytest.mark.parametrize(
    ("optimizer", "moves", "factors"),
    [(HALF, (2, 6), (1, 2)), (optax.sgd(0.5, momentum=0.5), (2, 8), (1, 2.5))],
)
def test_fednova(optimizer, moves, factors):
    result = run(algorithms.fednova(point(), optimizer, batch_size=1), labelled([4], [8, 8]))
    shares = np.array([1, 2]) / 3
    assert_close(result.weights, (shares @ factors) * (shares @ np.divide(moves, factors)))


def test_ditto():
    # Round 1, from w = 0: w = (2 + 0) / 2 and v = (2, 0). Round 2: v_0 has the gradient
    # (2 - 4) + (2 - 1), v_1 has (0 - 0) + (0 - 1), and w = (2.5 + 0.5) / 2.
    result = run(algorithms.ditto(point(), HALF, mu=1), labelled([4], [0], [9]), 2, cohort=[0, 1])
    assert [result.weights, *map(result.weights_of, "012")] == [1.5, 2.5, 0.5, 1.5]
    twin = copy.deepcopy(result)
    assert (twin.weights, twin.client_states) == (result.weights, result.client_states)
    with pytest.raises(cv.CoveyError, match="only its job knows"):
        twin.weights_of("0")


def shifted():
    """`point` with a second weight, in a layer that also remembers the mean of its inputs."""

    def apply(p, buffers, x, key, training):
        return p["w"] + p["bn"]["shift"] + 0 * x, {"bn": {"mean": x.mean()}}

    params, buffers = {"w": 0.0, "bn": {"shift": 0.0}}, {"bn": {"mean": 0.0}}
    return cv.models.from_jax(params, apply, optax.l2_loss, buffers=buffers)


def test_fedbn():
    # Round 1 moves both weights by (1, 0), so w = 0.5. Round 2 moves them by (0.625, -0.125).
    clients = cv.data.from_clients([(np.float32([7]), np.float32([4])), (np.float32([0]),) * 2])
    result = run(algorithms.fedbn(shifted(), optax.sgd(0.25)), clients, 2)
    assert result.weights == ({"w": 0.75, "bn": {"shift": 0}}, {"bn": {"mean": 0}})
    assert result.weights_of("0") == ({"w": 0.75, "bn": {"shift": 1.625}}, {"bn": {"mean": 7}})
    assert result.weights_of("1")[0]["bn"]["shift"] == -0.125
    # Each of two clients receives w, and sends its update, its loss and its count of rows.
    assert (result.history[0]["bytes_down"], result.history[0]["bytes_up"]) == (2 * 4, 2 * 12)


def test_buffers_alone_can_be_kept_and_server_scores_then_warn():
    algorithm = algorithms.fedavg(shifted(), optax.sgd(0.25), local_buffers=True)
    data = np.float32([7]), np.float32([4])
    with pytest.warns(cv.CoveyWarning, match="each client has weights of its own"):
        result = run(algorithm, cv.data.from_clients([data]), test=data)
    assert result.weights == ({"w": 1, "bn": {"shift": 1}}, {"bn": {"mean": 0}})
    assert result.weights_of("0")[1] == {"bn": {"mean": 7}}


def test_scaffold_leaves_the_gradients_of_kept_weights_alone():
    algorithm = algorithms.scaffold(shifted(), optax.sgd(0.25), local="bn")
    own = run(algorithm, labelled([4], [0])).client_states["0"]
    assert own["control"] == {"w": -4, "bn": {"shift": 0}}


def test_kmeans():
    clients = cv.data.from_clients([np.float32([[0], [9]]), np.float32([[2], [13], [11]])])
    result = run(algorithms.kmeans([[0], [10], [99]]), clients)
    assert result.weights["centers"].tolist() == [[1], [11], [99]]
    assert (result.history[0]["train_loss"], result.history[0]["counts"]) == (3, [2, 3, 0])


def test_kmeans_far_from_the_origin_agrees_with_scikit_learn():
    x = classification(99)[0].astype(float) + 1e9
    expected = KMeans(4, init=x[:4], n_init=1, max_iter=5, tol=0).fit(x).cluster_centers_
    centers = run(algorithms.kmeans(x[:4]), cv.data.iid(x, 3), 5).weights["centers"]
    assert_close(centers - 1e9, expected - 1e9)


def logistic(features):
    params = {"w": np.zeros(features, "float32"), "b": np.float32(0)}
    return cv.models.from_jax(params, linear, optax.sigmoid_binary_cross_entropy)


def test_newton():
    # At b = 0 the gradient is 0.5 - 0.75 and the curvature 0.25. The column of zeros has neither.
    clients = cv.data.from_clients([(np.zeros((2, 1), "float32"), y) for y in ([1, 1], [1, 0])])
    assert_close(run(algorithms.newton(logistic(1)), clients).weights, {"w": 0, "b": 1})


@pytest.mark.parametrize(("l2", "units"), [(0, [1e-4, 1, 1e4]), (0.1, [1, 1, 1])])
def test_newton_agrees_with_scikit_learn(l2, units):
    x, y = classification(90, features=3, classes=2)
    y = np.where(np.arange(90) % 4, y, 1 - y)
    weights = run(
        algorithms.newton(logistic(3), l2=l2), cv.data.iid((x * np.float32(units), y), 3), 8
    ).weights
    peer = LogisticRegression(C=1 / (90 * l2 + 1e-9), fit_intercept=False, tol=1e-8)
    peer.fit(np.c_[x, np.ones(90)], y)
    assert_close(np.r_[weights["w"] * units, weights["b"]], peer.coef_[0], 1e-3)


def test_newton_with_a_tolerance_ends_at_the_fit():
    # Three labels in four are 1 and the column is all zeros, so the fit is b = log 3.
    clients = cv.data.from_clients([(np.zeros((2, 1), "float32"), y) for y in ([1, 1], [1, 0])])
    ended = run(algorithms.newton(logistic(1), tolerance=1e-5), clients, 50)
    assert_close(ended.weights, {"w": 0, "b": np.log(3)}, 1e-6)
    assert [record.get("done") for record in ended.history] == [None, None, None, True]


def test_a_schedule_by_round():
    # The rates are 1/2 and 1/4, so w goes 0, 2, 2.5.
    algorithm = algorithms.fedavg(point(), lambda round: optax.sgd(0.5**round))
    assert run(algorithm, labelled([4]), 2).weights == 2.5


def normalised():
    def apply(params, buffers, x, key, training):
        x = x * jax.random.bernoulli(key, 0.95, x.shape) if training else x
        seen = {"mean": x.mean(0), "batches": buffers["bn"]["batches"] + 1}
        return linear(params, x * params["bn"]["scale"]), {"bn": seen}

    params = linear_model().params | {"bn": {"scale": np.ones(5, "float32")}}
    buffers = {"bn": {"mean": np.zeros(5, "float32"), "batches": np.int64(0)}}
    return cv.models.from_jax(params, apply, linear_model().losses, buffers=buffers)


def build(name):
    if name == "kmeans":
        return algorithms.kmeans(classification(3)[0])
    if name == "newton":
        return algorithms.newton(normalised(), l2=0.5)
    options = {} if name == "fedsgd" else {"batch_size": 2, "steps": 3}
    return getattr(algorithms, name)(normalised(), optax.sgd(0.2), **options)


NAMES = [name for name in algorithms.__all__ if name.islower() and name != "dp_sgd"]
LIKE_FEDADAM = {"fedadagrad", "fedavgm", "fedyogi"}  # which differ only in the server's optimizer


@pytest.mark.parametrize("name", slow_except(NAMES, {*NAMES} - LIKE_FEDADAM))
def test_the_contract(name, tmp_path):
    """It learns beside an empty and a broken client, resumes, and agrees with the interpreter."""
    x, y = classification(12)
    data = [(x[:4], y[:4]), (x[:0], y[:0]), (x[:4] * np.nan, y[:4]), (x[4:], y[4:])]
    algorithm = build(name)
    job = cv.Job(algorithm, cv.data.from_clients(data), rounds=4)
    assert forbidden_in(job.plan.program) == []
    with pytest.warns(cv.CoveyWarning, match="left out client 2"):
        results = [cv.simulate(job, tmp_path, on_round=lambda r: r["round"] == 2) for _ in "12"]
    fast = results[-1]

    losses = [record["train_loss"] for record in fast.history]
    assert losses[-1] < losses[0]
    assert [record["clients"] for record in fast.history] == [3] * 4
    assert "2" not in fast.client_states
    kinds = [
        jax.tree.map(lambda x: (x.shape, x.dtype), tree) for tree in (fast.state, results[0].state)
    ]
    assert (
        kinds[0]
        == kinds[1]
        == jax.tree.map(lambda x: (x.shape, x.dtype), unflatten(job.state_type, job.initial_state))
    )

    state, population = (
        job.initial_state,
        SimulatedPopulation(job, job.compiled, partial(interpret, job.program), None),
    )
    for number in range(1, 5):
        state = population.run_round(number, state, range(4)).outputs[: len(state)]
    assert_close(split(fast.state)[1], state, 2e-4)
    own = {name: split(tree)[1] for name, tree in fast.client_states.items()}
    assert_close(own, dict(population.states), 2e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: algorithms.fedavg(point(), HALF, epochs=1, steps=2), "not both"),
        (lambda: algorithms.fedavg(point()), "must be an Optax optimizer, not None"),
        (lambda: algorithms.fedavg(point(), partial(optax.sgd, momentum=0.9)), "Optax optimizer"),
        (
            lambda: run(algorithms.fedavg(point(), lambda r: 0.1), labelled([1])),
            r"optimizer\(round\)",
        ),
        (lambda: algorithms.fedavg(shifted(), HALF, local=["head"]), "fits no weight\n.*bn.shift"),
        (lambda: algorithms.fedbn(point(), HALF), "no BatchNorm layer"),
        (lambda: algorithms.fedbn(shifted(), HALF, local_buffers=False), "keeps buffers"),
        (lambda: run(algorithms.fednova(point(), optax.polyak_sgd()), labelled([1])), "alone"),
        (lambda: algorithms.fedprox(point(), HALF, mu=-1), "`mu` must be"),
        (lambda: algorithms.fedadam(point(), HALF, b2=1), "`b2` must be"),
        (lambda: algorithms.newton(linear_model(features=2000)), "at most 4,096"),
        (lambda: algorithms.kmeans([1.0, 2.0]), "a row for each cluster"),
        (lambda: run(algorithms.kmeans([[1.0, 2.0]]), labelled([1])), "rows of 2 numbers"),
        (lambda: algorithms.scaffold(None, HALF), "expected a covey model"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(cv.CoveyError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("fedavg", "lr", "no option `lr`.*The shared ones are .*batch_size"),
        ("fedadam", "server_optimizer", "fedadam has a server optimizer of its own"),
    ],
)
def test_an_option_that_an_algorithm_lacks_is_named(name, option, message):
    with pytest.raises(cv.CoveyError, match=f"(?s){message}"):
        getattr(cv.algorithms, name)(linear_model(), optax.sgd(0.1), **{option: optax.sgd(1.0)})
