"""Validation rows choose the best round and stop a run. Test rows never do."""

import pickle

import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import assert_same_bits, classification, clients_of, linear_model, without_times
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import covey as cv
from covey.job.auc import auc

ONE = np.ones(4, "float32")


def climbing(rounds=8, **options):
    """The weight is the round's number, and a row (1, y) has the loss (weight - y)²."""

    def one_round(state, rows):
        return {"params": state["params"] + 1}, {"train_loss": -state["params"]}

    model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, lambda out, y: (out - y) ** 2)
    algorithm = cv.Algorithm(one_round, {"params": np.float32(0)}, model=model)
    return cv.Job(algorithm, cv.data.from_clients([(ONE, ONE)]), rounds, **options)


@pytest.mark.parametrize("at_clients", [False, True])
def test_validation_rows_choose_and_stop(at_clients, tmp_path):
    held = cv.data.iid((ONE, 3 * ONE), 2) if at_clients else (ONE, 3 * ONE)
    job = climbing(validation=held, test=(ONE, 7 * ONE), patience=2)
    for run in (cv.simulate(job), cv.simulate(job, tmp_path), cv.open_run(tmp_path)):
        assert [line["validation_loss"] for line in run.history] == [4, 1, 0, 1, 4]
        assert (run.best_round, run.best_weights, run.weights) == (3, 3, 5)
        assert pickle.loads(pickle.dumps(run)).best_weights == 3
    assert safetensors.numpy.load_file(tmp_path / "best.safetensors")["weights"] == 3


def test_test_rows_decide_nothing():
    with pytest.warns(cv.CoveyWarning, match="never the test rows"):
        run = cv.simulate(climbing(test=(ONE, 2 * ONE), patience=2))
    assert (run.best_round, run.best_weights) == (8, 8)


def test_scores_come_every_few_rounds_and_last_and_a_run_resumes(tmp_path):
    options = {"validation": (ONE, 4 * ONE), "score_every": 3}
    cv.simulate(climbing(**options), tmp_path, on_round=lambda line: line["round"] == 4)
    run = cv.simulate(climbing(**options), tmp_path)
    scores = {x["round"]: x["validation_loss"] for x in run.history if "validation_loss" in x}
    assert (scores, run.best_round, run.best_weights) == ({3: 1, 6: 4, 8: 16}, 3, 3)
    assert without_times(run.history) == without_times(cv.simulate(climbing(**options)).history)
    assert "validation rows" in (tmp_path / "report.html").read_text()
    assert len(cv.simulate(climbing(20, patience=4, **options)).history) == 9
    with pytest.raises(cv.CoveyError, match="has kept its best round by min:validation_loss"):
        cv.simulate(climbing(9, best="max:validation_loss", **options), tmp_path)


def test_a_metric_of_ones_own_needs_a_direction_unless_its_name_has_one():
    metrics = dict.fromkeys(["gap", "mae"], lambda outputs, y: abs(outputs - y))
    options = {"validation": (ONE, 3 * ONE), "metrics": metrics}
    for best, round in (("validation_mae", 3), ("max:validation_gap", 8)):
        assert cv.simulate(climbing(best=best, **options)).best_round == round
    for best, message in [
        ("validation_gap", "cannot tell whether a higher"),
        ("test_loss", "would make those scores too good"),
        ("validation_f1", "but the job reports train_loss, validation_loss"),
        ("validation_auc", "the AUC needs a class"),
    ]:
        with pytest.raises(cv.CoveyError, match=message):
            climbing(best=best, **options)


def test_the_auc_is_scikit_learns(tmp_path):
    x, y = classification(700, seed=9)
    held = x, np.where(np.arange(700) % 3, y, np.arange(700) // 3 % 3)
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.5))
    job = cv.Job(algorithm, clients_of(20, 30), 3, validation=held, best="validation_auc")
    run = cv.simulate(job, tmp_path)
    chances = softmax(x @ run.best_weights["w"] + run.best_weights["b"], 1)
    areas = [line["validation_auc"] for line in run.history]
    assert max(areas) == pytest.approx(roc_auc_score(held[1], chances, multi_class="ovr"), 1e-5)
    assert_same_bits(cv.open_run(tmp_path).best_weights, run.best_weights)

    scores, labels = x[:, :3].round(), x[:, 2:] + x[:, :3] > 0  # with ties
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))
    assert auc(scores[:, 0], 2 * labels[:, 0] - 1) == pytest.approx(
        roc_auc_score(labels[:, 0], scores[:, 0])
    )
