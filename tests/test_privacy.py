"""Differential privacy in simulation: the noise, the account, and what is refused."""

import itertools
import math
import re
from dataclasses import replace

import dp_accounting
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
import scipy.signal
import scipy.stats
from helpers import (
    assert_close,
    assert_same_bits,
    classification,
    clients_of,
    linear_model,
    with_buffers,
    without_times,
)

import covey as cv
from covey import aggregators as a
from covey import wire
from covey.privacy import noise
from covey.privacy.accounting import banded_sensitivity, rounded_up
from covey.privacy.noise import Stream

SGD, DELTA = optax.sgd(0.1), 1e-5


def private(*ends, clip=None, multiplier=1.0, **options):
    return a.chain(clip or a.clip(1.0), a.gaussian(multiplier, delta=DELTA, **options), *ends)


def summing(aggregator, updates, rounds=1, then=lambda total: {}, **options):
    """A client's update is the sum of its rows, and its weight their number."""

    def one_round(state, rows):
        total, count = cv.reduce(lambda s, row: (s[0] + row, s[1] + 1), (0.0, 0), rows)
        return {"mean": aggregator(total, count)}, then(total)

    clients = cv.data.from_clients([np.atleast_2d(np.float32(rows)) for rows in updates])
    first = np.zeros(clients.row.fixed_shape, "float32")
    return cv.Job(cv.Algorithm(one_round, {"mean": first}), clients, rounds, **options)


def exact_epsilon(multiplier, delta=DELTA):
    """Of one Gaussian release, from its closed form."""
    cdf, half = scipy.stats.norm.cdf, 0.5 / multiplier
    excess = lambda e: cdf(half - e * multiplier) - math.exp(e) * cdf(-half - e * multiplier)  # noqa: E731
    return scipy.optimize.brentq(lambda e: excess(e) - delta, 0, 200)


def by_the_accountant(multiplier, rate, steps):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(event, steps).get_epsilon(DELTA)


def test_epsilon_is_true_survives_a_resume_and_stops_the_run(tmp_path):
    """Cases 10 and 16."""

    def job(rounds, **options):
        return summing(private(multiplier=10, **options), [[1], [2]], rounds, seed=0)

    cv.simulate(job(40), tmp_path)
    resumed, unbroken = cv.simulate(job(100), tmp_path), cv.simulate(job(100))
    assert exact_epsilon(1) <= unbroken.history[-1]["epsilon"] < 4.379
    assert without_times(resumed.history) == without_times(unbroken.history)
    assert_same_bits(resumed.state, unbroken.state)
    assert wire.load(tmp_path / "checkpoint.covey").ledger == [(10, 1, 100)]

    last = cv.simulate(job(100, epsilon=2)).history[-1]
    assert f"stops it after round {last['round']}." in cv.explain(job(10**30, epsilon=2))
    assert last["epsilon"] <= 2 < exact_epsilon(10 / math.sqrt(last["round"] + 1))


def test_other_noise_cannot_resume_a_run_even_after_an_upgrade(tmp_path):
    cv.simulate(summing(private(), [[1]]), tmp_path)
    settings = tmp_path / "run.json"
    settings.write_text(settings.read_text().replace('"jax": "', '"jax": "old'))
    with pytest.warns(cv.CoveyWarning), pytest.raises(cv.CoveyError, match="this job's privacy"):
        cv.simulate(summing(private(multiplier=9), [[1]], 2), tmp_path)


def test_only_poisson_sampling_that_the_server_hides_earns_credit():
    def epsilon(*ends, **options):
        return summing(private(*ends), [[1]] * 30, 50, cohort=3, **options).guarantee.epsilon(50)

    assert epsilon(sampling="poisson") == pytest.approx(by_the_accountant(1, 0.1, 50), rel=2e-3)
    counted = epsilon(sampling="poisson", then=lambda _: {"n": cv.sum(cv.value(1, cv.CLIENTS))})
    for unsampled in (
        counted,
        epsilon(),
        epsilon(dropouts=0.5),
    ):
        assert unsampled == pytest.approx(exact_epsilon(50**-0.5), rel=1e-3)
    in_two_shares = epsilon(a.secure(threshold=2), sampling="poisson")
    assert in_two_shares == pytest.approx(exact_epsilon(100**-0.5), rel=1e-3)
    in_three_shares = epsilon(a.secure(), sampling="poisson")
    assert in_three_shares == pytest.approx(exact_epsilon(75**-0.5), rel=1e-3)


def test_a_delta_that_protects_nobody_is_refused():
    with pytest.raises(cv.CoveyError, match="publishes one client in 100 whole"):
        summing(a.chain(a.clip(1.0), a.gaussian(1.0, delta=0.01)), [[1.0]] * 100)


@pytest.mark.parametrize("delta", [0.9, 0.2, 0.011, np.float32(0.5), 1, 7])
@pytest.mark.parametrize(
    "given",
    [
        lambda delta: a.gaussian(epsilon=1, delta=delta),
        lambda delta: cv.algorithms.dp_sgd(1.0, sample_rate=0.1, epsilon=1, delta=delta),
        lambda delta: cv.analytics.algorithm(dict, epsilon=1, delta=delta),
        lambda delta: cv.privacy.epsilon(noise_multiplier=1, delta=delta),
        lambda delta: cv.privacy.noise_multiplier(epsilon=1, delta=delta),
    ],
)
def test_a_large_delta_is_refused_wherever_it_is_given(given, delta):
    with pytest.raises(cv.CoveyError, match=r"`delta` may be at most 0\.00?1, not"):
        given(delta)


def test_delta_is_held_to_the_rows_of_all_clients_together():
    rows = [classification(60), classification(39)]
    job = row_private(linear_model(), rows, sample_rate=0.5, noise_multiplier=1.0, delta=0.01)
    job.guarantee.check_delta(job.clients)
    with pytest.raises(cv.CoveyError, match="publishes one row in 100 whole"):
        job.guarantee.check_delta(clients_of(60, 40))
    job.guarantee.check_delta(cv.data.at_sites("rows", classification(100), sites=["a", "b"]))


@pytest.mark.parametrize("threshold", [2, 3])
def test_epsilon_holds_against_a_client_that_knows_its_own_share(threshold):
    aggregator = private(a.secure(threshold=threshold), multiplier=None, epsilon=3)
    job = summing(aggregator, [np.zeros(200_000)] * threshold)
    run = cv.simulate(job)
    others = (run.state["mean"] * threshold).std() * math.sqrt((threshold - 1) / threshold)
    assert exact_epsilon(others) == pytest.approx(run.history[0]["epsilon"], rel=0.01)
    assert 2.99 < run.history[0]["epsilon"] <= 3
    assert "or any one client" in cv.explain(job)


def test_a_printed_epsilon_is_rounded_up():
    job = summing(private(multiplier=3.0), [[1]])
    printed = float(re.search(r"at epsilon (\S+)", cv.explain(job))[1])
    assert job.guarantee.epsilon(1) <= printed < job.guarantee.epsilon(1) + 1e-3
    assert [rounded_up(x) for x in (0.99801, 3.0, 0.1, math.inf)] == [0.9981, 3, 0.1, math.inf]


def test_a_billion_rounds_are_accounted_for():
    """So many sampled steps are all but one Gaussian release (Dong et al. 2019)."""
    job = row_private(linear_model(), [classification(9)], 10**9, sample_rate=0.1, epsilon=3)
    noise = job.guarantee.budget.multiplier
    assert 2.7 < exact_epsilon(1 / (0.1 * math.sqrt(10**10 * math.expm1(noise**-2)))) <= 3
    assert "at epsilon 2.99" in cv.explain(job)


@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(1e3, 1e-8, 10**12), (100, 1e-3, 10**9), (5, 1e-3, 2**18 + 1)]
)
def test_epsilon_is_not_too_small_for_any_number_of_steps(noise, rate, steps):
    alike = 1 / (rate * math.sqrt(steps * math.expm1(noise**-2)))
    found = cv.privacy.epsilon(noise_multiplier=noise, delta=1e-7, steps=steps, sample_rate=rate)
    assert exact_epsilon(alike, 1e-7) <= found < 1.15 * exact_epsilon(alike, 1e-7) + 0.2


def test_the_banded_sensitivity_of_a_long_run():
    for bands, rounds in ((2, 5001), (7, 9999), (noise.MAX_BANDS, 80_000)):
        effects = scipy.signal.lfilter([1], noise.band(bands), np.arange(rounds) % bands == 0)
        assert banded_sensitivity(bands, rounds) == pytest.approx(np.linalg.norm(effects), 1e-11)
    assert banded_sensitivity(2, 10**12) == pytest.approx((10**12 * (16 + 4) / 9 / 2) ** 0.5)


def test_from_epsilon_to_noise_and_back():
    found = cv.privacy.noise_multiplier(epsilon=3, delta=DELTA, steps=100, sample_rate=0.1)
    assert 2.98 < by_the_accountant(found, 0.1, 100) <= 3
    assert (
        2.98
        < cv.privacy.epsilon(noise_multiplier=found, delta=DELTA, steps=100, sample_rate=0.1)
        <= 3
    )
    for too_little in (0, 1e-200):
        assert cv.privacy.epsilon(noise_multiplier=too_little, delta=DELTA) == math.inf

    aggregator = private(multiplier=None, epsilon=2)
    scaffold = cv.algorithms.scaffold(linear_model(), SGD, aggregator=aggregator)
    job = cv.Job(scaffold, clients_of(4, 4), 8)  # which makes two releases a round
    assert 1.99 < exact_epsilon(job.guarantee.budget.multiplier / 4) <= 2
    assert 1.99 < cv.simulate(job).history[-1]["epsilon"] <= 2
    assert "rows at epsilon 1.99" in cv.explain(job)


@pytest.mark.parametrize("ends", [(), (a.secure(threshold=10),), (a.secure(threshold=5),)])
def test_every_entry_gets_the_noise(ends):
    """Case 12. Shares are sized for the threshold, so more clients add more."""
    run = cv.simulate(summing(private(*ends), [np.zeros(100_000)] * 10))
    mean, expected = run.state["mean"], 0.1 * math.sqrt(10 / (ends[0].least if ends else 10))
    assert mean.std() == pytest.approx(expected, rel=0.02)
    assert (abs(mean.mean()) < 0.002, np.count_nonzero(mean) > 97_000) == (True, True)
    assert abs(scipy.stats.kurtosis(mean)) < 0.1
    unknown = math.sqrt(1 - 1 / ends[0].least) if ends else 1
    assert run.history[0]["epsilon"] == pytest.approx(exact_epsilon(unknown), rel=1e-3)


@pytest.mark.parametrize("ends", [(), (a.secure(),)])
@pytest.mark.parametrize("eager", [False, True])
def test_updates_are_clipped_unweighted_and_zeroed_in_silence(ends, eager):
    """Cases 4 and 12."""
    rows = [[3, 4], [[0.1, 0]] * 3, [np.nan, 1], [np.inf, 1], [0, 3e37]]
    run = cv.simulate(summing(private(*ends, multiplier=1e-6), rows), eager=eager)
    assert_close(run.state["mean"], np.array([0.6 + 0.3, 0.8 + 1]) / 5)
    assert (run.history[0]["clients"], run.history[0]["left_out"]) == (5, 0)


@pytest.mark.parametrize("ends", [(), (a.secure(),)])
@pytest.mark.parametrize("clip", [a.clip(5.0), a.adaptive_clip(5.0)])
def test_the_bound_is_on_what_a_codec_gives(ends, clip):
    """Half of 50 ones, doubled, have the norm 10."""
    aggregator = a.chain(a.sparsify(0.5), private(*ends, clip=clip, multiplier=1e-6))
    mean = cv.simulate(summing(aggregator, [np.ones(50)] * 2)).state["mean"]
    assert_close(np.sort(mean), np.repeat([0, 1], 25), 1e-4)


def test_an_empty_poisson_cohort_still_gets_noise():
    job = summing(private(), [[0]] * 50, 12, cohort=1, sampling="poisson")
    run = cv.simulate(job, on_round=lambda record: record["clients"] == 0)
    assert (run.history[-1]["clients"], "skipped" in run.history[-1]) == (0, False)
    assert run.state["mean"] != 0


def test_buffers_counters_and_metrics_are_not_sent():
    """Case 11."""
    options = {"aggregator": private(clip=a.clip(5.0))}
    with pytest.raises(cv.CoveyError, match="no buffer is sent, so `mean` would stay as it began"):
        cv.Job(cv.algorithms.fedavg(with_buffers(), optax.sgd(0.0), **options), clients_of(4), 1)
    algorithm = cv.algorithms.fedavg(with_buffers(), optax.sgd(0.0), local="mean", **options)
    job = cv.Job(algorithm, clients_of(4, 70), 1)
    assert [str(var.type.member) for var in job.plan.exchanges[0].up] == [
        "float32[5,3]",
        "float32[3]",
    ]
    run = cv.simulate(job)
    (params, buffers), record = run.weights, run.history[0]
    assert (np.isfinite(params["w"]).all(), buffers["steps"], record["train_loss"]) == (
        True,
        0,
        None,
    )
    assert "clipped" not in record


def test_adaptive_clipping_finds_its_quantile_at_no_further_cost():
    aggregator = private(clip=a.adaptive_clip(0.5, quantile=0.5), multiplier=0.5)
    run = cv.simulate(summing(aggregator, np.arange(1, 101)[:, None] / 10, 80))
    assert run.history[-1]["clip_bound"] == pytest.approx(5, rel=0.1)
    assert run.state["mean"][0] == pytest.approx(
        np.minimum(np.arange(1, 101) / 10, 5).mean(), rel=0.1
    )
    assert run.history[0]["epsilon"] == pytest.approx(exact_epsilon(0.5), rel=1e-3)


def test_the_banded_sensitivity_is_the_worst_of_all_schedules():
    bands, rounds = 3, 10
    inverse = scipy.linalg.toeplitz(np.pad([1, -1 / 2, -1 / 8], (0, 7)), np.zeros(rounds))
    strategy = np.linalg.inv(inverse)
    schedules = (s for n in range(1, 5) for s in itertools.combinations(range(rounds), n))
    allowed = (s for s in schedules if (np.diff(s) >= bands).all())
    worst = max(np.linalg.norm(strategy[:, list(s)].sum(1)) for s in allowed)
    assert (strategy >= 0).all()
    assert banded_sensitivity(bands, rounds) == pytest.approx(worst)
    for bands in (2, 16, noise.MAX_BANDS):
        column = scipy.signal.lfilter([1], noise.band(bands), np.arange(5000) == 0)
        assert (column >= 0).all()
        assert (np.diff(column) <= 0).all()


def test_correlated_noise_cancels_between_rounds_and_clients_take_turns():
    def job(bands):
        aggregator = private(multiplier=None, epsilon=3, bands=bands)

        def one_round(state, rows):
            return state + aggregator(cv.reduce(jnp.add, 0.0, rows)), {}

        clients = cv.data.iid(np.zeros((16, 4000), "float32"), 16)
        return cv.Job(cv.Algorithm(one_round, np.zeros(4000, "float32")), clients, 24, cohort=2)

    banded = job(8)
    for start in range(1, 18):
        window = np.concatenate([banded.compiled.sample(start + ahead) for ahead in range(8)])
        assert len(set(window)) == 16
    multiplier, run = banded.guarantee.budget.multiplier, cv.simulate(banded)
    mixing = scipy.linalg.toeplitz(np.pad(noise.band(8), (0, 16)), np.zeros(24))
    assert run.state.std() == pytest.approx(
        multiplier * np.linalg.norm(mixing.sum(0)) / 2, rel=0.05
    )
    assert 2.99 < exact_epsilon(multiplier / banded_sensitivity(8, 24)) <= 3
    assert run.state.std() < cv.simulate(job(1)).state.std() / 4


def test_a_sum_of_rounded_shares_is_as_private_as_the_whole_gaussian():
    """By the exact distributions, for three shares of one entry and the worst offsets tried."""
    each, codes = 1 / math.sqrt(3), np.arange(-200, 201)
    steps, _ = noise.share_grid(each)

    def total(*values):
        edges = (scipy.stats.norm(steps * x, steps * each).cdf for x in values)
        first, second, third = (cdf(codes + 0.5) - cdf(codes - 0.5) for cdf in edges)
        return np.convolve(np.convolve(first, second), third)

    for others in ((0, 0), (0.036, -0.5), (1, 1)):
        gap = total(1, *others) - math.exp(exact_epsilon(1)) * total(0, *others)
        assert 0.9 * DELTA < np.maximum(gap, 0).sum() <= DELTA


def test_the_sampler_tosses_a_fair_coin_for_each_row():
    stream = Stream(bytes(32))
    samples = [stream.sample(20, 0.3) for _ in range(4000)]
    assert abs(np.bincount(np.concatenate(samples)) / 4000 - 0.3).max() < 0.03
    assert np.var(list(map(len, samples))) == pytest.approx(20 * 0.3 * 0.7, rel=0.1)
    assert (len(stream.sample(0, 0.5)), len(stream.sample(7, 1.0))) == (0, 7)


def dot_model(size):
    """Its gradient at a row is the row."""
    return cv.models.from_jax(np.zeros(size, "float32"), lambda w, x: x @ w, lambda out, y: out)


def row_private(model, rows, rounds=1, optimizer=SGD, steps=None, seed=None, **options):
    privacy = cv.algorithms.dp_sgd(**{"clip": 1.0, "delta": DELTA} | options)
    algorithm = cv.algorithms.fedavg(model, optimizer, privacy=privacy, steps=steps)
    return cv.Job(algorithm, cv.data.from_clients(rows), rounds, seed=seed)


@pytest.mark.parametrize("eager", [False, True])
def test_dp_sgd_clips_each_row(eager):
    x = np.float32([[3, 4], [0.1, 0], [np.nan, 0]] + [[0, 0]] * 67)
    job = row_private(dot_model(2), [(x, np.zeros(70))], sample_rate=1.0, noise_multiplier=0.0)
    expected = -0.1 * (np.array([0.6, 0.8]) * math.sqrt(15 / 16) + [0.1, 0]) / 70
    np.testing.assert_allclose(cv.simulate(job, eager=eager).weights, expected, rtol=1e-5)


def test_dp_sgd_adds_its_noise_and_is_charged_for_each_step():
    rows = [(np.zeros((2000, 5000), "float32"), np.zeros(2000))]
    # It is seeded, since each step is divided by a noisy size, which varies by a few percent.
    job = row_private(
        dot_model(5000), rows, 2, steps=8, seed=0, sample_rate=0.1, noise_multiplier=2.0
    )
    run = cv.simulate(job)
    assert run.weights.std() == pytest.approx(0.1 * 2 / 200 * math.sqrt(16), rel=0.08)
    assert run.history[1]["epsilon"] == pytest.approx(by_the_accountant(2, 0.1, 16), rel=2e-3)
    assert run.history[1]["train_loss"] is None
    assert "protects one row of a client" in cv.explain(job)


def test_dp_sgd_learns():
    rows = [classification(500, seed=seed) for seed in (1, 2)]
    job = row_private(linear_model(), rows, 3, optax.sgd(0.5), sample_rate=0.1, epsilon=3)
    run, (x, y) = cv.simulate(job), classification(500)
    assert ((x @ run.weights["w"] + run.weights["b"]).argmax(1) == y).mean() > 0.85
    assert 2.98 < run.history[-1]["epsilon"] <= 3


def audited_epsilon(with_canary, without):
    """A lower bound at 99.9%, from a fixed test for the canary."""
    count = len(without)
    hits, false = ((np.array(seen) > 0.99).sum() for seen in (with_canary, without))
    true_rate = scipy.stats.beta.ppf(5e-4, hits, count - hits + 1)
    false_rate = scipy.stats.beta.ppf(1 - 5e-4, false + 1, count - false)
    return math.log((true_rate - DELTA) / false_rate)


@pytest.mark.parametrize("kind", ["central", "shares", "rows"])
def test_a_canary_audit_stays_below_epsilon_unless_the_noise_is_switched_off(kind, monkeypatch):
    def job(canary):
        if kind == "rows":  # the step divides by the noisy count, and that is part of the test
            x = np.float32([[-9 * canary]] + [[0]] * 99)
            privacy = cv.algorithms.dp_sgd(1.0, sample_rate=1.0, noise_multiplier=2.0, delta=DELTA)
            training = cv.algorithms.Training(dot_model(1), optax.sgd(104.0), privacy=privacy)

            def one_round(state, own, rows):
                trained = training.train(training.receive(state, own), rows)
                return state, own, {"seen": cv.sum(trained.params)}

            return cv.Job(training.algorithm(one_round), cv.data.iid((x, x[:, 0]), 1), 300)
        aggregator = private(*[a.secure()] * (kind == "shares"), multiplier=2.0)

        def one_round(state, rows):
            return state, {"seen": 2 * aggregator(cv.reduce(jnp.add, 0.0, rows))}

        return cv.Job(
            cv.Algorithm(one_round, 0), cv.data.iid(np.float32([[9 * canary], [0]]), 2), 300
        )

    def audit():
        seen = [[r["seen"][0] for r in cv.simulate(each).history] for each in jobs]
        return audited_epsilon(*seen)

    jobs = job(True), job(False)
    reported = jobs[0].guarantee.epsilon(1)  # each round is a trial of its own
    assert audit() < reported
    monkeypatch.setattr(Stream, "normals", lambda self, count: np.zeros(count))
    assert audit() > reported


def leaking(then):
    return lambda: summing(private(), [[1]], then=then)


def fedavg(model=None, test=None, **options):
    algorithm = cv.algorithms.fedavg(model or linear_model(), SGD, **options)
    return cv.Job(algorithm, clients_of(4, 4), 1, test=test)


DP_SGD = cv.algorithms.dp_sgd(1.0, sample_rate=0.5, noise_multiplier=1.0, delta=DELTA)
NOISE = a.gaussian(1.0, delta=DELTA)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: a.gaussian(delta=DELTA), "give `noise_multiplier`, or an `epsilon`"),
        (lambda: a.gaussian(1.0, delta=0), "`delta` must be"),
        (lambda: summing(private(multiplier=None, epsilon=3), [[1]], 10**30), "at most 1,000,000,"),
        (lambda: summing(private(multiplier=None, epsilon=0.01), [[1]], 10**9), "fewer rounds"),
        (lambda: cv.privacy.epsilon(noise_multiplier=1, delta=DELTA, steps=10**400), "at most 1,"),
        (lambda: cv.privacy.epsilon(noise_multiplier=None, delta=DELTA), "must be a number"),
        (lambda: fedavg(privacy=replace(DP_SGD, rate=1e-10)), "Raise that, or set `steps`"),
        (lambda: a.chain(NOISE), "just clipped"),
        (lambda: a.chain(a.clip(1), a.sparsify(0.1), NOISE), "any codecs before that"),
        (lambda: a.chain(a.clip(1), NOISE, a.median()), "End with gaussian"),
        (lambda: a.chain(a.clip(1), a.median(), NOISE), "median must see each update"),
        (lambda: a.chain(a.secure(1), a.clip(1), NOISE), "End with secure"),
        (lambda: a.chain(a.adaptive_zero(), a.clip(1), NOISE), "would remember"),
        (lambda: private(a.secure(), bands=2), "cannot correlate"),
        (lambda: summing(private(bands=2), [[1]] * 3, cohort=2), "at most 1, or else use fewer"),
        (lambda: summing(private(epsilon=1), [[1]]), "one round has an epsilon of 4.378"),
        (leaking(lambda total: {"top": cv.max(total)}), r"cv.max is used without noise \(.*py:"),
        (leaking(lambda total: cv.require(total[0] > 0, "") or {}), "whether a requirement is met"),
        (leaking(lambda total: {"b": private(multiplier=2)(total)}), "asks for two"),
        (lambda: cv.federated(lambda x: private()(x))([1.0]), "only in a job"),
        (lambda: fedavg(aggregator=private(), test=clients_of(2)), "scores at the clients"),
        (lambda: fedavg(aggregator=private(), privacy=DP_SGD), "Use dp_sgd or gaussian"),
        (lambda: fedavg(privacy=DP_SGD, batch_size=8), "samples its own batches"),
        (lambda: fedavg(with_buffers(), privacy=DP_SGD), "changes its buffer `mean`"),
        (lambda: fedavg(privacy=NOISE), "made by cv.algorithms.dp_sgd"),
        (
            lambda: cv.Job(
                cv.algorithms.newton(linear_model(), aggregator=private()), clients_of(4), 1
            ),
            "gaussian covers only updates",
        ),
    ],
)
def test_an_unsound_combination_is_refused_when_it_is_built(attempt, message):
    with pytest.raises(cv.CoveyError, match=message):
        attempt()
