"""The groups that a table or a set of curves compares."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.formulas.terms import Variable
from covey.tabular.methods.cases import MERGE, Cases
from covey.tabular.methods.term_counts import Discrete
from covey.tabular.releases import BY_SITE
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, summed

MAX_GROUPS = 64


@dataclass(frozen=True)
class Groups:
    """The combinations of some factors' levels that have rows. `places` has each row's.

    Each group has its `rows` and their partition in `sets`, which is yet to be checked.
    """

    names: list[str]
    places: NDArray[Any]
    rows: list[Selected]
    sets: list[Partition]

    @property
    def cells(self) -> Discrete:
        return Discrete("the groups", set(self.sets[0].columns), self.places, len(self.names))


def groups_of(cases: Cases, variables: Sequence[Variable]) -> Steps[Groups]:
    factors = [cases.with_levels(each, may_lack=True) for each in variables]
    sizes = [len(each.shown_levels) for each in factors]
    if math.prod(sizes) > MAX_GROUPS or 0 in sizes:
        what = " and ".join(f"`{each.label}`" for each in factors)
        raise CoveyError(f"{what} must give 1 to {MAX_GROUPS} groups. Merge levels, or use `cut`.")
    places = np.zeros(len(cases.rows), np.int64)
    for factor, size in zip(factors, sizes, strict=True):
        places = places * size + cases.values(factor)
    own = np.bincount(places, minlength=math.prod(sizes)) > 0
    has_rows = (yield from summed(own, bits=16))[0] > 0 if len(factors) > 1 else own | True
    named = [[f"{x.label}={n}" if len(factors) > 1 else n for n in x.shown_levels] for x in factors]
    names = [
        ", ".join(each) or "all" for each in itertools.compress(itertools.product(*named), has_rows)
    ]
    places = (has_rows.cumsum() - 1)[places]
    labels, selection = cases.rows.labelled(places, len(names)), cases.rows.selection
    rows = [cases.rows.within(labels == place + 1) for place in range(len(names))]
    sources = selection.sources([x.column for x in factors if x.column]) | {*cases.set.columns}
    sources |= {BY_SITE for each in factors if not each.column}
    sets = [
        Partition("rows", f"the group {name}", sources, x.labels)
        for name, x in zip(names, rows, strict=True)
    ]
    return Groups(names, places, rows, sets)


def require_groups(cases: Cases, groups: Groups) -> list[int]:
    """The groups' sizes, once their sets have been checked."""
    for each in groups.sets:
        if not each.is_shown:
            raise CoveyError(
                f"{each.name} is refused, since it would tell of {cases.pool.few}. {MERGE}"
            )
    return [int(each.counts[0]) for each in groups.sets]
