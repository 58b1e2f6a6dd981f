"""The area under the ROC curve of one party's rows, as local code that every covey can run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import types
from covey.errors import CoveyError
from covey.ir.bodies import DeclaredBody, Saved
from covey.ir.trees import Array
from covey.types import Struct, Tensor, parse
from covey.types.analysis import tensors


class _Saved(Saved, tag="auc", frozen=True):
    batches: str


@dataclass(frozen=True, eq=False)
class AreaUnderCurve(DeclaredBody):
    """From a sequence of (outputs, labels) to a metric's pair of totals, which is (AUC, 0)."""

    saved_as = _Saved
    is_pure = True

    @classmethod
    def of(cls, batches: types.Type) -> "AreaUnderCurve":
        if not isinstance(batches, types.Sequence) or len(tensors(batches)) != 2:
            raise CoveyError(f"An AUC needs batches of outputs and labels, and not {batches}.")
        return cls("the AUC", Struct.of([batches]), Tensor("float64", (2,)))

    def __call__(self, *values: Any) -> Sequence[Array]:
        columns = [np.concatenate(parts).astype(float) for parts in zip(*values[0], strict=True)]
        return [np.array([auc(*columns) if columns else np.nan, 0])]

    def saved(self) -> Saved:
        return _Saved(str(self.parameters.parts[0]))

    @classmethod
    def load(cls, saved: _Saved, name: str, jax_version: str) -> "AreaUnderCurve":
        return cls.of(parse(saved.batches))

    @property
    def is_portable(self) -> bool:
        return True

    @property
    def may_hold_array(self) -> bool:
        return False

    def forbidden(self) -> set[str]:
        return set()


def auc(outputs: Array, labels: Array) -> float:
    """With several classes or labels, the mean over those that occur of each against the rest."""
    from scipy import special, stats

    outputs, labels = (x.reshape(len(x), -1) for x in (outputs, labels))
    if labels.shape != outputs.shape:  # a row has one class, or a negative number for none
        outputs, labels = outputs[labels[:, 0] >= 0], labels[labels[:, 0] >= 0]
        labels = labels == np.arange(outputs.shape[1])
        if not ((outputs >= 0).all() and np.allclose(outputs.sum(1), 1, atol=1e-2)):
            outputs = outputs - special.logsumexp(outputs, 1, keepdims=True)
    areas = []
    for scores, is_positive in zip(outputs.T, labels.T == 1, strict=True):
        if pairs := (count := int(is_positive.sum())) * (len(scores) - count):
            ranks = stats.rankdata(scores)[is_positive].sum()
            areas.append((ranks - count * (count + 1) / 2) / pairs)
    return float(np.mean(areas)) if areas else np.nan
