"""Buffered asynchronous rounds on the virtual clock, against a schedule that is worked by hand."""

import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, clients_of, linear_model, without_times

import covey as cv
from covey import aggregators as a
from covey.job.buffering import idle_clients


def halving(aggregator=None):
    """Each client proposes to go half the way to its own value."""

    def one_round(state, visits, rows):
        change = (cv.sequence_sum(rows) - cv.broadcast(state.w)) / 2
        return {"w": state.w + (aggregator or a.chain())(change)}, visits + 1, {}

    return cv.Algorithm(one_round, {"w": np.float32(0)}, client_state=0)


def fedavg(**options):
    return cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), batch_size=4, **options)


VALUES = cv.data.from_clients({"quick": np.float32([8]), "slow": np.float32([40])})


@pytest.mark.parametrize("aggregator", [a.chain(), a.chain(a.bfloat16(), a.clip(99))], ids=repr)
def test_an_update_starts_from_its_own_round_and_is_discounted(aggregator):
    job = cv.Job(halving(aggregator), VALUES, 4, buffer=1, durations={"quick": 2, "slow": 7})
    run = cv.simulate(job)
    assert [(r["clock"], r["staleness"]) for r in run.history] == [(2, 0), (4, 0), (6, 0), (7, 3)]
    assert run.state["w"] == 4 + 2 + 1 + (40 - 0) / 2 / np.sqrt(1 + 3)
    assert run.client_states == {"quick": 3, "slow": 1}


def test_a_client_beyond_the_cap_is_given_up_and_asked_again():
    job = cv.Job(halving(), VALUES, 4, buffer=1, max_staleness=2, durations=[2, 7])
    with pytest.warns(cv.CoveyWarning, match="slow: it was still at work 3 rounds after"):
        run = cv.simulate(job)
    assert [(r["clients"], r["left_out"]) for r in run.history] == [(1, 0)] * 3 + [(1, 1)]
    assert (run.state["w"], run.client_states) == (7.5, {"quick": 4})


def test_a_buffer_of_everyone_is_a_synchronous_round_that_waits_for_the_slowest():
    clients, durations = clients_of(8, 4, 12), lambda client: 1 + client
    plain, full = (
        cv.simulate(cv.Job(fedavg(), clients, 3, buffer=size, durations=durations))
        for size in (None, 3)
    )
    assert_close(full.weights, plain.weights)
    assert [r["clock"] for r in full.history] == [r["clock"] for r in plain.history] == [3, 6, 9]


@pytest.mark.filterwarnings("ignore::covey.CoveyWarning")
def test_a_resumed_run_has_the_same_bits_though_clients_fail_and_a_codec_remembers(tmp_path):
    clients = cv.data.from_function(lambda i: clients_of(8)[0] if i % 7 < 6 else 1 / 0, 1000)
    algorithm = fedavg(aggregator=a.chain(a.top_k(0.5), a.quantize(4)))
    options = {"cohort": 9, "buffer": 3, "max_staleness": 2, "dropouts": 0.2}

    def run(rounds, out=None):
        job = cv.Job(algorithm, clients, rounds, durations=lambda i: 1 + i % 10, **options)
        return cv.simulate(job, out)

    whole, _, resumed = run(12), run(5, tmp_path), run(12, tmp_path)
    assert_same_bits(*((r.state, dict(r.client_states)) for r in (whole, resumed)))
    assert without_times(whole.history) == without_times(resumed.history)
    assert {record["clients"] for record in whole.history} == {3}
    assert len({why for record in whole.history for why in record.get("reasons", ())}) == 3


def test_the_order_of_asking_has_everyone_once_and_favours_none():
    orders = np.array([list(idle_clients(5, (), np.uint64(seed))) for seed in range(2000)])
    assert (np.sort(orders) == np.arange(5)).all()
    assert abs(orders.mean(0) - 2).max() < 0.1


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (lambda: fedavg(aggregator=a.secure(1.0)), {}, "start together"),
        (
            lambda: fedavg(aggregator=a.chain(a.clip(1), a.gaussian(1, delta=1e-5))),
            {},
            "start together",
        ),
        (lambda: cv.algorithms.scaffold(linear_model(), optax.sgd(1)), {}, "aggregates several"),
        (
            lambda: cv.Algorithm(lambda s, r: (s, {"n": cv.sum(cv.value(1, cv.CLIENTS))}), 0),
            {},
            "calls none",
        ),
        (fedavg, {"cohort": 1}, "a number of at least 2"),
        (fedavg, {"durations": [1, 2]}, "each of the 3 clients"),
        (fedavg, {"durations": {"0": 1, "1": 1}}, r"durations\['2'\]"),
    ],
)
def test_what_cannot_be_buffered_is_refused_when_it_is_built(algorithm, options, message):
    with pytest.raises(cv.CoveyError, match=message):
        cv.Job(algorithm(), clients_of(4, 4, 4), 1, buffer=2, **options)
