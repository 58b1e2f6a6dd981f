"""What a site with a privacy budget sends when code fails on its rows, as a failure tells."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from covey.compiler.plan import Stage
from covey.ir.intrinsics import NOISY_SHARE
from covey.ir.program import Var
from covey.ir.randomness import Seeds
from covey.privacy.streams import Entropy
from covey.runtime.stages import StageRunner, Values
from covey.types import Tensor


class Fallback:
    """A task without the code that sees `raw` values. Zeros take their place, and get their noise.

    `unchanged` has, for each part of the new state, that of the old.
    """

    def __init__(self, task: Stage, raw: Collection[Var], unchanged: Mapping[Var, Var]) -> None:
        run = [e for e in task.equations if e.intrinsic is NOISY_SHARE or _none_in(raw, e.results)]
        self._left = [var for e in task.equations if e not in run for var in e.results]
        inputs, self._unchanged = (*task.inputs, *self._left), unchanged
        self._stage = StageRunner(replace(task, inputs=inputs, equations=tuple(run)))

    def _kept(self, values: Values) -> Values:
        pairs = self._unchanged.items()
        return {new: values[old] for new, old in pairs if new in self._left and old in values}

    def __call__(self, values: Values, seed: Seeds, entropy: Entropy) -> Values:
        """With the failed try's `entropy`, so that failing cannot choose between two draws."""
        stand_ins = {var: _blank(var) for var in self._left}
        stand_ins |= self._kept(values)
        return self._stage(values | stand_ins, seed, entropy)


def _none_in(raw: Collection[Var], vars: Collection[Var]) -> bool:
    return not any(var in raw for var in vars)


def _blank(var: Var) -> Any:
    if not isinstance(type := var.type.member, Tensor):
        return []
    return np.broadcast_to(
        np.zeros((), type.numpy), [1 if n is None else n for n in type.shape or ()]
    )
