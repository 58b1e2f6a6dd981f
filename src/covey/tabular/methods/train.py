"""Training a model on a table: the split, the checks of its rows, and the choice of algorithm.

A small linear or logistic model is fitted by Newton's method, and trees by boosting. Other models
use federated averaging, with DP-SGD if the question has noise.
"""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from covey.errors import CoveyError
from covey.privacy.accounting import Charge
from covey.tabular import spec
from covey.tabular.audit import Partition
from covey.tabular.cells import OTHER, Split
from covey.tabular.disclosure import is_small
from covey.tabular.methods import boosting, folds
from covey.tabular.methods.averaging import PRIVATE_RATE, PRIVATE_STEPS, Averaging, PrivateAveraging
from covey.tabular.methods.columns import Counted, counted, sort_categories, with_moments
from covey.tabular.methods.fitting import SCORE_NOISE, Fitting
from covey.tabular.methods.method import Answer, Method
from covey.tabular.methods.newton import Newton
from covey.tabular.methods.preparing import Chooser, from_limits
from covey.tabular.methods.scores import (
    Scorable,
    Scorer,
    require_threshold,
    scorable,
    table_of_classes,
)
from covey.tabular.methods.trainer import Trainer
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.preparation import Examples, Preparation
from covey.tabular.schema import Text, TextList, cased_among, text_key
from covey.tabular.selection import Selected, Selection, has_value
from covey.tabular.summary import Categories, Summary
from covey.tabular.sums import Steps, known, summed, together

ROWS_A_PARAMETER = 3
_MOST_FOR_NEWTON = 512  # parameters
_NEWTON_WORK = 3e10  # rows times squared parameters


class Train(Method, frozen=True, tag="train"):
    """A model of `label` on the question's other columns. `split` replaces the settings' own.

    With noise, `scores` says whether the held-out rows get exact ones in each round, which only
    rows at hand may, or noisy ones at the end.
    """

    about = (
        "the weights of models that predict one column from others, and their scores. For boosted "
        "trees, the coordinator also sees pooled histograms, in which a cell may have a single row"
    )
    label: Text
    positive: TextList
    model: spec.ModelEntry
    settings: spec.Train
    split: Split
    scores: Literal["exact", "noisy", "both"] = "exact"

    @property
    def metrics(self) -> list[str]:
        stops_early = self.model.kind == "trees" and boosting.patience_of(self.settings) > 0
        return [
            "train_loss",
            *["validation_loss"] * stops_early,
            *["test_loss"] * self._is_scored,
            *["by_client"] * self.by_site,
        ]

    @property
    def by_site(self) -> bool:
        return self.settings.folds == "sites" or bool(self.settings.by_client and self._is_scored)

    @property
    def has_scores(self) -> bool:
        return self._is_scored and self.scores != "noisy"

    @property
    def has_noisy_scores(self) -> bool:
        return self._is_scored and self.scores != "exact"

    @property
    def _is_scored(self) -> bool:
        return bool(self.split.share or self.settings.folds)

    @property
    def cohort(self) -> int | None:
        return self.settings.cohort

    def most_rounds(self, has_noise: bool) -> int:
        usual = boosting.Boosting if self.model.kind == "trees" else Averaging
        return self.settings.rounds or (PrivateAveraging if has_noise else usual).rounds

    def charges(self, multiplier: float) -> list[Charge]:
        return [Charge(multiplier, PRIVATE_RATE, PRIVATE_STEPS)]

    def last_charges(self, multiplier: float) -> list[Charge]:
        return [Charge(SCORE_NOISE * multiplier)] * self.has_noisy_scores

    @property
    def scored_in_words(self) -> str:
        if self.settings.folds == "sites":
            return "rows, by leaving out each site in turn"
        count = self.settings.folds
        return f"rows, by cross-validation in {count} folds" if count else "held-out rows"

    def _facts(self, algorithm: str) -> Iterator[tuple[str, str]]:
        model, settings = self.model, self.settings
        yield from {"model": model.kind, "label": self.label, "algorithm": algorithm}.items()
        yield "held out", f"{self.split.share:.0%}"
        yield "compressed", "yes" if settings.compress else "no"
        given = {"folds": settings.folds, "group": self.split.group}
        if model.kind == "trees":
            given |= {name: getattr(model, name) for name in model.of_trees}
            given["learning_rate"] = str(settings.learning_rate or boosting.RATE)
            given["early_stopping_rounds"] = str(boosting.patience_of(settings))
        given["threshold"] = str(settings.threshold) * (settings.threshold != 0.5)
        yield from ((name, str(value).removesuffix(".0")) for name, value in given.items() if value)

    def in_words(self, selection: Selection) -> Iterator[str]:
        if self.model.kind == "trees":
            yield f"boosted trees that predict {self.label} from the other columns"
            yield (
                "for the coordinator alone, histograms of each column in each node of each tree, "
                "in which a cell may have a single row"
            )
        else:
            kind = {"mlp": "neural network"}.get(self.model.kind, f"{self.model.kind} model")
            yield f"the weights of a {kind} that predicts {self.label} from the other columns"
        yield "each column's mean and spread, or its categories, unless the question states them"
        whose = (
            ", also those of this site alone with its rows of any classes, unmasked" * self.by_site
        )
        if self.settings.folds:
            yield f"the model's scores on all {self.scored_in_words}{whose}"
        elif self.split.share:
            whose += ", with noise" * (self.scores == "noisy")
            yield (
                f"the model's scores on {self.split.share:.0%} of the rows, which are "
                f"held out{whose}"
            )
        if self.settings.folds == "sites":
            yield (
                "sums with this site and without it. Masks do not keep the coordinator from "
                "working out this site's own, nor the other sites its columns' means"
            )

    def prepare(self, pool: Pool) -> Steps[Answer]:
        self._require_possible(pool)
        if self.model.kind == "trees" and not self.model.objective:
            pool.rows = yield from boosting.with_flag_as_classes(pool, self.label)
        training, held, draws = yield from self._parts(pool)
        if pool.rules.noise:
            preparation = from_limits(pool.rows.selection, self.label, self.positive)
            found, parts, allowed = None, None, Scorable()
            if self.has_scores:
                allowed = yield from self._check_scores(pool, held, preparation.classes, None)
                yield from pool.settle()
        else:
            preparation, found, held, allowed, parts = yield from self._surveyed(
                pool, training, held, draws
            )
        require_threshold(self.settings.threshold, preparation)
        count, sizes = found.rows if found else 0, parts.sizes if parts else []
        rows = [training, *(parts.outside(i) for i in range(len(sizes)))] if parts else [training]
        preparations = [preparation] * len(rows)
        trainers: list[Trainer]
        if self.model.kind == "trees":
            boosting.require_room(preparation, self.model, count, len(rows))
            about = draws, self.model, self.settings
            trainers = [boosting.Boosting(pool, preparation, each, *about) for each in rows]
        else:
            if parts:
                preparations[1:] = yield from folds.rescaled(preparation, parts)
            counts = [count, *(count - size for size in sizes)]
            fits = zip(preparations, rows, counts, strict=True)
            scored = held, Scorable() if parts else allowed
            trainers = yield from self._networks(pool, list(fits), *scored)
        states = yield from together(*(trainer.begin() for trainer in trainers))
        answer = Fitting(
            pool,
            self.settings,
            trainers,
            preparations,
            states,
            scored=training if parts else held,
            scored_in_words=self.scored_in_words,
            allowed=allowed,
            has_noisy_scores=self.has_noisy_scores,
            folds=parts,
            described=dict(self._facts(trainers[0].name)),
        )
        answer.summary = found
        return answer

    def _require_possible(self, pool: Pool) -> None:
        settings, has_noise = self.settings, bool(pool.rules.noise)
        try:
            spec.check_training(self.model, settings, has_noise)
        except ValueError as error:
            raise CoveyError(str(error)) from None
        is_stable = self.split.by == "rows"  # so that one row changes the sums by only one row
        if (self.has_noisy_scores and not (has_noise and is_stable)) or (
            settings.folds and self.split.share
        ):
            raise CoveyError("the question's scores do not fit its noise or its split")
        if pool.has_rules and settings.cohort and not has_noise:
            raise CoveyError(
                "with `cohort`, a round's sum would be of other sites than those whose rows were "
                "counted. Leave it out."
            )
        if (settings.cohort or 0) > len(pool.sites):
            raise CoveyError(f"`cohort` is over the {len(pool.sites)} sites. Lower it.")
        if self.model.kind == "trees" and pool.has_rules and not pool.is_pooled:
            raise CoveyError(
                "the trees are refused, since a site's own histograms would tell of single rows. "
                "Ask three sites or more, with masked sums."
            )

    def _networks(
        self,
        pool: Pool,
        fits: list[tuple[Preparation, Selected, int]],
        held: Selected,
        allowed: Scorable,
    ) -> Steps[list[Trainer]]:
        """A trainer for each fit's rows, of which all sites have its count. The first is scored."""
        (preparation, training, count), settings = fits[0], self.settings
        hidden = [] if self.model.kind != "mlp" else self.model.hidden or [64]
        params = Network(preparation).first_params(hidden, settings.seed or 0)
        size, has_noise = sum(x.size for x in params.values()), bool(pool.rules.noise)
        if pool.has_rules and not has_noise:
            yield from _refuse_if_large(pool, size, len(training), count)
        is_small = size <= _MOST_FOR_NEWTON and count * size**2 <= _NEWTON_WORK
        is_plain = not (hidden or settings.compress or settings.learning_rate or settings.cohort)
        trainers = list[Trainer]()
        for preparation, rows, count in fits:
            scorer = Scorer(pool, Network(preparation), Examples(preparation, held), allowed)
            about = scorer, Examples(preparation, rows), count
            if is_small and is_plain and not has_noise:
                trainers.append(Newton(*about, self.model.l2, is_released=not trainers))
            else:
                kind = PrivateAveraging if has_noise else Averaging
                trainers.append(kind(*about, params, self.model, settings))
        return trainers

    def _parts(self, pool: Pool) -> Steps[tuple[Selected, Selected, Any]]:
        """The rows to train on, those to hold out, and the draws of any further split.

        A row in no listed class is in neither part.
        """
        rows, labels = pool.rows, pool.rows.everywhere(self.label)
        draws = yield from folds.draws_of(pool, self.split, is_labelled := has_value(labels))
        rows, is_held = rows.within(is_labelled), self.split.held_out(draws, is_labelled)
        if (listed := rows.selection.kinds[self.label].categories) and not self.positive:
            rows = rows.within(labels.among(listed) != OTHER)
        return rows.within(~is_held), rows.within(is_held), draws

    def _surveyed(self, pool: Pool, training: Selected, held: Selected, draws: Any) -> Steps[Any]:
        """Check the rows. Returns the preparation, a summary, the held-out rows that it can
        score, which scores those may have, and any folds.
        """
        label, kinds = self.label, training.selection.kinds
        first = [rows := pool.set_of(training, "the training rows")]
        first += (
            [table_of_classes(training, label, self.positive, ["0", "1"])] if self.positive else []
        )
        columns = yield from counted(pool, training, first, for_model=True)
        if not (count := pool.require(rows)):
            what = f"no row has a label under `{label}`"
            raise CoveyError(what + ", or all are held out" * bool(self.split.share))
        _refuse_rare_labels(pool, columns[label], first[-1] if self.positive else None)
        parts, thin, is_trees = None, {}, self.model.kind == "trees"
        if self.settings.folds == "sites":
            parts = yield from folds.of_sites(pool, training, count)
        elif isinstance(self.settings.folds, int):
            parts = yield from folds.of_rows(pool, training, draws, self.settings.folds)
            if pool.has_rules and not is_trees:
                tables = {name: each.table for name, each in columns.items()}
                tables |= {label: first[-1]} if self.positive else {}
                thin = yield from folds.thin_cells(pool, parts, tables)
                _refuse_thin_classes(pool, label, thin.pop(label))
        chooser = Chooser(pool, columns, label, thin, is_trees)
        classes = ["0", "1"] if self.positive else columns[label].categories
        if classes and not self.positive:  # without any class that no training row has
            held = held.within(held.everywhere(label).among(classes) != OTHER)
        lacking = np.array([len(pool.rows) - len(training) - len(held)])
        is_few = yield from pool.judged(lacking, functools.partial(is_small, least=pool.least))
        scored, _, (unlabelled,) = yield from together(
            self._check_scores(pool, held, classes, parts),
            chooser.part_near_twins(),
            summed(lacking * ~is_few),
        )
        yield from pool.settle()
        yield from with_moments(training, list(columns.values()))
        preparation = chooser.preparation(self.positive)
        found = Summary(
            len(pool.sites), count, {n: c.summarised(kinds[n].kind) for n, c in columns.items()}
        )
        found.held_out, found.unlabelled = (
            (None, None) if is_few[0] else (0 if parts else scored.count, int(unlabelled[0]))
        )
        for name, facts in found.columns.items():
            if isinstance(facts, Categories) and not kinds[name].categories:
                sort_categories(facts)
        pool.notes += self._on_rows(pool, found)
        return preparation, found, held, scored, parts

    def _check_scores(
        self, pool: Pool, held: Selected, classes: list[str], parts: folds.Folds | None
    ) -> Steps[Scorable]:
        about = self.label, self.positive, classes, self.by_site
        if parts:
            return scorable(pool, parts.rows, *about, "the scored rows", "", parts.is_grouped)
        if not self.split.share:
            return known(Scorable())
        return scorable(pool, held, *about, "the held-out rows", ". Raise `held_out`.")

    def _on_rows(self, pool: Pool, found: Summary) -> Iterator[str]:
        if found.unlabelled != 0:
            dropped = pool.few if found.unlabelled is None else f"{found.unlabelled:,} of the rows"
            yield f"dropped {dropped}, with no `{self.label}` or one in no class"
        for name, facts in found.columns.items():
            if name != self.label and isinstance(facts, Categories) and facts.other:
                yield (
                    f"{facts.other:,} training rows have an unlisted `{name}`, which counts as none"
                )
        if isinstance(facts := found.columns[self.label], Categories):
            key = functools.partial(text_key, cased=cased_among(facts.categories))
            positive = set(map(key, self.positive))
            counts = [
                f"{text}{' (positive)' * (key(text) in positive)}: "
                f"{'suppressed' if n is None else f'{n:,}'}"
                for text, n in facts.categories.items()
            ]
            yield f"the training rows of `{self.label}` are {', '.join(counts):.500}"
            seen = {key(text) for text, count in facts.categories.items() if count != 0}
            if unseen := [text for text in self.positive if key(text) not in seen]:
                what = f"no site tells of a training row whose `{self.label}` is {unseen}"
                yield f"{what}, which `positive` lists"


def _refuse_thin_classes(pool: Pool, label: str, thin: Any) -> None:
    if thin.any():
        raise CoveyError(
            f"the model is refused, since a class of `{label}` has {pool.few} in some fold. Lower "
            "`folds`, or merge classes with `positive`."
        )


def _refuse_rare_labels(pool: Pool, label: Counted, classes: Partition | None) -> None:
    what = f"the model is refused, since for its label `{label.name}`"
    if label.withheld:
        raise CoveyError(f"{what}, {label.withheld}. Choose more rows{pool.or_mask}.")
    if label.values is None and (classes or label.table).rare.any():
        raise CoveyError(
            f"{what}, a class has {pool.few} for training. Merge classes with `positive`, list the "
            f"others under `categories`, or choose more rows{pool.or_mask}."
        )


def _refuse_if_large(pool: Pool, size: int, own: int, count: int) -> Steps[None]:
    """A model may have one parameter for three of the rows that a reader sees sums of."""
    least = ROWS_A_PARAMETER * size
    if pool.is_pooled:
        is_large = count < least
    else:
        (is_large,) = yield from pool.judged(np.array([own]), lambda rows: is_small(rows, least))
    if is_large:
        raise CoveyError(
            f"the model is refused, since its {size:,} parameters need {least:,} training rows"
            f"{' at each site' * (not pool.is_pooled)}. Use fewer columns, or a smaller `hidden`."
        )
