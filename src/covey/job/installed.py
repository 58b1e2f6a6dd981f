"""Loading the Python code that a plan only names, from files that a party's owner has allowed."""

import functools
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.compiler import plan_of
from covey.compiler.plan import Plan
from covey.errors import CoveyError
from covey.federation.messages import Purpose
from covey.ir.bodies import Body, Saved
from covey.job.job import Job
from covey.language.body_tracing import DeclaredFunction
from covey.types import CLIENTS, Placement


def run_file(path: Path) -> dict[str, Any]:
    """Run a Python file as an import would, and return what it defines."""
    folder = str(path.resolve().parent)  # first, so that the file can import its neighbours
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    return runpy.run_path(str(path), run_name="covey_job")


def python_names(plan: Plan, placement: Placement) -> list[str]:
    """The names that an owner must allow, for a party at `placement` to run its part."""
    return sorted({body.name for body in _needed(plan, placement)})


def require_allowed(plan: Plan, placement: Placement, allowed: Mapping[str, Path]) -> None:
    """Raises if the plan needs Python code that has no allowed file. No code is run."""
    names = python_names(plan, placement)
    if missing := [name for name in names if name not in allowed]:
        advice = (
            f'. To allow it, put the submitted file here, add `{missing[0]} = "FILE"` under '
            "[python] in site.toml, and restart the site"
        ) * (placement is CLIENTS)
        raise CoveyError(f"it needs the Python code {', '.join(map(repr, missing))}{advice}")
    for name in names:
        if not allowed[name].is_file():
            raise CoveyError(f"{name!r} is to come from {allowed[name]}, which is missing")


def supplied(
    plan: Plan,
    placement: Placement,
    allowed: Mapping[str, Path],
    purpose: Purpose,
    run: Callable[[Path], dict[str, Any]] = run_file,
) -> Plan:
    """A loaded plan, with the Python bodies at `placement` taken from the files that are allowed.

    A file defines a function of that name with `@cv.python`, or else a `job` that has such a body.
    This runs the files, so it is for a job that has passed every check and is approved.
    """
    require_allowed(plan, placement, allowed)

    @functools.cache
    def installed(path: Path) -> dict[Saved, list[Body]]:
        bodies = defaultdict(list)
        for body in _bodies_in(run(path), purpose):
            if not body.is_portable:
                bodies[body.sendable().saved()].append(body)
        return bodies

    found = {}
    for body in _needed(plan, placement):
        path = allowed[body.name]
        if not (candidates := installed(path)[body.saved()]):
            what = f"{path} has no `{body.name}` like the job's"
            frozen = ", and the same frozen weights, such as a base model" if body.digest else ""
            raise CoveyError(f"{what}. Install the same file as was submitted{frozen}.")
        found[body] = candidates.pop(0) if len(candidates) > 1 else candidates[0]
    return plan_of(plan.program.with_bodies(found)) if found else plan


def _needed(plan: Plan, placement: Placement) -> list[Body]:
    equations = (e for e in plan.program.equations if e.placement is placement)
    bodies = dict.fromkeys(body for e in equations for body in e.bodies)
    return [body.sendable() for body in bodies if not body.is_portable]


def _bodies_in(names: dict[str, Any], purpose: Purpose) -> Iterator[Body]:
    if isinstance(job := names.get("job"), Job):
        job = job.for_sites()
        plans = {each.purpose: each.plan for each in job.evaluations}
        yield from plans.get(purpose, job.plan).program.bodies
    yield from (value.body for value in names.values() if isinstance(value, DeclaredFunction))
