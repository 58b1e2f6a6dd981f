import numpy as np
import optax
import pytest
from helpers import clients_of, linear_model

import covey as cv

CLIENTS = clients_of(*[1] * 10)


def visiting(rounds=1, **options):
    def one_round(total, visits, rows):
        return total + cv.sum(0 * visits + 1), visits + 1, {}

    return cv.Job(cv.Algorithm(one_round, 0, client_state=0), CLIENTS, rounds, **options)


def test_poisson_sampling_is_a_fair_coin_for_each_client():
    job, chosen = visiting(cohort=3, sampling="poisson"), np.zeros((4000, 10))
    for number, row in enumerate(chosen):
        row[job.compiled.sample(number)] = 1
    assert chosen.mean(0) == pytest.approx([0.3] * 10, abs=0.025)
    assert np.cov(chosen.T) == pytest.approx(0.21 * np.eye(10), abs=0.015)


@pytest.mark.parametrize("eager", [False, True])
def test_clients_by_name_and_an_empty_cohort(eager):
    plan = {1: ["7", "2"], 2: [], 3: "2"}
    run = cv.simulate(visiting(3, cohort=plan.get), eager=eager)
    assert [record["clients"] for record in run.history] == [2, 0, 1]
    assert (run.state, run.client_states) == (3, {"2": 2, "7": 1})


def test_fedavg_skips_a_round_with_nobody():
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(1))
    with pytest.warns(cv.CoveyWarning, match="round 1 changed nothing"):
        run = cv.simulate(cv.Job(algorithm, CLIENTS, 1, cohort=lambda round: []))
    assert (run.weights["w"] == algorithm.model.params["w"]).all()


def test_dropouts_are_counted_and_advance_no_state(tmp_path):
    run = cv.simulate(visiting(100, cohort=8, dropouts=0.25))
    assert {record["clients"] + record["left_out"] for record in run.history} == {8}
    assert run.state == sum(run.client_states.values()) == pytest.approx(600, abs=40)
    for record in run.history:
        assert sum(map(len, record.get("reasons", {}).values())) == record["left_out"]
    cv.simulate(visiting(cohort=8, dropouts=0.25), tmp_path)
    with pytest.raises(cv.CoveyError, match=r"sampling: fixed, now poisson\s+- dropouts: 0.25"):
        cv.simulate(visiting(2, cohort=8, sampling="poisson"), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cohort": ["1", "north"]}, "'north', who is no client"),
        ({"cohort": ["1", 1]}, "twice"),
        ({"cohort": []}, "names no client"),
        ({"cohort": lambda round: 3}, "must return names"),
        ({"sampling": "poisson"}, "expected number"),
        ({"sampling": "uniform"}, '"fixed" or "poisson"'),
        ({"dropouts": 1}, "`dropouts` must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(cv.CoveyError, match=message):
        visiting(**options)
