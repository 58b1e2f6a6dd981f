"""Clients that are loaded as needed, and states on disk, give what those in memory give."""

import copy
import threading

import cloudpickle
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import assert_close, assert_same_bits, classification, linear_model

import covey as cv
from covey.runs import client_states

SIZES = [0, 8, 3, 8, 13, 1, 8, 40, 8, 6, 8]


def load(client):
    return classification(SIZES[client], seed=client)


def trained(clients, algorithm=cv.algorithms.fedavg, out=None, rounds=3, workers=None, **options):
    made = algorithm(linear_model(), optax.sgd(0.1), batch_size=4)
    return cv.simulate(cv.Job(made, clients, rounds, **options), out, workers=workers)


def same_rows(found, expected):
    assert list(found.names) == list(expected.names)
    assert found.sizes.tolist() == expected.sizes.tolist()
    assert_same_bits(list(found), list(expected))


@pytest.fixture(scope="module")
def in_memory():
    return cv.data.from_clients(map(load, range(len(SIZES))))


def test_a_function_trains_and_tests_as_a_list_does(in_memory):
    lazy = cv.data.from_function(load, len(SIZES))
    same_rows(lazy, in_memory)
    expected, found = (trained(each, cohort=9, test=each) for each in (in_memory, lazy))
    assert_close(found.weights, expected.weights)
    assert_close(found.by_client, expected.by_client)
    assert_same_bits(trained(lazy, cohort=9, workers=5).weights, found.weights)


def test_only_the_cohort_is_loaded_and_on_one_thread():
    calls = []

    def counted(client):
        calls.append((client, threading.current_thread()))
        return np.float32([client % 10])

    def one_round(state, rows):
        return state + cv.sum(cv.sequence_sum(rows)), {}

    clients = cv.data.from_function(counted, 10**12)
    run = cv.simulate(cv.Job(cv.Algorithm(one_round, 0.0), clients, rounds=2, cohort=100))
    assert (len(calls), {thread for _, thread in calls}) == (201, {threading.main_thread()})
    assert run.state == sum(client % 10 for client, _ in calls)
    named = cv.Job(cv.Algorithm(one_round, 0.0), clients, rounds=1, cohort=[7, "999999999999"])
    assert cv.simulate(named).state == 16
    with pytest.raises(cv.CoveyError, match="who is no client"):
        cv.Job(cv.Algorithm(one_round, 0.0), clients, rounds=1, cohort=["07"])


def test_a_client_that_cannot_be_loaded_is_left_out_with_the_cause():
    def faulty(client):
        return {1: np.ones(1), 2: np.float32([2]), 3: np.float32([3]), 0: np.float32([1])}[client]

    algorithm = cv.Algorithm(lambda s, rows: (cv.sum(cv.sequence_sum(rows)), {}), 0.0)
    with pytest.warns(cv.CoveyWarning) as caught:
        run = cv.simulate(cv.Job(algorithm, cv.data.from_function(faulty, 5), rounds=1))
    said = "".join(str(warning.message) for warning in caught)
    assert (run.state, run.history[0]["left_out"]) == (6, 2)
    assert "KeyError(4)" in said
    assert "client 1 are not like those of the first" in said
    with pytest.raises(cv.CoveyError, match="none of the first 3 clients has any rows"):
        cv.data.from_function(lambda client: np.zeros(0), 3)


def test_a_split_of_loaded_clients_loses_and_repeats_no_row(in_memory):
    train, test = cv.data.from_function(load, len(SIZES)).split(0.25)
    assert test.sizes.tolist() == in_memory.split(0.25)[1].sizes.tolist()
    assert sorted([*train[7][0][:, 0], *test[7][0][:, 0]]) == sorted(load(7)[0][:, 0])


def test_mapped_arrays_stay_in_their_files(tmp_path):
    x, y = classification(5000)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for deal in (
        lambda x: cv.data.dirichlet((x[7:, 1:], y[7:]), 9, alpha=0.3),
        lambda x: cv.data.from_clients({"a": x[:0], "b": x[:4000], "c": x[:4000:-1]}),
    ):
        found = deal(mapped)
        assert len(found.table.columns[0]) < 5000
        same_rows(found, deal(x))
    dealt = cv.data.iid(mapped[::-1], 500)
    sent = cloudpickle.dumps(dealt.loader)  # as Ray sends it
    assert len(sent) < x.nbytes * 0.6
    assert_same_bits(cloudpickle.loads(sent).load(3), dealt[3])


def test_parquet_by_client(tmp_path):
    x, y = classification(60)
    frame = pd.DataFrame({"user": np.resize(["b", "a c", "10"], 60), "x": list(x), "label": y})
    frame.to_parquet(tmp_path / "one", row_group_size=7)
    frame.to_parquet(tmp_path / "folders", partition_cols=["user"])
    (tmp_path / "files").mkdir()
    (tmp_path / "files/_SUCCESS").touch()
    for name, rows in frame.groupby("user"):
        rows.drop(columns="user").to_parquet(tmp_path / f"files/{name}.parquet")
    expected = cv.data.by_key({"x": x, "label": y}, frame.user)
    same_rows(cv.data.from_parquet(tmp_path / "one", "user"), expected)
    same_rows(cv.data.from_parquet(tmp_path / "folders"), expected)
    same_rows(cv.data.from_parquet(tmp_path / "files"), expected)
    assert list(cv.data.from_parquet(tmp_path / "one", "user", columns=["label"])[0]) == ["label"]

    frame.assign(x=[[1.0]] + [[1.0, 2.0]] * 59).to_parquet(tmp_path / "ragged")
    for arguments, message in (
        (["one"], "or one file and the `client` column"),
        (["one", "site"], "no column `site`, but user, x, label"),
        (["lost", "user"], "cannot read"),
        (["ragged", "label"], "the lists in `x` differ in length"),
    ):
        with pytest.raises(cv.CoveyError, match=message):
            list(cv.data.from_parquet(tmp_path / arguments[0], *arguments[1:]))


def test_states_on_disk_give_the_same_bits_and_resume(in_memory, tmp_path, monkeypatch):
    expected = trained(in_memory, cv.algorithms.scaffold, rounds=8, cohort=6)
    monkeypatch.setattr(client_states, "MAX_HELD", 1000)
    monkeypatch.setattr(client_states, "_LEAST_WASTE", 0)
    early = trained(in_memory, cv.algorithms.scaffold, tmp_path, 3, cohort=6)
    before = copy.deepcopy(early).client_states
    with next(tmp_path.glob("states-*")).open("ab") as log:
        log.write(b"what a crash left")
    for out in (tmp_path, None):
        found = trained(in_memory, cv.algorithms.scaffold, out, 8, cohort=6)
        assert_same_bits(*((run.state, dict(run.client_states)) for run in (found, expected)))
    stored = (cv.open_run(tmp_path), expected)
    assert_same_bits(*({n: x["control"] for n, x in run.client_states.items()} for run in stored))
    assert_same_bits(dict(early.client_states), before)

    (log,) = tmp_path.glob("states-*")
    assert log.name != "states-1.log"
    log.write_bytes(log.read_bytes()[:-1])
    with pytest.raises(cv.CoveyError, match="is damaged"):
        cv.open_run(tmp_path)


def test_a_checkpoint_writes_only_the_states_that_changed(tmp_path):
    algorithm = cv.Algorithm(lambda s, own, rows: (s, own + 1, {}), 0, client_state=np.zeros(1000))
    job, sizes = cv.Job(algorithm, cv.data.iid(np.arange(500), 500), rounds=9, cohort=10), []
    cv.simulate(job, tmp_path, on_round=lambda _: sizes.append(sum(map(_size, tmp_path.iterdir()))))
    assert (np.diff(sizes) > 80_000).all()
    assert (np.diff(sizes) < 84_000).all()
    assert _size(tmp_path / "checkpoint.covey") < 2000


def _size(path):
    return path.stat().st_size
