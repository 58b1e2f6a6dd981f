"""A job through a real coordinator and a real site for each client, on loopback."""

import asyncio
import shutil
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import msgspec
import psutil

from covey import wire
from covey.cli.coordinator import follow
from covey.cli.processes import Processes
from covey.compiler.plan import Plan
from covey.errors import CoveyError
from covey.federation import authority, client, identity
from covey.federation.authority import Authority
from covey.federation.certificates import Role, checked_name
from covey.federation.database import sole_use
from covey.federation.link import Link, persistently
from covey.federation.messages import Hello, JobStatus
from covey.federation.offers import Terms
from covey.runtime.checkpoint import plain
from covey.runtime.folder import RunFolder
from covey.runtime.installed import python_names
from covey.runtime.job import Job
from covey.runtime.settings import settings_of
from covey.runtime.submission import Submission, clients_by_purpose, submission_of
from covey.site.workspace import Workspace
from covey.types import CLIENTS, SERVER, Placement
from covey.wire import files

_BYTES_A_SITE = 400 * 10**6
_LOADER = """\
from pathlib import Path

from covey import wire


def train():
    return wire.load(Path(__file__).with_name("train.covey"))


def test():
    return wire.load(Path(__file__).with_name("test.covey"))
"""


def rehearse(job: Job, job_file: Path, terms: Terms, out: Path) -> JobStatus:
    """The keys and the copies of the rows are removed afterwards. Logs and states stay in `out`."""
    names = _site_names(job)
    run = RunFolder(out)
    with run.claimed(settings_of(job, "sites")):  # which refuses another job's folder at once
        (kept := run.path / "rehearsal").mkdir(exist_ok=True)
    with (
        sole_use(kept),
        _scratch(kept / "scratch") as folder,
        closing(Processes()) as processes,
    ):
        job_file = job_file.absolute()
        issuer = authority.create(folder, ["127.0.0.1"], _free_port())
        python = (f"--python={name}={job_file}" for name in _python_names(job, SERVER))
        processes.start(kept / "coordinator.log", "server", folder / "coordinator", *python)

        admin = identity.Identity(folder / "admin")
        data_sets = {purpose: purpose for purpose in clients_by_purpose(job)}
        submission = submission_of(job, job_file.name, terms, data_sets, admin)
        id = submission.offer.id()
        (folder / "coordinator" / "runs").mkdir()
        (folder / "coordinator" / "runs" / id).symlink_to(run.path)
        for number, name in enumerate(names):
            state = kept / f"{number}-{quote(name, safe='')}"
            _set_up_site(job, job_file, issuer, name, folder / str(number), state)
            _carry_over(state, id)
            processes.start(state / "site.log", "site", folder / str(number))
        return asyncio.run(processes.during(_run(Link(admin), submission)))


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A private folder. If a kill leaves it behind, the next rehearsal removes it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _site_names(job: Job) -> list[str]:
    everyone = clients_by_purpose(job).values()
    for clients in everyone:
        clients.at_hand()
    names = list(
        dict.fromkeys(checked_name(name) for clients in everyone for name in clients.names)
    )
    if len(names) > (room := psutil.virtual_memory().available // _BYTES_A_SITE):
        raise CoveyError(
            f"a rehearsal starts a site for each of the job's {len(names)} clients, and this "
            f"machine has memory for about {room}. Rehearse with fewer clients."
        )
    return names


def _python_names(job: Job, placement: Placement) -> set[str]:
    plans: list[Plan] = [job.plan, *([job.evaluation.plan] if job.evaluation else [])]
    return {name for plan in plans for name in python_names(plan, placement)}


def _set_up_site(
    job: Job, job_file: Path, issuer: Authority, name: str, folder: Path, state: Path
) -> None:
    """A site whose owner allows all that the job does."""
    member = issuer.sign(identity.enrol(folder, name), Role.SITE)
    issuer.hand_out(member, folder / identity.CERTIFICATE)
    (folder / "rows.py").write_text(_LOADER)
    data = {}
    for purpose, clients in clients_by_purpose(job).items():
        if name in clients.names:
            wire.dump(plain(clients[name]), folder / f"{purpose}.covey")
            data[purpose] = {"loader": f"rows.py:{purpose}", "row": str(clients.row)}
    policy = {"approve_from": ["admin"], "metrics": ["*"], "min_cohort": 1, "min_examples": 0}
    settings = {
        "state": str(state),
        "data": data,
        "python": dict.fromkeys(_python_names(job, CLIENTS), str(job_file)),
        "policy": policy | {"max_bytes": 2**62, "unknown_sizes": True},
    }
    (folder / "site.toml").write_bytes(msgspec.toml.encode(settings))


def _carry_over(state: Path, id: str) -> None:
    """Each rehearsal submits a new job, which takes over a site's states from the last."""
    with files.explaining(state):
        new = Workspace.of(state, id)
        new.folder.parent.mkdir(parents=True, exist_ok=True)
        for earlier in list(new.folder.parent.iterdir())[:1]:
            earlier.rename(new.folder)
            new.offer.unlink(missing_ok=True)


async def _run(link: Link, submission: Submission) -> JobStatus:
    async with link:
        await persistently(lambda: link.ask("GET", "/hello", Hello))
        return await follow(link, (await client.submit(link, submission)).id)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
