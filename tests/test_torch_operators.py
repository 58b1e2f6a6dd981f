"""Each converted operator against eager PyTorch, forward and backward, on hard inputs.

Wherever PyTorch gives a finite number, the converted operator must give the same one. Only where
an infinite input makes the value infinite or NaN, in an operator that is not made for masks, is the
gradient left open.
"""

import re

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from covey.backends.pytorch import exporting
from covey.backends.pytorch.graphs import Converted
from covey.backends.pytorch.layers import Draws
from covey.backends.pytorch.modules import ModuleTensors, Objective
from covey.backends.pytorch.operators import OPERATORS, RANDOM
from covey.language.body_tracing import trace_body
from covey.types import Struct, Tensor

ROWS, SHAPE = 6, (4, 6)
KINKS = [0, 0, 0, 0.5, -0.5, 1, -1, 2, 3, -3, 6]
LARGE = [9, 17, 20, 30, 60, 89, 104, 1e3, 1e4]
INTEGERS = [0, 1, 7, 10, 2**24 + 1, 1_700_000_010, 2**31 - 1]


def floats(kind, rng):
    shape = (ROWS, *SHAPE)
    normal, signs = rng.normal(size=shape), rng.choice([-1, 1], shape)
    masked = np.where(rng.random(shape) < 0.4, -np.inf, normal)
    masked[0, 0] = -np.inf
    return {
        "normal": normal,
        "large": rng.choice(LARGE, shape) * signs,
        "mixed": np.where(rng.random(shape) < 0.3, rng.choice(LARGE, shape) * signs, normal),
        "tiny": normal * 1e-12,
        "zero": np.zeros(shape),
        "equal": np.full(shape, 2.0),
        "tied": rng.choice(KINKS, shape),
        "masked": masked,
    }[kind].astype("float32")


def image(x):
    return x.view(-1, 2, 3, 4)


def classes(y):
    """Labels from 0 to 3 for the second axis, of which about a third are ignored."""
    return torch.where(y[:, 0] < -0.4, -100, y.argmax(1))


def chances(y):
    return y.clamp(0, 1).detach()


def assigned(x, y):
    z = torch.zeros_like(x)
    z[:, 1], z[:, 2:] = x[:, 0], y[:, :2]
    return z


def filled(x, y):
    z = x.clone()
    z[:, 0].zero_()
    z[:, 1].fill_(2)
    return z


def unary(names, home=torch):
    return {name: lambda x, y, name=name: getattr(home, name)(x) for name in names.split()}


def binary(names, home=torch):
    return {name: getattr(home, name) for name in names.split()}


def layer(build, use=lambda layer, x: layer(x)):
    torch.manual_seed(0)
    made = build().requires_grad_(False)
    return lambda x, y: use(made, x)


def first(layer, x):
    return layer(x)[0]


WEIGHT = torch.tensor([1.0, 9, 0, 2])
# Each case is named for the operators that it must reach, and takes two tensors of SHAPE a row.
CASES = {
    "functions": {
        **unary("abs ceil cos erf exp expm1 floor log log10 log1p log2 neg reciprocal round"),
        **unary("rsqrt sigmoid sign sin sqrt tanh isinf isnan sgn deg2rad rad2deg"),
        "nan_to_num isneginf isposinf": lambda x, y: x.nan_to_num(),
        "logit": lambda x, y: x.clamp(0, 1).logit(1e-3),
    },
    "arithmetic": {
        **binary("add sub mul div maximum minimum remainder pow xlogy logaddexp"),
        "floor_divide": lambda x, y: x.detach() // y.detach(),
        **binary("eq ne lt le gt ge logical_and logical_or"),
        "add sub rsub": lambda x, y: 2 - torch.add(x, y, alpha=2) + torch.sub(x, y, alpha=3),
        "pow, of numbers": lambda x, y: torch.stack([x**2, y**3, 2 ** y.tanh()]),
        "pow, a root": lambda x, y: x.abs() ** 1.5,
        "div, rounded": lambda x, y: (
            torch.div(x, 4, rounding_mode="trunc") + y.div(4, rounding_mode="floor")
        ),
        "addcmul addcdiv": lambda x, y: x.addcmul(y, y, value=2).addcdiv(x, y * y + 1),
        "lerp": lambda x, y: torch.lerp(x, y, 0.25),
        "logical_not bitwise_and bitwise_or bitwise_not": lambda x, y: (
            (x > 0) & ~(y > 0) | x.logical_not()
        ),
        "where masked_fill": lambda x, y: torch.where(x > 0, x, y).masked_fill(y < -1, 3),
        "stop_gradient": lambda x, y: x * y.detach() + torch.no_grad()(torch.tanh)(x),
    },
    "activations": {
        **unary("relu leaky_relu elu celu gelu silu mish softplus glu hardtanh", F),
        **unary("hardswish hardsigmoid", F),
        "elu, scaled": lambda x, y: F.selu(x) + F.elu(y, 2),
        "gelu, by tanh": lambda x, y: F.gelu(x, approximate="tanh"),
        "softplus, with settings": lambda x, y: F.softplus(x, 2, 1),
        "log_sigmoid_forward": lambda x, y: F.logsigmoid(x),
        "threshold": lambda x, y: F.threshold(x, 0.5, -2),
        "_prelu_kernel": lambda x, y: F.prelu(x, y[0, :, 0]),
        "clamp": lambda x, y: x.clamp(-0.5, 1) + y.clamp(min=0),
        "clamp, by a tensor": lambda x, y: x.clamp(min=y),
        "clamp_min clamp_max": lambda x, y: x.clamp_min(0) + y.clamp_max(1),
        "_softmax": lambda x, y: x.softmax(-1),
        "_log_softmax": lambda x, y: x.log_softmax(1),
    },
    "reductions": {
        "sum": lambda x, y: x.sum((1, 2)) + (y > 0).sum(),
        "nansum": lambda x, y: x.sqrt().detach().nansum(1) + y.nansum(1),
        "mean": lambda x, y: x.mean(1, True),
        "amax amin": lambda x, y: x.amax(1) + y.amin(1),
        "max.default min.default": lambda x, y: x.max() + y.min(),
        "max.dim min.dim": lambda x, y: x.max(1)[0] * y.min(1)[1] + y.min(1)[0] * x.max(1)[1],
        "argmax argmin": lambda x, y: x.argmax(1) + 4 * y.argmin(1),
        "any all": lambda x, y: (x > 1).any(1) & (y > -1).all(1),
        "count_nonzero": lambda x, y: x.count_nonzero(1),
        "var.correction": lambda x, y: x.var(2) + y.var(2, correction=0),
        "std.correction": lambda x, y: x.std(2),
        "linalg_vector_norm": lambda x, y: x.norm(dim=2) + y.norm(1, dim=2),
        "linalg_vector_norm, as a divisor": lambda x, y: F.normalize(x, dim=2),
        "logsumexp": lambda x, y: x.logsumexp(2),
        "cumsum": lambda x, y: x.cumsum(1) + (y > 0).cumsum(1),
    },
    "shapes": {
        "view.default permute _unsafe_view clone": lambda x, y: x.permute(0, 2, 1).reshape(-1, 24),
        "t transpose": lambda x, y: x[0].t() + y.transpose(1, 2),
        "squeeze unsqueeze expand": lambda x, y: x[:, :1].squeeze(1)[:, None].expand(-1, 2, -1),
        "repeat flip rot90": lambda x, y: x.repeat(1, 1, 2).flip(1).rot90(1, (1, 2)),
        "cat split_with_sizes": lambda x, y: torch.cat([*x.split([1, 3], 1)[::-1], y], 1),
        "split stack unbind": lambda x, y: torch.stack([*x.split(2, 1)[1].unbind(1), y[:, 0]]),
        "unsafe_split": lambda x, y: torch.unsafe_chunk(x, 2, 1)[1],
        "select slice alias": lambda x, y: x[:, 1::2, -3:] + y[:, -1, :1, None][...],
        "copy select_scatter slice_scatter zeros_like": assigned,
        "fill zero": filled,
        "diag_embed": lambda x, y: x.diag_embed(),
        "tril triu": lambda x, y: x.tril() + y.triu(1),
        "constant_pad_nd": lambda x, y: F.pad(x, (1, 2, 0, -1), value=0.5),
        "reflection_pad1d": lambda x, y: F.pad(x, (2, 1), "reflect"),
        "reflection_pad2d": lambda x, y: F.pad(image(x), (2, 1, 1, 0), "reflect"),
        "reflection_pad3d": lambda x, y: F.pad(image(x)[:, None], (1,) * 6, "reflect"),
        "replication_pad1d": lambda x, y: F.pad(x, (2, 1), "replicate"),
        "replication_pad2d": lambda x, y: F.pad(image(x), (2, 1, 1, 0), "replicate"),
        "replication_pad3d": lambda x, y: F.pad(image(x)[:, None], (1,) * 6, "replicate"),
        "pixel_shuffle": lambda x, y: F.pixel_shuffle(x.view(-1, 4, 2, 3), 2),
        "pixel_unshuffle": lambda x, y: F.pixel_unshuffle(x[:, None], 2),
        "channel_shuffle": lambda x, y: F.channel_shuffle(x.view(-1, 4, 2, 3), 2),
        "im2col": lambda x, y: F.unfold(image(x), 2, padding=1),
    },
    "indices and new tensors": {
        "index.Tensor": lambda x, y: x[:, [2, -1, 2]],
        "index_select": lambda x, y: x.index_select(1, y[0].argmax(0)),
        "gather": lambda x, y: x.gather(1, y.argmax(1, True)),
        "embedding": lambda x, y: F.embedding(y.argmax(1), x[0], padding_idx=1),
        "isin": lambda x, y: torch.isin(y.argmax(1), torch.tensor([1, 3])),
        "arange linspace eye": lambda x, y: (
            x * torch.arange(6) + torch.linspace(0, 1, 6) * torch.eye(4, 6)
        ),
        "full zeros ones sym_size": lambda x, y: torch.ones(x.size(0), 1, 6) + torch.zeros(6) + x,
        "full_like ones_like empty": lambda x, y: torch.ones_like(x) + torch.empty(6).fill_(1),
        "new_empty new_full new_ones new_zeros": lambda x, y: (
            x + x.new_empty(6).fill_(1) + x.new_full((6,), 2) + x.new_ones(6) + x.new_zeros(6)
        ),
        "scalar_tensor": lambda x, y: torch.where(x > 0, 1.0, y) / x.numel(),
        "_to_copy": lambda x, y: ((x.double() + 1e9) - 1e9).float() + (y > 0).long(),
    },
    "products and norms": {
        "mm mv dot": lambda x, y: (
            (x[:, 0] @ y[0].T) * (x[:, 1] @ y[1, 0])[:, None] + x[0, 2] @ y[2, 0]
        ),
        "bmm baddbmm": lambda x, y: torch.baddbmm(x[..., :4], x, y.mT, beta=2),
        "addmm": lambda x, y: torch.addmm(y[1, :, 0], x[:, 0], y[0].T, beta=0.5, alpha=2),
        "linalg_cross": lambda x, y: torch.linalg.cross(x[..., :3], y[..., :3]),
        "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, 2),
        "bmm, of matmul": lambda x, y: x @ y.mT,
        "linear": lambda x, y: F.linear(x, y[0], y[1, :, 0]),
        "_weight_norm_interface": lambda x, y: torch._weight_norm(x[0], y[0, :, :1]),
        "native_layer_norm": lambda x, y: F.layer_norm(x, (6,), y[0, 0], y[0, 1]),
        "native_group_norm": lambda x, y: F.group_norm(x, 2, y[0, :, 0], y[0, :, 1]),
        "_fused_rms_norm": lambda x, y: F.rms_norm(x, (6,), y[0, 0]),
        "_native_batch_norm_legit.no_stats": lambda x, y: F.batch_norm(
            x, None, None, y[0, :, 0], y[0, :, 1], True
        ),
        "_native_batch_norm_legit_functional": lambda x, y: F.batch_norm(
            x, torch.zeros(4), torch.ones(4), y[0, :, 0], y[0, :, 1], True
        ),
        "_native_batch_norm_legit_no_training": lambda x, y: F.batch_norm(
            x, WEIGHT, WEIGHT, y[0, :, 0], y[0, :, 1]
        ),
        "_safe_softmax": lambda x, y: F.scaled_dot_product_attention(*[x.tanh()] * 3, y[..., :4]),
        "_scaled_dot_product_flash_attention_for_cpu": lambda x, y: F.scaled_dot_product_attention(
            *[x.tanh()[:, None]] * 3, y[:, None, :, :4] > 0
        ),
    },
    "images": {
        "convolution": lambda x, y: F.conv2d(
            image(x), y[0].view(3, 2, 2, 2), y[1, 0, :3], padding=1
        ),
        "convolution, in groups": lambda x, y: F.conv1d(x, y[0].view(4, 2, 3), None, 2, 1, 1, 2),
        "convolution, transposed": lambda x, y: F.conv_transpose2d(
            image(x), y[0].view(2, 3, 2, 2), stride=2
        ),
        "max_pool2d_with_indices": lambda x, y: F.max_pool2d(x[:, None], 2),
        "max_pool2d_with_indices, overlapping": lambda x, y: F.max_pool2d(
            x, 3, 2, 1, ceil_mode=True
        ),
        "max_pool2d_with_indices, in 1-D": lambda x, y: F.max_pool1d(x, 2),
        "avg_pool2d": lambda x, y: F.avg_pool2d(x, 3, 2, 1, True, False),
        "_adaptive_avg_pool2d": lambda x, y: F.adaptive_avg_pool2d(image(x), (2, 3)),
        "upsample_linear1d _unsafe_index": lambda x, y: F.interpolate(x, 12, mode="linear"),
        "upsample_trilinear3d": lambda x, y: F.interpolate(
            image(x)[:, None], (4, 6, 8), mode="trilinear"
        ),
    },
    "recurrent layers": {
        "lstm.input": layer(lambda: nn.LSTM(6, 3, batch_first=True), first),
        "gru.input": layer(lambda: nn.GRU(6, 3, batch_first=True), first),
        "rnn_tanh.input": layer(lambda: nn.RNN(6, 3, batch_first=True), first),
        "rnn_relu.input": layer(lambda: nn.RNN(6, 3, 1, "relu", False, True), first),
    },
    "losses": {
        **binary("mse_loss huber_loss smooth_l1_loss", F),
        "soft_margin_loss": lambda x, y: F.soft_margin_loss(x, y.detach().sign(), reduction="none"),
        "abs, as a loss": F.l1_loss,
        "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(
            x.sigmoid(), chances(y), reduction="none"
        ),
        "binary_cross_entropy, at its ends": lambda x, y: F.binary_cross_entropy(
            x.clamp(0, 1), chances(y), WEIGHT[:, None], reduction="none"
        ),
        "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(
            x, chances(y), WEIGHT[:, None], pos_weight=WEIGHT[:, None] + 1, reduction="none"
        ),
        "nll_loss_forward": lambda x, y: F.cross_entropy(x[..., 0], classes(y)[:, 0], WEIGHT),
        "nll_loss_forward, smoothed": lambda x, y: F.cross_entropy(
            x[..., 0], classes(y)[:, 0], label_smoothing=0.1
        ),
        "nll_loss_forward, with no label": lambda x, y: F.cross_entropy(
            x[..., 0], classes(y)[:, 0] * 0 - 100
        ),
        "nll_loss2d_forward": lambda x, y: F.cross_entropy(x, classes(y), reduction="none"),
        "_log_softmax, against chances": lambda x, y: F.cross_entropy(x, y.softmax(1)),
        "xlogy, in a divergence": lambda x, y: F.kl_div(
            x.log_softmax(1), chances(y), reduction="none"
        ),
    },
    "what PyTorch itself takes apart": {
        **{
            f", {name}": f
            for name, f in unary("hardshrink softshrink softsign tanhshrink", F).items()
        },
        "norm, of a distance": F.pairwise_distance,
        ", triplet": lambda x, y: F.triplet_margin_loss(x[:, 0].tanh(), *y.tanh().unbind(1)[:2]),
        ", ranking": lambda x, y: F.margin_ranking_loss(x, y, y.sign(), 1, reduction="none"),
        ", poisson": lambda x, y: F.poisson_nll_loss(x, y.abs(), reduction="none"),
        ", instance_norm": lambda x, y: F.instance_norm(x),
        ", one_hot": lambda x, y: F.one_hot(x.argmax(2), 6) * y,
    },
    "draws that are sure": {
        "bernoulli": lambda x, y: x * torch.bernoulli((y > 0).float()),
        "native_dropout": lambda x, y: F.dropout(x, 1e-9),
        "rand randn rand_like randn_like": lambda x, y: (
            x + 0 * (torch.rand(6) + torch.randn(6) + torch.rand_like(x) + torch.randn_like(x))
        ),
    },
}
TAKES_MASKS = "softmax|logsumexp|attention|no label|where"
OF_INTEGERS = {
    **binary("add sub mul maximum minimum eq lt bitwise_and bitwise_or"),
    "div": lambda x, y: torch.div(x, 10, rounding_mode="trunc") % 6,
    "div, by a tensor": lambda x, y: torch.div(x, y | 1, rounding_mode="trunc"),
    "div, floored": lambda x, y: torch.div(x, y | 1, rounding_mode="floor"),
    "div, to a float": lambda x, y: x / 7,
    "remainder": lambda x, y: x % (y | 1),
    "abs sign neg clamp": lambda x, y: x.abs() - y.sign() + -x.clamp(-5, 2**24 + 1),
    "pow": lambda x, y: (x.long() % 50_000) ** 3,
    "sum cumsum": lambda x, y: x.sum(1) + y.cumsum(1)[:, -1],
    "mul, widened": lambda x, y: x.long() * y + 5_000_000_001,
    "_to_copy": lambda x, y: x.double() - y.double(),
    "gt, than a float": lambda x, y: x > 16_777_216.0,
}


class Each(nn.Module):
    """Each case gets inputs of its own, so that a NaN in one gradient hides no other."""

    def __init__(self, cases):
        super().__init__()
        self.cases, self.unused = cases, nn.Parameter(torch.zeros(1))

    def forward(self, x):
        pairs = zip(self.cases.items(), x.unbind(1), strict=True)
        return {name: case(*pair.unbind(1)) for (name, case), pair in pairs}


def converted(cases, like, monkeypatch):
    """The cases as one function, and the names of the operators that were met on the way."""
    met, table = set(), exporting._decompositions()

    def noting(operator, pieces):
        return lambda *a, **k: met.add(operator.overloadpacket.__name__) or pieces(*a, **k)

    exact = exporting.EXACT_IN_PIECES.split()
    table |= {op: noting(op, f) for op, f in table.items() if op.overloadpacket.__name__ in exact}
    monkeypatch.setattr(exporting, "_decompositions", lambda: dict(table))
    objective = Objective(Each(cases), lambda outputs, y: y.sum())
    weights, batch = ModuleTensors(objective.module), (like, np.zeros(ROWS, "float32"))
    graph = Converted(objective, weights, batch, training=True)
    for node in graph.program.graph.nodes:
        name = getattr(node.target, "__name__", "")
        met |= {name, name.partition(".")[0]}

    def outputs(x):
        batch = x, jax.numpy.zeros(x.shape[0], "float32")
        return graph(weights.params, {}, batch, Draws(jax.random.key(0)))[0]["outputs"]

    return outputs, met


def operators_in(cases):
    return {operator for name in cases for operator in name.partition(",")[0].split()}


def exported(function, like):
    """As a job runs it: exported for any number of rows, with a CPU's own forms."""
    type = Tensor(like.dtype.name, (None, *like.shape[1:]))
    body, result = trace_body(function, [type], "cases", batch=0, wide=True)
    assert isinstance(result, Struct)
    return lambda x: dict(zip(result.names, map(np.asarray, body(x)), strict=True))


def slopes(output):
    """What the outputs are weighed by, for a gradient in which no two of them cancel."""
    return 1 + np.arange(output.shape[-1] if output.ndim > 1 else 1, dtype="float32") % 5 / 4


def faults(name, found, expected, scale):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return [f"{name}: {found.dtype}{found.shape}, and not {expected.dtype}{expected.shape}"]
    wrong = found != expected
    if expected.dtype.kind == "f":
        wrong = np.isfinite(expected) & ~np.isclose(found, expected, 2e-4, 2e-5 * scale)
    return [f"{name}: {found[wrong][0]}, and not {expected[wrong][0]}"] if wrong.any() else []


def size_of(*arrays):
    return max(abs(x[np.isfinite(x)].astype(float)).max(initial=1) for x in arrays)


@pytest.mark.parametrize("group", CASES)
def test_values_and_gradients_are_those_of_pytorch(group, monkeypatch):
    cases, rng = CASES[group], np.random.default_rng(0)

    def drawn(*kinds):
        return np.stack([np.stack([floats(k, rng) for k in kinds], 1) for _ in cases], 1)

    outputs, met = converted(cases, like := drawn("zero", "zero"), monkeypatch)
    assert operators_in(cases) - met == set()

    def with_gradient(x):
        def total(x):
            found = outputs(x)
            return sum((y * slopes(y)).sum() for y in found.values() if y.dtype.kind == "f"), found

        gradient, found = jax.grad(total, has_aux=True)(x)
        return {**found, "gradient": gradient}

    run, wrong = exported(with_gradient, like), []
    kinds = ["normal", "large", "mixed", "tiny", "zero", "equal", "tied", "masked"]
    pairs = [(k, k) for k in kinds] + [p for k in kinds[1:] for p in ((k, "normal"), ("normal", k))]
    for pair in pairs:
        found = run(x := drawn(*pair))
        given = torch.tensor(x, requires_grad=True)
        expected = Each(cases)(given)
        sum(
            (y * torch.tensor(slopes(y))).sum() for y in expected.values() if y.requires_grad
        ).backward()
        for i, name in enumerate(cases):
            value, gradient = expected[name].detach().numpy(), given.grad[:, i].numpy()
            assert pair != ("normal", "normal") or np.isfinite(gradient).any()
            if (
                "masked" in pair
                and not np.isfinite(value).all()
                and not re.search(TAKES_MASKS, name)
            ):
                gradient = np.full_like(gradient, np.nan)
                if name.startswith(("convolution", "_adaptive")):  # which are products with zeros
                    value = np.where(np.isnan(found[name]), np.nan, value)
            adds_up = group in ("reductions", "products and norms", "images", "recurrent layers")
            scales = (size_of(value), size_of(gradient)) if adds_up else (1, 1)
            wrong += faults(f"{name} of {pair}", found[name], value, scales[0])
            wrong += faults(
                f"gradient of {name} of {pair}", found["gradient"][:, i], gradient, scales[1]
            )
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_keep_every_bit(dtype, monkeypatch):
    rng, shape = np.random.default_rng(0), (ROWS, len(OF_INTEGERS), 2, *SHAPE)
    values = INTEGERS + [2**53 + 1] * (dtype == "int64")
    x = (rng.choice(values, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    found = exported(converted(OF_INTEGERS, x, monkeypatch)[0], x)(x)
    expected = Each(OF_INTEGERS)(torch.tensor(x))
    wrong = [f for name, y in expected.items() for f in faults(name, found[name], y.numpy(), 0)]
    assert not wrong, "\n".join(wrong)


def test_no_operator_is_converted_without_a_case():
    tried = set().union(*map(operators_in, CASES.values()))
    assert {*OPERATORS, *RANDOM, *exporting.EXACT_IN_PIECES.split()} - tried == set()
