"""The record of what a run is a run of, and telling whether a job is the same one."""

import importlib.metadata
import inspect
import itertools
import platform
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import xxhash

from covey.data import Clients
from covey.data.loaders import Numbered
from covey.errors import mistake, warn
from covey.ir import intrinsics as op
from covey.ir.bodies import PythonBody
from covey.ir.storage import bodies_of, content_hash
from covey.runtime.description import Description
from covey.runtime.job import Job

FORMAT = 1  # of the whole folder, the history included

_IN_WORDS = {
    "data": "the clients' names or rows",
    "test_data": "the test data",
    "durations": "the clients' durations",
    "first_state": "the first weights or state",
    "frozen": "the frozen weights, such as a base model",
    "program": "the round's code: the model, the loss, an optimizer, the aggregator or a setting",
    "test_program": "the code that scores the model",
}
_CODE = ("program", "test_program")
_TRACERS = ("covey", "jax", "jaxlib", "optax")  # whose versions decide what Python is traced to


class Settings(msgspec.Struct):
    """`job` holds all that decides a round's result. How many rounds there are may change.

    `earlier` has the versions and the code that made the first rounds, where those were others.
    `python` has a hash of the text of each of the user's functions that runs as plain Python.
    """

    format: int
    rounds: int
    patience: int | None
    job: dict[str, Any]
    versions: dict[str, str]
    description: Description = Description()
    earlier: list[dict[str, Any]] = []
    python: dict[str, str] = {}

    def code_of(self, rounds: int) -> tuple[str, ...]:
        """A text for each version of the code that made any of so many rounds."""
        now = {"through_round": rounds, "program": self.job["program"], "python": self.python}
        stages: list[dict[str, Any]] = [{"through_round": 0}, *self.earlier, now]
        spans = itertools.pairwise(stages)
        used = (each for last, each in spans if each["through_round"] > last["through_round"])
        return tuple(dict.fromkeys(f"{each['program']} {each['python']}" for each in used))


def settings_of(job: Job, place: str) -> Settings:
    clients, trainer = job.clients, job.algorithm.model and job.algorithm.model.trainer
    equations = () if trainer else job.plan.program.equations  # which makes its own batches
    batchings = [e.settings for e in equations if e.intrinsic is op.BATCHES]
    python = [body for body in bodies_of(job.program) if isinstance(body, PythonBody)]
    some = range(0, len(clients), len(clients) // 1000 + 1)
    identity = {
        "place": place,
        "seed": job.seed if job.seed < 2**53 else str(job.seed),  # which all readers of JSON keep
        "settings": job.settings,
        "clients": len(clients),
        **job.sampler.settings,
        "delta": job.guarantee and job.guarantee.budget.delta,
        "faulty_clients": len(job.faulty),
        "buffer": job.buffer and job.buffer.size,
        "max_staleness": job.buffer and job.buffer.max_staleness,
        "durations": job.durations and _digest([np.array([*map(job.durations, some)])]),
        "batch_size": [batching["size"] for batching in batchings],
        "epochs": [batching["epochs"] for batching in batchings],
        "steps": [batching["steps"] for batching in batchings],
        "data": _digest_of(clients),
        "test_data": None if job.test is None else _digest_of(job.test),
        "first_state": _digest([*job.initial_state, *job.initial_client_state]),
        "frozen": sorted({body.name.partition("#")[2] for body in python if "#" in body.name}),
        "program": content_hash(job.plan.program),
        "test_program": job.evaluation and content_hash(job.evaluation.plan.program),
    }
    packages = (*_TRACERS, "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    versions["python"] = platform.python_version()
    privacy = job.guarantee.in_words(job.rounds) if job.guarantee else ""
    description = msgspec.structs.replace(job.description, privacy=privacy)
    functions = {body.name.partition("#")[0]: body.function for body in python}
    functions |= {trainer.name: trainer.function} if trainer else {}
    texts = {name: _digest_of_text(function) for name, function in functions.items()}
    return Settings(FORMAT, job.rounds, job.patience, identity, versions, description, [], texts)


def continued(stored: Settings, new: Settings, rounds: int, where: str) -> Settings:
    """The settings for going on after `rounds`. A different job is refused, with what differs."""
    differing, changed = _differing(stored.job, new.job), _differing(stored.versions, new.versions)
    if differing and not (set(differing) <= set(_CODE) and set(changed) & set(_TRACERS)):
        raise mistake(
            f"{where} holds a run of a different job, which is left as it is. These differ:",
            *_changes(stored.description.facts, new.description.facts, {}),
            *_changes(stored.job, new.job, _IN_WORDS),
            *_changes(stored.job["settings"], new.job["settings"], {}),
            "Use another folder, or put the job back as it was.",
        )
    if edited := _differing(stored.python, new.python):
        warn(
            f"`{edited[0]}` has changed since the first {rounds} rounds in {where}, which stay. "
            "For a run of the new one, use another folder."
        )
    if changed:
        versions = ", ".join(f"{name} {stored.versions.get(name)}" for name in changed)
        unchecked = ", so its code cannot be compared with this job's" * bool(differing)
        warn(f"the run in {where} was made with {versions}{unchecked}")
    if rounds == new.rounds and (changed or edited):  # so the new code makes none of them
        return msgspec.structs.replace(stored, rounds=rounds)
    past = {"through_round": rounds, "versions": stored.versions, "python": stored.python}
    past |= {name: stored.job.get(name) for name in _CODE}
    return msgspec.structs.replace(new, earlier=stored.earlier + [past] * bool(changed or edited))


def _changes(old: dict[str, Any], new: dict[str, Any], words: dict[str, str]) -> list[str]:
    names = (name for name in _differing(old, new) if name != "settings" or not words)
    return [f"- {words.get(n) or f'{n}: {old.get(n)}, now {new.get(n)}'}" for n in names]


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in new | old if old.get(name) != new.get(name)]


def _digest_of_text(function: Callable[..., Any]) -> str:
    """Of its source and the plain values that it names, seeds apart, but not of what it calls."""
    try:
        named, source = inspect.getclosurevars(function), inspect.getsource(function)
    except (TypeError, OSError, ValueError):  # it is no plain function, or has no file
        return ""
    values = sorted({**named.globals, **named.nonlocals}.items())
    plain = [(name, x) for name, x in values if _is_plain(x) and "seed" not in name.lower()]
    return xxhash.xxh3_128_hexdigest(f"{source}{plain}".encode(errors="replace"))


def _is_plain(value: Any) -> bool:
    """A list is not, since one that a function names is more often its log than its settings."""
    parts = (
        value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
    )
    return all(isinstance(part, int | float | str | None) for part in parts)


def _digest_of(clients: Clients) -> str:
    """Of clients that are loaded as needed, it covers only the rows of one."""
    names = len(clients) if isinstance(clients.names, Numbered) else clients.names
    source = [np.frombuffer(clients.loader.identity.encode(), np.uint8)] if clients.loader else []
    return _digest([np.array(names), clients.table.bounds, *clients.table.columns, *source])


def _digest(arrays: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
