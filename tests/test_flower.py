"""A training function that knows its client and keeps a state, and Flower's clients on that."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flwr.client import NumPyClient
from flwr.common import ConfigRecord
from flwr.server.strategy.aggregate import aggregate
from helpers import assert_close, classification, clients_of

import covey as cv


def test_a_state_advances_only_with_an_update_that_counts_and_is_resumed(tmp_path):
    def train(weights, data, client, state, round):
        state.setdefault("rounds", []).append(round)
        is_lost = (client, round) == ("bø", 2)
        return np.float32(np.nan if is_lost else 0), {
            "loss": sum(state["rounds"]) * (client == "bø")
        }

    clients = cv.data.from_clients({"ann": [1], "bø": [1]})
    algorithm = cv.algorithms.fedavg(cv.models.from_python(np.float32(0), train))
    with pytest.warns(cv.CoveyWarning, match="left out client bø"):
        cv.simulate(cv.Job(algorithm, clients, 2), tmp_path)
    run = cv.simulate(cv.Job(algorithm, clients, 4), tmp_path)
    assert [2 * line["train_loss"] for line in run.history] == [1, 0, 1 + 3, 1 + 3 + 4]


def test_an_optimizer_goes_on_from_its_state():
    module, (x, y) = torch.nn.Linear(5, 3), map(torch.from_numpy, classification(8))

    def step(module, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()

    def train(weights, data, state):
        module.load_state_dict(weights)
        optimizer = torch.optim.Adam(module.parameters(), 0.1)
        if state:
            optimizer.load_state_dict(state["optimizer"])
        step(module, optimizer)
        state["optimizer"] = optimizer.state_dict()
        return module.state_dict(), {}

    alone = copy.deepcopy(module)
    model = cv.models.from_python(module.state_dict(), train, metrics=[])
    run = cv.simulate(cv.Job(cv.algorithms.fedavg(model), clients_of(8), 4))
    optimizer = torch.optim.Adam(alone.parameters(), 0.1)
    for _ in range(4):
        step(alone, optimizer)
    torch.testing.assert_close(run.weights, alone.state_dict())


@pytest.mark.parametrize("value", [torch.nn.Identity(), collections.defaultdict(list)])
def test_a_state_that_cannot_be_kept_is_explained(value):
    def train(weights, data, state):
        state["value"] = value
        return weights, {"loss": 0}

    with pytest.raises(cv.CoveyError, match=r"Keep an object's state_dict\(\)"):
        cv.simulate(
            cv.Job(cv.algorithms.fedavg(cv.models.from_python(0.0, train)), clients_of(1), 1)
        )


class Client(NumPyClient):
    def __init__(self, partition, state):
        (self.x, y), self.state = classification(5 + 4 * partition, seed=partition), state
        self.y = y.astype(float)

    def get_parameters(self, config):
        return [np.zeros(5), np.zeros(())]

    def fit(self, parameters, config):
        self.state["fits"] = ConfigRecord({"n": self.state.get("fits", {"n": 0})["n"] + 1})
        error = self.x @ parameters[0] + parameters[1] - self.y
        steps = self.x.T @ error / len(error), error.mean()
        new = [w - config["lr"] * step for w, step in zip(parameters, steps, strict=True)]
        return new, len(error), {"train_loss": float(np.mean(error**2)), "note": "text"}

    def evaluate(self, parameters, config):
        error = (self.x @ parameters[0] + parameters[1] - self.y)[: config["rows"]]
        return float(np.mean(error**2)), len(error), {"fits": self.state["fits"]["n"]}


def client_fn(context):
    assert (context.node_config["num-partitions"], context.run_config) == (3, {"k": 1})
    return Client(context.node_config["partition-id"], context.state).to_client()


def test_a_flower_client_gives_what_flowers_own_average_gives():
    model, clients = cv.models.from_flower(
        client_fn,
        3,
        config=lambda round: {"lr": 0.3 / round},
        evaluate_config={"rows": 7},
        run_config={"k": 1},
        metrics=["train_loss"],
        evaluate_metrics=["fits"],
    )
    run = cv.simulate(cv.Job(cv.algorithms.fedavg(model), clients, 3, validation=clients))
    own, weights = [Client(i, {}) for i in range(3)], [np.zeros(5), np.zeros(())]
    for line in run.history:
        fits = [client.fit(weights, {"lr": 0.3 / line["round"]}) for client in own]
        weights = aggregate([fit[:2] for fit in fits])
        losses, counts, _ = zip(*(c.evaluate(weights, {"rows": 7}) for c in own), strict=True)
        assert_close(line["validation_loss"], np.average(losses, weights=counts))
        trained = np.average([fit[2]["train_loss"] for fit in fits], weights=[5, 9, 13])
        assert_close((line["train_loss"], line["validation_fits"]), (trained, line["round"]))
    assert_close(run.weights, weights, 1e-12)


def test_a_server_optimizer_leaves_the_weights_that_are_named_as_buffers():
    class Constant(NumPyClient):
        def fit(self, parameters, config):
            return [np.ones(1), np.ones(1)], 1, {}

    model, clients = cv.models.from_flower(
        lambda cid: Constant(), 2, weights=[np.zeros(1)] * 2, buffers=[1]
    )
    run = cv.simulate(cv.Job(cv.algorithms.fedavgm(model, server_rate=0.5), clients, 1))
    assert np.concatenate(run.weights).tolist() == [0.5, 1]


def test_a_client_with_no_first_weights_is_explained():
    class Silent(NumPyClient):
        pass

    with pytest.raises(cv.CoveyError, match=r"Give them as weights="):
        cv.models.from_flower(lambda cid: Silent(), 2)
