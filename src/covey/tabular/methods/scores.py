"""Which scores a model's held-out rows may have, and those that each round gives."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.audit import Partition, counts_of
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.methods import estimates
from covey.tabular.methods.method import Metrics
from covey.tabular.network import Network, Params
from covey.tabular.pool import Pool
from covey.tabular.preparation import Examples, Preparation, classes_of
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, bits_for, collected, known, summed, together

BINS = 2**13  # for the AUC: log-odds from -27 to 27, and 0.001 wide near 0


def bins_of(log_odds: Any) -> NDArray[np.int64]:
    places = np.nan_to_num(np.arcsinh(log_odds) / 8 + 0.5) * BINS
    return np.asarray(np.clip(places, 0, BINS - 1), np.int64)


def log_odds_at(bins: NDArray[np.int64]) -> Numbers:
    """Where each bin begins."""
    return np.sinh((bins / BINS - 0.5) * 8)


@dataclass(frozen=True)
class Scorable:
    """All sites have `count` rows that may be scored, and if it `has_classes` also class by class.

    With `by_site` each site's own scores leave it, unless this one `is_hidden`.
    """

    count: int = 0
    has_classes: bool = False
    by_site: bool = False
    is_hidden: bool = False


def table_of_classes(
    rows: Selected, label: str, positive: list[str], classes: list[str]
) -> Partition:
    cells = classes_of(rows, label, positive, classes) % (len(classes) + 2)
    about = f"the classes of `{label}`", rows.selection.sources([label])
    return Partition("table", *about, rows.labelled(cells, len(classes) + 2), len(classes) + 2)


def scorable(
    pool: Pool,
    rows: Selected,
    label: str,
    positive: list[str],
    classes: list[str],
    by_site: bool,
    name: str,
    advice: str,
    is_hidden: bool = False,
) -> Steps[Scorable]:
    """Check the rows that are to be scored, which have this `name`, and note what is suppressed."""
    every, sources = pool.set_of(rows, name), rows.selection.sources([label])
    labels = Partition("values", f"the scores for `{label}`", sources, rows.labels)
    tables = [table_of_classes(rows, label, positive, classes)] if classes else []
    own = np.append(counts_of(tables)[0][:-2] if tables else [], len(rows)).astype(np.int64)
    is_hidden = bool(is_hidden or is_small(own, pool.least).any())
    # If the sites that keep their own scores in have few rows of a class in all, the rest shows it.
    _, are_few = yield from together(
        pool.check([every, *tables, labels]),
        pool.judged(own * is_hidden * by_site, functools.partial(is_small, least=pool.least)),
    )
    if are_few.any() and labels.is_shown:
        can_cover = len(rows) * bool(not is_hidden and own[are_few].all())
        cover = yield from collected(can_cover, _smallest)
        by_site, is_hidden = bool(cover), is_hidden or cover == pool.party.name
        whose = "some sites'" if cover else "the sites'"
        pool.notes.append(f"{whose} own scores are suppressed, since they would tell of {pool.few}")
    has_classes = bool(classes) and not tables[0].rare.any()
    # Of two classes, the accuracy would give a small one's count.
    is_shown = labels.is_shown and (has_classes or len(classes) != 2)
    if not labels.is_shown:
        pool.notes.append(f"the scores are suppressed, since {pool.few} are held out{advice}")
    elif classes and not has_classes:
        what = "AUC is" if is_shown else "scores are"
        pool.notes.append(
            f"the {what} suppressed, since {pool.few} of a class are held out{advice}"
        )
    elif has_classes and pool.has_rules and not pool.is_pooled:
        pool.notes.append("the AUC of all sites is suppressed. Ask three sites or more, masked.")
        has_classes = False
    if labels.is_shown and not every.counts[0]:
        pool.notes.append(f"there are no scores, since no row is held out{advice}")
    count = int(every.counts[0]) * is_shown
    return Scorable(count, has_classes, by_site, is_hidden)


def _smallest(sizes: dict[str, int]) -> str:
    return min(filter(sizes.get, sizes), key=sizes.__getitem__, default="")


def require_threshold(threshold: float, preparation: Preparation) -> None:
    if threshold != 0.5 and len(preparation.classes) != 2:
        raise CoveyError(
            "`threshold` is for a label with two classes. Choose them with `positive`."
        )


@dataclass(frozen=True)
class Scorer:
    """Scores a network on `examples` in each round, as far as that is `allowed`."""

    pool: Pool
    network: Network
    examples: Examples
    allowed: Scorable

    @property
    def count(self) -> int:
        return self.allowed.count

    def scores(self, shared: Params, alone: Params | None) -> Steps[Metrics]:
        """The scores of the shared model, and of each site's own on its own rows."""
        if not self.count:
            return {}
        models = {"": shared} | ({} if alone is None else {"alone_": alone})
        outputs = {prefix: self._outputs(params) for prefix, params in models.items()}
        sums = np.array([self._sums(*each) for each in outputs.values()])

        def pooled(totals: Any) -> Metrics:
            each = zip(models, map(self._named, totals), strict=True)
            return {
                f"test_{prefix}{name}": x for prefix, found in each for name, x in found.items()
            }

        has_auc, by_site = (
            self.allowed.has_classes and self.network.classes == 2,
            self.allowed.by_site,
        )
        metrics, area, own = yield from together(
            summed(sums, then=pooled),
            self._pooled_auc(*outputs[""]) if has_auc else known(None),
            collected(self._own(outputs, sums), dict) if by_site else known(None),
        )
        metrics = metrics | ({"test_auc": area} if self.network.classes == 2 else {})
        return dict(metrics | ({"by_client": own} if by_site else {}))

    def _outputs(self, params: Params) -> tuple[Numbers, NDArray[Any]]:
        blocks = [(self.network.apply(params, x), y) for x, y in self.examples]
        blocks = blocks or [(np.zeros((0, self.network.outputs)), np.zeros(0, np.int32))]
        outputs, labels = map(np.concatenate, zip(*blocks, strict=True))
        return outputs, labels

    def _sums(self, outputs: Numbers, y: NDArray[Any]) -> list[float]:
        """The rows and their loss, and then the right answers, or else the labels' two sums."""
        sums = [len(y), self.network.losses(outputs, y).sum()]
        if self.network.classes:
            return [*sums, float(np.count_nonzero(self.network.predicted(outputs) == y))]
        return [*sums, y.sum(), y @ y]

    @np.errstate(all="ignore")
    def _named(self, sums: Numbers) -> dict[str, float]:
        loss, *rest = sums[1:] / sums[0]
        if self.network.classes:
            return {"loss": float(loss), "accuracy": float(rest[0])}
        preparation, variance = self.network.preparation, rest[1] - rest[0] ** 2
        r2 = 1 - 2 * loss / variance if variance > 1e-12 * rest[1] else np.nan
        error = preparation.scales[preparation.label].spread * np.sqrt(2 * loss)
        return {"loss": float(loss), "r2": float(r2), "rmse": float(error)}

    def _pooled_auc(self, outputs: Numbers, y: NDArray[Any]) -> Steps[float]:
        counts = np.bincount(bins_of(outputs[:, 0]) + BINS * y, minlength=2 * BINS).reshape(2, -1)
        return summed(counts, bits=bits_for(self.count), then=_area)

    def _own(self, outputs: dict[str, Any], sums: Numbers) -> dict[str, float]:
        """This site's scores, with NaN for those that rest on too few of its rows."""
        found = dict[str, float]()
        for (prefix, (z, y)), own in zip(outputs.items(), sums, strict=True):
            scores = self._named(own)
            if self.network.classes == 2:
                different, cells = np.unique(z[:, 0], return_inverse=True)
                counts = np.array(
                    [np.bincount(cells[y == c], None, len(different)) for c in (0, 1)]
                )
                scores["auc"] = _area(counts)
            found |= {prefix + name: x for name, x in scores.items()}
        found["rows"] = len(self.examples)
        return dict.fromkeys(found, np.nan) if self.allowed.is_hidden else found


def _area(counts: Any) -> float:
    return np.nan if (value := estimates.auc(counts).value) is None else value
