"""Scoring a model that is trained already, on rows that it need never have seen."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from covey.errors import CoveyError, first_of
from covey.privacy.accounting import Charge
from covey.tabular.cells import OTHER
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Estimate, Scores
from covey.tabular.methods.columns import counted
from covey.tabular.methods.influence import are_decided, totals_by
from covey.tabular.methods.method import Answer, Method, Metrics, State
from covey.tabular.methods.noisy_scores import noisy_scores
from covey.tabular.methods.scores import Scorable, require_threshold, scorable
from covey.tabular.methods.validation import Validation
from covey.tabular.models import Model
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.preparation import Preparation
from covey.tabular.selection import Selected, Selection, has_value
from covey.tabular.spec import Probability
from covey.tabular.sums import Steps

_DECIMALS = 4  # under the rules, so that no digit far down is about a single row
_OF = "rows"


class Score(Method, frozen=True, tag="score"):
    """The scores of the model with this `preparation`, whose arrays are in `weights`."""

    about = (
        "the scores of any model that the analyst brings. One built for that purpose could tell of "
        "a single row, which the rules make hard but do not rule out"
    )
    preparation: Preparation
    weights: bytes
    threshold: Probability = 0.5
    by_client: bool | None = None

    @property
    def label(self) -> str:
        return self.preparation.label

    @property
    def metrics(self) -> list[str]:
        return ["test_loss", *["by_client"] * self.by_site]

    @property
    def by_site(self) -> bool:
        return bool(self.by_client)

    def charges(self, multiplier: float) -> list[Charge]:
        return [] if self.by_site else [Charge(multiplier)]

    def in_words(self, selection: Selection) -> Iterator[str]:
        whose = ", also at this site alone with its rows of any classes, unmasked" * self.by_site
        yield f"how well a model predicts {self.label}{whose}. Nothing is trained"
        yield self.about

    def prepare(self, pool: Pool) -> Steps[Answer]:
        model, rows = self._model(pool.rows.selection), pool.rows
        classes, label = self.preparation.classes, self.label
        rows = rows.within(has_value(labels := rows.everywhere(label)))
        if listed := self.preparation.schema.columns[label].categories:
            rows = rows.within(labels.among(listed) != OTHER)
        if classes and not self.preparation.positive:
            rows = rows.within(labels.among(classes) != OTHER)
        outputs = model.outputs(rows)
        require_threshold(self.threshold, self.preparation)
        if pool.rules.noise:
            if self.by_site:
                raise CoveyError("`by_client` would tell of rows without noise. Leave it out.")
            return _Scoring(self, pool, rows, outputs, None)
        about = label, self.preparation.positive, classes
        allowed = yield from scorable(pool, rows, *about, self.by_site, "the scored rows", "")
        if not allowed.count:
            few = f"no rows or {pool.few}, in all or of a class," if pool.has_rules else "no rows"
            known = f", which are {first_of(listed)}" if listed else ""
            raise CoveyError(
                f"there are no scores, since {few} have a `{label}` of the model's{known}"
            )
        yield from self._note_misfits(pool, rows)
        if pool.has_rules:
            yield from self._refuse_singling_out(pool, rows, outputs)
        yield from pool.settle()
        return _Scoring(self, pool, rows, outputs, allowed)

    def _model(self, selection: Selection) -> Model:
        for name, column in self.preparation.schema.columns.items():
            if name not in selection.kinds or selection.kinds[name].kind != column.kind:
                raise CoveyError(f"the model needs the {column.kind} `{name}`")
        try:
            return Model(self.preparation, safetensors.numpy.load(self.weights))
        except safetensors.SafetensorError as error:
            raise CoveyError(f"the model cannot be read: {error}") from None

    def _note_misfits(self, pool: Pool, rows: Selected) -> Steps[None]:
        """Note what many rows have and the model does not know, as when a site has other codes."""
        known = self.preparation.categories
        own = [np.count_nonzero(rows.coded(n).among(x) == OTHER) for n, x in known.items()]
        counts = np.array([len(pool.rows) - len(rows), *own], np.int64)
        dropped, *unknown = yield from pool.judged(counts, lambda n: n >= max(pool.least, 1))
        if dropped:
            pool.notes.append(f"some rows are left out, with no `{self.label}` of the model's")
        if names := [f"`{name}`" for name, found in zip(known, unknown, strict=True) if found]:
            pool.notes.append(
                f"some rows have a category of {first_of(names)} that the model has not seen, "
                "which counts as none. Check that all sites have the same codes."
            )

    def _refuse_singling_out(self, pool: Pool, rows: Selected, outputs: Numbers) -> Steps[None]:
        if not self.preparation.classes:
            alone = Selected(rows.cells, replace(rows.selection, columns=[self.label]), rows.kept)
            found = yield from counted(pool, alone, [pool.set_of(rows, "the scored rows")])
            if why := found[self.label].withheld:
                raise CoveyError(f"the scores are refused, since for `{self.label}`, {why}")
        places = np.tile(np.arange(size := outputs.shape[1]), len(outputs))
        values = Network(self.preparation).expected(outputs).ravel()
        count, total = yield from totals_by(pool, places, size, np.ones(len(values)), values)
        squares = np.square(values - (total / count.clip(1))[places])
        if (yield from are_decided(pool, squares * (squares > 1e-24), places, size)):
            raise CoveyError(
                f"the scores are refused, since the model sets {pool.few} apart from all others"
            )


@dataclass
class _Scoring(Answer):
    method: Score
    pool: Pool
    rows: Selected
    outputs: Numbers
    allowed: Scorable | None  # or None with noise

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        preparation, threshold = self.method.preparation, self.method.threshold
        network, y = Network(preparation), preparation.labels(self.rows)
        if self.allowed is None:
            found = yield from noisy_scores(self.pool, network, self.outputs, y, threshold, 1, _OF)
        else:
            about = self.pool, network, self.rows, self.outputs, y, self.allowed, threshold
            found = yield from Validation(*about).scores(_OF)
            if self.pool.has_rules:
                _round(found)
        return state, {"scores": msgspec.to_builtins(found)}


def _round(found: Scores) -> None:
    def rounded(estimate: Estimate) -> Estimate:
        unit = 10.0 ** (np.floor(np.log10(max(abs(estimate.value or 0), 1))) - _DECIMALS)
        to_unit = functools.partial(round, ndigits=round(-np.log10(unit)))
        return estimate.mapped(to_unit).within(estimate.error + unit / 2)

    for estimates in (found.estimates, *found.by_site.values()):
        estimates.update({name: rounded(x) for name, x in estimates.items() if name != "rows"})
    for group in found.calibration:
        group.predicted = round(group.predicted, _DECIMALS)
