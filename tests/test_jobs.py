import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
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
        visits[job.compiled.sample(number)] += 1
        expected.append(visits[job.compiled.sample(number)].sum())
    run = cv.simulate(job, eager=eager)
    assert [record["visits"] for record in run.history] == expected
    assert run.client_states == {str(client): n for client, n in enumerate(visits) if n}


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
    cohorts = np.array([job.compiled.sample(number) for number in range(2000)])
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


def test_dicts_and_frames_mean_the_same_in_training_and_in_testing():
    def apply(params, x):
        h = jnp.concatenate(list(x.values()), axis=1)
        for layer in params.values():
            h = h @ layer
        return h

    rng, (x, y) = np.random.default_rng(0), classification(40, features=3)
    params = {name: rng.normal(size=(3, 3)).astype("float32") for name in ("input", "hidden")}
    model = cv.models.from_jax(params, apply, optax.softmax_cross_entropy_with_integer_labels)
    frame = pd.DataFrame(x[:, 1:], columns=["b", "c"])
    clients = cv.data.from_clients([({"z": x[:, :1], "a": frame}, y)])
    test = {"a": frame[["c", "b"]], "z": x[:, :1]}, y
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.0), batch_size=None)
    (record,) = cv.simulate(cv.Job(algorithm, clients, 1, test=test)).history
    expected = model.losses(x @ params["input"] @ params["hidden"], y).mean()
    assert_close((record["train_loss"], record["test_loss"]), (expected, expected))
    with pytest.raises(cv.CoveyError, match=r"not like the clients'\n.*columns \['b'\]"):
        cv.Job(algorithm, clients, 1, test=({"a": frame[["b"]], "z": x[:, :1]}, y))


def test_padding_is_left_out_of_the_accuracy():
    x, y = classification(60)
    x, padded = x.reshape(20, 3, 5), np.where(np.arange(60) % 2, y, -100).reshape(20, 3)

    def loss(outputs, y):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, y.clip(0)) * (y >= 0)

    record, logits = last_record(
        cv.models.from_jax(linear_model().params, linear, loss), (x, padded)
    )
    assert record["test_accuracy"] == (logits.argmax(-1) == padded)[padded >= 0].mean()


def test_a_test_loss_that_is_not_finite_is_reported():
    x, y = classification(9)
    job = cv.Job(
        cv.algorithms.fedavg(linear_model(), optax.sgd(0.1)), clients_of(4), 1, test=(x, y + 1)
    )
    with pytest.warns(cv.CoveyWarning, match="label out of range"):
        assert cv.simulate(job).history[0]["test_loss"] is None


def test_code_that_fails_at_a_lone_client_ends_the_run_only_if_it_fails_at_all():
    @cv.python("int64*", returns="float32")
    def average(rows):
        return sum(rows) / len(rows)

    def job(*data):
        algorithm = cv.Algorithm(lambda s, rows: (cv.mean(cv.map(average, rows)), {}), 0.0)
        clients = cv.data.from_clients([np.array(rows, "int64") for rows in data])
        return cv.Job(algorithm, clients, rounds=8, cohort=1)

    with pytest.warns(cv.CoveyWarning):
        assert cv.simulate(job([], [2])).state == 2
    with pytest.raises(cv.CoveyError, match=r"every client failed(.|\n)*ZeroDivisionError"):
        cv.simulate(job([]))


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
