"""A train and a test part for each client, and one seed for a whole experiment."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, without_times
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset

import covey as cv
from covey.runs.settings import _digest_of

ROWS = 120
LABELS = np.random.default_rng(0).choice(4, ROWS, p=[0.6, 0.25, 0.1, 0.05])


class Rows(torch.utils.data.Dataset):
    """Row `i` is the number `i`, to which augmentation adds a fraction."""

    def __init__(self, augments=False, labels=LABELS):
        self.augments, self.labels, self.reads = augments, labels, []

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        self.reads.append(i)
        noise = np.random.uniform(0.1, 0.9) if self.augments else 0
        return np.float32([i + noise]), self.labels[i]


def thirds(data):
    return [Subset(data, range(start, ROWS, 3)) for start in range(3)]


def numbers_in(clients):
    return [x.ravel().astype(int).tolist() for x, _ in clients]


def assert_same_mix(train, test):
    for (_, kept), (_, held) in zip(train, test, strict=True):
        share = len(held) / max(len(kept) + len(held), 1)
        for label, count in Counter([*kept, *held]).items():
            assert abs((held == label).sum() - share * count) < 1


@given(
    st.lists(st.lists(st.integers(0, 5), max_size=40), min_size=1, max_size=4),
    st.floats(0.01, 0.99),
)
def test_each_label_is_held_out_in_proportion_to_within_one_row(labels, share):
    clients = cv.data.from_clients([(np.arange(len(y)), np.int64(y)) for y in labels])
    train, test = clients.split(share, stratify=True)
    assert_same_mix(train, test)
    assert test.sizes.tolist() == clients.split(share)[1].sizes.tolist()
    for kept, held, y in zip(numbers_in(train), numbers_in(test), labels, strict=True):
        assert sorted(kept + held) == list(range(len(y)))
        assert kept or not y


def test_the_only_row_of_a_label_is_held_out_as_often_as_any_other():
    y = np.tile([0, 1, 1, 1, 1, 1, 1, 2, 3, 3], 4000)
    clients = cv.data.by_key((np.arange(len(y)) % 10, y), np.arange(len(y)) // 10)
    held = np.concatenate(numbers_in(clients.split(0.2, stratify=True)[1]))
    assert np.bincount(held) / 4000 == pytest.approx([0.2] * 10, abs=0.025)


def test_numeric_targets_are_held_out_over_their_whole_range():
    y = np.random.default_rng(0).permutation(100) + 0.5
    _, test = cv.data.from_clients([(y, y)]).split(0.1, stratify=True)
    assert sorted(test[0][1] // 10) == list(range(10))


def test_the_partitioners_labels_decide_the_mix():
    groups = np.where(np.arange(100) % 10 == 3, "rare", "common")
    _, test = cv.data.iid(np.arange(100), 1, labels=groups).split(0.5, stratify=True)
    assert (test[0] % 10 == 3).sum() == 5
    assert test.label_counts().loc["0"].to_dict() == {"common": 45, "rare": 5}


MAKERS = {
    "labelled": (lambda data: cv.data.dirichlet(data, 3, 1.0, labels=LABELS), lambda data: data),
    "unlabelled": (lambda data: cv.data.iid(data, 3), lambda data: data),
    "listed": (cv.data.from_clients, thirds),
    "loaded": (lambda load: cv.data.from_function(load, 3), lambda data: thirds(data).__getitem__),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(("augments", "stratify"), [(True, True), (True, False), (False, True)])
def test_held_out_rows_come_without_augmentation_and_are_never_trained_on(
    maker, augments, stratify
):
    make, form = MAKERS[maker]
    clients = make(form(Rows(augments)))
    rest, test = clients.split(0.25, stratify=stratify, unaugmented=form(Rows()))
    train, validation = rest.split(0.25, stratify=stratify, unaugmented=form(Rows()))
    for whole, *parts in zip(*map(numbers_in, (clients, train, validation, test)), strict=True):
        assert sorted(row for part in parts for row in part) == whole
    assert all((x % 1 > 0).all() == augments for x, _ in train)
    assert not any((x % 1).any() for x, _ in [*validation, *test])
    assert numbers_in(test) == numbers_in(clients.split(0.25, stratify=stratify)[1])
    for part in (train, validation, test):
        counts = [{k: n for k, n in row.items() if n} for _, row in part.label_counts().iterrows()]
        assert counts == [Counter(y) for _, y in part]
    if stratify:
        assert_same_mix(rest, test)
        assert_same_mix(train, validation)


def test_a_split_with_labels_reads_neither_data_set_through():
    labels = np.arange(20_000) % 7
    augmented, plain = Rows(True, labels), Rows(False, labels)
    clients = cv.data.quantity_skew(augmented, 200, 5.0, labels=labels)
    train, test = clients.split(0.2, stratify=True, unaugmented=plain)
    assert max(len(augmented.reads), len(plain.reads)) < 1000
    augmented.reads, plain.reads = [], []
    assert (train.label_counts() + test.label_counts()).sum().tolist() == np.bincount(
        labels
    ).tolist()
    assert "label 6" in test._repr_html_()
    assert augmented.reads == plain.reads == []


def test_other_rows_are_not_taken_for_the_unaugmented_ones():
    with pytest.warns(cv.CoveyWarning, match="other labels"):
        cv.data.iid(Rows(True), 2).split(0.5, unaugmented=Subset(Rows(), range(ROWS)[::-1]))
    with pytest.raises(cv.CoveyError, match="other clients, or other numbers"):
        cv.data.from_clients(thirds(Rows(True))).split(0.5, unaugmented=thirds(Rows())[:2])
    loaded = cv.data.from_function(thirds(Rows(True)).__getitem__, 3)
    with pytest.raises(cv.CoveyError, match="40 rows, but 120 in"), pytest.warns(cv.CoveyWarning):
        loaded.split(0.5, unaugmented=lambda i: Rows())


def test_partitions_and_splits_have_the_fingerprints_by_which_released_runs_resume():
    """These were computed with release 0.8.0."""
    arrays = np.arange(ROWS), LABELS
    made = [
        cv.data.dirichlet(arrays, 5, 0.5, seed=1, balanced=True),
        cv.data.shards(arrays, 5).split(0.3, seed=2)[1],
        cv.data.dirichlet(Rows(True), 3, 1.0).split(0.3)[0],
        cv.data.iid(Rows(True), 3, labels=LABELS).split(0.3)[1],
    ]
    assert [_digest_of(clients)[:8] for clients in made] == [
        "feee0f34",
        "6932a70d",
        "d3528dac",
        "30985e0d",
    ]


def test_one_seed_decides_the_partition_the_first_weights_and_the_cohorts():
    def experiment(seed):
        torch.manual_seed(seed)
        module = torch.nn.Linear(1, 4)
        clients = cv.data.dirichlet(data := Rows(True), 8, 1.0, labels=LABELS, seed=seed)
        train, test = clients.split(0.2, stratify=True, unaugmented=Rows(), seed=seed)
        model = cv.models.from_torch(module, torch.nn.CrossEntropyLoss())
        algorithm = cv.algorithms.fedavg(model, torch.optim.SGD(module.parameters(), 0.001))
        job = cv.Job(algorithm, train, 2, cohort=2, test=test, seed=seed)
        rows, weights = numbers_in(train), module.bias.tolist()
        data.reads.clear()
        run = cv.simulate(job)
        return run, [rows, weights, [i for i in range(8) if set(rows[i]) & set(data.reads)]]

    (run, first), (repeated, again), (_, other) = map(experiment, (1, 1, 2))
    assert first == again
    assert all(a != b for a, b in zip(first, other, strict=True))
    assert_same_bits(run.weights, repeated.weights)
    assert without_times(run.history) == without_times(repeated.history)
