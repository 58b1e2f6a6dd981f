"""What there is to show of one run, with its numbers and names as a page shows them."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.describing.calls import in_words
from covey.errors import mistake
from covey.job.best import Best
from covey.job.contract import DONE
from covey.privacy.accounting import rounded_up
from covey.runs.checkpoint import ByClient, RoundRecord, restated
from covey.runs.folder import RunFolder
from covey.runs.history import bytes_to_score, metrics_in
from covey.runs.run import Run
from covey.runs.settings import RunSettings
from covey.tabular.findings import Scores
from covey.tabular.preparation import Preparation
from covey.tabular.summary import Summary

_NAMES = {"auc": "AUC", "r2": "R²", "rmse": "RMSE"}
_SHOWN_SETTINGS = (
    "cohort",
    "sampling",
    "dropouts",
    "buffer",
    "max_staleness",
    "faulty_clients",
    "batch_size",
    "epochs",
    "steps",
)
_MOST_WEIGHTS = 16
ON_MISSING = (
    "Sites often differ in what they record, so a missing value may stand for the site, and not "
    "for anything about the row. What the model makes of it may not hold at another site."
)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def number(value: Any) -> str:
    if not is_number(value):
        return "\u2013"
    if abs(value) < 1e12 and (type(value) is int or abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) <= 1 else f"{value:.4g}"


def epsilon(value: float | None) -> str:
    """Format an epsilon, rounded up. A history stores an infinite one as None."""
    return "∞" if value is None else f"{rounded_up(value):g}"


def size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}".replace(
        "1e+03", "1,000"
    )


def duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    return f"{seconds / length:.3g} {unit}"


def titled(name: str) -> str:
    """A metric's name in words."""
    text = " ".join(_NAMES.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]


def listed(names: Iterable[str], most: int = 10) -> str:
    """As in a sentence: "a, b and c"."""
    parts = list(names)
    if len(parts) > most:
        parts[most:] = [f"{len(parts) - most:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


@dataclass(frozen=True)
class FailureRow:
    """One reason for failures. `clients` counts each one's, and is empty for skipped rounds."""

    reason: str
    rounds: list[int]
    clients: Counter[str]


def _typed(settings: RunSettings) -> RunSettings:
    """With a table's summary and preparation in their own types, and not as they are stored."""
    about = settings.description
    summary = msgspec.convert(about.summary, Summary | None)
    preparation = msgspec.convert(about.preparation, Preparation | None)
    return replace(settings, description=replace(about, summary=summary, preparation=preparation))


@dataclass(frozen=True)
class RunReport:
    """A run folder's settings, history and weights, with what a page derives from them."""

    name: str
    settings: RunSettings
    history: list[RoundRecord]
    by_client: ByClient
    weights: Any

    @classmethod
    def of(cls, folder: RunFolder, name: str = "") -> "RunReport":
        if (found := folder.read()) is None:
            raise mistake(f"{folder.path} holds no finished round of a run", at="")
        (checkpoint, history), settings = found, folder.settings()
        name = name or settings.description.title or folder.path.name
        about, delta = settings.description, settings.job["delta"]
        privacy, history = restated(about.privacy, delta, checkpoint, history)
        try:
            settings = _typed(replace(settings, description=replace(about, privacy=privacy)))
        except msgspec.ValidationError as error:
            raise mistake(f"the settings in {folder.path} are damaged: {error}", at="") from None
        return cls(name, settings, history, checkpoint.by_client, checkpoint.weights)

    @classmethod
    def of_run(cls, run: Run, name: str) -> "RunReport":
        """Of a run in memory, whether or not it has a folder."""
        if (settings := run._recorded()) is None or not run.history:
            raise mistake("this run has no rounds of training to show")
        return cls(name, _typed(settings), run.history, run.by_client, run.weights)

    @property
    def is_of_table(self) -> bool:
        """Whether it is a table's job, in which names such as `test_alone_loss` are covey's own."""
        return self.settings.description.preparation is not None

    @functools.cached_property
    def scores(self) -> Scores | None:
        """The final scores of a table's model."""
        found = self.history[-1].get("scores") if self.is_of_table else None
        try:
            return msgspec.convert(found, Scores | None)
        except msgspec.ValidationError as error:
            raise mistake(f"the scores of {self.name} are damaged: {error}", at="") from None

    @property
    def importance(self) -> list[tuple[str, float]]:
        found = self.history[-1].get("importance") if self.is_of_table else None
        return [(name, x) for name, x in (found or {}).items() if is_number(x)]

    @functools.cached_property
    def metrics(self) -> list[str]:
        return list({name: None for record in self.history for name in metrics_in(record)})

    def values(self, metric: str) -> list[float]:
        found = (record.get(metric) for record in self.history)
        return [value if is_number(value) else math.nan for value in found]  # type: ignore[misc]

    def last(self, metric: str) -> float | None:
        """A metric's value in the last round that was not skipped. Epsilon counts every round."""
        counted = (record for record in reversed(self.history) if "skipped" not in record)
        if self.settings.score_every > 1:
            counted = (record for record in counted if metric in record)
        record = self.history[-1] if metric == "epsilon" else next(counted, {})
        return record.get(metric)

    def tested(self, score: str) -> float | None:
        return self.last(f"test_{score}")

    def total(self, field: str) -> float:
        return float(np.nansum(self.values(field)))

    @property
    def largest_cohort(self) -> float:
        return float(np.add(self.values("clients"), self.values("left_out")).max())

    def total_to_score(self, way: str) -> int:
        return sum(bytes_to_score(record, way) for record in self.history)

    @property
    def masking(self) -> str:
        if "masked" not in (last := self.history[-1]):
            return "none"
        return "masked" if last["masked"] else "simulated without masks"

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """The settings to show, by name. A user's that clashes with covey's is prefixed "own"."""
        facts = {name: text for name, text in self.standard_facts.items() if text}
        for name, value in self.settings.job["settings"].items():
            text = (in_words(value) if isinstance(value, float) else str(value)) or "''"
            if self.standard_facts.get(name) != text:
                while name in facts or name in self.standard_facts:
                    name = f"own {name}"
                facts[name] = text
        return facts

    @functools.cached_property
    def standard_facts(self) -> dict[str, str]:
        settings, job = self.settings, self.settings.job
        facts = {
            "where": "rehearsal" if settings.is_rehearsal else job.get("place"),
            "rounds": f"{len(self.history):,}"
            + f" of {settings.rounds:,}" * (self.history[-1].get(DONE) is not True),
        }
        facts |= {"clients": job.get("clients")} | settings.description.facts
        facts |= settings.arguments_of(len(self.history))
        if not settings.description.preparation:
            facts |= {name.replace("_", " "): job.get(name) for name in _SHOWN_SETTINGS}
            lengths = zip(job.get("epochs", ()), job.get("steps", ()), strict=False)
            facts["epochs"] = [epochs for epochs, steps in lengths if not steps]
        facts["score every"] = settings.score_every > 1 and settings.score_every
        is_chosen = settings.best and ("validation_data" in job or self.is_of_table)
        facts["best round"] = is_chosen and Best(self.history, settings.best).round
        facts |= {"patience": settings.patience, "seed": str(job.get("seed"))}
        facts |= {"secure sums": self.masking, "delta": job.get("delta")}
        facts["versions"] = [f"{name} {version}" for name, version in settings.versions.items()]
        listed = {n: v if isinstance(v, list) else [v] for n, v in facts.items()}
        # Ditto trains twice in a round, by default alike.
        texts = {n: dict.fromkeys(map(str, filter(None, parts))) for n, parts in listed.items()}
        return {name: ", ".join(parts) for name, parts in texts.items()}

    @property
    def is_unfinished(self) -> bool:
        """Whether it stopped short, even for a spent budget, which its folder does not record."""
        done, settings = len(self.history), self.settings
        is_out_of_patience = Best(self.history, settings.best).is_stale(settings.patience)
        has_ended = is_out_of_patience or self.history[-1].get(DONE) is True
        return done < self.settings.rounds and not has_ended

    @property
    def failures(self) -> list[FailureRow]:
        found = defaultdict[str, tuple[list[int], Counter[str]]](lambda: ([], Counter()))
        for record in self.history:
            found_in = (record.get(f"{purpose}_reasons") for purpose in ("validation", "test"))
            unscored = (pair for each in found_in if type(each) is dict for pair in each.items())
            reasons = {f"no scores: {why}": who for why, who in unscored}
            reasons |= record.get("reasons", {})
            reasons |= {f"skipped: {record['skipped']}": []} if "skipped" in record else {}
            for reason, clients in reasons.items():
                found[reason][0].append(record["round"])
                found[reason][1].update(clients)
        failures = (FailureRow(reason, *each) for reason, each in found.items())
        return sorted(failures, key=lambda failure: -len(failure.rounds))

    @property
    def largest_weights(self) -> list[tuple[str, float]]:
        return sorted(self.weights_by_input, key=lambda pair: -abs(pair[1]))[:_MOST_WEIGHTS]

    @property
    def weights_by_input(self) -> list[tuple[str, float]]:
        """Those of a table's model, if it has one weight for each input.

        Only the differences between a column's categories mean anything, so each is given against
        the first. A row that lacks the column sets none of them, which has an effect of its own.
        """
        preparation = self.settings.description.preparation
        if not preparation or not isinstance(self.weights, dict) or len(self.weights) != 2:
            return []
        weights = np.asarray(self.weights.get("weights_0"), float)
        if weights.shape != (len(preparation.inputs), 1) or not np.isfinite(weights).all():
            return []
        unit = 1 if preparation.classes else preparation.scales[preparation.label].spread
        found = dict(zip(preparation.inputs, (unit * weights[:, 0]).tolist(), strict=True))
        for name, texts in preparation.categories.items():
            reference = found.pop(f"{name} = {texts[0]}") if len(texts) > 1 else 0
            for text in texts[1:]:
                weight = found.pop(f"{name} = {text}")
                found[f"{name} = {text}, against {texts[0]}"] = weight - reference
            if len(texts) > 1 and name in self.incomplete and name not in preparation.fills:
                found[f"{name} is missing, against {texts[0]}"] = -reference
        return list(found.items())

    @property
    def incomplete(self) -> list[str]:
        """The columns of a table that some training rows are known to lack."""
        summary = self.settings.description.summary
        return [name for name, each in summary.columns.items() if each.missing] if summary else []

    @property
    def flags(self) -> set[str]:
        """Those of `weights_by_input` that are for a missing value."""
        table = self.settings.description.preparation
        of_categories = (
            f"{n} is missing, against {x[0]}" for n, x in table.categories.items() if x
        )
        flags = {*(f"{table.numbers[i]} is missing" for i in table.flagged), *of_categories}
        return flags & dict(self.weights_by_input).keys()
