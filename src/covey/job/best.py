"""Which round is a run's best, for early stopping and for the model that is kept."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from covey.errors import first_of, mistake

_LOWER = {"loss", "error", "mae", "mse", "rmse", "perplexity", "nll", "brier", "wer", "cer"}
_HIGHER = {"accuracy", "acc", "auc", "r2", "f1", "precision", "recall", "dice", "iou", "bleu"}


def criterion_of(best: Any, reported: Collection[str]) -> str:
    """A job's `best` with its direction, as "min:validation_loss"."""
    if best is None:
        return "min:validation_loss" if "validation_loss" in reported else "min:train_loss"
    direction, name = re.fullmatch("(min:|max:|)(.*)", str(best), re.DOTALL).groups()  # type: ignore[union-attr]
    if name.startswith("test_"):
        raise mistake(
            "choosing a model by its test scores would make those scores too good",
            f'Give the job validation= rows, and best="validation_{name.removeprefix("test_")}".',
        )
    if name not in reported:
        known = first_of([n for n in reported if not n.startswith("test_")], 20) or "no score"
        advice = "Give the job validation= rows." * ("validation_loss" not in reported)
        raise mistake(f"`best` is {name!r}, but the job reports {known}", advice)
    if not (direction := direction or direction_of(name)):
        advice = f'Write best="max:{name}" or best="min:{name}".'
        raise mistake(f"cannot tell whether a higher `{name}` is better", advice)
    return direction + name


def direction_of(score: str) -> str:
    """Gives "min:" if lower is better, "max:" if higher is, or "" if the name does not tell."""
    words = set(re.split("[^a-z0-9]+", score.lower()))
    is_lower, is_higher = bool(words & _LOWER), bool(words & _HIGHER)
    return "" if is_lower == is_higher else "min:" if is_lower else "max:"


class Best:
    """Tracks the best round so far. `round` is 0 until there is one.

    With no `criterion`, as for a table or a run from before covey 0.5, the best round has the
    lowest test loss, or without one the lowest training loss.
    """

    def __init__(self, history: list[dict[str, Any]], criterion: str | None) -> None:
        self.round, self.criterion = 0, criterion
        self._least, self._latest = math.inf, 0
        for record in history:
            self.see(record)

    def see(self, record: Mapping[str, Any]) -> None:
        usual = "min:test_loss" if "test_loss" in record else "min:train_loss"
        direction, _, name = (self.criterion or usual).partition(":")
        self._latest = record["round"] if name in record else self._latest
        value = record.get(name)
        if value is None and self.criterion:  # a score of each client's rows has only a mean
            value = record.get(f"{name}_mean")
        if isinstance(value, int | float):
            value = value if direction == "min" else -value
            if value < self._least:
                self.round, self._least = record["round"], value

    def is_stale(self, patience: int | None) -> bool:
        """Whether the latest round that was scored came `patience` or more after the best."""
        return bool(patience and self._latest - self.round >= patience)
