"""A round ends its run by setting `done` in the server's state."""

import numpy as np
import pytest
from deployment import Deployment, at, covey
from helpers import classification, linear_model
from studies import job_file

import covey as cv


def until_ten(clients, rounds, flag=np.False_, metric="total"):
    """Adds up all rows, round after round, until the total reaches 10."""

    def one_round(state, rows):
        total = state.total + cv.sum(cv.sequence_sum(rows))
        done = cv.map(lambda total: (total >= 10).astype(flag.dtype), total)
        return {"total": total, "done": done}, {metric: total}

    return cv.Job(cv.Algorithm(one_round, {"total": np.float32(0), "done": flag}), clients, rounds)


CLIENTS = cv.data.from_clients([np.float32([1]), np.float32([3])])


def test_the_run_ends_after_the_round_that_says_so_and_stays_ended(tmp_path, caplog):
    cv.simulate(until_ten(CLIENTS, 2), tmp_path)
    for rounds in (9, 20):
        history = cv.simulate(until_ten(CLIENTS, rounds), tmp_path).history
        assert [(r["total"], r.get("done")) for r in history] == [(4, None), (8, None), (12, True)]
    assert "has 3 of 20 rounds already, and its algorithm is done, so nothing is run" in caplog.text


def test_changed_code_goes_on_from_a_run_that_was_done(tmp_path):
    def rounds_of(tolerance):
        newton = cv.algorithms.newton(linear_model(), l2=0.01, tolerance=tolerance)
        job = cv.Job(newton, cv.data.iid(classification(60), 2), 12)
        return len(cv.simulate(job, tmp_path, accept_changes=True).history)

    assert rounds_of(0.5) < rounds_of(1e-4) < rounds_of(None) == 12


def test_only_one_boolean_ends_a_run():
    assert len(cv.simulate(until_ten(CLIENTS, 5, np.int32(0), "done")).history) == 5
    with pytest.raises(cv.CoveyError, match="the history has `done` from the state"):
        until_ten(CLIENTS, 5, metric="done")


def test_a_job_at_real_sites_ends_at_the_same_round(tmp_path):
    with Deployment(tmp_path) as federation:
        federation.add_site("north", [4], policy={"metrics": ["total"]})
        for name in ("coordinator", "north"):
            federation.start(name)
        run = federation.finished(federation.ready().submit(until_ten(at("north"), 9)))
    assert [(r["total"], r.get("done")) for r in run.history] == [(4, None), (8, None), (12, True)]


def test_a_tables_fit_ends_where_further_rounds_would_change_nothing(tmp_path, monkeypatch):
    def fitted(name):
        code, out = covey("simulate", job_file(tmp_path), "--out", tmp_path / name)
        assert code == 0
        return cv.open_run(tmp_path / name), out

    ended, out = fitted("ended")
    monkeypatch.setattr("covey.tabular.methods.newton._TOLERANCE", -1.0)
    full, _ = fitted("full")
    assert (len(ended.history) < 12, len(full.history), "converged" in out) == (True, 25, True)
    for name, weights in full.weights.items():
        np.testing.assert_allclose(ended.weights[name], weights, atol=1e-5)
    for score in ("test_loss", "test_alone_loss"):
        assert ended.history[-1][score] == pytest.approx(full.history[-1][score], abs=1e-4)
