"""Runs side by side, each by itself or with its repeats under other seeds."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from covey.errors import mistake
from covey.report import words
from covey.report.charts import Series
from covey.report.runs import Shown

_OF_A_REPEAT = ("seed", "rounds", "versions")  # the facts that may differ between repeats


@dataclass(frozen=True)
class Entry:
    """A line of the table, and a curve of each chart."""

    name: str
    runs: list[Shown]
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
        """With repeats, the mean and the sample's deviation. A run with no value leaves none."""
        values = np.array([run.last(metric) for run in self.runs], float)
        if len(values) == 1 or np.isnan(values).any():
            return words.number(self.runs[0].last(metric) if len(values) == 1 else None)
        return f"{words.number(float(values.mean()))} ± {values.std(ddof=1):.2g}"

    def total(self, field: str) -> float:
        return float(np.mean([run.total(field) for run in self.runs]))

    def series(self, values_of: Callable[[Shown], list[float]]) -> Series:
        """As far as all its runs have got."""
        values = np.array(list(zip(*map(values_of, self.runs), strict=False)))
        with warnings.catch_warnings(action="ignore"):  # of values that overflow
            spreads = values.std(1, ddof=1).tolist() if len(self.runs) > 1 else []
            return Series(self.name, values.mean(1).tolist(), self.color, self.dashed, spreads)


def each_alone(runs: Sequence[Shown]) -> list[Entry]:
    return [Entry(run.name, [run], number) for number, run in enumerate(runs)]


def over_seeds(runs: Sequence[Shown]) -> list[Entry]:
    """Runs with the same settings and code are one entry, which is named by what sets it apart."""
    groups = defaultdict[object, dict[str, Shown]](dict)
    for run in runs:
        facts = frozenset(item for item in run.facts.items() if item[0] not in _OF_A_REPEAT)
        group = groups[facts, run.settings.job.get("program"), str(run.settings.python)]
        if (twin := group.setdefault(run.facts["seed"], run)) is not run:
            raise mistake(
                f"{twin.name} and {run.name} have the same seed, and the same settings on record",
                'Give each job its `seed`, and all else that differs as settings={"alpha": 0.5}.',
            )
        if _is_unfinished(run):
            what = f"{run.name} has only {run.facts['rounds']} rounds, and would bias a mean"
            raise mistake(what, "Let it finish, or leave it out.")
    entries = [Entry("", list(group.values()), n) for n, group in enumerate(groups.values())]
    return _named(entries)


def _is_unfinished(run: Shown) -> bool:
    may_stop_early = run.settings.patience or "epsilon" in run.history[-1]
    return len(run.history) < run.settings.rounds and not may_stop_early


def _named(entries: list[Entry]) -> list[Entry]:
    """The first fact that differs gives the colour, if the others leave at most two of each."""
    facts = [entry.facts for entry in entries]
    names = [n for n in {n: None for each in facts for n in each} if n not in _OF_A_REPEAT]
    names = [name for name in names if len({each.get(name) for each in facts}) > 1]
    labels = [[_label(name, each.get(name, "none")) for name in names] for each in facts]
    if not names or len(set(map(tuple, labels))) < len(entries):  # only their code differs
        return [replace(e, name=f"{e.runs[0].name} and its repeats") for e in entries]
    firsts, rests = [*dict.fromkeys(x[0] for x in labels)], sorted({tuple(x[1:]) for x in labels})
    return [
        Entry(", ".join(label), e.runs, firsts.index(label[0]), tuple(label[1:]) != rests[0])
        if len(rests) <= 2
        else replace(e, name=", ".join(label))
        for e, label in zip(entries, labels, strict=True)
    ]


def _label(fact: str, text: str) -> str:
    return text if fact == "algorithm" else f"{fact} {text}"
