"""Converted modules against PyTorch itself: outputs, gradients and updated buffers."""

import copy
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import assert_close, classification
from torch import nn

import covey as cv
from covey.compiler import normalise
from covey.ir.checker import forbidden_in
from covey.types import SERVER, Federated, Tensor


class Apply(nn.Module):
    """`function(x * scale, *layers)`, so that even a bare function has a gradient to compare."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale if x.is_floating_point() else x, *self.layers)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_agrees(module, x, loss=lambda outputs, y: outputs.sin().mean(), y=None, training=True):
    """Run the model as exported code, whose batch size is unknown, and PyTorch beside it."""
    y = np.zeros(len(x), "float32") if y is None else y
    model = cv.models.from_torch(module, loss, native=False)

    def measure(batch):
        def forward(params):
            result = model.forward(params, model.buffers, batch, jax.random.key(0), training)
            return result.loss, (result.outputs, result.buffers)

        return jax.value_and_grad(forward, has_aux=True)(model.params)

    types = [Federated(Tensor(a.dtype.name, (None, *a.shape[1:])), SERVER) for a in (x, y)]
    program = cv.federated(*types)(lambda *b: cv.map(measure, b))
    (value, (outputs, buffers)), gradients = program(x, y)
    assert forbidden_in(normalise(program.program)) == []

    expected = module.train(training)(torch.from_numpy(x))
    expected_value = loss(expected, torch.from_numpy(y)).mean()
    expected_value.backward()
    assert outputs.dtype == expected.detach().numpy().dtype
    assert_close((value, outputs), (expected_value.item(), expected.detach().numpy()), 1e-4)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    assert_close(
        gradients, {n: 0 if p.grad is None else p.grad.numpy() for n, p in trained.items()}, 1e-4
    )
    assert_close(buffers, {name: module.state_dict()[name].numpy() for name in buffers}, 1e-4)


def residual(x, convolution, norm, last):
    return last(F.adaptive_avg_pool2d(F.relu(x + norm(convolution(x))), 1).flatten(1))


def gated(x, convolution):
    y = convolution(x)
    y = y * y.mean((2, 3), True).sigmoid() + torch.arange(8) + x[0, :, :1, :1]
    return torch.where(x > 0, y, y.flip(3)).clamp(min=x.amin())


IMAGES, SEQUENCES = (5, 4, 7, 8), (5, 6, 4)
LAYERS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 20), nn.ReLU(), nn.Linear(20, 3, False)), (5, 4)),
    "conv": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1, (1, 2), groups=2), IMAGES),
    "conv 1d": (lambda: nn.Conv1d(6, 2, 3, padding="same"), SEQUENCES),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGES),
    "max pool": (
        lambda: Apply(lambda x: F.max_pool2d(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), 2)),
        IMAGES,
    ),
    "average pool": (lambda: Apply(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)), IMAGES),
    "unpadded average": (lambda: Apply(lambda x: F.avg_pool2d(x, 3, 1, 1, False, False)), IMAGES),
    "adaptive pool": (lambda: Apply(lambda x: F.adaptive_avg_pool2d(x, (3, 5))), IMAGES),
    "batch norm": (lambda: nn.BatchNorm1d(4, momentum=0.3), (5, 4)),
    "no statistics": (lambda: nn.BatchNorm2d(4, track_running_stats=False), IMAGES),
    "other norms": (
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.LayerNorm([7, 8])),
        IMAGES,
    ),
    "residual": (
        lambda: Apply(residual, nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(4, 2)),
        IMAGES,
    ),
    "lstm": (lambda: Apply(lambda x, m: m(x)[0], nn.LSTM(4, 3, 2, batch_first=True)), SEQUENCES),
    "gru": (
        lambda: Apply(lambda x, m: m(x)[0], nn.GRU(4, 3, batch_first=True, bidirectional=True)),
        SEQUENCES,
    ),
    "plain rnns": (
        lambda: Apply(
            lambda x, a, b: b(a(x.transpose(0, 1))[0])[1][0],
            nn.RNN(4, 3, bias=False),
            nn.RNN(3, 2, nonlinearity="relu"),
        ),
        SEQUENCES,
    ),
    "by pixel": (lambda: Apply(gated, nn.Conv2d(4, 4, 1)), IMAGES),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), SEQUENCES),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    assert_agrees(build(), noise(*shape))


@pytest.mark.parametrize("name", ["residual", "transformer"])
def test_evaluation_mode(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    module = build()
    module(torch.from_numpy(noise(*shape)) + 1)  # which moves any running statistics
    assert_agrees(nn.Sequential(module, nn.Dropout()), noise(*shape), training=False)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (F.cross_entropy, np.array([0, 2, -100, 1])),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1),
            np.array([0, 2, 2, 1]),
        ),
        (nn.CrossEntropyLoss(reduction="none"), np.array([0, 2, 2, 1])),
        (lambda outputs, y: F.nll_loss(outputs.log_softmax(1), y), np.array([0, 2, 2, 1])),
        (F.mse_loss, noise(4, 3)),
        (F.l1_loss, noise(4, 3)),
        (F.huber_loss, noise(4, 3)),
        (F.binary_cross_entropy_with_logits, np.eye(4, 3, dtype="float32")),
        (
            nn.BCEWithLogitsLoss(torch.rand(3), reduction="sum", pos_weight=torch.rand(3)),
            np.eye(4, 3, dtype="float32"),
        ),
        (
            lambda outputs, y: F.binary_cross_entropy(outputs.sigmoid(), y),
            np.eye(4, 3, dtype="float32"),
        ),
    ],
)
def test_losses(loss, y):
    torch.manual_seed(0)
    assert_agrees(nn.Linear(2, 3), noise(4, 2), loss, y)


def language_model():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 4), nn.Linear(4, 7))
    module[2].weight = module[0].weight
    module[1].requires_grad_(False)
    return module


def test_embeddings_with_tied_and_frozen_weights():
    assert_agrees(language_model(), np.array([[0, 3, 3], [6, 1, 0]]))
    model = cv.models.from_torch(language_model(), F.cross_entropy)
    assert list(model.params) == ["0.weight", "2.bias"]
    language_model().load_state_dict(model.weights(model.params, model.buffers), strict=True)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25)])
def test_dropout_is_unbiased_and_follows_the_key(layer):
    model = cv.models.from_torch(
        Apply(lambda x, m: torch.stack([m(x), m(x)], 1), layer), lambda outputs, y: outputs.mean()
    )
    x = jax.numpy.ones((100, 100, 2))
    first, again, other = (
        model.forward(model.params, {}, (x, x), jax.random.key(k), True)[1] for k in (0, 0, 1)
    )
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == again).all(), (first == other).all(), (first[:, 0] == first[:, 1]).all()) == (
        1,
        0,
        0,
    )


def test_dropout_between_recurrent_layers_follows_the_key_and_the_mode():
    module = Apply(lambda x, m: m(x)[0], nn.GRU(4, 3, 2, dropout=0.5, batch_first=True))
    model, x = cv.models.from_torch(module, lambda outputs, y: outputs.mean()), noise(5, 2, 4)
    trained, tested = (
        {
            float(model.forward(model.params, {}, (x, x), jax.random.key(k), mode)[0])
            for k in (0, 0, 1)
        }
        for mode in (True, False)
    )
    assert (len(trained), len(tested)) == (2, 1)


@pytest.mark.parametrize("native", [False, True])
def test_fedavg_gives_what_a_pytorch_loop_gives(native, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    data, test = [classification(n, seed=n) for n in (6, 11)], classification(30)
    model = cv.models.from_torch(module, F.cross_entropy, native=native)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=4, shuffle=False)
    run = cv.simulate(cv.Job(algorithm, cv.data.from_clients(data), 1, test=test), tmp_path)

    trained = []
    for x, y in data:
        local = copy.deepcopy(module)
        optimizer = torch.optim.SGD(local.parameters(), 0.1)
        for xs, ys in zip(torch.from_numpy(x).split(4), torch.from_numpy(y).split(4), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(local(xs), ys).backward()
            optimizer.step()
        trained.append(local.state_dict())
    expected = {name: (6 * trained[0][name] + 11 * trained[1][name]) / 17 for name in trained[0]}
    expected["1.num_batches_tracked"] = torch.tensor(3)  # the greatest of the clients' counts
    torch.testing.assert_close(dict(run.weights), expected, atol=1e-4, rtol=1e-4)

    module.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=True)
    right = module.eval()(torch.from_numpy(test[0])).argmax(1).numpy() == test[1]
    assert run.history[0]["test_accuracy"] == right.mean()


@pytest.mark.parametrize("native", [False, True])
def test_a_last_batch_of_one_row_and_inputs_by_name(native):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))

        def forward(self, a, b):
            return self.layers(a - 2 * b)

    (x, y), model = classification(1), cv.models.from_torch(Two(), F.cross_entropy, native=native)
    clients = cv.data.from_clients([({"b": x, "a": 5 * x}, y)])
    weights = cv.simulate(cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients, 1)).weights
    assert_close(weights["layers.0.running_mean"], 0.3 * x[0])
    assert weights["layers.0.running_var"].tolist() == [1] * 5


@pytest.mark.parametrize("native", [False, True])
def test_buffers_are_averaged_and_never_stepped_by_the_server(native):
    """Cases 1 and 2. With a momentum of 1, a client returns its own batch's statistics."""
    module = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 1))
    module[0].running_var.fill_(0.05)
    rows = [np.float32([-1, 1]) * 0.005**0.5, 4 + np.float32([-1, 1] * 3) * (0.05 / 6) ** 0.5]
    clients = cv.data.from_clients([(x[:, None], x[:, None]) for x in rows])
    model = cv.models.from_torch(module, F.mse_loss, native=native)
    algorithm = cv.algorithms.fedadam(model, optax.sgd(0.1), server_rate=0.1)
    module.load_state_dict(
        weights := cv.simulate(cv.Job(algorithm, clients, 1)).weights, strict=True
    )
    assert_close((weights["0.running_mean"], weights["0.running_var"]), (3, 0.01))
    torch.testing.assert_close(weights["0.num_batches_tracked"], torch.tensor(1))


def test_bfloat16_weights_come_back_as_such(tmp_path):
    (x, y), module = classification(8), nn.Linear(5, 3).bfloat16()
    clients = cv.data.from_clients([(torch.from_numpy(x).bfloat16(), y)])
    algorithm = cv.algorithms.fedavg(cv.models.from_torch(module, F.cross_entropy), optax.sgd(0.5))
    run = cv.simulate(cv.Job(algorithm, clients, 3), tmp_path)
    assert run.history[-1]["train_loss"] < run.history[0]["train_loss"]
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), run.weights
    )
    assert run.weights["weight"].dtype is torch.bfloat16


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(cv.CoveyError, match="pip install torch"):
        cv.models.from_torch(None, None)


def test_newton_sees_the_curvature_of_a_logistic_loss_at_zero():
    module = nn.Linear(1, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(2), module.parameters())
    clients = cv.data.from_clients(
        [(np.zeros((4, 1), "float32"), np.float32([[1], [1], [1], [0]]))]
    )
    algorithm = cv.algorithms.newton(cv.models.from_torch(module, nn.BCEWithLogitsLoss()))
    assert_close(cv.simulate(cv.Job(algorithm, clients, 1)).weights["bias"], 1)


def test_a_converted_module_runs_where_there_is_no_pytorch(tmp_path):
    module = nn.Linear(2, 1)
    model = cv.models.from_torch(module, lambda outputs, y: outputs.sum())

    @cv.federated("float32[?,2]@SERVER")
    def slope(x):
        gradient = jax.grad(model.loss, has_aux=True)
        return cv.map(lambda x: gradient(model.params, {}, (x, x), None)[0]["weight"], x)

    slope.save(tmp_path / "program")
    code = (
        "import sys; sys.modules['torch'] = None; import covey; "
        "print(covey.load_program(sys.argv[1])([[1.0, 2.0], [3.0, 4.0]]).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "program"], text=True)
    assert printed == "[[4.0, 6.0]]\n"


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_which_a_copy_would_lose_is_named(hook):
    module = nn.Sequential(nn.Linear(2, 2))
    getattr(module[0].bias, hook)(torch.neg)
    with pytest.raises(cv.CoveyError, match=r"`0\.bias` has a hook"):
        cv.models.from_torch(module, F.mse_loss)
