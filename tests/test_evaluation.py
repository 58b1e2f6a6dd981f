"""Scores across clients, and metrics of the user's own."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import assert_close, classification, linear, linear_model
from sklearn import metrics

import covey as cv

LOSS = optax.softmax_cross_entropy_with_integer_labels


def frozen(model):
    return cv.algorithms.fedavg(model, optax.sgd(0.0), batch_size=None)


@pytest.mark.parametrize("eager", [False, True])
def test_pooled_and_client_means_differ(eager):
    """Case 24: the model always says 1, and the clients score 1 of 1 and 0 of 9."""
    model = cv.models.from_jax(np.float32([0, 1]), lambda w, x: w + x, LOSS)
    labels = {"one": [1], "nine": [0] * 9, "none": []}
    clients = cv.data.from_clients(
        {n: (np.zeros((len(y), 1), "float32"), y) for n, y in labels.items()}
    )
    job = cv.Job(frozen(model), clients, 1, test=clients)
    run = cv.simulate(job, eager=eager)
    kinds = "", "_mean", "_worst_decile"
    assert [run.history[0][f"test_accuracy{kind}"] for kind in kinds] == [0.1, 0.5, 0]
    found = cv.evaluate(job, run, clients)
    assert {name: (s["accuracy"], s["rows"]) for name, s in found.clients.items()} == {
        "one": (1, 1),
        "nine": (0, 9),
    }
    assert_close(found.worst_decile["loss"], np.log(1 + np.e))
    assert "0.1" in repr(found).splitlines()[1]


def test_r2_and_own_metrics_agree_with_scikit_learn(tmp_path):
    x, _ = classification(21 * 18)
    y = 1e4 + x[:, :1] * x[:, 1:2]
    model = cv.models.from_jax({"w": x[0, :, None], "b": np.float32(1e4)}, linear, optax.l2_loss)
    own = {"error": lambda outputs, y: abs(outputs - y), "median": metrics.median_absolute_error}
    clients = cv.data.iid((x, y), 21)
    job = cv.Job(frozen(model), clients, 1, test=(x, y), metrics=own)
    (record,) = cv.simulate(job, tmp_path).history
    found, outputs = cv.evaluate(job, cv.open_run(tmp_path), clients), linear(model.params, x)

    assert_close(record["test_median"], metrics.median_absolute_error(y, outputs), 1e-3)
    assert found.pooled["median"] is None  # the clients' medians do not tell it
    pooled = metrics.r2_score(y.astype(float), outputs), metrics.mean_absolute_error(y, outputs)
    assert_close((record["test_r2"], record["test_error"]), pooled, 1e-3)
    assert_close((found.pooled["r2"], found.pooled["error"]), pooled, 1e-3)
    each = [metrics.r2_score(y.astype(float), linear(model.params, x)) for x, y in clients]
    assert_close([scores["r2"] for scores in found.clients.values()], each, 1e-3)
    assert_close(
        (found.mean["r2"], found.worst_decile["r2"]),
        (np.mean(each), np.sort(each)[:3].mean()),
        1e-3,
    )
    worst = sorted(found.clients.values(), key=lambda scores: -scores["loss"])[:3]
    assert_close(found.worst_decile["median"], np.mean([scores["median"] for scores in worst]))


def test_personal_weights_and_fine_tuning():
    def clients(**labels):
        return cv.data.from_clients(
            {n: (np.float32([0]), np.float32([y])) for n, y in labels.items()}
        )

    def errors(found):
        return {name: (2 * scores["loss"]) ** 0.5 for name, scores in found.clients.items()}

    model = cv.models.from_jax(np.float32(0), lambda w, x: w + x, optax.l2_loss)
    algorithm = cv.algorithms.ditto(model, optax.sgd(0.5), mu=0)
    test = clients(b=0, new=9, a=4)
    job = cv.Job(algorithm, clients(a=4, b=0), 1, test=test)
    run = cv.simulate(job)  # the shared weight is 1; a's own is 2 and b's is 0
    assert run.history[0]["test_loss"] == pytest.approx((0 + 8**2 + 2**2) / 6)
    assert errors(cv.evaluate(job, run, test)) == {"b": 0, "new": 8, "a": 2}
    tuning = cv.algorithms.Training(model, optax.sgd(0.5), steps=2)
    tuned = cv.evaluate(job, run, test, fine_tune=tuning, train=clients(a=4, b=4, new=9))
    assert errors(tuned) == {"b": 3, "new": 2, "a": 0.5}
    with pytest.raises(cv.CoveyError, match="client new has no rows to fine-tune on"):
        cv.evaluate(job, run, test, fine_tune=tuning)
    with pytest.raises(cv.CoveyError, match="the same parameters"):
        cv.evaluate(job, run, test, fine_tune=cv.algorithms.Training(linear_model(), optax.sgd(1)))


@pytest.mark.parametrize(("length", "axis"), [(4, 1), (3, 1), (3, 2)])
def test_the_classes_of_a_sequence_may_lie_along_either_axis(length, axis):
    x, y = classification(10 * length)
    data, params = (x.reshape(10, length, 5), y.reshape(10, length)), linear_model().params
    model = cv.models.from_jax(
        params,
        lambda p, x: jnp.moveaxis(linear(p, x), 2, axis),
        lambda outputs, y: LOSS(jnp.moveaxis(outputs, axis, 2), y),
    )
    (record,) = cv.simulate(cv.Job(frozen(model), cv.data.iid(data, 1), 1, test=data)).history
    assert record["test_accuracy"] == (linear(params, x).argmax(1) == y).mean()


def test_a_metric_that_fails_at_one_client_is_undefined_there_and_says_so():
    clients = cv.data.from_clients([classification(n) for n in (2, 3)])
    job = cv.Job(frozen(linear_model()), clients, 1)
    run = cv.simulate(job)
    with pytest.warns(cv.CoveyWarning, match=r"`third` is undefined at some clients\n.*IndexError"):
        found = cv.evaluate(job, run, clients, metrics={"third": lambda outputs, y: y[2]})
    assert [scores["third"] for scores in found.clients.values()] == [None, found.mean["third"]]
    assert found.pooled["loss"] == cv.evaluate(job, run, clients).pooled["loss"]
    with pytest.raises(cv.CoveyError, match="the metric `tenth` failed"):
        cv.evaluate(job, run, clients, metrics={"tenth": lambda outputs, y: y[9]})
    with pytest.raises(cv.CoveyError, match=r"give \(n, n\)"):
        cv.evaluate(job, run, clients, metrics={"off": lambda outputs, y: outputs[:, :1] - y})
    with pytest.raises(cv.CoveyError, match="not one of this job"):
        cv.evaluate(cv.Job(frozen(linear_model(classes=4)), clients, 1), run, clients)


@pytest.mark.parametrize("native", [False, True])
def test_class_weights_and_ignored_labels_pool_as_in_pytorch(native):
    class Named(torch.nn.Linear):
        def forward(self, x):
            return {"logits": super().forward(x)}

    def loss(outputs, y):
        weights = torch.tensor([1.0, 1, 9])
        return torch.nn.functional.cross_entropy(outputs["logits"], y, weights, ignore_index=0)

    (x, y), module = map(torch.from_numpy, classification(64)), Named(5, 3)
    x, y = x[y.argsort()], y.sort()[0]  # so that whole batches are ignored
    y[:16] = 0
    clients = cv.data.from_clients([(x[:16], y[:16]), (x[16:], y[16:])])
    algorithm = frozen(cv.models.from_torch(module, loss, native=native))
    (record,) = cv.simulate(cv.Job(algorithm, clients, 1, cohort=["1"], test=clients)).history
    right = (module(x)["logits"].argmax(1) == y)[y > 0].float().mean()
    assert_close(
        (record["test_loss"], record["test_accuracy"]), (loss(module(x), y).item(), right.item())
    )
