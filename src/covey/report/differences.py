"""What differs between runs: the settings on record, and the hashes that those do not explain."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from covey.report.runs import RunReport

ABSENT, DEFAULT, NOT_RECORDED = "none", "default", "not recorded"
ROWS, PARTITION_SEED = "training rows", "partition seed"
_WITH_DEFAULTS = {"learning_rate", "hidden", "objective", "threshold", "validation"}  # of a table
_BRIEF = 48  # characters of a setting that are shown whole beside others
_OF_THE_DATA = {"partition", "clients", "seed"}
_OF_THE_MODEL = {"model", "layers", "seed"}
_OF_THE_LOOP = {"rounds", "cohort", "sampling", "dropouts", "patience", "best", "score every"}
_OF_OLDER_RUNS = {  # what a run has on record, if it has no arguments
    *("algorithm", "aggregator", "batch size", "epochs", "steps", "buffer", "max staleness"),
    *("faulty clients", "delta", "secure sums", *_OF_THE_LOOP),
}


def settings_in(run: RunReport) -> dict[str, str]:
    """The run's facts that were chosen, and not those that came of it."""
    facts = {name: text for name, text in run.facts.items() if name != "best round"}
    best = run.settings.best if "best round" in run.facts else None
    facts |= {"best": best.partition(":")[2]} if best and "best" not in facts else {}
    return facts | {"rounds": f"{run.settings.rounds:,}"}


def setting_of(run: RunReport, settings: dict[str, str], name: str) -> str:
    is_known = run.settings.description.arguments or name in _OF_OLDER_RUNS
    absent = DEFAULT if run.is_of_table and name in _WITH_DEFAULTS else ABSENT
    return settings.get(name, absent if is_known else NOT_RECORDED)


def code_of(run: RunReport) -> Hashable:
    return run.settings.code_of(len(run.history)), run.settings.schedule


def details_of(run: RunReport) -> dict[str, str]:
    """What is known of its data, which may move with the seed. What is not known is left out."""
    rows, seeds = run.settings.rows, dict.fromkeys(run.settings.partition_seeds)
    found = {ROWS: "" if rows is None else f"{rows:,}", PARTITION_SEED: " then ".join(seeds)}
    return {name: text for name, text in found.items() if text}


def differing_details(runs: Sequence[RunReport]) -> list[str]:
    """The names of those that differ. A partition's seed that is always the job's says no more."""
    details = list(map(details_of, runs))
    names = [n for n in (ROWS, PARTITION_SEED) if len({x[n] for x in details if n in x}) > 1]
    seeds = zip(details, (run.facts["seed"] for run in runs), strict=True)
    is_the_jobs = all(each.get(PARTITION_SEED, seed) == seed for each, seed in seeds)
    return [name for name in names if name == ROWS or not is_the_jobs]


def scored_rows_of(run: RunReport, purpose: str) -> Hashable:
    """What tells the rows of its "test" or "validation" scores from others, if it has any."""
    if not run.is_of_table:
        return run.settings.job.get(f"{purpose}_data")
    summary = run.settings.description.summary
    chosen = (run.facts.get(name) for name in ("filter", "held out", "clients", "seed"))
    is_scored = any(name.startswith(f"{purpose}_") for name in run.metrics)
    return is_scored and (*chosen, summary and summary.rows)


class Hash(NamedTuple):
    """`explains` tells whether these settings, which differ in a run, could change its hash.

    The user's own `settings` may stand for anything, so they explain all but a hash `of_scores`.
    """

    verdict: str
    of: Callable[[RunReport], Hashable]
    explains: Callable[[set[str], RunReport], object]
    of_scores: bool = False


def _changes_code(names: set[str], run: RunReport) -> object:
    """Noise and some aggregators are made for the job's rounds and cohort."""
    loop = set() if {"aggregator", "privacy"} & run.facts.keys() else _OF_THE_LOOP
    by_round = {"rounds"} if run.settings.schedule else set()
    return names - {"seed", "partition", "secure sums"} - (loop - by_round)


def _changes_rows(names: set[str], run: RunReport) -> object:
    """A seed deals rows out anew only by a partition. A table's hash is also of its summary."""
    if run.is_of_table:
        return names - {"rounds"}
    return names & (_OF_THE_DATA if "partition" in run.facts else {"partition", "clients"})


def _changes_scored_rows(names: set[str], run: RunReport) -> object:
    return bool(run.by_client) and _changes_rows(names, run)


def _changes_first_state(names: set[str], run: RunReport) -> object:
    return names - _OF_THE_LOOP - {"partition"}


def _stored(key: str) -> Callable[[RunReport], Hashable]:
    return lambda run: str(run.settings.job.get(key) or "")


_CODE = Hash("code differs", code_of, _changes_code)
_MODEL = Hash(
    "model's code differs",
    lambda run: run.settings.model_code,
    lambda names, _: names & {"model", "layers", "loss"},
)
_DATA = Hash("data differs", _stored("data"), _changes_rows)
_TRANSFORMS = Hash("transforms differ", lambda run: run.settings.transforms, lambda *_: False)
_HASHES = (
    _CODE,
    _MODEL,
    Hash("keys differ", _stored("question"), lambda names, _: names - {"rounds"}),
    _DATA,
    _TRANSFORMS,
    Hash("validation data differs", _stored("validation_data"), _changes_scored_rows, True),
    Hash("test data differs", _stored("test_data"), _changes_scored_rows, True),
    Hash(
        "first weights differ",
        lambda run: run.settings.first_weights,
        lambda names, _: names & _OF_THE_MODEL,
    ),
    Hash(
        "first state differs",
        lambda run: "" if run.settings.first_weights else run.settings.job.get("first_state"),
        _changes_first_state,
    ),
    Hash("frozen weights differ", _stored("frozen"), lambda names, _: names & _OF_THE_MODEL),
    Hash("durations differ", _stored("durations"), lambda names, _: names & _OF_THE_DATA),
)


def unexplained(runs: Sequence[RunReport]) -> dict[str, list[str]]:
    """By verdict, a letter for each run's hash, if two differ and no setting explains that."""
    settings = list(map(settings_in, runs))
    hashes = {each: list(map(each.of, runs)) for each in _HASHES}
    left = {each: found for each, found in hashes.items() if len({*filter(None, found)}) > 1}
    found = set()
    for i, j in itertools.combinations(range(len(runs)), 2):
        a, b = runs[i], runs[j]
        have_own = a.settings.job["settings"] != b.settings.job["settings"]
        shared = settings[i].keys() & settings[j].keys()
        are_recorded = a.settings.description.arguments and b.settings.description.arguments
        names = {name for name, _ in settings[i].items() ^ settings[j].items()}
        names &= names if are_recorded else shared | _OF_OLDER_RUNS
        differing = {x for x, of in left.items() if of[i] and of[j] and of[i] != of[j]}
        own = {x for x in differing if x.of_scores or not have_own}
        own = {x for x in own if not (x.explains(names, a) or x.explains(names, b))}
        if _CODE in own or _CODE not in differing:  # so it is said already, or changes nothing
            own.discard(_MODEL)
        if _DATA in own and (_TRANSFORMS in own or differing_details([a, b])):
            own.discard(_DATA)
        found |= own
    return {each.verdict: _lettered(of) for each, of in left.items() if each in found}


def _lettered(hashes: Sequence[Hashable]) -> list[str]:
    letters = dict(zip(dict.fromkeys(filter(None, hashes)), _letters(), strict=False))
    return [letters.get(each, ABSENT) for each in hashes]


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product("ABCDEFGHIJKLMNOPQRSTUVWXYZ", repeat=length))


def abridged(texts: Sequence[str]) -> list[str]:
    """The texts, where long ones have `…` for the parts that all of their kind share."""
    kinds = defaultdict[str, list[str]](list)
    for text in dict.fromkeys(texts):
        if text not in (ABSENT, DEFAULT, NOT_RECORDED):
            kinds[_function_in(text) if len(_items(text)) == 1 else ""].append(text)
    brief: dict[str, str] = {}
    for alike in kinds.values():
        if len(alike) > 1 and max(map(len, alike)) > _BRIEF:
            brief |= zip(alike, _without_shared(alike), strict=True)
    short = [brief.get(text, text) for text in texts]
    return short if len({*short}) == len({*texts}) else list(texts)


def _without_shared(texts: list[str]) -> list[str]:
    """If all that is left of each is a call of one function, its arguments are cut in turn."""
    items = list(map(_items, texts))
    shared = set.intersection(*map(set, items))
    own = [[item for item in each if item not in shared] for each in items]
    name, *others = {_function_in(each[0]) if len(each) == 1 else "" for each in own}
    cut = dict.fromkeys(shared, "…")
    if name and not others:
        inner = _without_shared([item[len(name) + 1 : -1] for (item,) in own])
        cut |= {item: f"{name}({text})" for (item,), text in zip(own, inner, strict=True)}
    return [re.sub("…(, …)+", "…", ", ".join(cut.get(x, x) for x in each)) for each in items]


def _items(text: str) -> list[str]:
    """The parts between the commas that are outside all brackets."""
    items, depth = list[str](), 0
    for piece in text.split(", "):
        items.append(f"{items.pop()}, {piece}" if depth > 0 else piece)
        depth += sum(map(piece.count, "([{")) - sum(map(piece.count, ")]}"))
    return items


def _function_in(item: str) -> str:
    return item.partition("(")[0] if item.endswith(")") and "(" in item else ""


def names_alone(texts: Sequence[str]) -> list[str]:
    """Calls by their functions' names, wherever no other call is of the same function."""
    names = {text: re.sub(r"^(\w+)\([^()]*\)$", r"\1", text) for text in texts}
    counts = list(names.values())
    return [names[text] if counts.count(names[text]) == 1 else text for text in texts]
