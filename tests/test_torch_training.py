"""A job on a PyTorch module gives what eager PyTorch gives, or is refused with the cause."""

import copy
import itertools

import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, classification
from sklearn.datasets import load_breast_cancer
from torch import nn

import covey as cv

ONE, ZERO = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")
pytestmark = pytest.mark.usefixtures("converting")
both_ways = pytest.mark.parametrize("native", [None, True])


class Scaled(nn.Module):
    """`then(self, x w)`, from w = 1."""

    def __init__(self, then, **attributes):
        super().__init__()
        self.w, self.then = nn.Parameter(torch.ones(())), then
        vars(self).update(attributes)

    def forward(self, x):
        return self.then(self, x * self.w)


def job_of(module, data, loss=F.mse_loss, native=None, rate=0.1, test=None, **options):
    model = cv.models.from_torch(module, loss, native=native)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(rate), shuffle=False, **options)
    return cv.Job(algorithm, cv.data.from_clients([data]), 1, test=test, seed=0)


def trained(*args, **options):
    return cv.simulate(job_of(*args, **options))


def in_pytorch(module, data, loss=F.mse_loss, rate=0.1, batch_size=32):
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), rate)
    for x, y in zip(*(torch.tensor(part).split(batch_size) for part in data), strict=True):
        optimizer.zero_grad()
        loss(module(x), y).backward()
        optimizer.step()
    return module.state_dict()


def zero_layer(inputs=1, outputs=2):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def without_autocast(_, z):
    with torch.autocast("cpu", enabled=False):
        return z * z.detach()


def hooked(hook):
    def then(_, z):
        if z.requires_grad:
            z.register_hook(hook)
        return z

    return then


def clamped_unseen(_, z):
    z = z * 1
    with torch.no_grad():
        z.clamp_(max=2)
    return z


def under(mode):
    def then(_, z):
        with mode():
            frozen = z * 1
        return z * frozen.clone()

    return then


@pytest.mark.parametrize(
    ("then", "rows", "expected"),
    [
        (without_autocast, 1, 0.8),
        (under(torch.inference_mode), 1, 0.8),
        (under(torch.no_grad), 1, 0.8),
        (lambda _, z: z * (z * 1).detach_(), 1, 0.8),
        (hooked(torch.neg), 1, 1.2),
        (lambda _, z: z * 2 if z.size(0) == 32 else z, 32, 0.2),
        (lambda _, z: z * (2 if z.size(0) % 7 == 0 else 1), 14, 0.2),
        (lambda _, z: z * (2 if f"{z.size(0)}" == "11" else 1), 11, 0.2),
        (lambda _, z: z * (z.detach() if z.size(0) == 5 else z), 5, 0.8),
        (lambda _, z: z if torch.compiler.is_exporting() else 2 * z, 1, 0.2),
        (lambda _, z: z * z.squeeze().dim(), 1, 1.0),
    ],
)
def test_one_step_is_that_of_eager_pytorch(then, rows, expected):
    run = trained(Scaled(then), (ONE.repeat(rows, 0), ZERO.repeat(rows, 0)))
    assert_close(run.weights["w"], expected)


@pytest.mark.parametrize("then", [hooked(lambda g: g.clamp(-50, 50)), clamped_unseen])
def test_what_does_nothing_on_the_trial_batches_is_not_lost(then):
    x = np.r_[ONE.repeat(2999, 0) / 100, 90 * ONE]
    data, options = (x, 0 * x), {"batch_size": 1, "rate": 1e-4}
    expected = in_pytorch(Scaled(then), data, **options)
    torch.testing.assert_close(trained(Scaled(then), data, **options).weights, expected)


def test_a_branch_at_a_size_that_only_real_sites_have_is_found():
    module = Scaled(lambda _, z: z * 2 if z.size(0) == 100 else z)
    with pytest.raises(cv.CoveyError, match="a branch on the size of the batch"):
        job_of(module, (ONE, ZERO), native=False, batch_size=128)
    job_of(module, (ONE, ZERO), native=False, batch_size=64)


def test_a_saturated_sigmoid_has_the_gradient_of_pytorch():
    data = np.float32([[17], [1]]), np.float32([[1], [0]])
    run = trained(Scaled(lambda _, z: z.sigmoid()), data, nn.BCELoss(), native=False)
    assert_close(run.weights["w"], 0.9634, 1e-4)


def test_no_update_is_lost_on_unscaled_real_data():
    x, y = load_breast_cancer(return_X_y=True)
    torch.manual_seed(0)
    model = cv.models.from_torch(
        nn.Sequential(nn.Linear(30, 1), nn.Sigmoid()), nn.BCELoss(), native=False
    )
    clients = cv.data.iid((x.astype("float32"), y[:, None].astype("float32")), 5)
    run = cv.simulate(cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.01)), clients, 30))
    assert sum(record["clients"] for record in run.history) == 150


class OfTimes(Scaled):
    def forward(self, t):
        return self.w * self.then(t)


@pytest.mark.parametrize(
    "then",
    [
        lambda t: torch.div(t, 10, rounding_mode="trunc") % 6,
        lambda t: (t.long() * 1000 + 3) % 10,
        lambda t: (t.double() - 1_700_000_007).float(),
    ],
)
def test_large_integers_keep_their_last_digits(then):
    run = trained(OfTimes(then), (np.int32([[1_700_000_010]]), ZERO), native=False)
    assert_close(run.weights["w"], -0.8)


def warming(self, z):
    self.calls += 1
    return z * min(self.calls / 4, 1)


def later(self, z):
    self.state["steps"] += 1
    return z * (self.state["steps"] > 1000)


def remembering(self, z):
    self.last, last = z.detach().mean(), getattr(self, "last", 0)
    return z + last


def scaled_by_the_first(self, z):
    self.scale = z.detach().mean() if self.scale is None else self.scale
    return z / self.scale


def banking(self, z):
    self.bank.append(z.detach().mean())
    return z + sum(self.bank)


def counting_outside():
    calls = itertools.count()
    return lambda _, z: z * (next(calls) > 100)


class Annealed(nn.MSELoss):
    steps = 0

    def forward(self, outputs, y):
        self.steps += 1
        return super().forward(outputs, y) * min(self.steps, 50)


@both_ways
@pytest.mark.parametrize(
    ("module", "loss", "name"),
    [
        (Scaled(warming, calls=0), F.mse_loss, "self.calls"),
        (Scaled(later, state={"steps": 0}), F.mse_loss, r"self.state\['steps'\]"),
        (Scaled(remembering), F.mse_loss, "self.last"),
        (Scaled(scaled_by_the_first, scale=None), F.mse_loss, "self.scale"),
        (Scaled(banking, bank=[]), F.mse_loss, "self.bank"),
        (Scaled(counting_outside()), F.mse_loss, "calls"),
        (Scaled(lambda _, z: z), Annealed(), "loss.steps"),
    ],
)
def test_what_a_module_carries_between_batches_is_refused_by_name(module, loss, name, native):
    with pytest.raises(cv.CoveyError, match=f"carries `{name}"):
        job_of(module, (ONE.repeat(4, 0), ZERO.repeat(4, 0)), loss, native, batch_size=1)


@both_ways
def test_a_count_in_a_buffer_is_carried(native):
    def then(self, z):
        return z * (self.calls.add_(1) / 4).clamp(max=1)

    module = Scaled(then)
    module.register_buffer("calls", torch.zeros((), dtype=torch.long))
    run = trained(module, (ONE.repeat(4, 0), ZERO.repeat(4, 0)), native=native, batch_size=1)
    assert_close((run.weights["w"], run.weights["calls"]), (0.666, 4), 1e-3)


def test_a_cache_or_a_log_is_no_reason_to_refuse():
    def then(self, z):
        self.table = torch.ones(1) if self.table is None else self.table
        self.seen.append(1)
        self.latest = z
        return z * self.table

    assert_close(trained(Scaled(then, table=None, seen=[]), (ONE, ZERO)).weights["w"], 0.8)


@pytest.mark.parametrize("own", [np.random.default_rng(0), torch.Generator()])
def test_a_generator_of_the_modules_own_draws_anew_for_each_batch(own):
    def then(self, z):
        is_torch = isinstance(self.own, torch.Generator)
        return z * (torch.rand((), generator=self.own) if is_torch else self.own.random())

    job = job_of(
        Scaled(then, own=own), (ONE.repeat(400, 0), ZERO.repeat(400, 0)), rate=0, batch_size=1
    )
    assert cv.simulate(job).history[0]["train_loss"] == pytest.approx(1 / 3, abs=0.05)


@both_ways
@pytest.mark.parametrize(("is_whole", "mean"), [(False, 0), (True, 0.5)])
def test_a_frozen_layer_stays_so_unless_the_whole_module_is_in_evaluation(is_whole, mean, native):
    module = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    (module if is_whole else module[0]).eval()
    data = np.float32([[4], [6]]), ZERO.repeat(2, 0)
    weights = trained(module, data, native=native, test=data).weights
    assert_close(weights["0.running_mean"], mean)
    torch.testing.assert_close(weights, in_pytorch(module.train() if is_whole else module, data))


@both_ways
@pytest.mark.parametrize(
    "loss", [F.cross_entropy, lambda z, y: F.cross_entropy(z, y) + 0 * z.sum()]
)
def test_a_batch_with_no_label_takes_no_step_and_has_no_loss(loss, native):
    data = ONE.repeat(2, 0), np.array([0, -100])
    run = trained(zero_layer(), data, loss, native, rate=1, batch_size=1)
    assert_close(run.weights["weight"], np.float32([[0.5], [-0.5]]))
    assert_close(run.history[0]["train_loss"], np.log(2))


def test_a_client_with_no_label_at_all_does_not_lower_the_loss():
    model = cv.models.from_torch(zero_layer(), F.cross_entropy)
    clients = cv.data.from_clients([(ONE, np.array([label])) for label in (0, -100)])
    (line,) = cv.simulate(cv.Job(cv.algorithms.fedavg(model, optax.sgd(1)), clients, 1)).history
    assert (line["clients"], line["train_loss"]) == (2, pytest.approx(np.log(2)))


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda z, y: -z.gather(1, y[:, None]).mean()])
def test_a_label_out_of_range_still_leaves_its_client_out(loss):
    model = cv.models.from_torch(zero_layer(), loss, native=False)
    clients = cv.data.from_clients([(ONE.repeat(2, 0), np.array([0, label])) for label in (1, 2)])
    algorithm = cv.algorithms.fedavg(model, optax.sgd(1), batch_size=1)
    with pytest.warns(cv.CoveyWarning, match="left out client 1"):
        cv.simulate(cv.Job(algorithm, clients, 1))


@both_ways
def test_a_missing_label_that_the_loss_does_not_mask_leaves_its_client_out(native):
    model = cv.models.from_torch(zero_layer(1, 1), F.l1_loss, native=native)
    labels = np.float32([[1], [1]]), np.float32([[1], [np.nan]])
    clients = cv.data.from_clients([(ONE.repeat(2, 0), y) for y in labels])
    with pytest.warns(cv.CoveyWarning, match="left out client 1"):
        cv.simulate(cv.Job(cv.algorithms.fedavg(model, optax.sgd(1)), clients, 1))


def privately(*args, **options):
    privacy = cv.algorithms.dp_sgd(100.0, sample_rate=1, noise_multiplier=1e-6, delta=1e-5)
    return job_of(*args, rate=1, privacy=privacy, **options)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9])), [0] * 9 + [1]),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9])), [0] * 3),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9])), [0] * 8 + [1] * 2),
        (nn.CrossEntropyLoss(), [0, 0, 0, 1, -100, -100]),
        (nn.CrossEntropyLoss(reduction="sum"), [0, 0, 0, 1]),
    ],
)
def test_dp_sgd_weighs_rows_as_the_loss_does(loss, labels):
    data = ONE.repeat(len(labels), 0), np.array(labels)
    weights = cv.simulate(privately(zero_layer(), data, loss)).weights
    torch.testing.assert_close(weights, in_pytorch(zero_layer(), data, loss, 1), atol=2e-3, rtol=0)


def contrastive(z, y):
    return F.cross_entropy(z @ z.T, torch.arange(z.size(0)))


class Centred(nn.Module):
    def forward(self, z):
        return z - z.mean(0)


@pytest.mark.parametrize(
    ("last", "loss", "message"),
    [
        (nn.BatchNorm1d(3), F.cross_entropy, r"`1` \(BatchNorm1d\) makes rows depend"),
        (nn.BatchNorm1d(3, track_running_stats=False), F.cross_entropy, r"`1` \(BatchNorm1d\)"),
        (Centred(), F.cross_entropy, r"`1` \(Centred\) makes rows depend"),
        (nn.Dropout(), contrastive, "the loss makes rows depend"),
        (nn.Identity(), lambda z, y: F.cross_entropy(z, y).sqrt(), "the loss makes rows depend"),
        (nn.utils.spectral_norm(nn.Linear(3, 3)), F.cross_entropy, r"its buffer `1\.weight_u`"),
    ],
)
def test_dp_sgd_names_what_makes_rows_depend_on_each_other(last, loss, message):
    with pytest.raises(cv.CoveyError, match=message):
        privately(nn.Sequential(nn.Linear(5, 3), last), classification(30), loss)


def test_dp_sgd_sees_rows_that_depend_on_each_other_through_a_rare_class():
    def loss(z, y):
        return F.cross_entropy(z, y, torch.tensor([1.0, 499])) + 1e-4 * z.square().mean()

    x = np.random.default_rng(0).normal(size=(4000, 3)).astype("float32")
    with pytest.raises(cv.CoveyError, match="the loss makes rows depend"):
        privately(nn.Linear(3, 2), (x, np.int64(np.arange(4000) % 1000 == 999)), loss)


def test_dp_sgd_takes_a_mean_over_rows_that_is_as_wide_as_a_trial_batch():
    def loss(outputs, y):
        return F.mse_loss(outputs[0], y) + outputs[1].sum()

    module, x = Scaled(lambda _, z: (z, z.square().mean(0))), classification(8)[0].T / 8
    weights = cv.simulate(privately(module, (x, 0 * x), loss)).weights
    assert_close(weights["w"], in_pytorch(module, (x, 0 * x), loss, 1)["w"], 1e-3)


def test_dp_sgd_takes_dropout_and_frozen_batch_norm():
    module = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3).eval(), nn.Dropout())
    run = cv.simulate(privately(module, classification(30), F.cross_entropy))
    assert not torch.equal(run.weights["0.weight"], module[0].weight)


def test_newton_finds_the_optimum_of_weighted_classes():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9]))
    algorithm = cv.algorithms.newton(cv.models.from_torch(zero_layer(), loss))
    labels = [np.zeros(45, "int64"), np.array([0] * 9 + [1] * 2)]
    clients = cv.data.from_clients([(ONE.repeat(len(y), 0), y) for y in labels])
    weight = cv.simulate(cv.Job(algorithm, clients, 5)).weights["weight"]
    assert_close(weight[0] - weight[1], np.log(54 / 18), 1e-4)


@both_ways
@pytest.mark.parametrize("loss", [nn.MSELoss(reduction="sum"), lambda z, y: (z - y).square().sum()])
def test_a_loss_that_is_a_sum_is_reported_for_a_row(loss, native):
    x = np.random.default_rng(0).normal(size=(4000, 1)).astype("float32")
    data = x[:70], 0 * x[:70]
    (line,) = trained(Scaled(lambda _, z: z), data, loss, native, 0, (x, 0 * x)).history
    assert_close((line["train_loss"], line["test_loss"]), ((x[:70] ** 2).mean(), (x**2).mean()))


@both_ways
def test_a_loss_that_shifts_and_ignores_labels_is_scored_on_those(native):
    def next_token(z, y):
        return F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten(), ignore_index=0)

    torch.manual_seed(0)
    module, x = nn.Embedding(4, 4), np.random.default_rng(0).integers(4, size=(700, 5))
    x[500:, 2:] = 0
    (line,) = trained(module, (x[:4], x[:4]), next_token, native, 0, (x, x)).history
    outputs, y = module(torch.tensor(x)).detach(), torch.tensor(x)
    right = (outputs.argmax(2)[:, :-1] == y[:, 1:])[y[:, 1:] != 0].float().mean()
    assert_close((line["test_loss"], line["test_accuracy"]), (next_token(outputs, y), right))


def next_tokens(z, y):
    return F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def shifted_in_place(z, y):
    target = torch.full_like(y, -100)
    target[:, :-1] = y[:, 1:]
    return F.cross_entropy(z.transpose(1, 2), target.to(z.device), reduction="none").mean()


@pytest.mark.parametrize(
    ("loss", "accuracy"),
    [
        (lambda z, y: next_tokens(z, y) + 1e-4 * z.logsumexp(-1).square().mean(), 0.75),
        (lambda z, y: next_tokens(z[:, :3], y[:, :3]) + next_tokens(z[:, 2:], y[:, 2:]), 0.75),
        (lambda z, y: next_tokens(z, y) + F.cross_entropy(z[:, 0], z[:, 0].argmax(1)), 0.75),
        (shifted_in_place, 0.75),
        (lambda z, y: -z[:, :-1].log_softmax(2).gather(2, y[:, 1:, None]).mean(), None),
    ],
)
def test_accuracy_follows_the_labels_of_any_term_or_is_undefined(loss, accuracy):
    module = nn.Embedding.from_pretrained(torch.eye(5).roll(1, 1), freeze=False)
    x = np.array([[0, 1, 2, 3, 0]] * 3)
    (line,) = trained(module, (x, x), loss, None, 0, (x, x)).history
    assert line["test_accuracy"] == accuracy


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(5, 4)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1
        )

    def forward(self, x):
        return self.encoder(self.embedding(x), src_key_padding_mask=x == 0).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.slow
def test_a_padded_transformer_is_scored_as_pytorch_scores_it():
    data = np.array([[1, 2, 3], [4, 0, 0], [2, 2, 0]]), np.array([0, 1, 2])
    (line,) = trained(module := Pooled(), data, F.cross_entropy, rate=0, test=data).history
    with torch.no_grad():
        expected = F.cross_entropy(module.eval()(torch.tensor(data[0])), torch.tensor(data[1]))
    assert_close(line["test_loss"], expected)
