"""A module as a graph of ATen operators: what it computes, and what a site refuses."""

import asyncio
import sys

import msgspec
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from bench import Bench
from deployment import Deployment
from helpers import assert_close, classification, clients_of, slow_except
from msgspec.structs import replace
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import covey as cv
from covey import wire
from covey.backends.pytorch import aten
from covey.backends.pytorch.aten import Constant, Graph, Name, Node, Value
from covey.backends.pytorch.interpreter import Interpreter, check_on_shapes
from covey.compiler import plan_of
from covey.federation.messages import Cause
from covey.ir import storage
from covey.job.installed import python_names
from covey.site import work
from covey.types import CLIENTS


class Then(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.layer = nn.Linear(5, 3), function, layer
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.function(self, self.first(x))


def job_of(module, clients=None, autocast=None, **options):
    model = cv.models.from_torch(module, F.cross_entropy, native=True, autocast=autocast)
    options = options or {"batch_size": 4}
    algorithm = cv.algorithms.fedavg(model, torch.optim.SGD(module.parameters(), 0.3), **options)
    return cv.Job(algorithm, clients or clients_of(9, 6), 2, seed=0)


def from_its_message(job):
    """The job with only what travels in place of its code."""
    job.plan = plan_of(wire.loads(wire.dumps(job.plan)).program)
    assert not any(body.python_code for body in job.plan.program.bodies)
    vars(job).pop("compiled", None)
    return job


def without_gradient(module, x):
    with torch.no_grad():
        scale = x.abs().mean()
    module.calls += 1
    return x / scale + x.detach().square() * module.calls


def stochastic_depth(module, x):
    return x * torch.empty(x.size(0), 1).bernoulli_(0.7) + torch.randn_like(x)


MODULES = {
    "one row": lambda: Then(lambda m, x: m.layer(x), nn.BatchNorm1d(3)),
    "no_grad": lambda: Then(without_gradient),
    "draws": lambda: Then(lambda m, x: F.dropout(stochastic_depth(m, x))),
    "frozen": lambda: Then(lambda m, x: m.layer(x), nn.Linear(3, 3).requires_grad_(False)),
    "sizes": lambda: Then(lambda m, x: x.sort()[0].chunk(1)[0] / (x.size(0) + 1) ** 0.5),
    "mask": lambda: Then(lambda m, x: x + x[x > 0].sum() + torch.tensor([0, 0.5, -np.inf]).exp()),
    "attention": lambda: Then(
        lambda m, x: m.layer(x[:, None].repeat(1, 2, 1))[:, 0],
        nn.TransformerEncoderLayer(3, 1, 4, batch_first=True),
    ),
}


@pytest.mark.parametrize("name", slow_except(MODULES, ["one row", "no_grad", "draws", "frozen"]))
def test_a_graph_trains_as_its_module_does(name):
    job = job_of(MODULES[name]())
    expected = cv.simulate(job).state
    assert_close(cv.simulate(from_its_message(job)).state, expected, 1e-6)


def test_autocast_travels():
    job = job_of(Then(lambda m, x: x.tanh()), autocast=torch.bfloat16)
    expected = cv.simulate(job).state
    assert_close(cv.simulate(from_its_message(job)).state, expected, 1e-6)


class Reader(nn.Module):
    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.then = nn.Embedding(9, 3), then
        self.gru = nn.GRU(3, 3, batch_first=True)

    def forward(self, tokens):
        return self.then(self, self.embedding(tokens), (tokens > 0).sum(1))


def sentences():
    def pad(items):
        tokens, labels = zip(*items, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    items = [(torch.arange(1, 2 + i % 7), i % 3) for i in range(14)]
    return cv.data.iid(items, 2, collate=pad)


def unpacked(module, x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(module.gru(packed)[0], batch_first=True)[0].sum(1)


@pytest.mark.parametrize("then", [lambda m, x, _: m.gru(x)[0][:, -1], unpacked])
def test_a_graph_takes_rows_of_any_length(then):
    job = job_of(Reader(then), sentences())
    expected = cv.simulate(job).state
    assert_close(cv.simulate(from_its_message(job)).state, expected, 1e-6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: job_of(Then(lambda m, x: x if x.sum() > 0 else -x)),
            "depends on a tensor's value",
        ),
        (lambda: job_of(Then(lambda m, x: x * 2 if x.size(0) == 4 else x)), "batch of 4 rows"),
        (lambda: job_of(Then(lambda m, x: x.as_strided(x.shape, (3, 1)))), "aten.as_strided"),
        (
            lambda: job_of(
                Reader(lambda m, x, _: x.sum(1) * (2 if x.size(1) > 40 else 1)), sentences()
            ),
            "of length 41",
        ),
    ],
)
def test_what_a_graph_would_get_wrong_stays_python_and_says_why(make, cause):
    job = make()
    assert python_names(job.plan, CLIENTS) == ["PyTorch"]
    assert cause in cv.explain(job).partition("is not portable (covey cannot export")[2]


def test_a_rare_draw_from_a_modules_own_generator_is_not_frozen_in_a_graph():
    module = Then(lambda m, x: -x if m.rng.random() < 1e-3 else x)
    module.rng = np.random.default_rng(0)
    assert python_names(job_of(module).plan, CLIENTS) == ["PyTorch"]


def test_under_gaussian_a_module_travels_by_name():
    noise = cv.aggregators.chain(cv.aggregators.clip(1.0), cv.aggregators.gaussian(1.0, delta=1e-5))
    module = nn.Linear(5, 3)
    assert python_names(job_of(module, aggregator=noise).plan, CLIENTS) == ["PyTorch"]


def test_every_allowed_operator_exists():
    assert [name for name in aten.ALLOWED if not hasattr(torch.ops.aten, name)] == []


def test_a_call_leaves_nothing_for_the_next_and_gets_no_old_memory():
    one = Constant("float32", [1], np.float32([1]).tobytes())
    nodes = [
        Node("aten.detach.default", [Value(1)]),
        Node("aten.add_.Tensor", [Value(2), Value(0)]),
        Node("aten.empty.memory_format", [[10_000]], {"device": Name(aten.DEVICE)}),
    ]
    run = Interpreter(Graph(0, 0, [[1]], [one], nodes, [1, 4]), "cpu")
    for _ in range(3):
        torch.full([10_000], 7.0)
        total, fresh = run([torch.ones(1)])
        assert (total.item(), fresh.abs().max().item()) == (2, 0)


@pytest.mark.parametrize("kwargs", [{}, {"device": Name(aten.DEVICE)}, {"device": None}])
def test_the_check_allocates_nothing(kwargs):
    nodes = [Node("aten.ones.default", [[2**50]], kwargs), Node("aten.sum.default", [Value(0)])]
    check_on_shapes(Graph(0, 0, [], [], nodes, [1]), [], [])
    with pytest.raises(cv.CoveyError, match="not one number"):
        check_on_shapes(Graph(0, 0, [], [], nodes, [0]), [], [])


def changed(**fields):
    def change(saved):
        nodes = [replace(saved.graph.nodes[0], **fields), *saved.graph.nodes[1:]]
        return replace(saved, graph=replace(saved.graph, nodes=nodes))

    return change


def in_graph(**fields):
    return lambda saved: replace(saved, graph=replace(saved.graph, **fields))


def with_optimizer(saved):
    optimizer = replace(saved.settings.optimizer, kind="lr_scheduler")
    return replace(saved, settings=replace(saved.settings, optimizer=optimizer))


DAMAGE = {
    "none": (lambda saved: saved, Cause.NOT_APPROVED),
    "a file": (changed(operator="aten.from_file.default", args=["rows.npz"]), Cause.OPERATION),
    "another library": (changed(operator="prims.add.default"), Cause.OPERATION),
    "an attribute": (changed(operator="getattr"), Cause.OPERATION),
    "no optimizer": (with_optimizer, Cause.OPERATION),
    "on lists": (changed(operator="aten.mul.left_t", args=[[1], 2]), Cause.MALFORMED),
    "no overload": (changed(operator="aten.linear.__class__"), Cause.VERSIONS),
    "a later value": (changed(args=[Value(99), Value(0)]), Cause.MALFORMED),
    "too few arguments": (changed(args=[Value(3)]), Cause.MALFORMED),
    "other shapes": (changed(args=[Value(3), Value(1)]), Cause.MALFORMED),
    "a text": (
        changed(operator="aten.mm.default", args=["a", "b"], autocast="bfloat16"),
        Cause.MALFORMED,
    ),
    "a name": (changed(kwargs={"bias": Name("load")}), Cause.MALFORMED),
    "a long list": (changed(args=[[0] * 5000]), Cause.MALFORMED),
    "cut short": (in_graph(constants=[Constant("float32", [9], b"1234")]), Cause.MALFORMED),
    "no loss": (in_graph(outputs=[0]), Cause.MALFORMED),
    "other weights": (in_graph(params=1), Cause.MALFORMED),
    "too large": (in_graph(nodes=[Node("neg", [1])] * (aten.MAX_NODES + 1)), Cause.MALFORMED),
}


@pytest.fixture(scope="module")
def offered():
    like = cv.data.from_clients({"north": classification(8)})
    return job_of(Then(lambda m, x: x), cv.data.at_sites("train", like))


def verdict_on(job, change, folder, monkeypatch):
    decompose = storage.decompose

    def damaged(program):
        simple = decompose(program)
        bodies = simple["content"]["bodies"]
        for at, body in enumerate(program.bodies):
            if bodies[at]["type"] == "pytorch training":
                bodies[at] = msgspec.to_builtins(change(body.saved()), builtin_types=[bytes])
        return simple

    monkeypatch.setattr("covey.compiler.decompose", damaged)
    monkeypatch.setattr(work, "job_rows", lambda *_: pytest.fail("a row was read"))
    with Deployment(folder) as federation:
        np.savez(folder / "rows.npz", *classification(8))
        bench = Bench(
            federation, policy={"approve_from": []}, data={"train": str(folder / "rows.npz")}
        )
        return asyncio.run(bench.offer(job))


@pytest.mark.parametrize("name", DAMAGE)
def test_a_site_refuses_a_forbidden_or_damaged_graph_in_its_review(
    name, offered, tmp_path, monkeypatch
):
    change, cause = DAMAGE[name]
    assert verdict_on(offered, change, tmp_path, monkeypatch) is cause


def test_a_site_without_pytorch_says_so(offered, tmp_path, monkeypatch):
    wire.dumps(offered.plan)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert verdict_on(offered, lambda saved: saved, tmp_path, monkeypatch) is Cause.VERSIONS


def test_a_small_module_goes_to_sites_converted_so_that_they_need_no_pytorch():
    model = cv.models.from_torch(nn.Linear(5, 3), F.cross_entropy)
    job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients_of(4), 1)
    assert ["in PyTorch" in cv.explain(each) for each in (job, job.for_sites())] == [True, False]
