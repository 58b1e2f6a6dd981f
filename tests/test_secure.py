"""The `secure` step, in simulation."""

import numpy as np
import optax
import pytest
from deployment import Deployment
from helpers import (
    assert_close,
    assert_same_bits,
    clients_of,
    linear_model,
    slow_except,
    with_buffers,
)

import covey as cv
from covey import aggregators as a
from covey.compiler.flows import unmasked

SGD = optax.sgd(0.1)


def weighted(aggregator, values, weights, rounds=1, **options):
    """A job in which each client's one row is its update and its weight."""

    def one_round(state, rows):
        return {"mean": a.chain(aggregator)(*cv.sequence_sum(rows))}, {}

    values, weights = np.float32(values), np.float32(weights)
    clients = cv.data.from_clients(list(zip(values[:, None], weights[:, None], strict=True)))
    return cv.Job(cv.Algorithm(one_round, {"mean": 0 * values[0]}), clients, rounds, **options)


def test_large_weights_do_not_overflow():
    """Case 7."""
    run = cv.simulate(weighted(a.secure(32.0), [0.5, 1, 2, 20], [10, 1000, 60_000, 130_000]))
    record = run.history[0]
    assert run.state["mean"] == pytest.approx(
        2_721_005 / 191_010, abs=record["secure_error"] + 1e-6
    )
    assert (record["secure_error"] < 1e-6, record["secure_clipped"]) == (True, 0)


@pytest.mark.parametrize("engine", [{}, {"masking": True}, {"eager": True}])
def test_no_weight_and_no_entry_is_clipped_unless_that_is_asked_for(engine):
    def mean(values, weights):
        run = cv.simulate(weighted(a.secure(8.0), values, weights), **engine)
        assert run.history[0]["secure_clipped"] == 0
        return run.state["mean"]

    assert mean([1, 0], [3 * 2**20, 2**20]) == 0.75
    assert mean([2**-7, 0], [3 * 2**38, 2**38]) == 0.75 * 2**-7  # as many as a corpus has tokens
    assert mean([-1000, 40], [1, 3]) == -220


def test_real_sites_keep_weights_that_the_job_could_not_know(tmp_path):
    def one_round(state, rows):
        weight = cv.sequence_sum(rows)
        return a.chain(a.secure(8.0))((weight > 2**21) * 1.0, weight), {}

    with Deployment(tmp_path) as federation:
        for name, weight in (("north", 3 * 2**20), ("south", 2**20)):
            federation.add_site(name, [weight])
        for name in ("coordinator", "north", "south"):
            federation.start(name)
        clients = cv.data.at_sites("rows", np.ones(1, "float32"), sites=["north", "south"])
        job = cv.Job(cv.Algorithm(one_round, 0.0), clients, 1)
        run = federation.finished(federation.submit(job))
    assert (run.state, run.history[0]["masked"]) == (0.75, True)


@pytest.mark.parametrize(
    ("values", "weights", "reason"),
    [
        ([8, 8], [2**31, 2**31], "overflow secure's sum"),
        ([1, -3e38], [1, 2**40], "overflow secure's sum"),
        ([1, 0], [3e-6, 1e-6], "weights are too small"),
    ],
)
def test_a_mean_that_the_grid_cannot_hold_is_refused(values, weights, reason):
    with pytest.warns(cv.CoveyWarning, match=reason):
        run = cv.simulate(weighted(a.secure(8.0), values, weights))
    assert (run.state["mean"], reason in run.history[0]["skipped"]) == (0, True)


def test_a_sum_just_within_the_modulus_keeps_its_sign():
    run = cv.simulate(weighted(a.secure(8.0), [[8, -8]] * 2, [2**31, 0.99 * 2**31]), masking=True)
    assert_close(run.state["mean"], np.array([8, -8]))


def test_float64_updates_get_a_finer_grid():
    mean = cv.federated("{float64}@CLIENTS", "{int32}@CLIENTS")(
        lambda x, weight: a.chain(a.secure(8.0))(x, weight)
    )
    assert mean([1 / 3, -1 / 7], [100, 300]) == pytest.approx(1 / 12 - 3 / 28, abs=1e-10)


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [("int32", 2**30 - 1, 2**30), ("int64", 2**52 - 1, 2**52), ("float16", 30_000, 40_000)],
)
def test_a_total_that_its_type_cannot_hold_is_an_error(dtype, fitting, too_large):
    total = cv.federated(f"{{{dtype}}}@CLIENTS")(lambda x: a.chain(a.secure(1.0)).sum(x))
    assert total([fitting] * 2) == 2 * fitting
    with pytest.raises(cv.CoveyError, match="overflows its type"):
        total([too_large] * 2)


def test_a_cap_on_weights_holds_for_all_parts_of_a_round():
    clients = cv.data.from_clients([np.float32([[1]] * 30), np.float32([[-3]] * 10)])
    algorithm = cv.algorithms.kmeans([[2.0], [-2.0]], aggregator=a.secure(8.0, max_weight=10))
    with pytest.warns(cv.CoveyWarning, match="secure clipped"):
        run = cv.simulate(cv.Job(algorithm, clients, 1))
    assert_close(run.state["centers"], np.array([[1], [-3]]), 1e-4)


def test_the_largest_sum_fits_and_clipping_is_reported():
    job = weighted(a.secure(2.0, max_weight=8), [[2, -2], [2, -2], [9, -2], [2, -2]], [8, 8, 8, 99])
    with pytest.warns(cv.CoveyWarning, match="secure clipped an update"):
        run = cv.simulate(job, masking=True)
    assert_close(run.state["mean"], np.array([2, -2]))
    assert run.history[0]["secure_clipped"] == 2


def test_a_bad_client_is_left_out_before_masking_and_too_few_change_nothing():
    """Cases 4 and 8."""
    with pytest.warns(cv.CoveyWarning, match="not finite"):
        run = cv.simulate(weighted(a.secure(8.0, threshold=3), [1, 2, 3, 4, np.nan], range(1, 6)))
    assert (run.state["mean"], run.history[0]["clients"]) == (3, 4)
    job = weighted(a.secure(8.0, threshold=3), [1, 2, np.inf, 4, np.nan], [1, 2, 3, -4, 5])
    for engine in ({}, {"masking": True}, {"eager": True}):
        with pytest.warns(cv.CoveyWarning):
            run = cv.simulate(job, **engine)
        assert "a secure sum needs 3 clients, and has 2" in run.history[0]["skipped"]
        assert run.state["mean"] == 0


def test_every_engine_does_the_same_arithmetic_and_says_whether_it_masked():
    """Case 9."""
    values = np.random.default_rng(0).normal(size=(5, 4000))
    job = weighted(a.secure(8.0), values, [10, 20, 30, 40, 0])
    quick, real, eager = (cv.simulate(job, **o) for o in ({}, {"masking": True}, {"eager": True}))
    assert_same_bits([real.state, eager.state], [quick.state] * 2)
    assert [run.history[0]["masked"] for run in (quick, real)] == [False, True]
    error = abs(quick.state["mean"] - np.average(values, 0, [10, 20, 30, 40, 0])).max()
    assert error <= quick.history[0]["secure_error"] < 1e-3
    assert quick.history[0]["bytes_up"] / values.size == pytest.approx(6, abs=0.05)
    narrow = weighted(a.secure(8.0, max_weight=2**20), values, [10, 20, 30, 40, 0])
    assert 4 < cv.simulate(narrow).history[0]["bytes_up"] / values.size <= 4.4
    assert "A simulation does not" in cv.explain(job)


def test_it_chains_with_sparsify_and_quantize_without_bias():
    values = np.tile(np.linspace(-0.9, 0.9, 8), (4, 2000))
    aggregator = a.chain(a.sparsify(0.25), a.quantize(4), a.secure(1.0, max_weight=1))
    run = cv.simulate(weighted(aggregator, values, np.ones(4)), masking=True)
    assert np.count_nonzero(run.state["mean"]) <= 4000
    assert abs(run.state["mean"].reshape(-1, 8).mean(0) - values[0, :8]).max() < 0.12
    kept = run.state["mean"] != 0
    assert abs((run.state["mean"][kept] / 4 - values[0, kept]).mean()) < 0.005
    assert run.history[0]["bytes_up"] // 4 == pytest.approx(4000 * (4 + 2) / 8, abs=70)


ALGORITHMS = {
    "fedavg with buffers": lambda **o: cv.algorithms.fedavg(with_buffers(), SGD, **o),
    "scaffold": lambda **o: cv.algorithms.scaffold(linear_model(), SGD, **o),
    "fednova": lambda **o: cv.algorithms.fednova(linear_model(), SGD, **o),
    "ditto": lambda **o: cv.algorithms.ditto(linear_model(), SGD, **o),
    "newton": lambda **o: cv.algorithms.newton(linear_model(), l2=0.1, **o),
    "kmeans": lambda **o: cv.algorithms.kmeans(np.eye(2, 5), **o),
}


@pytest.mark.parametrize("name", slow_except(ALGORITHMS, list(ALGORITHMS)[:2]))
def test_an_algorithm_sends_nothing_in_the_clear_and_gets_the_same(name):
    steps = [a.adaptive_clip(9.0)] * (name == "fedavg with buffers") or [a.clip(9.0)]
    plain, masked = (
        cv.Job(ALGORITHMS[name](aggregator=a.chain(*steps, *end)), clients_of(6, 6), 2)
        for end in ([], [a.secure(9.0, max_weight=16)])
    )
    assert (unmasked(masked.plan), masked.plan.exchanges[0].up) == ([], ())
    assert unmasked(plain.plan)
    expected, found = cv.simulate(plain), cv.simulate(masked)
    assert_close(found.state, expected.state, 1e-4)
    assert_close(found.history[1]["train_loss"], expected.history[1]["train_loss"], 1e-4)


def test_explain_names_what_goes_round_the_masks():
    def one_round(state, rows):
        total = cv.sequence_sum(rows)
        return a.chain(a.secure(1.0))(total), {"largest": cv.max(total)}

    job = cv.Job(cv.Algorithm(one_round, 0.0), cv.data.iid(np.ones(2, "float32"), 2), 1)
    assert "Not all that leaves a client is masked: it sends float32" in cv.explain(job)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: a.chain(a.secure(max_weight=9)), "needs a `bound`"),
        (lambda: a.chain(a.quantize(), a.secure()), "needs its `bound`"),
        (lambda: a.chain(a.median(), a.secure(1)), "median must see each update"),
        (lambda: a.chain(a.secure(1), a.clip(1)), "End with secure"),
        (lambda: a.chain(a.top_k(0.1), a.secure(1)), "cannot add up the messages of top_k"),
        (lambda: a.chain(a.quantize(rotate=True), a.secure(1)), "without `rotate`"),
        (lambda: a.secure(1, threshold=1), "at least 2"),
        (lambda: weighted(a.secure(1, threshold=3), [1, 2], [1, 1]), "needs 3 clients in a round"),
        (lambda: cv.simulate(weighted(a.mean(), [1], [1]), masking=True), "needs a secure sum"),
        (lambda: cv.federated(lambda x: cv.secure_sum(cv.upload(x), bound=1))([1]), "cv.upload"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(cv.CoveyError, match=message):
        attempt()
