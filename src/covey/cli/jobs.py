"""Reading a job from its file."""

import runpy
import sys
from pathlib import Path

import covey as cv


def load_job(path: Path) -> "cv.Job":
    """Run a Python file as an import would, and return the `job` that it defines."""
    if not path.is_file():
        raise cv.CoveyError(f"there is no file {path}")
    if path.suffix.lower() != ".py":
        raise cv.CoveyError(f"{path} is not a Python file; a job is a .py file that defines `job`")
    sys.path.insert(0, str(path.resolve().parent))  # so that it can import its neighbours
    job = runpy.run_path(str(path), run_name="covey_job").get("job")
    if not isinstance(job, cv.Job):
        raise cv.CoveyError(
            f"{path} does not define `job` as a cv.Job\n"
            "  Add `job = cv.Job(algorithm, clients, rounds=...)` at its top level, outside any "
            '`if __name__ == "__main__"`.'
        )
    return job
