"""Rehearsing a job on loopback, with a real coordinator and a real site for each client."""

import asyncio
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import psutil
import xxhash

from covey import wire
from covey.data.columns import Columns
from covey.data.random_data import RandomData, fixed
from covey.deploy.job_files import is_study, load_job
from covey.deploy.processes import Processes
from covey.deploy.refusals import default_refusals
from covey.deploy.submitting import Callbacks, follow, terms_of
from covey.errors import CoveyError
from covey.federation import authority, client, identity
from covey.federation.authority import Authority
from covey.federation.identity import Role, checked_name
from covey.federation.link import Link, retrying
from covey.federation.offers import Terms
from covey.job.contract import plain
from covey.job.installed import python_names
from covey.job.job import Job
from covey.runs.checkpoint import RoundRecord
from covey.runs.folder import RunFolder
from covey.runs.run import open_run
from covey.runs.settings import settings_of
from covey.runtime.masks import Masks, is_on_table
from covey.runtime.submission import Submission, clients_by_purpose, submission_of, terms_for
from covey.site.orders import Workspace
from covey.tabular.spec import read_spec
from covey.types import CLIENTS, SERVER, Placement
from covey.wire import files

_BYTES_A_SITE = 400 * 10**6
_START = 600  # seconds that the coordinator has to start, beside all the sites
_LOADER = """\
from pathlib import Path

from covey import wire


def train():
    return wire.load(Path(__file__).with_name("train.covey"))


def test():
    return wire.load(Path(__file__).with_name("test.covey"))
"""
_RANDOM_LOADER = """\
from covey.deploy.rehearsal import random_rows


def train():
    return random_rows(*{!a})
"""


class Rehearsal(ExitStack):
    """A temporary federation on this machine, whose processes start with its first job.

    A table's survey and its training share them. The keys and any copies of the rows are removed
    afterwards. Logs and states stay in `out`.
    """

    def __init__(
        self,
        job_file: Path,
        out: Path,
        quorum: int | None,
        options: dict[str, float],
        callbacks: Callbacks,
    ) -> None:
        super().__init__()
        self._job_file, self._run = job_file.absolute(), RunFolder(out)
        self._quorum, self._options, self._callbacks = quorum, options, callbacks
        self._kept, self._states = self._run.path / "rehearsal", list[Path]()
        self._folder, self._processes = self._kept / "scratch", Processes()
        self._survey: str | None = None

    def survey(self, job: Job) -> RoundRecord:
        submission = self._submission(job, terms_for(job, 1))
        self._follow(submission, self._callbacks.without_progress())
        self._survey = submission.offer.id()
        return open_run(self._folder / "coordinator" / "runs" / self._survey).history[0]

    def train(self, job: Job) -> None:
        _site_names(job)
        quorum = 1 if self._quorum is None and is_on_table(job) else self._quorum
        terms = terms_of(job, quorum, self._options, self._survey)
        with self._run.claimed(settings_of(job, "sites")):  # which refuses another job's folder
            pass
        id = (submission := self._submission(job, terms)).offer.id()
        for line in Masks(job, terms.quorum).in_words():
            self._callbacks.say(f"note: {line}")
        if not is_on_table(job):
            for refusal in default_refusals(job, submission.offer.offer(), self._job_file):
                self._callbacks.say(f"note: {refusal}")
        (self._folder / "coordinator" / "runs" / id).symlink_to(self._run.path)
        for state in self._states:
            _carry_over(state, id, self._survey)
        self._follow(submission, self._callbacks)

    def _submission(self, job: Job, terms: Terms) -> Submission:
        if not self._states:
            self._start(job)
        data_sets = {purpose: purpose for purpose in clients_by_purpose(job)}
        return submission_of(job, job.description.title[:200], terms, data_sets, self._admin())

    def _start(self, job: Job) -> None:
        names, folder = _site_names(job), self._folder
        for context in (files.sole_use(self._kept), _scratch(folder), closing(self._processes)):
            self.enter_context(context)
        issuer = authority.create(folder, ["127.0.0.1"], _free_port())
        (folder / "coordinator" / "runs").mkdir()
        python = (f"--python={name}={self._job_file}" for name in _python_names(job, SERVER))
        self._processes.start(
            self._kept / "coordinator.log", "server", folder / "coordinator", *python
        )
        for number, name in enumerate(names):
            self._states.append(state := self._kept / f"{number}-{quote(name, safe='')}")
            state.mkdir(exist_ok=True)
            _set_up_site(job, self._job_file, issuer, name, folder / str(number), state)
            self._processes.start(state / "site.log", "site", folder / str(number))

    def _admin(self) -> identity.Identity:
        return identity.Identity(self._folder / "admin")

    def _follow(self, submission: Submission, callbacks: Callbacks) -> None:
        async def run() -> None:
            async with Link(self._admin()) as link:
                await retrying(link.hello, seconds=_START)
                await follow(link, (await client.submit(link, submission)).id, callbacks)

        asyncio.run(self._processes.during(run()))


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
        clients.require_at_hand()
    room, count = psutil.virtual_memory().available // _BYTES_A_SITE, max(map(len, everyone))
    if count <= room:  # there may be too many even to list
        names = list(dict.fromkeys(checked_name(n) for clients in everyone for n in clients.names))
        if (count := len(names)) <= room:
            return names
    raise CoveyError(
        f"a rehearsal starts a site for each of the job's {count:,} clients, and this machine has "
        f"memory for about {room}. Rehearse with fewer clients."
    )


def _python_names(job: Job, placement: Placement) -> set[str]:
    return {name for plan in job.plans for name in python_names(plan, placement)}


def _set_up_site(
    job: Job, job_file: Path, issuer: Authority, name: str, folder: Path, state: Path
) -> None:
    """Enrol a site, with a policy that refuses nothing and has the default `min_cell`."""
    member = issuer.sign(identity.enrol(folder, name), Role.SITE)
    issuer.hand_out(member, folder / identity.CERTIFICATE)
    data = (
        {"train": _table_at(job_file, name)}
        if is_study(job_file)
        else _copies(job, job_file, name, folder)
    )
    policy = {"approve_from": ["admin"], "min_quorum": 1, "min_rows": 0}
    policy |= {"min_cell": 0} if is_on_table(job) else {}
    settings = {
        "state": str(state),
        "data": data,
        "python": dict.fromkeys(_python_names(job, CLIENTS), str(job_file)),
        "policy": policy | {"max_bytes": 2**62, "unknown_sizes": True},
    }
    (folder / "site.toml").write_bytes(msgspec.toml.encode(settings))


def _table_at(job_file: Path, site: str) -> dict[str, Any]:
    """The [data] entry by which a site reads its own table in place."""
    data = read_spec(job_file).data
    given = {name: getattr(data, name) for name in ("client", "header", "sheet")}
    given["decimal"] = data.notation.decimal_at(site)
    return {"file": str(data.path_of(site, job_file))} | {k: v for k, v in given.items() if v}


def _copies(job: Job, job_file: Path, site: str, folder: Path) -> dict[str, Any]:
    (folder / "rows.py").write_text(_LOADER)
    data: dict[str, Any] = {}
    for purpose, clients in clients_by_purpose(job).items():
        if site not in clients.names:
            continue
        rows, loader = clients.read(clients.names.index(site)), "rows.py"
        if isinstance(rows, RandomData):  # transforms are code, which only the job's file has
            arguments = str(job_file), site, _fingerprint(rows)
            (folder / (loader := "random_rows.py")).write_text(_RANDOM_LOADER.format(arguments))
        else:
            wire.dump(plain(rows.nested()), folder / f"{purpose}.covey")
        data[purpose] = {"loader": f"{loader}:{purpose}", "row": str(clients.row)}
    return data


def random_rows(job_file: str, site: str, fingerprint: str) -> Columns | RandomData:
    """A rehearsing site's rows with their random transforms, from running the job's file again."""
    clients = load_job(Path(job_file)).clients
    rows = clients.read(clients.names.index(site))
    if _fingerprint(rows) != fingerprint:
        raise CoveyError(
            f"{job_file} gives client {site} other rows each time that it runs. A rehearsal's "
            "sites run it to get the random transforms, so seed whatever makes or splits the data."
        )
    return rows


def _fingerprint(rows: Columns | RandomData) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in fixed(rows).arrays))


def _carry_over(state: Path, id: str, survey: str | None) -> None:
    """Move a site's states from earlier rehearsals to the job `id`, since each has a new id."""
    with files.explaining(state):
        new = Workspace.of(state, id)
        new.folder.mkdir(parents=True)
        for earlier in set(new.folder.parent.iterdir()) - {
            new.folder,
            new.beside(survey or id).folder,
        }:
            old = Workspace(str(earlier))
            for task in old.all_kept():
                with suppress(FileNotFoundError):  # the site may be clearing them away
                    old.kept(task).rename(new.kept(task))
            shutil.rmtree(earlier, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
