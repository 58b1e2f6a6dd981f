"""Training a model on a table: the split, the checks of its rows, and the choice of algorithm.

A small linear or logistic model is fitted by Newton's method. Other models use federated averaging,
with DP-SGD if the question has noise.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.privacy.accounting import Charge
from covey.tabular import spec
from covey.tabular.audit import Partition
from covey.tabular.cells import HELD_OUT, OTHER, USED, Split
from covey.tabular.disclosure import is_small
from covey.tabular.methods.averaging import PRIVATE_RATE, PRIVATE_STEPS, Averaging, PrivateAveraging
from covey.tabular.methods.columns import Counted, counted, sort_categories, with_moments
from covey.tabular.methods.method import Answer, Method, Metrics, State
from covey.tabular.methods.newton import Newton
from covey.tabular.methods.preparing import Chooser, from_limits
from covey.tabular.methods.scores import Scorer
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.preparation import Examples, classes_of
from covey.tabular.schema import Text, TextList, cased_among, text_key
from covey.tabular.selection import Selected, Selection, has_value
from covey.tabular.summary import Categories, Summary
from covey.tabular.sums import Steps, summed, together

ROWS_A_PARAMETER = 3
_MOST_FOR_NEWTON = 512  # parameters
_NEWTON_WORK = 3e10  # rows times squared parameters


class Train(Method, frozen=True, tag="train"):
    """A model of `label` on the question's other columns. `split` replaces the settings' own."""

    about = "the weights of models that predict one column from others, and their scores"
    label: Text
    positive: TextList
    model: spec.ModelEntry
    settings: spec.Train
    split: Split

    @property
    def metrics(self) -> list[str]:
        return [
            "train_loss",
            *["test_loss"] * bool(self.split.share),
            *["by_client"] * self.by_site,
        ]

    @property
    def by_site(self) -> bool:
        return bool(self.settings.by_client and self.split.share)

    @property
    def has_scores(self) -> bool:
        return bool(self.split.share)

    @property
    def cohort(self) -> int | None:
        return self.settings.cohort

    def most_rounds(self, has_noise: bool) -> int:
        return self.settings.rounds or (PrivateAveraging if has_noise else Averaging).rounds

    def charges(self, multiplier: float) -> list[Charge]:
        return [Charge(multiplier, PRIVATE_RATE, PRIVATE_STEPS)]

    def in_words(self, selection: Selection) -> Iterator[str]:
        kind = {"mlp": "neural network"}.get(self.model.kind, f"{self.model.kind} model")
        yield f"the weights of a {kind} that predicts {self.label} from the other columns"
        yield "each column's mean and spread, or its categories, unless the question states them"
        if self.split.share:
            whose = ", also those of this site alone, unmasked" * self.by_site
            yield (
                f"the model's scores on {self.split.share:.0%} of the rows, which are "
                f"held out{whose}"
            )

    def prepare(self, pool: Pool) -> Steps[Answer]:
        if pool.has_rules and self.settings.cohort and not pool.rules.noise:
            raise CoveyError(
                "with `cohort`, a round's sum would be of other sites than those whose rows were "
                "counted. Leave it out."
            )
        if (self.settings.cohort or 0) > len(pool.sites):
            raise CoveyError(f"`cohort` is over the {len(pool.sites)} sites. Lower it.")
        training, held = self._parts(pool.rows)
        if pool.rules.noise:
            preparation, count, found = (
                from_limits(pool.rows.selection, self.label, self.positive),
                0,
                None,
            )
            scored = yield from self._check_scores(pool, held, preparation.classes)
            if self.split.share:
                yield from pool.settle()
        else:
            preparation, found, scored = yield from self._surveyed(pool, training, held)
            count = found.rows
        network = Network(preparation)
        hidden = [] if self.model.kind != "mlp" else self.model.hidden or [64]
        params, settings = network.first_params(hidden, self.settings.seed or 0), self.settings
        size = sum(x.size for x in params.values())
        if found and pool.has_rules:
            yield from _refuse_if_large(pool, size, len(training), count)
        scorer = Scorer(pool, network, Examples(preparation, held), *scored)
        rows = Examples(preparation, training), count
        is_small = size <= _MOST_FOR_NEWTON and count * size**2 <= _NEWTON_WORK
        algorithm: Newton | Averaging
        if (
            found
            and is_small
            and not (hidden or settings.compress or settings.learning_rate or settings.cohort)
        ):
            algorithm = Newton(scorer, *rows, self.model.l2)
        else:
            algorithm = (Averaging if found else PrivateAveraging)(
                scorer, *rows, params, self.model, settings
            )
        answer = _Training(self, algorithm, (yield from algorithm.begin()))
        answer.summary, answer.preparation = found, preparation
        return answer

    def _parts(self, rows: Selected) -> tuple[Selected, Selected]:
        """The rows to train on, and those to hold out. One in no listed class is in neither."""
        selection, labels = rows.selection, rows.everywhere(self.label)
        roles = self.split.roles(
            rows.cells, selection.sources(selection.columns), has_value(labels)
        )
        if (listed := selection.kinds[self.label].categories) and not self.positive:
            rows = rows.within(labels.among(listed) != OTHER)
        return rows.within(roles == USED), rows.within(roles == HELD_OUT)

    def _surveyed(self, pool: Pool, training: Selected, held: Selected) -> Steps[Any]:
        """Check the rows, and find the preparation, a summary, and what scores there may be."""
        label, kinds = self.label, training.selection.kinds
        first = [rows := pool.set_of(training, "the training rows")]
        first += [self._classes(training, ["0", "1"])] if self.positive else []
        lacking = np.array([len(pool.rows) - len(training) - len(held)])
        columns, is_few = yield from together(
            counted(pool, training, first, for_model=True),
            pool.judged(lacking, functools.partial(is_small, least=pool.least)),
        )
        if not (count := pool.require(rows)):
            what = f"no row has a label under `{label}`"
            raise CoveyError(what + ", or all are held out" * bool(self.split.share))
        _refuse_rare_labels(pool, columns[label], first[-1] if self.positive else None)
        chooser = Chooser(pool, columns, label)
        classes = ["0", "1"] if self.positive else columns[label].categories
        scored, _, (unlabelled,) = yield from together(
            self._check_scores(pool, held, classes),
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
            (None, None) if is_few[0] else (scored[0], int(unlabelled[0]))
        )
        for name, facts in found.columns.items():
            if isinstance(facts, Categories) and not kinds[name].categories:
                sort_categories(facts)
        pool.notes += self._on_rows(pool, found)
        return preparation, found, scored

    def _classes(self, rows: Selected, classes: list[str]) -> Partition:
        cells = classes_of(rows, self.label, self.positive, classes) % (len(classes) + 2)
        about = f"the classes of `{self.label}`", rows.selection.sources([self.label])
        return Partition("table", *about, rows.labelled(cells, len(classes) + 2), len(classes) + 2)

    def _check_scores(
        self, pool: Pool, held: Selected, classes: list[str]
    ) -> Steps[tuple[int, bool, bool]]:
        """How many held-out rows may be scored, and whether with an AUC, and for each site."""
        if not self.split.share:
            return 0, False, False
        rows, sources = pool.set_of(held, "the held-out rows"), held.selection.sources([self.label])
        labels = Partition("values", f"the scores for `{self.label}`", sources, held.labels)
        tables = [self._classes(held, classes)] if classes else []
        # If the sites that keep their own scores in have few rows in all, the rest shows them.
        kept_in = np.array([len(held) * is_small(len(held), pool.least) * self.by_site])
        _, is_few = yield from together(
            pool.check([rows, *tables, labels]),
            pool.judged(kept_in, functools.partial(is_small, least=pool.least)),
        )
        has_auc = len(classes) == 2 and not tables[0].rare.any()
        if not labels.is_shown:
            pool.notes.append(f"the scores are suppressed, since {pool.few} are held out{_MORE}")
        elif len(classes) == 2 and not has_auc:
            pool.notes.append(
                f"the AUC is suppressed, since {pool.few} of a class are held out{_MORE}"
            )
        elif has_auc and pool.has_rules and not pool.is_pooled:
            pool.notes.append(
                "the AUC of all sites is suppressed. Ask three sites or more, masked."
            )
            has_auc = False
        if is_few[0] and labels.is_shown:
            pool.notes.append(
                f"the sites' own scores are suppressed, since they would tell of {pool.few}"
            )
        return int(rows.counts[0]) * labels.is_shown, has_auc, self.by_site and not is_few[0]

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


_MORE = ". Raise `held_out`."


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


@dataclass
class _Training(Answer):
    method: Train
    algorithm: Newton | Averaging
    state: State

    def __post_init__(self) -> None:
        self.rounds = self.method.settings.rounds or self.algorithm.rounds
        self.has_steps = isinstance(self.algorithm, Newton)

    @property
    def first(self) -> State:
        return self.state

    @property
    def facts(self) -> dict[str, str]:
        method = self.method
        return {
            "model": method.model.kind,
            "label": method.label,
            "algorithm": self.algorithm.name,
            "held out": f"{method.split.share:.0%}",
            "compressed": "yes" if method.settings.compress else "no",
        }

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        return self.algorithm.round(number, state)
