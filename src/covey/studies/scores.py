"""Scoring a table's model within its round, from sums that can be masked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.curves import area, neither_is_rare, shown, with_scores
from covey.analytics.pools import Pool, zeros
from covey.ir.trees import Array
from covey.language import Value
from covey.runtime.contract import BY_CLIENT
from covey.runtime.scoring import Totalled
from covey.studies.network import Network
from covey.tables.splits import HELD_OUT, USED

_BINS = 512  # of log-odds up to 27 either way, the finest about 0


def scored(network: Network, pool: Pool, models: Any, by_client: bool) -> dict[str, Value]:
    """The metrics of `models`: by a prefix for their names, parameters at the clients.

    A site with fewer held-out rows than its least cell gives no scores, and one with
    fewer of either class no AUC.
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
    """The same scores, for a job's own test rows."""

    def finish(totals: Any) -> dict[str, Array]:
        return {name: x for name, x in _scores(network, **totals).items() if name != "loss"}

    names = ["accuracy", "auc"][: 1 + (network.classes == 2)] if network.classes else ["r2", "rmse"]
    return Totalled(names, lambda z, y: _totals(network, z, y["value"], y["role"] == USED), finish)


def _bins(network: Network) -> int:
    return _BINS if network.classes == 2 else 1


def _totals(network: Network, outputs: Array, y: Array, counts: Array) -> dict[str, Array]:
    """`sums` of 1, the loss, right answers, the label and its square; and scores as `ranked`."""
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
