"""A table's model, as layers of weights: its outputs, its loss and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.preparation import Preparation

Params = dict[str, Numbers]
MAX_WEIGHTS = 2**25


class Network:
    """A table's model: a multilayer perceptron, which is linear if it has no hidden layer.

    With two classes it has one output, the second class's log-odds. With more, it has one each.
    Its inputs are as `Examples` gives them.
    """

    def __init__(self, preparation: Preparation) -> None:
        self.preparation, self.classes = preparation, len(preparation.classes)
        self.inputs, self.outputs = len(preparation.inputs), self.classes if self.classes > 2 else 1

    def first_params(self, hidden: Sequence[int], seed: int) -> Params:
        rng, params = np.random.default_rng(seed), {}
        layers = list(itertools.pairwise([self.inputs, *hidden, self.outputs]))
        if (size := sum(before * after for before, after in layers)) > MAX_WEIGHTS:
            what = f"the model would have {size:,} weights, and the limit is {MAX_WEIGHTS:,}"
            raise CoveyError(f"{what}. Make `hidden` smaller, or use fewer columns.")
        for i, (before, after) in enumerate(layers):
            deviation = (2 / before) ** 0.5 * (i < len(hidden))
            params[f"weights_{i}"] = rng.normal(0, deviation, (before, after))
            # With no bias, all units bend at the mean, and training is slow to move them apart.
            params[f"bias_{i}"] = rng.normal(0, deviation > 0, after)
        return params

    def takes(self, params: Params) -> bool:
        """Whether `params` are layers that lead from its inputs to its outputs."""
        width, layers = self.inputs, range(len(params) // 2)
        if params.keys() != {f"{name}_{i}" for i in layers for name in ("weights", "bias")}:
            return False
        for weights, bias in ((params[f"weights_{i}"], params[f"bias_{i}"]) for i in layers):
            if bias.ndim != 1 or weights.shape != (width, len(bias)):
                return False
            width = len(bias)
        are_floats = all(each.dtype.kind == "f" for each in params.values())
        return bool(layers) and are_floats and width == self.outputs

    def apply(self, params: Params, x: Numbers) -> Numbers:
        return self._layers(params, x)[-1]

    def losses(self, outputs: Numbers, y: NDArray[Any]) -> Numbers:
        """The log loss, or half the squared error of the scaled label."""
        if self.classes > 2:
            shifted = outputs - outputs.max(1, keepdims=True)
            return np.asarray(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(y)), y])
        z = outputs[:, 0]
        return np.asarray(np.logaddexp(0, z * (1 - 2 * y)) if self.classes else (z - y) ** 2 / 2)

    def expected(self, outputs: Numbers) -> Numbers:
        """For each output, the probability of its class, or else the output itself."""
        if self.classes > 2:
            odds = np.exp(outputs - outputs.max(1, keepdims=True))
            return np.asarray(odds / odds.sum(1, keepdims=True))
        return np.exp(-np.logaddexp(0, -outputs)) if self.classes else outputs

    def slopes(self, outputs: Numbers, y: NDArray[Any]) -> Numbers:
        """The derivative of each row's loss by its outputs."""
        targets = y[:, None] == np.arange(self.classes) if self.classes > 2 else y[:, None]
        return np.asarray(self.expected(outputs) - targets)

    def predicted(self, outputs: Numbers) -> NDArray[Any]:
        """Each row's likeliest class."""
        return np.asarray(outputs.argmax(1) if self.classes > 2 else outputs[:, 0] > 0)

    def gradient(
        self, params: Params, x: Numbers, y: NDArray[Any], clip: float | None = None
    ) -> Params:
        """The sum of the rows' gradients, each of them scaled down to an L2 norm of `clip`."""
        *inputs, outputs = self._layers(params, x)
        slopes = [self.slopes(outputs, y)]
        for i in range(len(inputs) - 1, 0, -1):
            slopes.insert(0, (slopes[0] @ params[f"weights_{i}"].T) * (inputs[i] > 0))
        layers = list(zip(inputs, slopes, strict=True))
        if clip:  # a row's gradient for a layer is an outer product, whose norm is a product too
            norms = np.sqrt(sum(((a * a).sum(1) + 1) * (d * d).sum(1) for a, d in layers))
            is_finite, factors = np.isfinite(norms), clip / np.maximum(norms, clip)
            layers = [(a[is_finite], (d * factors[:, None])[is_finite]) for a, d in layers]
        return {
            f"{name}_{i}": part
            for i, (a, d) in enumerate(layers)
            for name, part in (("weights", a.T @ d), ("bias", d.sum(0)))
        }

    def _layers(self, params: Params, x: Numbers) -> list[Numbers]:
        """The input of each layer, and then the outputs."""
        values, last = [x[:, :-1]], len(params) // 2 - 1
        for i in range(last + 1):
            values.append(values[-1] @ params[f"weights_{i}"])
            values[-1] += params[f"bias_{i}"]
            if i < last:
                np.maximum(values[-1], 0, out=values[-1])
        return values


def flat(params: Params) -> Numbers:
    return np.concatenate([part.ravel() for part in params.values()])


def shaped(vector: Numbers, like: Params) -> Params:
    ends = np.cumsum([part.size for part in like.values()])[:-1]
    parts = zip(like.items(), np.split(vector, ends), strict=True)
    return {name: part.reshape(old.shape) for (name, old), part in parts}
