"""Gradient boosting on shared bins, which gives the trees of the pooled rows.

It follows XGBoost (Chen and Guestrin, 2016). A round grows one tree for each of the model's
outputs, and ends with an exchange of the losses.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import mixed
from covey.tabular import spec
from covey.tabular.cells import MISSING, Coded, hash_of
from covey.tabular.methods.binning import shared_edges, sorted_keys
from covey.tabular.methods.method import Metrics, State
from covey.tabular.methods.trainer import Trainer
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.preparation import Preparation
from covey.tabular.schema import Column
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, summed, together
from covey.tabular.trees import ensemble
from covey.tabular.trees.ensemble import MAX_BINS, Inputs, Trees

if TYPE_CHECKING:
    from covey.tabular.methods.growing import Binned

MAX_ROWS = 2**25  # beyond which a sum's 64 bits leave too few for a row's Hessian
MAX_HISTOGRAMS = 2**31  # bytes, of the deepest level of all the trees that grow at once
RATE, PATIENCE, VALIDATION = 0.1, 20, 0.1
_BLOCK = 2**13  # rows


class Boosting(Trainer):
    """Boosts on `rows`. `draws` has a hash for each row of their table, as a `Split` gives it.

    Beside all trees so far, a state has the `best` round, its validation `loss`, and each feature's
    total gain now and then. Sites never get the gains, from which Hessians would follow.
    """

    name = "gradient boosting"
    rounds, has_steps, can_join = 1000, True, True

    def __init__(
        self,
        pool: Pool,
        preparation: Preparation,
        rows: Selected,
        draws: NDArray[np.uint64],
        model: spec.ModelEntry,
        train: spec.Train,
    ) -> None:
        self._pool, self._preparation, self._model, self._train = pool, preparation, model, train
        self._names, self._numbers = ensemble.features_of(preparation), len(preparation.numbers)
        self._classes, self._outputs = len(preparation.classes), Network(preparation).outputs
        self._parts, self._draws, self._labels = [rows], draws[rows.kept], preparation.labels(rows)
        self._patience = patience_of(train)
        self.best = "min:validation_loss" if self._patience else "max:round"
        self._rounds_done: int | None = None  # which the rows' margins have had

    def begin(self) -> Steps[State]:
        """Count the rows, and find the value from which the outputs start."""
        share = (self._train.validation or VALIDATION) * bool(self._patience)
        self._is_validation = mixed(self._draws + _salt("validation", share)) < np.uint64(
            share * 2**64
        )
        cells = self._labels * bool(self._classes) + self._is_validation * max(self._classes, 1)
        own = np.bincount(cells.astype(int), minlength=2 * max(self._classes, 1)).reshape(2, -1)
        counts, total = yield from summed(own, np.array((self._labels * 2**24).astype(int).sum()))
        self._require(*counts.sum(1).tolist())
        weights = counts * ([1, self._model.scale_pos_weight] if self._classes == 2 else 1.0)
        self._count, self._weights = int(counts.sum()), weights.sum(1)
        self._training = int(counts[0].sum())
        base = np.log(np.where(weights.any(0), weights.sum(0), 0.5))
        base = base - base.mean() if self._classes > 2 else np.diff(base)
        base = base if self._classes else np.array([total / 2**24 / self._count])
        first = {"best": np.array(0), "loss": np.array(np.inf)}
        gains = {name: np.zeros(len(self._names)) for name in ("gains", "best_gains")}
        return {"params": ensemble.no_trees(base.astype(np.float32).astype(float))} | first | gains

    def _require(self, training: int, validation: int) -> None:
        least, few = max(self._pool.least, 1), self._pool.few if self._pool.has_rules else "none"
        if training + validation > MAX_ROWS:
            raise CoveyError(f"trees take at most {MAX_ROWS:,} rows. Choose some with `where`.")
        if training < least or (self._patience and validation < least):
            what = "training" if training < least else "stopping early"
            raise CoveyError(
                f"the trees are refused, since {few} would be left for {what}. Choose more rows, "
                "change `validation`, or set `rounds` with early_stopping_rounds = 0."
            )
        model = self._model
        if self._classes != 2 and (
            model.scale_pos_weight != 1 or model.objective == "binary:logistic"
        ):
            raise CoveyError(
                "`scale_pos_weight` and binary:logistic are for a label with two classes. Choose "
                "them with `positive`."
            )

    def join(self, sites: Sequence["Boosting"]) -> None:
        """Take over the rows of simulated sites. All sums are of integers, so no bit changes."""
        self._parts = [part for site in sites for part in site._parts]
        self._draws = np.concatenate([site._draws for site in sites])
        self._labels = np.concatenate([site._labels for site in sites])
        self._is_validation = np.concatenate([site._is_validation for site in sites])

    def ready(self, number: int, state: State) -> Steps[None]:
        """In its first round: find the bins, and catch up with any trees from before a break."""
        if self._rounds_done is None:
            self._rows = rows = yield from self._binned()
            trees, self._labels = state["params"], self._labels.astype(float)
            if not ensemble.are_valid(trees, self._preparation, self._outputs):
                raise CoveyError("the trees so far do not fit the columns")
            self._margins = np.repeat(trees["base"][:, None], len(rows.bins), 1)
            for start in range(0, len(rows.bins) * (number > 1), _BLOCK):
                bins = rows.bins[start : start + _BLOCK].T
                x = np.stack([low[own] for low, own in zip(rows.lows, bins, strict=True)], 1)
                found = ensemble.margins_of(trees, x, self._numbers)
                self._margins[:, start : start + _BLOCK] = found
            self._words = np.zeros((self._outputs, len(rows.bins), 2), np.int64)
            self._find_gradients(number)

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        from covey.tabular.methods.growing import Tree

        size = max(round(len(self._names) * self._model.colsample_bytree), 1)
        rng = np.random.default_rng([self._train.seed or 0, number])
        features = (np.sort(rng.permutation(len(self._names))[:size]) for _ in self._words)
        trees = [Tree(self._rows, x, next(features).astype(np.uint32)) for x in self._words]
        grown = yield from together(*map(Tree.grow, trees, self._margins))
        (totals,) = yield from summed(self._find_gradients(number + 1), bits=64)
        training, validation = (totals / self._rows.scales[2] / self._weights.clip(1e-300)).tolist()
        gains = state["gains"] + sum(tree.gains for tree in trees)
        state = state | {"params": ensemble.extended(state["params"], grown), "gains": gains}
        if not self._patience or validation < state["loss"]:
            state |= {"best": np.array(number), "loss": np.array(validation), "best_gains": gains}
        if not self._patience:
            return state, {"train_loss": training}
        state["done"] = np.asarray(number - state["best"] >= self._patience)
        return state, {"train_loss": training, "validation_loss": validation}

    def for_sites(self, number: int | None, state: State) -> State:
        rounds = number * (self._rounds_done != number - 1) if number else int(state["best"])
        blank = dict.fromkeys(["gains", "best_gains"], 0 * state["gains"])
        trees = ensemble.first_rounds(state["params"], rounds, self._numbers)
        return state | blank | {"params": trees}

    def resumed(self, stored: State) -> State:
        return stored

    def weights(self, state: State) -> Trees:
        return ensemble.first_rounds(state["params"], int(state["best"]), self._numbers)

    def concluded(self, state: State) -> tuple[State, Metrics]:
        shares = state["best_gains"] / (state["best_gains"].sum() or 1)
        pairs = sorted(zip(self._names, shares.tolist(), strict=True), key=lambda pair: -pair[1])
        importance = {name: round(share, 3) for name, share in pairs}
        rough = {
            n: np.array([float(f"{x:.2g}") for x in state[n]]) for n in ("gains", "best_gains")
        }
        return state | rough, {"importance": importance}

    def _input(self, name: str) -> Inputs:
        return np.concatenate([ensemble.input_of(self._preparation, x, name) for x in self._parts])

    def _binned(self) -> Steps["Binned"]:
        from covey.tabular.methods.growing import Binned
        from covey.tabular.trees import kernels

        preparation, model, least = self._preparation, self._model, max(self._pool.least, 1)
        keys = [sorted_keys(self._input(x)[~self._is_validation]) for x in preparation.numbers]
        edges = yield from shared_edges(keys, self._count, min(model.max_bin, MAX_BINS), least)
        del keys
        edges += [np.arange(1, len(x), dtype=np.float32) for x in preparation.categories.values()]
        bins = np.empty((len(edges), len(self._labels)), np.uint8)
        for name, own, found in zip(self._names, edges, bins, strict=True):
            padded = np.pad(own, (0, MAX_BINS - len(own)), constant_values=np.inf)
            find = functools.partial(
                kernels.find_bins, self._input(name), padded, len(own) + 1, found
            )
            kernels.in_threads(find, len(found), 8)
        firsts = [-ensemble.BEYOND] * self._numbers + [0] * len(preparation.categories)
        lows = [np.r_[a, b, np.nan].astype(np.float32) for a, b in zip(firsts, edges, strict=True)]
        shift, weight = self._count.bit_length(), int(self._weights.sum() + 1).bit_length()
        scales = 2.0 ** (np.array([58, 62 - shift, 48]) - weight)
        label = preparation.scales.get(preparation.label)
        return Binned(
            np.ascontiguousarray(bins.T),
            lows,
            numbers=self._numbers,
            count=self._training,
            scales=scales,
            shift=shift,
            model=model,
            rate=self._train.learning_rate or RATE,
            gamma=model.gamma / (label.spread**2 if label else 1),
            least=least,
        )

    def _find_gradients(self, number: int) -> NDArray[np.int64]:
        """Prepare the rows for a round's trees. Returns their losses with the trees before it."""
        from covey.tabular.trees import kernels

        factor = _salt(f"round {number}", self._model.subsample) | np.uint64(1)
        sampling = np.array([factor, int(self._model.subsample * 2**64) - 1], np.uint64)
        own = self._margins, self._labels, self._is_validation, self._draws, sampling
        about = self._classes, float(self._model.scale_pos_weight), self._rows.scales

        def find(*ends: int) -> Any:
            return kernels.find_gradients(*own, *about, self._rows.shift, self._words, *ends)

        self._rounds_done = number - 1
        return np.sum(kernels.in_threads(find, len(self._labels), 16 * self._outputs), 0)  # type: ignore[no-any-return]


def with_flag_as_classes(pool: Pool, label: str) -> Steps[Selected]:
    """The rows with their label as a category, if it is a stored number that is always 0 or 1.

    A study lists such a column as a number, and its analyst has no rows to look at.
    """
    rows, selection = pool.rows, pool.rows.selection
    others = selection.sources(name for name in selection.columns if name != label)
    if selection.kinds[label].kind != "number" or label in {*selection.derived, *others}:
        return rows
    has_others = not np.isin(rows.filled(label), (0, 1)).all()
    if (yield from summed(np.array(has_others), then=bool)):
        return rows
    numbers, values = dict(rows.cells.numbers), rows.everywhere(label)
    del numbers[label]
    codes = np.select([values == 0, values == 1, np.isnan(values)], [0, 1, MISSING], 2)
    categories = rows.cells.categories | {label: Coded(["0", "1", "other"], codes.astype(np.int32))}
    column = Column("category", missing=selection.kinds[label].missing)
    schema = replace(selection.schema, columns=selection.schema.columns | {label: column})
    cells = dataclasses.replace(rows.cells, numbers=numbers, categories=categories)
    return Selected(cells, replace(selection, schema=schema), rows.kept)


def _salt(use: str, share: float) -> np.uint64:
    """Shares that are nearly equal choose unrelated rows, and not rows that differ by a few."""
    return hash_of(f"{use} {float(share)}")


def patience_of(train: spec.Train) -> int:
    return PATIENCE if train.early_stopping_rounds is None else train.early_stopping_rounds


def require_room(preparation: Preparation, model: spec.ModelEntry, rows: int, models: int) -> None:
    """Refuse trees whose histograms could fill the coordinator's memory."""
    bins = len(preparation.numbers) * model.max_bin + sum(map(len, preparation.categories.values()))
    nodes = min(2 ** (model.max_depth - 1), rows) * models * Network(preparation).outputs
    if (size := 16 * nodes * bins * model.colsample_bytree) > MAX_HISTOGRAMS:
        raise CoveyError(
            f"a level's histograms could take {size / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_HISTOGRAMS // 2**30}. Lower `max_depth`, `max_bin` or `folds`."
        )
