"""A run's results."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey.errors import mistake
from covey.runtime.checkpoint import Record
from covey.runtime.folder import RunFolder


@dataclass(frozen=True, repr=False)
class Run:
    """A dict for each round, the model's weights in its own form, and the server's whole state."""

    history: list[Record]
    weights: Any
    state: Any

    @property
    def best_round(self) -> int | None:
        """The round with the lowest test loss, or with no test data the lowest training loss."""
        best = Best()
        for record in self.history:
            best.see(record)
        return best.round or None

    def __repr__(self) -> str:
        return f"Run of {len(self.history)} rounds, ending with {self.history[-1]}"


class Best:
    """The best of the rounds seen so far, or round 0."""

    def __init__(self) -> None:
        self.round, self._loss = 0, np.inf

    def see(self, record: Record) -> None:
        loss = record.get("test_loss", record["train_loss"])
        if isinstance(loss, int | float) and loss < self._loss:
            self.round, self._loss = record["round"], loss


def open_run(folder: str | os.PathLike[str]) -> Run:
    """The run in a folder, as far as it has got. This needs neither its job nor its version of JAX.

    Weights and state come in dicts, lists and tuples. Any other container has become one of those.
    """
    found = RunFolder(folder).read()
    if found is None:
        raise mistake(f"{folder} holds no finished round of a run")
    checkpoint, history = found
    return Run(history, *jax.tree.map(np.array, (checkpoint.weights, checkpoint.state)))
