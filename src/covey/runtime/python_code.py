"""The parts of a job that run as plain Python, where no trace shows what they do."""

import re
from collections import defaultdict
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np
import xxhash

from covey.language import closures
from covey.runtime.job import Job

DATA = "data: "  # before the name of what may differ between runs that are alike but for a seed
# Settings of the job that lie beside others in a configuration, and count only if code names them.
_MAY_CHANGE = re.compile(r"[.']((?:\w+_)?(?:rounds|patience|workers))(?:'])?$")


def python_in(job: Job) -> dict[str, Any]:
    """The user's own functions and modules, by name."""
    found: dict[str, list[Any]] = defaultdict(list)
    for plan in job.plans:
        for body in plan.program.bodies:
            for name, code in body.python_code.items():
                found[name].append(code)
    if trainer := job.algorithm.model and job.algorithm.model.trainer:
        found[trainer.name] = [trainer.function]
    if isinstance(job.metrics, Mapping) and job.metrics:
        found["metrics"] = [dict(job.metrics)]
    if callable(job.cohort):
        found["cohort"] = [job.cohort]
    unique = {name: [*{id(part): part for part in parts}.values()] for name, parts in found.items()}
    return {name: parts[0] if len(parts) == 1 else parts for name, parts in unique.items()}


def loaders_in(job: Job) -> dict[str, Any]:
    """The user's functions that make clients' rows."""
    loaders = {"load": job.clients.loader, "load of test": job.test and job.test.loader}
    return {name: x.function for name, x in loaders.items() if x and x.function}


def digests_of(job: Job) -> dict[str, str]:
    """A hash of each function that the job's Python can call, and each variable that it can read.

    A function's name ends in `()`, and its comments and layout do not count. Nor do tensors, which
    hold whatever weights were loaded last, random generators, or arrays that stay on disk.
    """
    of_data = {f"{DATA}{name}": digest for name, digest in _digests(loaders_in(job), "").items()}
    return _digests(python_in(job), DATA) | of_data


def _digests(roots: dict[str, Any], mark: str) -> dict[str, str]:
    """The name of an array or a list gets the `mark`."""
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
