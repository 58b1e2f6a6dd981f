"""Runs side by side, each by itself or with its repeats under other seeds."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import mistake
from covey.report import runs as reported
from covey.report.charts import Series
from covey.report.runs import RunReport


@dataclass(frozen=True)
class RunGroup:
    """One run, or its repeats under other seeds: a line of the table and a curve of each chart."""

    name: str
    runs: list[RunReport]
    color: int
    dashed: bool = False

    @property
    def facts(self) -> dict[str, str]:
        found = defaultdict[str, dict[str, None]](dict)
        for run in self.runs:
            for name, text in run.facts.items():
                found[name][text] = None
        return {name: ", ".join(texts) for name, texts in found.items()}

    def last(self, metric: str) -> str:
        """A metric's final value as text. With repeats, the mean and the standard deviation."""
        values: list[Any] = [run.last(metric) for run in self.runs]
        if metric == "epsilon":  # the largest, which holds for each. With no noise it is infinite.
            return reported.epsilon(None if None in values else max(values))
        if len(values) == 1 or not all(map(reported.is_number, values)):
            return reported.number(values[0] if len(values) == 1 else None)
        with np.errstate(all="ignore"):
            mean, spread = np.mean(values, dtype=float), np.std(values, dtype=float, ddof=1)
        return f"{reported.number(float(mean))} ± {spread:.2g}"

    def total(self, field: str) -> float:
        return float(np.mean([run.total(field) for run in self.runs]))

    def series(self, values_of: Callable[[RunReport], list[float]]) -> Series:
        """The mean curve of the runs, as far as the shortest has got."""
        values = np.array(list(zip(*map(values_of, self.runs), strict=False)))
        with warnings.catch_warnings(action="ignore"):  # of values that overflow
            spreads = values.std(1, ddof=1).tolist() if len(self.runs) > 1 else []
            return Series(self.name, values.mean(1).tolist(), self.color, self.dashed, spreads)


def each_alone(runs: Sequence[RunReport]) -> list[RunGroup]:
    return [RunGroup(run.name, [run], number) for number, run in enumerate(runs)]


def over_seeds(runs: Sequence[RunReport]) -> list[RunGroup]:
    """Group the runs that have the same settings and code, and name each by what sets it apart."""
    groups = defaultdict[object, dict[str, RunReport]](dict)
    for run in runs:
        if run.is_unfinished and "epsilon" not in run.history[-1]:
            what = f"{run.name} has only {run.facts['rounds']} rounds, and would bias a mean"
            raise mistake(what, "Let it finish, or leave it out.")
        group = groups[frozenset(_traits(run).items()), run.settings.code_of(len(run.history))]
        if (twin := group.setdefault(run.facts["seed"], run)) is not run:
            raise mistake(
                f"{twin.name} and {run.name} have the same seed, and the same settings on record",
                'Give each job its `seed`, and all else that differs as settings={"alpha": 0.5}.',
            )
    return _named([list(group.values()) for group in groups.values()])


def cautions(entries: Sequence[RunGroup]) -> list[str]:
    """For each run whose figures are not those of its job's last round, why not."""
    found = []
    for run in (run for entry in entries for run in entry.runs):
        if why := run.history[-1].get("skipped"):
            last = max((r["round"] for r in run.history if "skipped" not in r), default=0)
            found.append(f"{run.name} skipped every round after {last}, where it stays: {why}")
        elif run.is_unfinished:
            found.append(f"{run.name} has only {run.facts['rounds']} rounds")
    return found


def _traits(run: RunReport) -> dict[str, str]:
    """The facts that repeats have in common."""
    facts = {name: text for name, text in run.facts.items() if name not in ("seed", "versions")}
    return facts | {"rounds": str(run.settings.rounds)}


def _named(groups: list[list[RunReport]]) -> list[RunGroup]:
    """Name each group by the facts that vary.

    The first such fact sets the colour and the rest the dashes, if they have at most two variants.
    """
    traits = [_traits(runs[0]) for runs in groups]
    names = {name: None for each in traits for name in each}
    varied = [name for name in names if len({each.get(name) for each in traits}) > 1] or [
        "algorithm"
    ]
    plain = [[_label(name, each.get(name, "none")) for name in varied] for each in traits]
    labels = [
        label + [f"with the code of {runs[0].name}"] * (plain.count(label) > 1)
        for label, runs in zip(plain, groups, strict=True)
    ]
    firsts, rests = [*dict.fromkeys(x[0] for x in labels)], sorted({tuple(x[1:]) for x in labels})
    return [
        RunGroup(", ".join(label), runs, firsts.index(label[0]), tuple(label[1:]) != rests[0])
        if len(rests) <= 2
        else RunGroup(", ".join(label), runs, number)
        for number, (runs, label) in enumerate(zip(groups, labels, strict=True))
    ]


def _label(fact: str, text: str) -> str:
    return text if fact == "algorithm" else f"{fact} {text:.300}"
