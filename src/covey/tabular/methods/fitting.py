"""The rounds of a model's training, beside those of its folds' models, and its final scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from covey.tabular import spec
from covey.tabular.methods.folds import Folds
from covey.tabular.methods.method import Answer, Metrics, State
from covey.tabular.methods.noisy_scores import noisy_scores
from covey.tabular.methods.scores import Scorable
from covey.tabular.methods.trainer import Trainer
from covey.tabular.methods.validation import Validation
from covey.tabular.models import Model
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.preparation import Preparation
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, together

SCORE_NOISE = 1.5  # times the multiplier of a step of DP-SGD
_IN_HISTORY = "loss", "accuracy", "auc", "r2", "rmse"


@dataclass
class Fitting(Answer):
    """The first of `trainers` fits the model itself, and each other one leaves out a fold.

    They share each round's exchanges. With folds, a state has all of theirs under `fits`, and the
    model's latest `metrics`. `scored` are the rows that are held out, or that are in some fold.
    """

    pool: Pool
    settings: spec.Train
    trainers: Sequence[Trainer]
    preparations: Sequence[Preparation]
    states: Sequence[State]
    scored: Selected
    scored_in_words: str
    allowed: Scorable
    has_noisy_scores: bool
    folds: Folds | None
    described: dict[str, str]

    def __post_init__(self) -> None:
        trainer, self.preparation = self.trainers[0], self.preparations[0]
        self.rounds, self.best = self.settings.rounds or trainer.rounds, trainer.best
        self.has_steps, self.can_join = bool(self.folds or trainer.has_steps), trainer.can_join

    @property
    def first(self) -> State:
        return {"fits": list(self.states), "metrics": {}} if self.folds else self.states[0]

    @property
    def facts(self) -> dict[str, str]:
        return self.described

    def weights(self, state: State) -> Any:
        return self.trainers[0].weights(_fits(state)[0])

    def for_sites(self, number: int | None, state: State) -> State:
        fits = [
            {"done": fit["done"]} if number and fit.get("done") else trainer.for_sites(number, fit)
            for trainer, fit in zip(self.trainers, _fits(state), strict=True)
        ]
        return state | {"fits": fits} if self.folds else fits[0]

    def resumed(self, stored: State) -> State:
        if not (self.folds and "fits" in stored):
            return self.trainers[0].resumed(stored)
        fits = [each.resumed(fit) for each, fit in zip(self.trainers, stored["fits"], strict=True)]
        return stored | {"fits": fits}

    def join(self, sites: Sequence[Any]) -> None:
        for own, *others in zip(self.trainers, *(site.trainers for site in sites), strict=True):
            own.join(others)

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        fits = list(_fits(state))
        live = [i for i, each in enumerate(fits) if not each.get("done")]
        for i in live:
            yield from self.trainers[i].ready(number, fits[i])
        results = yield from together(*(self.trainers[i].round(number, fits[i]) for i in live))
        if not self.folds:
            return results[0]  # type: ignore[no-any-return]
        for i, (new, _) in zip(live, results, strict=True):
            fits[i] = new
        metrics = {n: np.array(x) for n, x in results[0][1].items()} if not live[0] else {}
        state = {"fits": fits, "metrics": (metrics := state["metrics"] | metrics)}
        state["done"] = np.asarray(all(each.get("done") for each in fits))
        return state, {name: float(value) for name, value in metrics.items()}

    def conclude(self, state: State) -> Steps[tuple[State, Metrics]]:
        """Score the final model, or each fold's on its own rows. The folds' models end here."""
        fits, network = _fits(state), Network(self.preparation)
        final, metrics = self.trainers[0].concluded(fits[0])
        final = final | {"done": np.asarray(True)} if self.folds else final
        if not (self.allowed.count or self.has_noisy_scores):
            return final, metrics
        outputs, y = self._outputs(fits, network.outputs), self.preparation.labels(self.scored)
        threshold, of = self.settings.threshold, self.scored_in_words
        if self.has_noisy_scores:
            found = yield from noisy_scores(
                self.pool, network, outputs, y, threshold, SCORE_NOISE, of
            )
        else:
            about = self.pool, network, self.scored, outputs, y, self.allowed, threshold
            found = yield from Validation(*about).scores(of)
        metrics |= {f"test_{n}": x.value for n, x in found.estimates.items() if n in _IN_HISTORY}
        if found.by_site:
            values = ({n: x.value for n, x in each.items()} for each in found.by_site.values())
            shown = ({n: x.get(n) for n in (*_IN_HISTORY, "rows") if n in x} for x in values)
            metrics["by_client"] = dict(zip(found.by_site, shown, strict=True))
        return final, metrics | {"scores": msgspec.to_builtins(found)}

    def _outputs(self, fits: Sequence[State], size: int) -> Any:
        models = [
            Model(preparation, trainer.weights(fit))
            for preparation, trainer, fit in zip(
                self.preparations, self.trainers, fits, strict=True
            )
        ]
        if not self.folds:
            return models[0].outputs(self.scored)
        outputs, places = np.empty((len(self.scored), size)), self.folds.places[self.scored.kept]
        for fold in np.unique(places).tolist():
            outputs[places == fold] = models[1 + fold].outputs(self.folds.inside(fold))
        return outputs


def _fits(state: State) -> Sequence[State]:
    return state.get("fits", [state])  # type: ignore[no-any-return]
