"""Reading a job from its file."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

import covey as cv
from covey.errors import mistake, user_line

if TYPE_CHECKING:
    from covey.tabular.composing import Composer

_EXTRAS = {"sklearn": "scikit-learn", "torch": "torch"}  # by the modules that jobs import


def is_toml(path: Path) -> bool:
    if not path.is_file():
        raise cv.CoveyError(f"there is no file {path}")
    if path.suffix.lower() not in (".py", ".toml"):
        raise cv.CoveyError(
            f"{path} is no job, which is a .toml file or a .py file that defines `job`"
        )
    return path.suffix.lower() == ".toml"


def load_table(path: Path, is_local: bool, tell: Callable[[str], None]) -> "Composer":
    """Load a TOML job. Its rows are in local files if it `is_local`, and otherwise at sites."""
    if not is_toml(path):
        raise cv.CoveyError(f"this needs a TOML file, and not {path}. In Python, use cv.Study.")
    from covey.tabular.composing import Composer
    from covey.tabular.spec import read_spec

    return Composer(read_spec(path), path, is_local, tell)


def job_from(given: "cv.Job | str | os.PathLike[str]") -> "cv.Job":
    """A job as it is given, or from the Python file at a path."""
    if isinstance(given, str | os.PathLike):
        return load_job(Path(given))
    if not isinstance(given, cv.Job):
        advice = "A cv.Study has its own `rehearse` and `connect`." * isinstance(given, cv.Study)
        raise mistake(f"this takes a cv.Job or a job's file, not a {type(given).__name__}", advice)
    return given


def load_job(path: Path) -> "cv.Job":
    """Load a job from a Python file, which is run as an import would."""
    from covey.ir.outcome import traceback_of
    from covey.job.installed import run_file

    try:
        job = run_file(path).get("job")
    except cv.CoveyError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            advice = f"Install it with: pip install {_EXTRAS[error.name]}"
            raise mistake(f"{error.name} is not installed", advice, at=user_line(error)) from None
        cause = traceback_of(error) or "".join(traceback.format_exception_only(error))
        raise mistake(f"{path} failed", cause, at="") from None
    if not isinstance(job, cv.Job):
        raise cv.CoveyError(
            f"{path} does not define `job` as a cv.Job\n"
            "  Add `job = cv.Job(algorithm, clients, rounds=...)` at its top level, outside any "
            '`if __name__ == "__main__"`.'
        )
    job.description = msgspec.structs.replace(job.description, title=path.name)
    return job
