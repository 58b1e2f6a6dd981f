"""Reading a job from its file."""

from pathlib import Path
from typing import Annotated

import typer

import covey as cv

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A Python file that defines `job`.")]


def load_job(path: Path) -> "cv.Job":
    """Run a Python file as an import would, and return the `job` that it defines."""
    if not path.is_file():
        raise cv.CoveyError(f"there is no file {path}")
    if path.suffix.lower() != ".py":
        raise cv.CoveyError(f"{path} is not a Python file; a job is a .py file that defines `job`")
    from covey.runtime.installed import run_file

    job = run_file(path).get("job")
    if not isinstance(job, cv.Job):
        raise cv.CoveyError(
            f"{path} does not define `job` as a cv.Job\n"
            "  Add `job = cv.Job(algorithm, clients, rounds=...)` at its top level, outside any "
            '`if __name__ == "__main__"`.'
        )
    return job
