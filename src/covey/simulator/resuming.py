"""What a simulation keeps in its run folder, beside its rounds, in order to go on as it began."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from covey.errors import CoveyError, mistake
from covey.runtime.checkpoint import RoundRecord
from covey.runtime.folder import NOISE_KEY, RunFolder
from covey.runtime.job import Job
from covey.runtime.python_code import digests_of
from covey.runtime.rounds import Callback


def secret_for(job: Job, folder: RunFolder | None) -> bytes | None:
    """The key of a private job's noise, or None if that comes from the seed."""
    if not job.guarantee or job.is_seeded:
        return None
    if folder and (found := folder.read()):
        if folder.settings().has_seeded_noise:
            return None
        if len(key := folder.noise_key()) == 32:
            return key
        if job.guarantee.budget.bands > 1 and _can_go_on(job, len(found[1])):
            raise mistake(
                f"{folder.path} has lost its {NOISE_KEY}, which correlated noise needs to go on",
                "Put it back, or use another folder.",
            )
    return os.urandom(32)


@contextmanager
def resumable(job: Job, secret: bytes | None, folder: RunFolder) -> Iterator[Callback]:
    """Keeps the key of the noise until the budget is spent, and the record of the code true.

    A variable that changes as the job runs, such as a log, is no setting, and leaves the record.
    """
    before, is_first = digests_of(job), True

    def forget_what_changed() -> None:
        if before and (now := digests_of(job)) != before:
            settings = folder.settings()
            kept = {n: x for n, x in settings.python.items() if now.get(n) == before.get(n)}
            folder.write_settings(msgspec.structs.replace(settings, python=kept))

    def after_round(record: RoundRecord) -> None:
        nonlocal is_first
        if is_first:  # so that it is done even if the process is killed
            is_first = False
            forget_what_changed()

    if secret:
        folder.keep_noise_key(secret)
    try:
        yield after_round
    finally:
        with suppress(CoveyError):  # as on a full disk, whose own error says more
            forget_what_changed()
    found = secret and folder.read()
    if found and job.guarantee and not job.guarantee.allows(len(found[1]) + 1):
        folder.keep_noise_key(None)


def _can_go_on(job: Job, done: int) -> bool:
    return bool(done < job.rounds and job.guarantee and job.guarantee.allows(done + 1))
