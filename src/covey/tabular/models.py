"""A table's trained model, of any kind, and its outputs for rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.network import Network
from covey.tabular.preparation import Examples, Preparation
from covey.tabular.selection import Selected
from covey.tabular.trees import ensemble

_BLOCK_CELLS = 2**18


@dataclass(frozen=True)
class Model:
    """`params` are a network's weights, or the arrays of boosted trees."""

    preparation: Preparation
    params: dict[str, Any]

    def __post_init__(self) -> None:
        network = Network(self.preparation)
        if self.has_trees:
            is_valid = ensemble.are_valid(self.params, self.preparation, network.outputs)
        else:
            is_valid = network.takes(self.params)
        if not is_valid:
            raise CoveyError("the model's arrays do not fit its columns")

    @property
    def has_trees(self) -> bool:
        return "starts" in self.params

    def outputs(self, rows: Selected) -> Numbers:
        """For each row, as `Network` has them: log-odds, or the scaled label."""
        preparation, network = self.preparation, Network(self.preparation)
        blocks = [np.zeros((0, network.outputs))]
        if not self.has_trees:
            examples = Examples(preparation, rows, is_labelled=False)
            return np.concatenate(blocks + [network.apply(self.params, x) for x, _ in examples])
        names = ensemble.features_of(preparation)
        for start in range(0, len(rows.cells), step := max(_BLOCK_CELLS // len(names), 2**10)):
            if len(block := rows[start : start + step]):
                x = np.stack([ensemble.input_of(preparation, block, name) for name in names], 1)
                blocks.append(ensemble.margins_of(self.params, x, len(preparation.numbers)).T)
        return np.concatenate(blocks)
