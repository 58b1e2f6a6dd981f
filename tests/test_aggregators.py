"""Bounds, robust combiners, faulty clients, and chains of them in jobs."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from helpers import (
    assert_close,
    assert_same_bits,
    classification,
    clients_of,
    linear,
    linear_model,
    slow_except,
    without_times,
)

import covey as cv
from covey import aggregators as a
from covey.ir.checker import forbidden_in
from covey.runtime.submission import terms_for, without_metrics

SGD = optax.sgd(0.1)


@pytest.fixture
def combined(program):
    def run(aggregator, updates, weights=None):
        updates = np.float32(updates)
        types = f"{{float32[{updates.shape[1]}]}}@CLIENTS", "{float32}@CLIENTS"
        mean = program(*types)(lambda x, w: a.chain(aggregator)(x, w))
        return mean(list(updates), [1.0] * len(updates) if weights is None else weights)

    return run


def fixed(aggregator, updates, rounds=1, **options):
    """A job in which each client's one row is its update."""

    def one_round(state, rows):
        return {"mean": a.chain(aggregator)(cv.sequence_sum(rows))}, {}

    updates = np.float32(updates)
    algorithm = cv.Algorithm(one_round, {"mean": 0 * updates[0]})
    return cv.Job(algorithm, cv.data.from_clients(list(updates[:, None])), rounds, **options)


def test_clip(combined):
    assert_close(combined(a.clip(1), [[3, 4], [0, 0.5], [0, 0]], [1.0, 2.0, 1.0]), [0.15, 0.45])
    assert_close(combined(a.clip(1), [[3e38, 3e38], [0, 1]]), [0, 0.5])


def test_zero(combined):
    updates = [[3, 3], [0, -5]]
    assert_close(combined(a.zero(4), updates), [1.5, 1.5])
    assert_close(combined(a.zero(5.5, norm=1), updates), [0, -2.5])


def test_adaptive_clip_moves_its_bound_by_the_share_below_it():
    run = cv.simulate(fixed(a.adaptive_clip(), [[0.5], [1.05], [2], [4]], rounds=2))
    bound = math.exp(-0.2 * (0.25 - 0.8))
    assert_close([[r["clip_bound"], r["clipped"]] for r in run.history], [[1, 0.75], [bound, 0.5]])
    assert_close(run.state["mean"], np.array([(0.5 + 1.05 + 2 * bound) / 4]))


def test_adaptive_zero_has_the_bound_twice_its_estimate_and_one():
    run = cv.simulate(fixed(a.adaptive_zero(), [[1], [15], [30], [100]], rounds=2))
    bound = 2 * 10 * 10 ** (0.98 - 0.25) + 1
    assert_close([[r["zero_bound"], r["zeroed"]] for r in run.history], [[21, 0.5], [bound, 0]])


def test_an_adaptive_bound_finds_its_quantile():
    history = cv.simulate(fixed(a.adaptive_clip(rate=1), np.arange(1, 21)[:, None], 100)).history
    assert 16 <= history[-1]["clip_bound"] <= 17


def test_the_server_trusts_no_client_for_a_bound():
    job = fixed(a.chain(a.adaptive_zero(), a.adaptive_clip()), [[1, 2]])
    record = cv.simulate(job).history[0]
    assert (record["bytes_down"], record["bytes_up"]) == (0, 8)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 7, 17, 100])
def test_median_and_trimmed_mean(count):
    updates = np.random.default_rng(count).normal(size=(count, 9)).round(1).astype("float32")

    @cv.federated("{float32[9]}@CLIENTS")
    def both(x):
        return a.chain(a.median())(x), a.chain(a.trimmed_mean(0.29))(x)

    cut = 29 * count // 100
    expected = np.median(updates, 0), scipy.stats.trim_mean(updates, (cut + 0.01) / count)
    assert_close(both(list(updates)), expected)


def test_krum_against_its_definition(combined):
    updates = np.random.default_rng(0).normal(size=(9, 4)) + 1000
    updates[[2, 5]] = 1e30, -1e30, 0, 0
    distances = np.sort(np.square(updates[:, None] - updates).sum(2), 1)
    order = distances[:, 1 : 1 + 9 - 2 - 2].sum(1).argsort()
    for step, keep in ((a.krum(2), 1), (a.multi_krum(2, keep=3), 3), (a.multi_krum(2), 7)):
        assert_close(combined(step, updates), updates[order[:keep]].mean(0), 1e-6)


def test_krum_needs_enough_clients(combined):
    with pytest.raises(cv.CoveyError, match="the aggregator needs 5"):
        combined(a.krum(1), np.ones((5, 1)), [1.0, 1.0, 1.0, 1.0, 0.0])


@pytest.mark.parametrize("step", [a.median(), a.trimmed_mean(0.34), a.krum(0)])
def test_a_robust_end_ignores_claimed_weights_and_clients_with_no_rows(combined, step):
    updates, weights = [[2], [2], [90], [0], [0], [0]], [1.0, 1.0, 1e9, 0.0, 0.0, 0.0]
    assert combined(step, updates, weights) == 2


def test_a_weight_can_be_capped(combined):
    assert combined(a.mean(max_weight=3), [[0], [4]], [1.0, 1e9]) == 3


@pytest.mark.parametrize(
    "step", [a.clip(9), a.quantize(), a.median(), a.chain(a.zero(9), a.sparsify(1))]
)
@pytest.mark.parametrize(("bad", "weight"), [(np.nan, 1.0), (np.inf, 1.0), (5, -1.0)])
def test_a_bad_client_is_left_out_with_the_reason(combined, step, bad, weight):
    """Case 4."""
    with pytest.warns(cv.CoveyWarning, match="not finite"):
        assert combined(step, [[1, 1], [3, 3], [bad, 0]], [1.0, 1.0, weight]).tolist() == [2, 2]


def test_explain_states_the_memory_of_a_step_that_needs_all_updates():
    assert "holds 400 bytes for every client" in cv.explain(fixed(a.median(), np.ones((2, 99))))
    assert "for every client" not in cv.explain(fixed(a.clip(1), np.ones((2, 99))))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: a.chain(a.median(), a.clip(1)),
            "median makes one update of all, so clip has none",
        ),
        (lambda: a.chain(a.mean(), a.median()), "none to work on"),
        (lambda: a.chain(a.quantize(), a.sparsify(0.1)), "leaves no values"),
        (lambda: a.chain(a.compress(), a.quantize()), "leaves no values"),
        (lambda: a.chain(a.top_k(0.1), a.sparsify(0.1)), "both drop entries"),
        (lambda: a.chain(a.sparsify(0.1), a.clip(1), a.quantize()), "travels once"),
        (lambda: a.chain(a.top_k(0.1), a.median()), "discards most of that"),
        (lambda: a.chain(a.zero(2), a.krum(2)), "krum would take the zeros"),
        (lambda: a.chain(a.faults(0.2)), r"cv.Job\(faults=\)"),
        (lambda: fixed(a.krum(2), np.ones((5, 1))), "krum needs 7 clients in a round, and has 5"),
        (lambda: fixed(a.trimmed_mean(0.2), np.ones((4, 1))), "trimmed_mean needs 5"),
        (lambda: cv.algorithms.kmeans(np.eye(2), aggregator=a.median()), "must end in the mean"),
        (lambda: a.chain(a.median), "If `median` makes one, call it"),
        (lambda: a.chain([a.median()]), "give it to chain by itself"),
        (lambda: a.sparsify(10), "`keep` must be a share"),
        (lambda: a.quantize(16), "from 1 to 8"),
        (lambda: a.quantize(block=100), "power of two"),
        (lambda: a.clip(0), "`bound` must be"),
        (lambda: a.trimmed_mean(0.5), "below 0.5"),
        (lambda: a.faults(0.2, "lie"), "must be one of"),
        (lambda: cv.algorithms.newton(linear_model(), aggregator=a.quantize()), "takes no codec"),
        (lambda: cv.algorithms.kmeans(np.eye(2), aggregator=a.compress()), "overshoots"),
        (lambda: cv.federated(lambda x: a.chain(a.clip(1))(x))([1, 2]), "floats"),
        (lambda: cv.federated(lambda x: a.chain(a.top_k(1))(x))([1.0]), "only in a job"),
        (lambda: fixed(a.mean(), [[1]], faults=a.faults(0.2)), "makes none faulty"),
        (lambda: terms_for(fixed(a.mean(), [[1]], faults=a.faults(1)), 1), "are for simulation"),
    ],
)
def test_what_makes_no_sense_is_refused_when_it_is_built(attempt, message):
    with pytest.raises(cv.CoveyError, match=message):
        attempt()


def test_a_round_that_cannot_hold_a_memory_or_a_fault_is_refused():
    def job(aggregate, **options):
        algorithm = cv.Algorithm(lambda s, rows: (aggregate(cv.sequence_sum(rows)), {}), 0.0)
        return cv.Job(algorithm, cv.data.iid(np.ones(2, "float32"), 2), 1, **options)

    with pytest.raises(cv.CoveyError, match="Make the algorithm's `state` a dict"):
        job(a.chain(a.adaptive_clip()))
    with pytest.raises(cv.CoveyError, match="this round calls none"):
        job(cv.mean, faults=a.faults(0.5))
    assert cv.simulate(job(a.chain(a.top_k(1)), faults=a.faults(0.5, scale=3))).state == -1


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda update: update, r"must return \(update, state, metrics\)"),
        (lambda update: (update[:1], None, {}), r"must give an update of \{float32\[2\]\}@CLIENTS"),
        (lambda update: (update, None, {"size": update}), "still at the clients"),
        (lambda update: (update, None, {"round": cv.mean(update)}), "already has `round`"),
    ],
)
def test_a_users_step_that_breaks_the_contract_is_named(apply, message):
    step = type("Mine", (a.Step,), {"apply": lambda self, update, weight, state: apply(update)})()
    with pytest.raises(cv.CoveyError, match=message):
        fixed(step, [[1, 2]])


def test_the_same_clients_lie_in_every_round():
    job = fixed(a.mean(), np.eye(10), 3, faults=a.faults(0.2, "flip", scale=5))
    assert len(job.faulty) == 2
    assert job.faulty != fixed(a.mean(), np.eye(10), faults=a.faults(0.2), seed=1).faulty
    expected = [-0.5 if name in job.faulty else 0.1 for name in job.clients.names]
    assert_close(cv.simulate(job).state["mean"], np.array(expected))


def test_noise_and_nan():
    run = cv.simulate(fixed(a.mean(), np.ones((2, 4000)), faults=a.faults(0.5, "noise", scale=6)))
    assert_close([run.state["mean"].mean(), run.state["mean"].std()], [1, 3], 0.1)
    job = fixed(a.compress(), np.ones((4, 8)), faults=a.faults(0.5, "nan"))
    with pytest.warns(cv.CoveyWarning, match="not finite"):
        (names,) = cv.simulate(job).history[0]["reasons"].values()
    assert set(names) == job.faulty


def test_a_liar_skips_a_bound_before_the_codec_but_not_one_after():
    def mean(*steps):
        return cv.simulate(fixed(a.chain(*steps), [[2]], faults=a.faults(1, scale=9))).state["mean"]

    assert_close([mean(a.clip(1), a.sparsify(1)), mean(a.sparsify(1), a.clip(1))], [-9, -1])


def test_training_goes_on_when_a_fifth_of_the_clients_lie():
    def accuracy(aggregator):
        algorithm = cv.algorithms.fedavg(linear_model(), SGD, batch_size=10, aggregator=aggregator)
        options = {"faults": a.faults(0.2, scale=10), "test": classification(200, seed=1)}
        job = cv.Job(algorithm, cv.data.iid(classification(500), 10), 15, **options)
        return cv.simulate(job).history[-1]["test_accuracy"]

    assert accuracy(None) < 0.2
    assert accuracy(a.chain(a.compress(), a.multi_krum(2))) > 0.9


def test_buffers_travel_whole_and_take_the_median_under_a_robust_end():
    def apply(params, buffers, x, key, training):
        return linear(params, x), {"peak": x.max() * jnp.float32([1, 1e-3, 0.3])}

    loss, buffers = (
        optax.softmax_cross_entropy_with_integer_labels,
        {"peak": np.zeros(3, "float32")},
    )
    model = cv.models.from_jax(linear_model().params, apply, loss, buffers=buffers)
    rows = [(np.full((1, 5), peak, "float32"), np.zeros(1, int)) for peak in (1, 2, 30)]
    for end, peak in ((a.mean(), 11), (a.krum(0), 2)):
        algorithm = cv.algorithms.fedavg(
            model, SGD, aggregator=a.chain(a.quantize(1), a.clip(0.1), end)
        )
        run = cv.simulate(cv.Job(algorithm, cv.data.from_clients(rows), 1))
        assert_close(run.weights[1]["peak"], peak * np.array([1, 1e-3, 0.3]))


def own_training():
    def train(weights, rows):
        return {"w": weights["w"] + rows[0].mean(0)}, {"loss": 1.0}

    return cv.models.from_python({"w": np.zeros(5, "float32")}, train)


ALGORITHMS = {
    name: lambda name=name, **options: getattr(cv.algorithms, name)(linear_model(), SGD, **options)
    for name in ("fedsgd", "fedadam", "fedprox", "fednova", "ditto", "scaffold")
} | {
    "newton": lambda **options: cv.algorithms.newton(linear_model(), l2=0.1, **options),
    "kmeans": lambda **options: cv.algorithms.kmeans(np.eye(2, 5), **options),
    "kept weights": lambda **o: cv.algorithms.fedavg(linear_model(), SGD, local="b", **o),
    "own training": lambda **options: cv.algorithms.fedavg(own_training(), **options),
}


@pytest.mark.parametrize("name", slow_except(ALGORITHMS, list(ALGORITHMS)[:2]))
def test_steps_that_lose_nothing_change_no_algorithm(name):
    codecs = [] if name in ("newton", "kmeans") else [a.top_k(1)]
    aggregator = a.chain(
        *codecs, a.adaptive_clip(1e6), a.trimmed_mean(0) if name == "newton" else a.mean()
    )
    plain, stepped = (
        cv.simulate(cv.Job(ALGORITHMS[name](aggregator=each), clients_of(6, 6), 2))
        for each in (None, aggregator)
    )
    assert stepped.history[-1]["clipped"] == 0
    assert_close({key: stepped.state[key] for key in plain.state}, plain.state, 1e-4)


def remembering_job(rounds):
    aggregator = a.chain(a.top_k(0.5), a.quantize(3, rotate=True), a.adaptive_clip(0.01))
    algorithm = cv.algorithms.fedavg(
        linear_model(), SGD, aggregator=aggregator, download=a.quantize()
    )
    return cv.Job(algorithm, clients_of(4, 5, 6), rounds, cohort=2, faults=a.faults(0.3, "noise"))


def test_what_steps_remember_survives_a_resume(tmp_path):
    cv.simulate(remembering_job(2), tmp_path)
    resumed, unbroken = (cv.simulate(remembering_job(5), out) for out in (tmp_path, None))
    assert_same_bits(*((run.state, dict(run.client_states)) for run in (resumed, unbroken)))
    assert without_times(resumed.history) == without_times(unbroken.history)


def test_every_step_is_code_that_a_site_allows():
    chains = [a.compress(), a.mindspore(), a.top_k(0.01), a.adaptive_zero(), a.median(), a.krum(0)]
    for aggregator in chains:
        assert forbidden_in(fixed(aggregator, np.ones((3, 2000))).plan.program) == []


def test_a_steps_metric_can_be_left_out():
    job = without_metrics(fixed(a.adaptive_clip(), [[5]], 2), ["clipped"])
    last = cv.simulate(job).history[-1]
    assert ("clipped" in last, round(last["clip_bound"], 4)) == (False, round(math.exp(0.16), 4))
