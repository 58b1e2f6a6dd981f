"""A table's model, as layers of weights, and scoring it from sums that can be masked."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.curves import area, neither_is_rare, shown, with_scores
from covey.analytics.pools import Pool, zeros
from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.job.contract import BY_CLIENT
from covey.job.scoring import Totalled
from covey.language import Value
from covey.tabular.cells import HELD_OUT, USED
from covey.tabular.readings import Preparation

Params = dict[str, Array]
MAX_WEIGHTS = 2**25
_BINS = 512  # histogram bins for the AUC: log-odds from -27 to 27, finest near 0


class Network:
    """A table's model: a multilayer perceptron, which is linear if it has no hidden layer.

    With two classes it has one output, the second class's log-odds. With more, it has one each.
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


def scored(network: Network, pool: Pool, models: Any, by_client: bool) -> dict[str, Value]:
    """The metrics of `models`, which maps a prefix for metric names to parameters at the clients.

    A site with fewer held-out rows than its `min_cell` gives no test scores, and one with fewer of
    either class no AUC.
    """

    def add(total: Any, batch: Any, is_real: Array, models: Any) -> Any:
        x, y = batch
        is_used, is_held = (is_real & (y["role"] == role) for role in (USED, HELD_OUT))
        outputs = {prefix: network.apply(params, x) for prefix, params in models.items()}
        loss = jnp.where(is_used, network.losses(outputs[""], y["value"]), 0).sum()
        tests = {p: _totals(network, z, y["value"], is_held) for p, z in outputs.items()}
        more = {"train": jnp.stack([loss, is_used.sum()]), "tests": tests}
        return jax.tree.map(jnp.add, total, more)

    def sent(total: Any, least: Array) -> Any:
        tests = total["tests"]
        sums = {prefix: test["sums"] * (_rows(test) >= least) for prefix, test in tests.items()}
        return (total["train"], sums), shown(tests[""]["ranked"], least)

    def finish(totals: Any, ranked: Array) -> Any:
        (loss, rows), sums = totals
        # Scores of different sites' own models cannot be ranked together, so those have no AUC.
        tests = {p: {"sums": x, "ranked": None if p else ranked} for p, x in sums.items()}
        found = _named(network, tests)
        if "auc" in found:
            lacking = jnp.rint(_rows(tests[""])) - ranked.sum()
            is_hiding = (lacking > 0) & jnp.isfinite(found["loss"])
            found["auc_hidden"] = jnp.where(is_hiding, lacking, np.nan)
        return {"train_loss": loss / rows} | {f"test_{name}": x for name, x in found.items()}

    def of_site(total: Any, least: Array) -> Any:
        rows = _rows(total["tests"][""])
        tests = {
            prefix: test | {"ranked": test["ranked"] * neither_is_rare(test["ranked"], least)}
            for prefix, test in total["tests"].items()
        }
        found = _named(network, tests) | {"rows": rows}
        return jax.tree.map(lambda score: jnp.where(rows >= least, score, np.nan), found)

    blank = {"sums": zeros(5, dtype=np.float64), "ranked": zeros(2, _bins(network), dtype=np.int32)}
    zero = {"train": zeros(2, dtype=np.float64), "tests": dict.fromkeys(models, blank)}
    own = pool.totals(add, zero, cv.zip(models))
    metrics = {**cv.map(finish, *map(pool.sum, pool.hiding(sent, own)))}
    return metrics | ({BY_CLIENT: cv.collect(pool.hiding(of_site, own))} if by_client else {})


def at_server(network: Network) -> Totalled:
    """The same scores, for test rows that the server holds."""

    def finish(totals: Any) -> dict[str, Array]:
        return {name: x for name, x in _scores(network, **totals).items() if name != "loss"}

    names = ["accuracy", "auc"][: 1 + (network.classes == 2)] if network.classes else ["r2", "rmse"]
    return Totalled(names, lambda z, y: _totals(network, z, y["value"], y["role"] == USED), finish)


def _bins(network: Network) -> int:
    return _BINS if network.classes == 2 else 1


def _totals(network: Network, outputs: Array, y: Array, counts: Array) -> dict[str, Array]:
    """A batch's `sums` of 1, loss, right answers, label and label squared, and score histograms."""
    parts = 1, network.losses(outputs, y), network.predicted(outputs) == y, y, y * y
    sums = [jnp.where(counts, part, 0).astype(np.float64).sum() for part in parts]
    ranked = jnp.zeros((2, _bins(network)), np.int32)
    if network.classes == 2:
        ranked = with_scores(ranked, jnp.arcsinh(outputs[:, 0]) / 8 + 0.5, y, counts)
    needed = np.array([1, 1, 1, 0, 0]) if network.classes else 1  # and no more may leave a site
    return {"sums": jnp.stack(sums) * needed, "ranked": ranked}


def _rows(totals: dict[str, Array]) -> Array:
    return totals["sums"][0]


def _scores(network: Network, sums: Array, ranked: Array) -> dict[str, Array]:
    loss, accuracy, mean, square = sums[1:] / sums[0]
    if network.classes:
        return {"loss": loss, "accuracy": accuracy} | (
            {"auc": area(ranked)} if network.classes == 2 and ranked is not None else {}
        )
    spread, variance = (
        network.preparation.scales[network.preparation.label].spread,
        square - mean**2,
    )
    r2 = 1 - 2 * loss / jnp.where(variance > 1e-6 * square, variance, np.nan)
    return {"loss": loss, "r2": r2, "rmse": spread * jnp.sqrt(2 * loss)}


def _named(network: Network, tests: Any) -> dict[str, Array]:
    each = ((prefix, _scores(network, **totals)) for prefix, totals in tests.items())
    return {prefix + name: x for prefix, scores in each for name, x in scores.items()}
