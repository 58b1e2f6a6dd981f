"""Models that train themselves, through `from_python`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, classification, clients_of
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from torch import nn

import covey as cv
from covey import algorithms


def run(algorithm, clients, rounds=1, **options):
    return cv.simulate(cv.Job(algorithm, clients, rounds, **options))


@pytest.mark.parametrize("name", ["fedadam", "fedprox", "scaffold", "fednova", "fedbn", "ditto"])
def test_a_pytorch_loop_gives_what_covey_s_own_steps_give(name):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3))
    model = cv.models.from_torch(module, F.cross_entropy, native=True)

    def train(weights, data, correct):
        module.load_state_dict(weights)
        optimizer, total = torch.optim.SGD(module.parameters(), 0.1), 0.0
        for x, y in zip(*(column.split(4) for column in data), strict=True):
            optimizer.zero_grad()
            (loss := F.cross_entropy(module(x), y)).backward()
            params = dict(module.named_parameters())
            for name, gradient in correct({n: p.grad for n, p in params.items()}, params).items():
                params[name].grad = gradient
            optimizer.step()
            total += loss.item() * len(y)
        return module.state_dict(), {"loss": total / len(data[1])}

    make, clients = getattr(algorithms, name), clients_of(4, 0, 12)
    own = run(make(cv.models.from_python(module.state_dict(), train)), clients, 3)
    ours = run(make(model, optax.sgd(0.1), batch_size=4, shuffle=False), clients, 3)
    torch.testing.assert_close(own.weights_of("2"), ours.weights_of("2"))
    assert_close(own.history[-1]["train_loss"], ours.history[-1]["train_loss"])
    module.load_state_dict(own.weights, strict=True)


def test_scikit_learn(tmp_path):
    def loaded(weights):
        classifier = SGDClassifier("log_loss", learning_rate="constant", eta0=0.1, shuffle=False)
        classifier.coef_, classifier.intercept_, classifier.classes_ = *weights, np.arange(3)
        return classifier

    def train(weights, data):
        classifier = loaded(weights).partial_fit(*data)
        return [classifier.coef_, classifier.intercept_], {"accuracy": classifier.score(*data)}

    first = [np.zeros((3, 5), "float32"), np.zeros(3, "float32")]
    model = cv.models.from_python(
        first,
        train,
        metrics=["accuracy"],
        predict=lambda weights, x: loaded(weights).predict_proba(x),
        loss=lambda p, y: log_loss(y, p, labels=range(3)),
    )
    clients, (x, y) = clients_of(20, 60), classification(50, seed=9)
    result = cv.simulate(cv.Job(algorithms.fedavg(model), clients, 1, test=(x, y)), tmp_path)
    trained = [train([w.copy() for w in first], tuple(map(np.array, data))) for data in clients]
    assert_close(result.weights[0], (trained[0][0][0] + 3 * trained[1][0][0]) / 4)
    (record,) = result.history
    assert_close(
        record["train_accuracy"], np.average([t[1]["accuracy"] for t in trained], weights=[1, 3])
    )
    assert (record["train_loss"], record["test_accuracy"]) == (
        None,
        loaded(result.weights).score(x, y),
    )


def test_predict_and_loss_may_use_jax_at_many_clients():
    model = cv.models.from_python(
        np.eye(5, 3, dtype="float32"),
        lambda weights, data: (weights, {}),
        metrics=(),
        predict=lambda w, x: jnp.matmul(x, w),
        loss=optax.softmax_cross_entropy_with_integer_labels,
    )
    test = cv.data.iid(data := classification(320), 20)
    (record,) = run(algorithms.fedavg(model), clients_of(1), test=test).history
    assert record["test_accuracy"] == (data[0][:, :3].argmax(1) == data[1]).mean()


def test_no_client_sees_what_another_did_to_its_arguments():
    seen, hoard = [], []

    def vandal(weights, data, seed, round):
        seen.append((round, weights["w"].item(), weights["own"].item(), data.item(), seed))
        for old in hoard:
            old[...] = np.nan
        weights["w"] += data
        weights["own"] += data
        hoard.extend([*weights.values(), data])
        return weights, {}

    first = {"w": np.zeros(1, "float32"), "own": np.zeros(1, "float32")}
    algorithm = algorithms.fedavg(cv.models.from_python(first, vandal, metrics=()), local="own")
    result = run(algorithm, cv.data.from_clients([np.float32([1]), np.float32([3])]), 2)
    assert [call[:4] for call in seen] == [(1, 0, 0, 1), (1, 0, 0, 3), (2, 2, 1, 1), (2, 2, 3, 3)]
    assert len({call[4] for call in seen}) == 4
    assert (result.weights["w"], result.weights_of("1")["own"], first["w"]) == (4, 6, 0)


def test_statistics_and_counters_in_a_state_dict_are_never_stepped():
    """Cases 1 and 2, as they are written."""
    module = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    module[1].running_var.fill_(0.05)

    def train(weights, data):
        weights["1.running_mean"][:], weights["1.running_var"][:] = data.mean(), 0.01
        weights["1.num_batches_tracked"] += len(data)
        return weights, {}

    model = cv.models.from_python(module.state_dict(), train, metrics=())
    clients = cv.data.from_clients([torch.zeros(1), torch.full((3,), 4.0)])
    module.load_state_dict(
        weights := run(algorithms.fedadam(model, server_rate=0.1), clients).weights
    )
    assert_close((weights["1.running_mean"], weights["1.running_var"]), (3, 0.01))
    torch.testing.assert_close(weights["1.num_batches_tracked"], torch.tensor(3))


def test_a_client_s_exception_shows_the_client_and_the_traceback():
    def train(weights, data):
        return weights + {1: 1, 2: 3}[len(data[1])], {"loss": 0}

    algorithm = algorithms.fedavg(cv.models.from_python(np.zeros(()), train))
    shown = r"KeyError\(3\)\s+Traceback.*\s+File .*test_own_training.py.*in train"
    with pytest.warns(cv.CoveyWarning, match=f"left out client 2: .*{shown}"):
        assert run(algorithm, clients_of(1, 2, 3)).weights == pytest.approx(7 / 3)
    with pytest.raises(cv.CoveyError, match=rf"every client failed, client 0.*\n.*{shown}"):
        run(algorithm, clients_of(3, 3))


@pytest.mark.parametrize(
    ("train", "make", "message"),
    [
        (lambda w, data: w, algorithms.fedavg, "must return its weights and a dict"),
        (lambda w, data: (w, {"auc": 1}), algorithms.fedavg, r"reports \['auc'\]"),
        (
            lambda w, data: ({"w": w["w"][:1]}, {"loss": 0}),
            algorithms.fedavg,
            r"`w` is float64\[1\]",
        ),
        (lambda w, data: ({}, {"loss": 0}), algorithms.fedavg, "lacks `w`"),
        (lambda w, data: (w, {"loss": 0}), algorithms.fedprox, "the argument `correct`"),
        (lambda w, data, correct: (w, {"loss": 0}), algorithms.scaffold, "never called `correct`"),
        (lambda w, data: w, lambda model: algorithms.fedavg(model, epochs=2), "its own steps"),
        (lambda w, data: w, lambda model: algorithms.fedsgd(model, optax.sgd(1)), "Use fedavg"),
        (lambda w, data: w, algorithms.newton, "JAX or PyTorch model"),
    ],
)
def test_mistakes(train, make, message):
    with pytest.raises(cv.CoveyError, match=message):
        run(make(cv.models.from_python({"w": np.zeros(2)}, train)), clients_of(2))


def test_a_reported_count_weighs_a_client_in_place_of_its_rows():
    def train(weights, rows):
        return weights + rows.max(), {"loss": rows.max(), "tokens": rows.min()}

    model = cv.models.from_python(np.float32(0), train, weight_by="tokens")
    clients = cv.data.from_clients(map(np.float32, [[3, 4, 4], [1, 8], [0, 99], [1.5, 99]]))
    with pytest.warns(cv.CoveyWarning, match="`tokens` must be a whole number"):
        done = run(algorithms.fedavg(model), clients)
    assert done.weights == done.history[0]["train_loss"] == (3 * 4 + 1 * 8) / 4
