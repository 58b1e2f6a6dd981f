"""A table's model: layers of weights, of which a linear or a logistic model has just one."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.tables.preparation import Preparation
from covey.tables.splits import USED

Params = dict[str, Array]

MAX_WEIGHTS = 2**25


class Network:
    """Two classes have one output, the second's log-odds. More have one each."""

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
            params[f"weights_{i}"] = rng.normal(0, deviation, (before, after)).astype(np.float32)
            # With no bias, all units bend at the mean, and training is slow to move them apart.
            params[f"bias_{i}"] = rng.normal(0, deviation > 0, after).astype(np.float32)
        return params

    def encoded(self, x: dict[str, Array]) -> Array:
        """A column for each of the preparation's `inputs`."""
        parts, flagged = [], self.preparation.flagged
        if "numbers" in x:
            is_missing = jnp.isnan(x["numbers"])
            parts = [jnp.where(is_missing, 0, x["numbers"]), is_missing[:, np.array(flagged, int)]]
        if "set" in x:
            sizes = [len(texts) for texts in self.preparation.categories.values()]
            parts.append(x["set"][:, np.repeat(range(len(sizes)), sizes)] == np.arange(sum(sizes)))
        return jnp.concatenate([part.astype(np.float32) for part in parts], 1)

    def apply(self, params: Params, x: dict[str, Array]) -> Array:
        values = self.encoded(x)
        for i in range(len(params) // 2):
            values = jax.nn.relu(values) if i else values
            values = values @ params[f"weights_{i}"] + params[f"bias_{i}"]
        return values

    def losses(self, outputs: Array, values: Array) -> Array:
        """The log loss, or half the squared error of the scaled label."""
        if self.classes > 2:
            right = (outputs * (values[..., None] == np.arange(self.classes))).sum(-1)
            return jax.nn.logsumexp(outputs, -1) - right
        z, y = outputs[..., 0], values.astype(outputs.dtype)
        return jax.nn.softplus(z) - y * z if self.classes else (z - y) ** 2 / 2

    def training_losses(self, outputs: Array, y: Any) -> Array:
        return self.losses(outputs, y["value"]) * (y["role"] == USED)

    def predicted(self, outputs: Array) -> Array:
        """Each row's likeliest class."""
        return outputs.argmax(1) if self.classes > 2 else (outputs[:, 0] > 0).astype(np.int32)
