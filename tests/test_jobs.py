import numpy as np
import optax
import pytest
from helpers import assert_close, classification, clients_of, linear, linear_model
from sklearn import metrics

import covey as cv


def counting():
    """Each client counts its visits, and the server adds up the counts of each round."""

    def one_round(total, visits, rows):
        visits += 1
        return total + 1, visits, {"visits": cv.sum(visits)}

    return cv.Algorithm(one_round, 0, client_state=0)


@pytest.mark.parametrize("eager", [False, True])
def test_client_state_stays_with_its_client(eager):
    job = cv.Job(counting(), clients_of(1, 2, 3, 4, 5), rounds=8, cohort=2)
    visits, expected = np.zeros(5, int), []
    for number in range(1, 9):
        visits[job.sample(number)] += 1
        expected.append(visits[job.sample(number)].sum())
    assert [record["visits"] for record in cv.simulate(job, eager=eager).history] == expected


def test_client_state_advances_only_when_the_client_counted():
    def one_round(number, visits, rows):
        size = cv.reduce(lambda n, row: n + 1, 0, rows)
        cv.require((size == 1) | (cv.broadcast(number) != 1), "it sits out the second round")
        return number + 1, visits + 1, {"visits": cv.sum((visits + 1) * 10 ** (size - 1))}

    job = cv.Job(cv.Algorithm(one_round, 0, client_state=0), clients_of(1, 2), rounds=3)
    with pytest.warns(cv.CoveyWarning, match="round 2 left out client 1"):
        assert [record["visits"] for record in cv.simulate(job).history] == [11, 2, 23]


def test_a_skipped_round_advances_no_state():
    def one_round(total, visits, rows):
        coin = cv.map(lambda key: key[0] % 2 == 0, cv.key(cv.SERVER))
        cv.require(coin, "the coin says no")
        return cv.sum(visits + 1), visits + 1, {}

    job = cv.Job(cv.Algorithm(one_round, 0, client_state=0), clients_of(1), rounds=12)
    with pytest.warns(cv.CoveyWarning, match="the coin says no"):
        run = cv.simulate(job)
    assert 0 < run.state == sum("skipped" not in record for record in run.history) < 12


def test_cohorts_are_uniform_and_without_repeats():
    job = cv.Job(counting(), clients_of(*[1] * 10), rounds=1, cohort=3)
    cohorts = np.array([job.sample(number) for number in range(2000)])
    assert (np.diff(cohorts) > 0).all()
    assert np.bincount(cohorts.ravel()) == pytest.approx([600] * 10, abs=75)


def last_record(model, data):
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=None)
    run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([data]), rounds=3, test=data))
    return run.history[-1], linear(run.weights, data[0])


@pytest.mark.parametrize("one_hot", [False, True])
def test_accuracy_and_loss_agree_with_scikit_learn(one_hot):
    (x, y), model = classification(1203), linear_model()
    if one_hot:
        model = cv.models.from_jax(model.params, linear, optax.softmax_cross_entropy)
    record, logits = last_record(model, (x, np.eye(3, dtype="float32")[y] if one_hot else y))
    odds = np.exp(logits)
    assert record["test_accuracy"] == metrics.accuracy_score(y, logits.argmax(1))
    assert_close(record["test_loss"], metrics.log_loss(y, odds / odds.sum(1, keepdims=True)))


@pytest.mark.parametrize(
    ("loss", "low", "threshold"),
    [
        (optax.sigmoid_binary_cross_entropy, 0, 0),
        (optax.l2_loss, 0, 0.5),
        (optax.hinge_loss, -1, 0),
    ],
)
def test_binary_accuracy_uses_the_threshold_that_the_loss_implies(loss, low, threshold):
    x, y = classification(100, classes=2)
    model = cv.models.from_jax(linear_model(classes=1).params, linear, loss)
    record, outputs = last_record(model, (x, np.where(y, 1, low).astype("float32")[:, None]))
    assert record["test_accuracy"] == metrics.accuracy_score(y, outputs > threshold)


def test_regression_gets_r2():
    x, _ = classification(100)
    y = 3 * x[:, :2] + 1
    model = cv.models.from_jax(linear_model(classes=2).params, linear, optax.l2_loss)
    record, outputs = last_record(model, (x, y))
    assert_close(record["test_r2"], metrics.r2_score(y, outputs, multioutput="variance_weighted"))
    assert "test_accuracy" not in record


@pytest.mark.parametrize(
    ("one_round", "options", "message"),
    [
        (lambda s, rows: (s, {}), {"cohort": 3}, "cohort of 3 from 2"),
        (lambda s, rows: (s, {}), {"cohort": 0}, "`cohort` must be"),
        (lambda s, rows: (s, {}), {"cohort": 0.5}, "`cohort` must be"),
        (lambda s, rows: (s, {}), {"test": classification(3)}, "needs a model"),
        (lambda s: (s, {}), {}, r"function of \(state, rows\)"),
        (lambda s, rows: s, {}, r"must return \(state, metrics\)"),
        (lambda s, rows: (s / 2, {}), {}, "is float32, where int32"),
        (lambda s, rows: (cv.broadcast(s), {}), {}, "at the clients"),
        (lambda s, rows: (s, {"m": cv.broadcast(s)}), {}, "still at the clients"),
        (lambda s, rows: (s, {"round": s}), {}, "already has `round`"),
        (lambda s, rows: (s, s), {}, "must be a dict"),
    ],
)
def test_a_bad_job_is_refused_when_it_is_built(one_round, options, message):
    with pytest.raises(cv.CoveyError, match=message):
        cv.Job(cv.Algorithm(one_round, 0), clients_of(1, 1), rounds=1, **options)
