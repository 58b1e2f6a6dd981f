"""Modules that run in PyTorch itself."""

import logging
import random
import re

import jax
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_same_bits, classification, clients_of
from torch import nn

import covey as cv
from covey.ir.storage import content_hash

pytestmark = pytest.mark.usefixtures("converting")


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(5, 3), function

    def forward(self, x):
        return self.function(self.layer(x))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def job_of(module, clients, loss=F.cross_entropy, native=True, batch_size=4, **options):
    model = cv.models.from_torch(module, loss, native=native)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.5), batch_size=batch_size)
    return cv.Job(algorithm, clients, **{"rounds": 1} | options)


def hooked():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda layer, inputs, outputs: (2 * inputs[0],))
    return layer


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sort()[0], r"the PyTorch operator aten\.sort"),
        (
            lambda x: x if x.sum() > 0 else -x,
            r"a step that depends on a tensor's value at .*py:\d+",
        ),
        (lambda x: Reverse.apply(x), "ReverseBackward"),
        (lambda x: x * x.data, "what torch.export stops on"),
        (lambda x: x + F.max_pool2d(x[:, None, None], (1, 2), dilation=2)[:, 0, 0], "max pooling"),
        (lambda x: F.normalize(x, p=float("inf")), "a norm of order inf"),
        (lambda x: x * (random.random() < 2), "a draw from Python's"),
        (hooked(), ""),
        (
            lambda x: F.embedding((x > 0).long(), x.mean(0)[:, None], scale_grad_by_freq=True)[
                ..., 0
            ],
            "an emb",
        ),
        (lambda x: x.view(len(x), -1), "a fixed batch size, as len"),
        (lambda x: x * 2 if x.size(0) > 1 else x, "a branch on the size of the batch"),
        (lambda x: x * 2 if x.size(0) < 4 else x, "a branch on the size of the batch"),
    ],
)
def test_what_cannot_be_converted_trains_natively_and_one_line_says_why(
    function, cause, capfd, caplog
):
    module, (x, y) = Then(function), classification(4)
    with caplog.at_level(logging.INFO, "covey"):
        job = job_of(module, cv.data.from_clients([(x, y)]), native=None, test=(x, y))
    (line,) = {record.message for record in caplog.records if record.name == "covey"}
    assert re.fullmatch(f"cannot convert {cause}.*, so the module runs in PyTorch itself", line)
    assert capfd.readouterr() == ("", "")
    run = cv.simulate(job)

    F.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    torch.testing.assert_close(run.weights, module.state_dict())
    loss = F.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y))
    assert_close(run.history[0]["test_loss"], loss.item())


def test_native_false_makes_it_an_error():
    with pytest.raises(cv.CoveyError, match=r"cannot convert the PyTorch operator aten\.sort"):
        job_of(Then(lambda x: x.sort()[0]), clients_of(4), native=False)


def test_corrected_gradients_and_kept_weights_agree_with_the_converted_module():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    module[0].bias.requires_grad_(False)

    def train(native):
        model = cv.models.from_torch(module, F.cross_entropy, native=native)
        algorithm = cv.algorithms.scaffold(model, optax.sgd(0.1, 0.5), batch_size=4, local="1")
        return cv.simulate(cv.Job(algorithm, clients_of(4, 8, 12), 3)).weights_of("1")

    torch.testing.assert_close(train(True), train(False))


def test_dropout_follows_the_seed_for_any_number_of_workers_and_resumes(tmp_path):
    module, clients = Then(nn.Dropout()), clients_of(*[8] * 12)
    before = torch.get_rng_state()
    first = cv.simulate(job_of(module, clients, rounds=2), workers=1).state
    cv.simulate(job_of(module, clients), tmp_path)
    assert_same_bits(
        cv.simulate(job_of(module, clients, rounds=2), tmp_path, workers=4).state, first
    )
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(cv.CoveyError, match="the round's code"):
        cv.simulate(job_of(Then(nn.Dropout(0.1)), clients, rounds=3), tmp_path)
    losses = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=0.5)
    assert len({content_hash(job_of(module, clients, loss).program) for loss in losses}) == 2
    model, batch = cv.models.from_torch(module, F.cross_entropy, native=True), classification(9)
    losses = {float(model.loss(model.params, {}, batch, jax.random.key(k))[0]) for k in (0, 0, 1)}
    assert len(losses) == 2


@pytest.mark.parametrize("eager", [False, True])
def test_a_client_at_which_the_module_raises_is_left_out_with_its_traceback(eager):
    def picky(x):
        if len(x) == 1:
            raise KeyError("age")
        return x

    expected = r"left out client 2: (.|\n)*KeyError.*'age'(.|\n)*Traceback(.|\n)*in picky"
    with pytest.warns(cv.CoveyWarning, match=expected):
        run = cv.simulate(job_of(Then(picky), clients_of(4, 4, 5)), eager=eager)
    torch.testing.assert_close(
        run.weights, cv.simulate(job_of(Then(picky), clients_of(4, 4))).weights
    )


def test_batch_norm_takes_a_last_batch_of_one_row():
    module = Then(nn.BatchNorm1d(3))
    module.layer.bias.requires_grad_(False)
    runs = [cv.simulate(job_of(module, clients_of(5), native=n, rounds=2)) for n in (True, False)]
    assert runs[0].weights["function.num_batches_tracked"] == 4
    torch.testing.assert_close(*(run.weights for run in runs))


def test_a_job_that_cannot_be_exported_says_why_and_cannot_be_saved():
    job = job_of(Then(Reverse.apply), clients_of(4))
    assert "is not portable (covey cannot export ReverseBackward" in cv.explain(job)
    with pytest.raises(cv.CoveyError, match="because it runs PyTorch"):
        cv.wire.dumps(job.program)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize("native", [None, True])
@pytest.mark.parametrize(
    ("function", "loss", "message"),
    [
        (
            lambda x: x.view(3, 3),
            F.cross_entropy,
            r"test_native.py:\d+: the model failed on a trial",
        ),
        (Counting(), F.cross_entropy, "changes `function.calls`"),
        (lambda x: x[:, :1], lambda outputs, y: (outputs - y).square().mean(), r"to \(n, n\)"),
    ],
)
def test_a_fault_of_the_module_is_an_error_and_no_fallback(function, loss, message, native):
    with pytest.raises(cv.CoveyError, match=message):
        job_of(Then(function), clients_of(4), loss, native)


def test_a_module_that_converts_only_for_training_gives_the_same_job_each_time():
    module, (x, y) = Then(None), classification(4)
    module.function = lambda x: x if module.training else x.sort()[0]
    algorithm = cv.algorithms.fedavg(cv.models.from_torch(module, F.cross_entropy), optax.sgd(1))
    jobs = [cv.Job(algorithm, clients_of(4), 1, test=(x, y)) for _ in range(2)]
    assert "in PyTorch itself" not in cv.explain(jobs[1])
    assert content_hash(jobs[0].program) == content_hash(jobs[1].program)


def test_newton_says_that_it_needs_a_converted_module():
    model = cv.models.from_torch(nn.Linear(5, 3), F.cross_entropy, native=True)
    with pytest.raises(cv.CoveyError, match="a PyTorch module that covey can convert"):
        cv.Job(cv.algorithms.newton(model), clients_of(4), 1)


def test_a_gradient_that_pytorch_does_not_give_is_refused():
    model = cv.models.from_torch(Then(nn.Tanh()), F.cross_entropy, native=True)
    batch = classification(3)
    with pytest.raises(cv.CoveyError, match="has one derivative"):
        jax.grad(lambda params: model.forward(params, {}, batch, None, True)[1].sum())(model.params)


class Roundabout(nn.Module):
    """Its layers are reached through a lambda and a hook, and one is reparametrised."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        with pytest.warns(FutureWarning):
            self.a, self.b = nn.utils.weight_norm(nn.Linear(5, 3)), nn.Linear(5, 3)
        self.shortcut = lambda x: self.b(x)
        self.a.register_forward_hook(lambda layer, args, outputs: setattr(self, "kept", outputs))

    def forward(self, x):
        return self.a(x).tanh() + self.kept + self.shortcut(x)


@pytest.mark.parametrize("native", [None, True])
@pytest.mark.parametrize("penalty", [False, True])
def test_functions_that_name_the_module_reach_the_copy_that_is_trained(penalty, native):
    module, (x, y) = Roundabout(), classification(4)

    def penalised(outputs, y):
        squares = sum(p.square().sum() for p in module.parameters())
        return F.cross_entropy(outputs, y) + squares + module.kept.mean()

    loss = penalised if penalty else F.cross_entropy
    run = cv.simulate(job_of(module, cv.data.from_clients([(x, y)]), loss, native=native))
    assert module.b.weight.grad is None
    loss(module(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    torch.testing.assert_close(run.weights, module.state_dict())


def test_a_parameter_outside_the_module_is_refused():
    outside = nn.Linear(3, 3)
    with pytest.raises(cv.CoveyError, match="no parameter of this module"):
        job_of(Then(lambda x: outside(x)), clients_of(4), native=None)
