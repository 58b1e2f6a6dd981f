"""The settings recorded in a run folder, and checking that a job matches them before it resumes."""

import importlib.metadata
import itertools
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

import msgspec
import numpy as np
import xxhash

from covey._version import __version__
from covey.data import Clients
from covey.data.clients import Numbered
from covey.errors import first_of, mistake, warn
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.storage import identity_hash
from covey.job.contract import MEMORY, done_in
from covey.job.job import SEEDED, Description, Job
from covey.language import closures

DATA = "data: "  # marks the hash of a variable that may differ between seeds of one experiment
# Fields of a user's configuration that may change on resuming, unless the job's code reads them.
_MAY_CHANGE = re.compile(r"[.']((?:\w+_)?(?:rounds|patience|score_every|workers))(?:'])?$")
FORMAT = 1  # of the whole folder, the history included
SECRET_NOISE = (
    "secret_noise"  # in the record of a simulation whose noise did not come from its seed
)
_IN_WORDS = {
    "data": "the clients' names or rows, or what their transforms make of those",
    "validation_data": "the validation data",
    "validation_program": "the code that validates the model",
    "test_data": "the test data",
    "durations": "the clients' durations",
    "first_state": "the first weights or state",
    SECRET_NOISE: "the source of the noise, which is the operating system only if no seed is given",
    "frozen": "the frozen weights, such as a base model",
    "program": "the round's code: the model, the loss, an optimizer, the aggregator or a setting",
    "question": "the columns, the filter, the model or another of the job's keys",
    "test_program": "the code that scores the model",
}
_CODE = ("program", "validation_program", "test_program")
_TRACERS = ("covey", "jax", "jaxlib", "optax", "torch")  # which decide what Python is traced to


def python_in(job: Job) -> dict[str, Any]:
    """The user's own functions and modules, by name."""
    found: dict[str, list[Any]] = defaultdict(list)
    for plan in job.plans:
        for body in plan.program.bodies:
            for name, code in body.python_code.items():
                found[name].append(code)
    if trainer := job.algorithm.model and job.algorithm.model.trainer:
        found[trainer.name] = [trainer.function]
    if scoring := job.scored and job.algorithm.model and job.algorithm.model.scoring:
        found["evaluate"] = [scoring.function]
    if isinstance(job.metrics, Mapping) and job.metrics:
        found["metrics"] = [dict(job.metrics)]
    if callable(job.cohort):
        found["cohort"] = [job.cohort]
    unique = {name: [*{id(part): part for part in parts}.values()] for name, parts in found.items()}
    return {name: parts[0] if len(parts) == 1 else parts for name, parts in unique.items()}


def loaders_in(job: Job) -> dict[str, Any]:
    """The user's functions that make clients' rows."""
    loaders = {f" of {purpose}": rows.loader for purpose, rows in job.scored.items()}
    return {
        f"{name}{whose}": function
        for whose, loader in ({"": job.clients.loader} | loaders).items()
        if loader
        for name, function in (("load", loader.function), ("collate", loader.collate))
        if function
    }


def digests_of(job: Job) -> dict[str, str]:
    """A hash of each function that the job's Python can call, and each variable that it can read.

    A function's name ends in `()`, and its comments and layout are ignored. So are the contents of
    PyTorch tensors (which hold the weights loaded last), random generators and mapped arrays.
    """
    of_data = {f"{DATA}{name}": digest for name, digest in _digests(loaders_in(job), "").items()}
    return _digests(python_in(job), DATA) | of_data


def _digests(roots: dict[str, Any], mark: str) -> dict[str, str]:
    """Hashes what `roots` can reach. The names of arrays and lists get the prefix `mark`."""
    reached = closures.reachable(roots)
    # A function that is installed as a library is not looked into, but its own code still counts.
    entered = {x.co_code for _, x in reached if isinstance(x, CodeType)}
    codes = ((name, getattr(root, "__code__", None)) for name, root in roots.items())
    reached += [(name, code) for name, code in codes if code and code.co_code not in entered]
    digests, marked = defaultdict[str, Any](xxhash.xxh3_64), set()
    named = set[str]().union(*(closures.names_in(x) for _, x in reached if isinstance(x, CodeType)))
    for path, value in reached:
        if (match := _MAY_CHANGE.search(path)) and match[1] not in named:
            continue
        if not isinstance(value, (np.memmap, *closures.GENERATORS)):
            name = f"{path}()" if isinstance(value, CodeType) else path.partition("[")[0]
            digests[name].update(f"{path} {closures.fingerprint(value)}".encode(errors="replace"))
            marked |= {name} if isinstance(value, np.ndarray | list) else set()
    return {mark * (name in marked) + name: digest.hexdigest() for name, digest in digests.items()}


class RunSettings(msgspec.Struct):
    """The contents of `run.json`.

    `job` has everything that decides a round's result, and must match for a run to resume; `rounds`
    and `patience` may change. `earlier` has the versions and code that ran earlier rounds, where
    those differed. `python` has a hash of each user's function and variable that runs as plain
    Python. `best` is the criterion for the best round, which may not change. `horizon` is the
    number of rounds for which the run chose whether to convert a module. `schedule` has eight
    digits for each round, which are a hash of the optimizer's settings in it. `first_weights` is a
    hash of the model's part of the first state. Where the hash of the job's program depends on
    those weights, as it does for a module that PyTorch runs, `code` is one that does not.

    The rest tell runs apart, and are empty where they are not known. `model_code` is a hash of the
    model and the loss alone. `rows` counts the training rows, `transforms` is a hash of theirs,
    which counts as code on resuming, and `partition_seeds` are those of the partition and of each
    split. `is_rehearsal` is set if any round ran at the sites of a rehearsal.
    """

    format: int
    rounds: int
    patience: int | None
    job: dict[str, Any]
    versions: dict[str, str]
    description: Description = Description()
    earlier: list[dict[str, Any]] = []
    python: dict[str, str] = {}
    best: str | None = None
    score_every: int = 1
    horizon: int | None = None
    schedule: str = ""
    first_weights: str = ""
    code: str = ""
    model_code: str = ""
    rows: int | None = None
    transforms: str = ""
    partition_seeds: list[str] = []
    is_rehearsal: bool = False

    def __post_init__(self) -> None:
        privacy = self.description.privacy
        if privacy and self.has_seeded_noise and SEEDED not in privacy:
            self.description = msgspec.structs.replace(
                self.description, privacy=f"{SEEDED} {privacy}"
            )

    @property
    def has_seeded_noise(self) -> bool:
        """Whether any noise in the run could be made again by whoever knows the seed."""
        return self.job.get("place") == "simulation" and not self.job.get(SECRET_NOISE)

    @property
    def first_release(self) -> str:
        """The version of covey that began the run."""
        return str((self.earlier[0]["versions"] if self.earlier else self.versions)["covey"])

    def arguments_of(self, rounds: int) -> dict[str, str]:
        """The job's arguments in its first `rounds` rounds, with any changes that were accepted."""
        found = after = dict(self.description.arguments)
        for stage in reversed(self.earlier):
            if before := stage.get("arguments"):
                last = stage["through_round"]
                changes = {
                    n: f"{before.get(n, 'none')} until round {last}, then {found.get(n, 'none')}"
                    for n in _differing(before, after)
                }
                found, after = found | changes if last < rounds else before, before
        return found

    def code_of(self, rounds: int) -> tuple[str, ...]:
        """A fingerprint of each version of the code that ran any of the first `rounds` rounds."""
        now = {"through_round": rounds, "program": self.job["program"], "python": self.python}
        now |= {"code": self.code}
        stages: list[dict[str, Any]] = [{"through_round": 0}, *self.earlier, now]
        spans = itertools.pairwise(stages)
        used = (each for last, each in spans if each["through_round"] > last["through_round"])
        marks = (f"{x.get('code') or x['program']} {_alike(x['python'])}" for x in used)
        return tuple(dict.fromkeys(marks))


def _alike(python: dict[str, str]) -> dict[str, str]:
    return {n: x for n, x in python.items() if not n.startswith(DATA) and "seed" not in n.lower()}


def settings_of(
    job: Job, place: str, has_secret: bool = False, python: dict[str, str] | None = None
) -> RunSettings:
    """`python` is what `digests_of` gave, if the job's variables may have changed since."""
    clients, trainer = job.clients, job.algorithm.model and job.algorithm.model.trainer
    equations = () if trainer else job.plan.program.equations  # which makes its own batches
    batchings = [e.settings for e in equations if e.intrinsic is op.BATCHES]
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
        "test_data": None,
        "first_state": _digest([*_first_state(job), *job.initial_client_state]),
        "frozen": sorted({body.digest for body in job.program.bodies if body.digest}),
        "program": identity_hash(job.plan.program),
        "test_program": None,
    }
    for each in job.evaluations:
        identity[f"{each.purpose}_data"] = _digest_of(job.scored[each.purpose])
        identity[f"{each.purpose}_program"] = identity_hash(each.plan.program)
    identity |= {SECRET_NOISE: True} if has_secret else {}
    privacy = job.guarantee.in_words(job.rounds) if job.guarantee else ""
    is_at_hand = not clients.source or clients.source.stand_ins
    partition = clients.partition if is_at_hand else ""
    arguments = job.description.arguments | ({"partition": partition} if partition else {})
    description = msgspec.structs.replace(job.description, privacy=privacy, arguments=arguments)
    model = job.algorithm.model
    weights = _digest(trees.split((model.params, model.buffers))[1]) if model else ""
    code = ""
    if model and model.pytorch and any(body.python_code for body in job.plan.program.bodies):
        code = identity_hash(job.plan.program, model.pytorch.fingerprints())
    python = digests_of(job) if python is None else python
    by_round = zip(*filter(None, (body.schedule for body in job.plan.program.bodies)), strict=True)
    schedule = "".join(_digest(settings)[:8] for settings in by_round)
    horizon = job.horizon if isinstance(job.horizon, int) else None
    more: Any = description, [], python, job.best, job.score_every, horizon, schedule, weights, code
    more += (model.code if model else "",)
    more += _of_the_rows(clients) if place == "simulation" else ()
    versions = installed_versions(*["torch"] * bool(model and model.has_tensors))
    return RunSettings(FORMAT, job.rounds, job.patience, identity, versions, *more)


def _of_the_rows(clients: Clients) -> tuple[int | None, str, list[str]]:
    """`rows`, `transforms` and `partition_seeds`, for which no client is loaded."""
    loader = clients.loader
    sizes = loader.sizes if loader else np.diff(clients.table.bounds)
    transforms = loader.transforms if loader and (loader.is_random or loader.function) else "none"
    return None if sizes is None else int(sizes.sum()), transforms, list(map(str, clients._seeds))


def installed_versions(*more: str) -> dict[str, str]:
    names = "jax", "jaxlib", "optax", "numpy", *more
    libraries = {name: importlib.metadata.version(name) for name in names}
    return {"covey": __version__, **libraries, "python": platform.python_version()}


def continued(
    stored: RunSettings, new: RunSettings, rounds: int, where: str, accept_changes: bool = False
) -> RunSettings:
    """The settings for resuming after `rounds` rounds. Refuses a different job, saying how."""
    if "question" in new.job and "question" not in stored.job:
        stored = _as_a_question(stored, new)
    if stored.best and stored.best != new.best and not _differing(stored.job, new.job):
        raise mistake(
            f"{where} has kept its best round by {stored.best}, and this job asks for {new.best}",
            "The other rounds' weights are gone. Use another folder, or put `best` back.",
        )
    differing, edited = _differing(stored.job, new.job), _edited(stored, new)
    changed = [name for name, was in stored.versions.items() if new.versions.get(name, was) != was]
    # The hash of the data has one draw of a few rows, which a rare transform may not touch.
    if stored.transforms and new.transforms not in ("", stored.transforms) and not changed:
        edited = [*(edited or ()), "the data set or its transforms"]
    if stored.schedule[: 8 * min(rounds, new.rounds)] != new.schedule[: 8 * rounds]:
        edited = [*(edited or ()), "the optimizer's schedule"]
    is_code_alone, is_retraced = set(differing) <= set(_CODE), bool(set(changed) & set(_TRACERS))
    if not is_code_alone or (not accept_changes and (edited or (differing and not is_retraced))):
        can_accept = is_code_alone and new.job["place"] == "simulation"
        raise mistake(
            f"{where} holds a run of a different job, which is left as it is. These differ:",
            *_changes(*_in_words(stored.description, new.description), {}),
            *_changes(_without_lists(stored.job), _without_lists(new.job), _IN_WORDS),
            *_changes(stored.job["settings"], new.job["settings"], {}),
            f"- in the job's Python: {first_of(edited)}" if edited else "",
            "Use another folder, or put the job back as it was.",
            "If the change is meant, pass accept_changes=True or --accept-changes." * can_accept,
        )
    is_unknown = edited is None or (bool(differing) and is_retraced)
    if changed:
        versions = ", ".join(f"{name} {stored.versions.get(name)}" for name in changed)
        unchecked = ", so its code cannot be compared with this job's" * is_unknown
        warn(f"the run in {where} was made with {versions}{unchecked}")
    is_other = bool(changed or edited or differing)
    if rounds == new.rounds and is_other:  # so the new code makes none of them
        return msgspec.structs.replace(stored, rounds=rounds)
    past = {"through_round": rounds, "versions": stored.versions, "python": stored.python}
    past |= {name: stored.job.get(name) for name in _CODE}
    past |= {"arguments": stored.description.arguments, "code": stored.code}
    python = new.python if edited or edited is None else stored.python
    earlier = [*stored.earlier, past] if is_other else stored.earlier
    is_rehearsal = stored.is_rehearsal or (new.is_rehearsal and rounds < new.rounds)
    return msgspec.structs.replace(
        new, earlier=earlier, python=python, best=stored.best, is_rehearsal=is_rehearsal
    )


def _in_words(stored: Description, new: Description) -> tuple[dict[str, str], dict[str, str]]:
    """What both say of their jobs. An older run has no arguments on record."""
    if not stored.arguments:
        return stored.facts, new.facts
    return stored.facts | stored.arguments, new.facts | new.arguments


def _as_a_question(stored: RunSettings, new: RunSettings) -> RunSettings:
    """Migrates a table's run from before covey 0.4, whose hashes were of code and rows.

    It is the same job if it has the same facts and rows, and prepares the columns alike.
    """

    def marks(settings: RunSettings) -> Any:
        about, job = settings.description, settings.job
        found, preparation = msgspec.to_builtins((about.summary or {}, about.preparation or {}))
        scales = preparation.get("scales", {}).items()
        rounded = {n: [float(f"{x[k]:.5g}") for k in ("center", "spread")] for n, x in scales}
        kept = [job[name] for name in ("place", "seed", "clients", "delta")]
        facts = {name: text.partition(", picked")[0] for name, text in about.facts.items()}
        return kept, facts, found.get("rows"), rounded, preparation.get("classes")

    if not stored.description.preparation or marks(stored) != marks(new):
        return stored
    return msgspec.structs.replace(
        stored, job=new.job | {"program": stored.job["program"]}, python={}
    )


def _edited(stored: RunSettings, new: RunSettings) -> list[str] | None:
    """The functions and variables that differ, or None if their hashes cannot be compared.

    A name that the record lacks is one that the run changes itself.
    """
    pythons = {each.versions.get("python", "").rpartition(".")[0] for each in (stored, new)}
    hashed_text = stored.versions.get("covey", "").startswith("0.1.")  # and not bytecode
    if stored.python and (len(pythons) > 1 or hashed_text):
        return None
    differing = (n for n, digest in stored.python.items() if new.python.get(n, digest) != digest)
    return [f"`{name.removeprefix(DATA)}`" for name in differing]


def _changes(old: dict[str, Any], new: dict[str, Any], words: dict[str, str]) -> list[str]:
    names = (name for name in _differing(old, new) if name != "settings" or not words)
    return [f"- {words.get(n) or f'{n}: {old.get(n)}, now {new.get(n)}'}" for n in names]


def _without_lists(job: dict[str, Any]) -> dict[str, Any]:
    """A round may make batches more than once, and so has a list of each of their settings."""
    listed = {name: job.get(name, ()) for name in ("batch_size", "epochs", "steps")}
    return job | {name: " and ".join(map(str, each)) or None for name, each in listed.items()}


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in new | old if old.get(name) != new.get(name)]


def _first_state(job: Job) -> list[Any]:
    """The initial state without damping's state or `done`, which an upgrade may add to a run."""
    slot = job.plan.round.state
    done = done_in(slot)
    return [
        array
        for path, var, array in zip(slot.paths, slot.vars, job.initial_state, strict=True)
        if not path.startswith(f"{MEMORY}.Damping") and var is not done
    ]


def _digest_of(clients: Clients) -> str:
    """Hashes the clients' names and rows. If they load on demand, only one's rows are read."""
    names = len(clients) if isinstance(clients.names, Numbered) else clients.names
    source = [np.frombuffer(clients.loader.identity.encode(), np.uint8)] if clients.loader else []
    return _digest([np.array(names), clients.table.bounds, *clients.table.columns, *source])


def _digest(arrays: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
