"""Data as PyTorch's users have it: lazy data sets, ragged rows, and their own collate functions."""

import threading

import by_hand
import datasets
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same_weights
from helpers import assert_same_bits, classification, linear_model
from recipes import Items, recipe, with_lengths, with_masks
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, WeightedRandomSampler

import covey as cv
from covey.data import lazy_data


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.5)


def job_of(module, clients, loss=F.cross_entropy, **options):
    model = cv.models.from_torch(module, loss)
    algorithm = cv.algorithms.fedavg(model, sgd(module), batch_size=4, shuffle=False)
    return cv.Job(algorithm, clients, 1, **options)


def test_ragged_rows_train_and_score_as_in_a_data_loader():
    module, loss, parts, collate = recipe("lstm")
    clients = cv.data.from_clients(parts, collate=collate)
    assert str(clients.row) == "<int64[?],int64,int64>"
    run = cv.simulate(job_of(module, clients, validation=clients, test=parts[0]))
    expected = by_hand.fedavg(module, loss, parts, sgd, batch_size=4, collate_fn=collate)
    assert_same_weights(run.weights, expected)
    module.load_state_dict(expected)
    everything = [item for part in parts for item in part.items]
    for name, items in (("validation_loss", everything), ("test_loss", parts[0].items)):
        truth = loss(*by_hand.outputs_of(module, collate(items))).item()
        assert run.history[0][name] == pytest.approx(truth, 1e-5)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 3)

    def forward(self, input_ids, attention_mask):
        return {"logits": self.embedding(input_ids) * attention_mask[..., None]}


def with_tags(items):
    tokens, tags = ([torch.tensor(item[name]) for item in items] for name in ("tokens", "tags"))
    padded = pad_sequence(tokens, True)
    return {
        "input_ids": padded,
        "attention_mask": padded > 0,
        "labels": pad_sequence(tags, True, -100),
    }


def test_a_hugging_face_data_set_with_a_label_for_each_token():
    def loss(outputs, y):
        return F.cross_entropy(outputs["logits"].flatten(0, 1), y.flatten())

    tokens = [list(range(1, 3 + i % 9)) for i in range(20)]
    tags = [[token % 3 for token in row] for row in tokens]
    table = datasets.Dataset.from_dict({"tokens": tokens, "tags": tags, "user": ["a", "b"] * 10})
    module, clients = Tagger(), cv.data.by_key(table, "user", collate=with_tags)
    run = cv.simulate(job_of(module, clients, loss, test=clients))
    parts = [table.select(range(i, 20, 2)) for i in (0, 1)]
    expected = by_hand.fedavg(module, loss, parts, sgd, batch_size=4, collate_fn=with_tags)
    assert_same_weights(run.weights, expected)
    guesses = expected["embedding.weight"].argmax(1)[np.concatenate(tokens)].numpy()
    assert run.history[0]["test_accuracy"] == pytest.approx(
        np.mean(guesses == np.concatenate(tags))
    )


PARTITIONERS = {
    "iid": lambda data, **more: cv.data.iid(data, 4, **more),
    "dirichlet": lambda data, **more: cv.data.dirichlet(data, 4, 5.0, **more),
    "shards": lambda data, **more: cv.data.shards(data, 4, **more),
    "by_key": lambda data, **more: cv.data.by_key(data, np.arange(len(data)) % 4, **more),
}


@pytest.mark.parametrize("name", PARTITIONERS)
def test_every_partitioner_takes_labels_and_collate(name):
    items = [{"input_ids": torch.full([1 + i % 5], i + 1), "label": i % 3} for i in range(40)]
    clients = PARTITIONERS[name](items, labels=np.arange(40) % 3, collate=with_masks)
    assert sorted(i for client in clients for i in client["input_ids"][:, 0]) == [*range(1, 41)]
    assert all(
        (client["labels"] == (client["input_ids"][:, 0] - 1) % 3).all() for client in clients
    )


def test_one_short_text_among_many_that_were_cut_is_found():
    items = [{"input_ids": torch.ones(3 if i == 702 else 6).long(), "label": 0} for i in range(999)]
    row = cv.data.iid(items, 2, collate=with_masks).row
    assert str(row) == "<input_ids=int64[?],attention_mask=int64[?],labels=int64>"


class Counted(torch.utils.data.Dataset):
    def __init__(self, rows):
        (self.x, self.y), self.reads, self.threads = classification(rows), 0, set()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.reads += 1
        self.threads.add(threading.current_thread().name.rpartition("_")[0])
        return self.x[index], self.y[index]


def trained(clients, **options):
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1))
    return cv.simulate(cv.Job(algorithm, clients, 3, cohort=["0"], **options))


def test_with_labels_only_the_clients_that_train_are_read_and_only_once():
    data = Counted(4000)
    clients = cv.data.iid(data, 4, labels=data.y)
    before, run = data.reads, trained(clients)
    assert (before < 200, data.reads - before) == (True, 1001)
    assert_same_bits(run.weights, trained(cv.data.iid((data.x, data.y), 4)).weights)


def test_a_data_set_too_large_to_keep_is_read_as_needed_by_a_thread_of_its_own(monkeypatch):
    for module in (lazy_data, cv.data.clients):
        monkeypatch.setattr(module, "MAX_KEPT", 1000)
    data = Counted(4000)
    train, held = cv.data.iid(data, 4).split(0.1)
    before, data.threads = data.reads, set()
    run = trained(train, validation=held)
    assert before < 600
    assert data.reads - before >= 3 * (900 + 400)
    assert "covey-reader" in data.threads
    x, y = (np.concatenate(parts) for parts in zip(*held, strict=True))
    guesses = (x @ run.weights["w"] + run.weights["b"]).argmax(1)
    assert run.history[-1]["validation_accuracy"] == pytest.approx(np.mean(guesses == y))


def test_a_random_collate_follows_the_seed_and_never_reaches_the_test_rows():
    def noisy(items):
        x, y = torch.utils.data.default_collate(items)
        return x + torch.randn_like(x), y

    data = Counted(40)
    clients = cv.data.iid(data, 2, collate=noisy)
    one, same, other = (trained(clients, seed=seed).weights["w"] for seed in (1, 1, 2))
    assert (one == same).all() and (one != other).all()  # noqa: PT018
    with pytest.raises(cv.CoveyError, match=r"test=DataLoader\(dataset"):
        trained(clients, test=data)
    scores = [trained(clients, test=x).history[-1] for x in (DataLoader(data), (data.x, data.y))]
    assert scores[0]["test_loss"] == scores[1]["test_loss"]
    with pytest.raises(cv.CoveyError, match="a sampler of its own"):
        trained(clients, test=DataLoader(data, sampler=WeightedRandomSampler([1.0] * 40, 40)))


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (None, "give a function that pads as collate="),
        (lambda items: (pad_sequence([x for x, _ in items]),), "batch_first=True"),
        (lambda items: pack_sequence([x for x, _ in items], False), "pack them in the module"),
        (lambda items: None, "gave a NoneType"),
        ("pad", "must be a function"),
    ],
)
def test_a_batch_that_covey_cannot_take_is_explained(collate, message):
    with pytest.raises(cv.CoveyError, match=message):
        cv.data.iid(Items((torch.ones(2 + i), 0) for i in range(6)), 2, collate=collate)


def test_a_sites_loader_may_give_a_data_loader(tmp_path):
    from covey.site.data_sets import read_rows
    from covey.site.settings import DataSet

    (tmp_path / "load.py").write_text(
        "import recipes, torch\n"
        "def notes():\n"
        "    items = recipes.recipe('lstm').datasets[0]\n"
        "    return torch.utils.data.DataLoader(items, collate_fn=recipes.with_lengths)\n"
    )
    row = "<int64[?],int64,int64>"
    rows = read_rows(DataSet(loader=f"{tmp_path}/load.py:notes", row=row), cv.types.parse(row), {})
    (batch,) = rows.draw([np.array([4, 1])], np.uint64(0))
    items = recipe("lstm").datasets[0]
    assert_same_bits(batch, [x.numpy() for x in with_lengths([items[4], items[1]])])
