"""A line of a comparison: one run, or its repeats under other seeds."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.errors import mistake
from covey.report.charts import Series
from covey.report.differences import (
    ABSENT,
    NOT_RECORDED,
    ROWS,
    abridged,
    code_of,
    details_of,
    differing_details,
    names_alone,
    setting_of,
    settings_in,
    unexplained,
)
from covey.report.runs import RunReport


@dataclass(frozen=True)
class RunGroup:
    """`color` and `dashed` are how its curves are drawn."""

    name: str
    runs: list[RunReport]
    color: int
    dashed: bool = False

    @functools.cached_property
    def settings(self) -> list[dict[str, str]]:
        return list(map(settings_in, self.runs))

    def setting(self, name: str) -> str:
        pairs = zip(self.runs, self.settings, strict=True)
        return ", ".join(dict.fromkeys(setting_of(*pair, name) for pair in pairs))

    def detail(self, name: str) -> str:
        return ", ".join(dict.fromkeys(details_of(x).get(name, NOT_RECORDED) for x in self.runs))

    def mean(self, value_of: Callable[[RunReport], float]) -> tuple[float, float]:
        """The mean over the runs and the standard deviation. Each is NaN unless all have values."""
        values = list(map(value_of, self.runs))
        with np.errstate(all="ignore"):
            spread = np.std(values, dtype=float, ddof=1) if len(values) > 1 else math.nan
            return float(np.mean(values, dtype=float)), float(spread)

    def series(self, values_of: Callable[[RunReport], list[float]]) -> Series:
        """The mean curve of the runs, as far as the shortest has got."""
        values = np.array(list(zip(*map(values_of, self.runs), strict=False)))
        with warnings.catch_warnings(action="ignore"):  # of values that overflow
            spreads = values.std(1, ddof=1).tolist() if len(self.runs) > 1 else []
            return Series(self.name, values.mean(1).tolist(), self.color, self.dashed, spreads)


def is_named_by(group: RunGroup, text: str) -> bool:
    """Whether its name has this call, such as an optimizer's, as one of its parts."""
    return text.endswith(")") and f", {text}, " in f", {group.name}, "


def each_alone(runs: Sequence[RunReport]) -> list[RunGroup]:
    """A run that has no name gets one from what sets it apart, or else from its place."""
    details = differing_details(runs)
    known = [
        settings_in(x) | {n: y for n, y in details_of(x).items() if n in details} for x in runs
    ]
    labels = [", ".join(label) for label in _labels(known)]
    names = [run.name or label for run, label in zip(runs, labels, strict=True)]
    return [
        RunGroup(name if names.count(name) == 1 else f"{name} ({at + 1})", [run], at)
        for at, (name, run) in enumerate(zip(names, runs, strict=True))
    ]


def over_seeds(runs: Sequence[RunReport]) -> list[RunGroup]:
    """Group the runs that have the same settings, code, transforms and count of rows."""
    groups: list[dict[str, RunReport]] = []
    kinds = defaultdict[object, list[dict[str, RunReport]]](list)
    for run in runs:
        if run.is_unfinished and "epsilon" not in run.history[-1]:
            what = f"{run.name} has only {run.facts['rounds']} rounds, and would bias a mean"
            raise mistake(what, "Let it finish, or leave it out.")
        kind = kinds[frozenset(_traits(run).items()), code_of(run)]
        group = next((x for x in kind if all(_has_data_like(run, y) for y in x.values())), {})
        if not group:
            kind.append(group)
            groups.append(group)
        if (twin := group.setdefault(run.facts["seed"], run)) is not run:
            details = [f"{x} differ{'s' * (x != ROWS)}" for x in differing_details([twin, run])]
            hidden = " and ".join([*details, *unexplained([twin, run])])
            raise mistake(
                f"{twin.name} and {run.name} have the same seed, and the same settings on record"
                + f", though their {hidden}" * bool(hidden),
                'Give each job its `seed`, and all else that differs as settings={"alpha": 0.5}.',
            )
    return _named([list(group.values()) for group in groups])


def _has_data_like(a: RunReport, b: RunReport) -> bool:
    """Whether all that is known of their data fits two seeds of one experiment."""
    return len({a.settings.transforms, b.settings.transforms} - {""}) < 2 and _has_rows_like(a, b)


def _has_rows_like(a: RunReport, b: RunReport) -> bool:
    """A split rounds each client's share, so a seed may move the count by a row for each client."""
    ours, theirs = a.settings, b.settings
    if ours.rows is None or theirs.rows is None:
        return True
    splits = a.facts.get("partition", ".split(").count(".split(")  # the user's own may have one
    return bool(abs(ours.rows - theirs.rows) <= min(splits * ours.job["clients"], ours.rows / 4))


def _traits(run: RunReport) -> dict[str, str]:
    """The settings that repeats have in common."""
    return {name: x for name, x in settings_in(run).items() if name not in ("seed", "versions")}


def _named(groups: list[list[RunReport]]) -> list[RunGroup]:
    """Name each group by the settings that vary.

    The first of them sets the colour and the rest the dashes, if they have at most two variants.
    """
    leaders = [runs[0] for runs in groups]
    plain = _labels(list(map(_traits, leaders)))
    labels = [
        label + _apart(run, [x for x, same in zip(leaders, plain, strict=True) if same == label])
        for label, run in zip(plain, leaders, strict=True)
    ]
    firsts, rests = [*dict.fromkeys(x[0] for x in labels)], sorted({tuple(x[1:]) for x in labels})
    return [
        RunGroup(", ".join(label), runs, firsts.index(label[0]), tuple(label[1:]) != rests[0])
        if len(rests) <= 2
        else RunGroup(", ".join(label), runs, number)
        for number, (runs, label) in enumerate(zip(groups, labels, strict=True))
    ]


def _apart(run: RunReport, alike: list[RunReport]) -> list[str]:
    """What sets it apart among runs that have the same settings."""
    others = [each for each in alike if each is not run]
    if not others:
        return []
    if not any(_has_rows_like(run, each) for each in others):
        return [f"{run.settings.rows:,} {ROWS}"]
    what = "code" if any(code_of(each) != code_of(run) for each in others) else "data"
    return [f"with the {what} of {run.name}"]


def _labels(settings: list[dict[str, str]]) -> list[list[str]]:
    """For each, its settings that vary, except any that tell no more apart than those before."""
    labels: list[list[str]] = [[] for _ in settings]
    for name in {name: None for each in settings for name in each}:
        texts = abridged(names_alone([each.get(name, ABSENT) for each in settings]))
        longer = [[*x, _label(name, text)] for x, text in zip(labels, texts, strict=True)]
        labels = longer if len({*map(tuple, longer)}) > len({*map(tuple, labels)}) else labels
    names = names_alone([each.get("algorithm", "run") for each in settings])
    return [label or [name] for label, name in zip(labels, names, strict=True)]


def _label(name: str, text: str) -> str:
    is_plain = name in ("where", "algorithm", "optimizer", "partition") and text != ABSENT
    return text if is_plain else f"{name} {text:.300}"
