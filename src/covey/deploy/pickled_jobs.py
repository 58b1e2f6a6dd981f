"""A file for a job that has none, as in a notebook, so that a rehearsal's sites can run its Python.

Only this user's own processes read the pickle, from a private folder. Real sites never get one.
"""

import copy
import sys
import threading
from pathlib import Path
from typing import Any

import cloudpickle

from covey.errors import mistake
from covey.job.job import Job
from covey.runtime.submission import clients_by_purpose
from covey.wire import files

_TRACED = "program", "plan", "evaluations", "compiled"  # which each process makes again
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_FILE = """\
import sys

sys.path[:] = {path!a}

from covey.deploy.pickled_jobs import read_job

job = read_job({pickle!a})
"""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        make = _LOCKS.get(type(value))
        return (make, ()) if make else super().reducer_override(value)


def write_job(job: Job, file: Path) -> None:
    """Writes a Python file that defines `job`, and beside it a pickle that the file loads."""
    untraced, pickle = copy.copy(job), file.with_suffix(".pickle")
    for name in _TRACED:
        vars(untraced).pop(name, None)
    with files.replacing(pickle, sync=False) as target:
        try:
            _Pickler(target).dump(untraced)
            target.flush()
            _loaded(target.name)  # so that a fault shows here, and not only in the sites' logs
        except OSError:
            raise
        except Exception as error:
            raise mistake(
                f"the sites need this job's Python, which cannot be copied to them: {error}",
                'Define `job` in a file, and give its path, as in cv.rehearse("job.py").',
            ) from error
    path = [str(Path(entry).absolute()) for entry in sys.path]
    with files.replacing(file, sync=False) as target:
        target.write(_FILE.format(path=path, pickle=str(pickle)).encode())


def _loaded(pickle: str) -> Job:
    with open(pickle, "rb") as file:
        job: Job = cloudpickle.load(file)
    return job


def read_job(pickle: str) -> Job:
    job = _loaded(pickle)
    return job.rebuilt(job.algorithm, clients_by_purpose(job))
