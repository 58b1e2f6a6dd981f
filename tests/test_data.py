import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import covey as cv


def numbered(rows, classes=10):
    return np.arange(rows), np.arange(rows) % classes


def assert_each_row_once(clients, rows):
    ids, labels = map(np.concatenate, zip(*clients, strict=True))
    assert sorted(ids) == list(range(rows))
    assert (labels == ids % 10).all()


@given(st.integers(0, 300), st.integers(1, 400), st.floats(5e-324, 1e308), st.integers(0, 2**70))
def test_dirichlet_gives_each_row_to_one_client_at_any_alpha(rows, count, alpha, seed):
    clients = cv.data.dirichlet(numbered(rows), count, alpha, seed=seed)
    assert len(clients) == count
    assert_each_row_once(clients, rows)


@given(st.integers(60, 300), st.integers(1, 20), st.integers(1, 3))
def test_iid_and_shards_give_each_row_to_one_client_and_even_sizes(rows, count, per_client):
    even, sharded = (
        cv.data.iid(numbered(rows), count),
        cv.data.shards(numbered(rows), count, per_client),
    )
    assert_each_row_once(even, rows)
    assert_each_row_once(sharded, rows)
    assert np.ptp(even.sizes) <= 1
    assert np.ptp(sharded.sizes) <= per_client


@pytest.mark.parametrize("alpha", [1e-9, 0.1, 1.0, 100.0])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    clients = cv.data.dirichlet(numbered(400_000, classes=400), 5, alpha)
    shares = np.array([np.bincount(y, minlength=400) for _, y in clients]) / 1000
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)


@given(st.integers(60, 300), st.integers(1, 6), st.floats(5e-324, 1e308), st.integers(0, 10))
def test_quantity_skew_gives_each_row_to_one_client_and_each_its_fewest(rows, count, alpha, least):
    clients = cv.data.quantity_skew(numbered(rows), count, alpha, min_rows=least)
    assert_each_row_once(clients, rows)
    assert (len(clients), clients.sizes.min() >= least) == (count, True)


def test_quantity_skew_has_dirichlet_sizes_and_no_skew_of_labels():
    labels = np.arange(400_000) // 200_000
    clients = cv.data.quantity_skew((labels, labels), 1000, 0.5, min_rows=0)
    assert stats.kstest(clients.sizes / 400_000, stats.beta(0.5, 0.5 * 999).cdf).pvalue > 0.01
    assert stats.chi2_contingency(clients.label_counts()[clients.sizes > 20]).pvalue > 0.01


def test_two_shards_hold_at_most_two_classes():
    assert {len(set(y)) for _, y in cv.data.shards(numbered(6000), 100)} == {1, 2}


def test_a_split_depends_on_its_seed_alone():
    first, again, other = (cv.data.iid(np.arange(99), 3, seed=s)[0].tolist() for s in (1, 1, 2))
    assert first == again != other


def test_by_key_names_the_clients_and_drops_the_column():
    clients = cv.data.by_key({"site": ["b", "a", "b"], "age": [30, 40, 50]}, "site")
    assert list(clients.names) == ["a", "b"]
    assert {name: column.tolist() for name, column in clients["b"].items()} == {"age": [30, 50]}
    assert cv.data.by_key(np.arange(3), [10, 9, 10]).sizes.tolist() == [1, 2]


def test_data_frames_are_split_by_a_column_and_matched_by_their_headers():
    frame = pd.DataFrame({"age": [30, 40], "site": ["n", "s"], "dose": [1, 2]})
    x, y = cv.data.by_key((frame, [0, 1]), "site")["s"]
    assert (x.tolist(), y.tolist()) == ([[40, 2]], [1])
    clients = cv.data.from_clients([frame[["age", "dose"]], frame[["dose", "age"]]])
    assert clients[1].tolist() == [[30, 1], [40, 2]]


def test_from_clients_takes_names_empty_clients_and_fields_in_any_order():
    x = np.ones((2, 3), ">f4")
    data = {"none": {"x": [], "y": []}, "n": {"x": x, "y": [1, 2]}, "s": {"y": [3], "x": x[:1]}}
    clients = cv.data.from_clients(data)
    assert str(clients.type) == "{<x=float32[3],y=int64>*}@CLIENTS"
    assert [client["y"].tolist() for client in clients] == [[], [1, 2], [3]]
    assert clients["s"]["x"].tolist() == [[1, 1, 1]]


def test_clients_do_not_change_with_the_arrays_that_they_came_from():
    x = np.zeros(4)
    clients = cv.data.from_clients([x])
    x += 1
    assert not clients[0].any()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cv.data.iid(numbered(3), 4), "3 rows to 4 clients"),
        (lambda: cv.data.iid(numbered(3), 0), "`clients` must be a whole number"),
        (lambda: cv.data.iid((np.ones(3), np.ones(2)), 1), "Field `1` has 2 rows"),
        (lambda: cv.data.iid([np.ones((3, 2)), np.ones(3)], 1), "in a tuple"),
        (lambda: cv.data.iid(np.array([1, None]), 1), "dtype object"),
        (lambda: cv.data.iid(np.ma.masked_equal([1, 2], 1), 1), "masked"),
        (lambda: cv.data.shards(numbered(3), 2), "3 rows into 4 shards"),
        (lambda: cv.data.dirichlet(numbered(3), 2, 0), "above 0"),
        (lambda: cv.data.dirichlet(numbered(3), 2, float("nan")), "above 0"),
        (lambda: cv.data.dirichlet(np.ones(3), 2, 1), "labels="),
        (lambda: cv.data.dirichlet((np.ones(3), np.eye(3)), 2, 1), "one-hot"),
        (lambda: cv.data.dirichlet(([1, 2], [0.5, 1]), 2, 1), "not classes"),
        (lambda: cv.data.quantity_skew(numbered(19), 2, 1), "2 clients 10 of 19 rows"),
        (lambda: cv.data.quantity_skew(numbered(20), 2, 0), "above 0"),
        (lambda: cv.data.iid(np.ones(3), 1).split(0.5, stratify=True), "labels="),
        (lambda: cv.data.iid(numbered(3), 1).split(0.5, stratify=[0, 1, 1]), "True or False"),
        (lambda: cv.data.iid(numbered(3), 1).split(0.5, unaugmented=numbered(4)), "has 4 rows"),
        (lambda: cv.data.iid(np.ones(3), 3)[:2], "cannot be sliced"),
        (lambda: cv.data.iid(np.ones(3), 1).plot(), "labels="),
        (lambda: cv.data.dirichlet(numbered(0), 2, 1).plot(), "no rows to plot"),
        (lambda: cv.data.at_sites("rows", like=numbered(2)).plot(), "at the sites"),
        (lambda: cv.data.by_key({"a": [1]}, "b"), r"columns are \['a'\]"),
        (lambda: cv.data.by_key([1, 2], ["a", None]), "row 1 has no key"),
        (lambda: cv.data.by_key([1, 2], ["a", float("nan")]), "row 1 has no key"),
        (lambda: cv.data.from_clients([]), "at least one client"),
        (lambda: cv.data.from_clients([[1], [1.5]]), "client 1 are not like"),
        (lambda: cv.data.from_clients([np.ones((1, 2)), np.ones((1, 3))]), r"float64\[3\]"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(cv.CoveyError, match=message):
        action()


def test_a_balanced_dirichlet_split_passes_over_clients_that_have_their_share():
    labels = np.arange(4000) % 20
    clients = cv.data.dirichlet((labels, labels), 5, 0.1, balanced=True)
    assert clients.sizes.sum() == 4000
    for _, y in clients:
        assert (y < y.max()).sum() < 800  # what it held before its last class
    assert cv.data.dirichlet((labels, labels), 5, 0.1).sizes.max() > 1000


def test_split_holds_out_a_share_of_each_client():
    rows = np.split(np.arange(63), [0, 1, 3, 13])
    train, test = cv.data.from_clients(rows).split(0.3, seed=1)
    assert (test.sizes.tolist(), test.names) == ([0, 0, 1, 3, 15], train.names)
    assert [sorted([*a, *b]) for a, b in zip(train, test, strict=True)] == list(map(list, rows))
    assert test[4].tolist() != cv.data.from_clients(rows).split(0.3)[1][4].tolist()
    with pytest.raises(cv.CoveyError, match="between 0 and 1"):
        train.split(20)


def test_a_partition_says_how_it_was_made_where_that_is_known():
    data = numbered(40)
    skewed = cv.data.dirichlet(data, 2, np.float32(0.5), seed=3)
    known = {
        "iid()": cv.data.iid(data, 2),
        "dirichlet(alpha=0.5)": skewed,
        "dirichlet(alpha=1.0, balanced=True)": cv.data.dirichlet(data, 2, 1, balanced=True),
        "shards(per_client=3)": cv.data.shards(data, 2, 3),
        "by_key(key='site')": cv.data.by_key({"site": data[1], "x": data[0]}, "site"),
        "quantity_skew(alpha=0.5, min_rows=10)": cv.data.quantity_skew(data, 2, 0.5),
        "iid().split(0.5, stratify=True)[0]": cv.data.iid(data, 2).split(0.5, stratify=True)[0],
        "by_key()": cv.data.by_key(data, data[1]),
        "dirichlet(alpha=0.5).split(0.25)[1]": skewed.split(0.25)[1],
    }
    assert [clients.partition for clients in known.values()] == list(known)
    given = cv.data.from_clients([data])
    for unknown in (given, *given.split(0.5), cv.data.at_sites("rows", like=skewed)):
        assert unknown.partition == ""
