"""Rehearsing a job on loopback, with a real coordinator and a real site for each client."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import psutil
import xxhash

from covey import wire
from covey.data.columns import Columns
from covey.data.lazy_data import LazyData
from covey.deploy.job_files import is_toml, job_from, load_job, load_table
from covey.deploy.pickled_jobs import write_job
from covey.deploy.processes import Processes
from covey.deploy.questions import offer_of
from covey.deploy.refusals import default_refusals, default_refusals_of_question
from covey.deploy.submitting import (
    Say,
    cancel,
    completed,
    follow,
    logged,
    noting,
    terms_of,
    title_of,
    with_link,
)
from covey.deploy.table_runs import with_scores
from covey.errors import CoveyError
from covey.federation import authority, client, identity, records
from covey.federation.identity import Role, checked_name
from covey.federation.messages import Purpose
from covey.federation.offers import SignedOffer
from covey.job.contract import plain
from covey.job.installed import python_names
from covey.job.job import Job
from covey.report import write_report
from covey.runs.folder import REHEARSAL_LOG, RunFolder
from covey.runs.progress import UNSEEN, Callback, Progress, progress_of
from covey.runs.run import Run, open_run
from covey.runs.settings import settings_of
from covey.runs.weights import in_form_of
from covey.runtime.masks import Masks
from covey.runtime.submission import Submission, clients_by_purpose, submission_of
from covey.site.orders import RELEASES, Overlapping, Workspace
from covey.tabular.audit import refusal_of
from covey.tabular.composing import Composer
from covey.tabular.question import Question
from covey.types import CLIENTS, SERVER, Placement
from covey.wire import files

_BYTES_A_SITE = 400 * 10**6
_START = 600  # seconds that the coordinator has to start, beside all the sites
# It refuses no job, and has the default disclosure rules.
_POLICY = {
    "approve_from": ["admin"],
    "min_quorum": 1,
    "min_rows": 0,
    "max_bytes": 2**62,
    "unknown_sizes": True,
}
_LOADER = """\
from pathlib import Path

from covey import wire


def {purpose}():
    return wire.load(Path(__file__).with_name("{purpose}.covey"))
"""
_LAZY_LOADER = """\
from covey.deploy.rehearsal import lazy_rows


def {purpose}():
    return lazy_rows(*{arguments!a})
"""


def rehearse(
    job: Job | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    quorum: int | None = None,
    over_selection: float = 1.0,
    deadline: float = 600,
    wait: float = 600,
    on_round: Callback | None = None,
    progress: bool | None = None,
) -> Run:
    """Runs a job as a real federation on this machine, with a site process for each client.

    The sites allow whatever the job does. Notes on the logger `covey` tell what sites with the
    default policy would refuse. Each site takes about 400 MB.

    If the sites need Python code, as for a training function or random transforms, they get a
    pickled copy of the job. Give the job's file instead to have them run that, as real sites will.

    Args:
        job: A `cv.Job`, a Python file that defines `job`, or a TOML job.
        out: A run folder, which also gets the sites' logs. Running the same job into the same
            folder resumes it.
        quorum: The fewest sites that make a round, as for `cv.Connection.submit`.
        over_selection: Asks so many times the cohort, and takes the first to answer.
        deadline: The seconds that sites have for one exchange.
        wait: The seconds without a quorum after which the job fails.
        on_round: Called with each line of the history, from the first round on. Returning `True`
            ends the run, which may have gone further by then.
        progress: Whether to show the rounds as they end, as for `cv.simulate`.

    Returns:
        A `cv.Run` as from `cv.simulate`, but without the clients' states, which stay at the sites.

    Examples:
        >>> import optax
        >>> x = np.ones(20, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=1)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=2)
        >>> print(f"{cv.rehearse(job).weights:.3g}")  # each round halves the distance from 2
        1.5
    """
    options = {"over_selection": over_selection, "deadline": deadline, "wait": wait}
    with rehearsed(job, out, quorum, options, logged, progress_of(on_round, progress)) as done:
        folder, loaded = done
        run = open_run(folder)
    return in_form_of(loaded, run) if loaded else with_scores(run)


@contextmanager
def rehearsed(
    given: Job | str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    quorum: int | None,
    options: dict[str, float],
    say: Say,
    progress: Progress,
) -> Iterator[tuple[Path, Job | None]]:
    """Rehearses a job to its end, and yields its run folder and, unless it is TOML, the job."""
    file = Path(given) if isinstance(given, str | os.PathLike) else None
    with tempfile.TemporaryDirectory() as scratch:
        folder, job = RunFolder(scratch if out is None else out).path, None
        try:
            with Rehearsal(folder, quorum, options, say) as rehearsal:
                if file and is_toml(file):
                    table = load_table(file, True, noting(say))
                    rehearsal.answer(table, table.train(table.spec), folder, progress)
                else:
                    rehearsal.train(job := job_from(given).for_sites(), file, progress)
        except CoveyError as error:
            if (folder / "rehearsal").exists():
                where = Path(out, "rehearsal") if out else "the folder that `out` or --out names"
                error.add_note(f"Each site's log, with any traceback, is in {where}.")
            raise
        yield folder, job


class Rehearsal(ExitStack):
    """A temporary federation on this machine, whose processes start with its first job.

    The keys and any copies of the rows are removed afterwards. Logs and states stay in `out`.
    """

    def __init__(self, out: Path, quorum: int | None, options: dict[str, float], say: Say) -> None:
        super().__init__()
        self._run, self._states = RunFolder(out), list[Path]()
        self._quorum, self._options, self._say = quorum, options, say
        self._kept = self._run.path / "rehearsal"
        self._folder, self._processes = self._kept / "scratch", Processes()

    def train(self, job: Job, file: Path | None, progress: Progress) -> None:
        """Run a job in Python into `out`. It is in its form for sites, and `file` may define it."""
        names, job_file = _site_names(job), (file or self._folder / "job.py").absolute()
        terms = terms_of(job, self._quorum, self._options)
        with self._run.claimed(settings_of(job, "sites")):  # which refuses another job's folder
            pass
        self._make_folder()
        if not file and _needs_file(job):
            write_job(job, job_file)

        def settings(name: str, folder: Path) -> dict[str, Any]:
            python = dict.fromkeys(_python_names(job, CLIENTS), str(job_file))
            data = _copies(job, job_file, name, folder)
            # The job's own file may read and fetch anything, as it does in a simulation.
            runs_file = bool(python) or any("lazy" in x["loader"] for x in data.values())
            return {"data": data, "python": python, "engine": {"sandbox": not runs_file}}

        self._start(
            names, settings, [f"--python={n}={job_file}" for n in _python_names(job, SERVER)]
        )
        data_sets = {purpose: purpose for purpose in clients_by_purpose(job)}
        submission = submission_of(job, title_of(job), terms, data_sets, self._admin())
        refusals = default_refusals(job, submission.offer.offer(), job_file)
        for line in (*Masks(job, terms.quorum).in_words(), *refusals):
            self._say(f"note: {line}")
        self._run_folder(id := submission.offer.id()).symlink_to(self._run.path)
        for state in self._states:
            _carry_over(state, id)
        self._follow(submission, self._say, progress)

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run:
        """Ask the sites of a table, which remember every question of this rehearsal."""
        if self._states and not self._folder.exists():
            raise CoveyError("the rehearsal is over. Ask its sites inside the `with` block.")
        rows = {name: len(cells) for name, cells in table.cells_for(question).items()}
        offer = offer_of(table, question, list(rows), self._quorum or len(rows), self._options)
        if not self._states:
            _require_room(len(rows))
            self._make_folder()
            self._start(
                list(map(checked_name, rows)),
                lambda name, _: {"data": {table.data_set: _table_at(table, name)}},
            )
        for refusal in default_refusals_of_question(offer, rows):
            table.note(refusal)
        id = (signed := SignedOffer.by(self._admin(), offer)).id()
        if out:
            with files.explaining(out):
                out.mkdir(parents=True, exist_ok=True)
            self._run_folder(id).symlink_to(out.absolute())

        def say(text: str) -> None:
            for path in (Workspace.of(state, id).overlap for state in self._states):
                if path.exists():
                    raise refusal_of(records.read(path, Overlapping).why)
            self._say(text)

        self._follow(signed, say, progress)
        if out:
            write_report(RunFolder(out))
        return open_run(self._run_folder(id))

    def _make_folder(self) -> None:
        kept, scratch = files.sole_use(self._kept), _scratch(self._folder)
        for context in (kept, scratch, closing(self._processes)):
            self.enter_context(context)

    def _start(
        self,
        names: list[str],
        settings_of: Callable[[str, Path], dict[str, Any]],
        arguments: Sequence[str] = (),
    ) -> None:
        """Start the coordinator with `arguments`, and each site with its data and its Python."""
        folder = self._folder
        issuer = authority.create(folder, ["127.0.0.1"], _free_port())
        (folder / "coordinator" / "runs").mkdir()
        log = self._run.path / REHEARSAL_LOG
        self._processes.start(log, "server", folder / "coordinator", "--rehearsal", *arguments)
        for number, name in enumerate(names):
            self._states.append(state := self._kept / f"{number}-{quote(name, safe='')}")
            state.mkdir(exist_ok=True)
            shutil.rmtree(state / RELEASES, ignore_errors=True)
            member = issuer.sign(identity.enrol(site := folder / str(number), name), Role.SITE)
            issuer.hand_out(member, site / identity.CERTIFICATE)
            settings = {"state": str(state), "policy": _POLICY} | settings_of(name, site)
            (site / "site.toml").write_bytes(msgspec.toml.encode(settings))
            self._processes.start(state / "site.log", "site", site)

    def _admin(self) -> identity.Identity:
        return identity.Identity(self._folder / "admin")

    def _run_folder(self, id: str) -> Path:
        return self._folder / "coordinator" / "runs" / id

    def _follow(self, submission: Submission | SignedOffer, say: Say, progress: Progress) -> None:
        admin, during = self._folder / "admin", self._processes.during
        submitting = with_link(admin, lambda link: client.submit(link, submission), _START)
        id = completed(during(submitting)).id
        try:
            follow(admin, id, say, progress, during)
        except CoveyError:
            with suppress(CoveyError):  # as when the coordinator has ended
                cancel(admin, id)
            raise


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
    _require_room(max(map(len, everyone)))  # since there may be too many even to list
    names = list(dict.fromkeys(checked_name(n) for clients in everyone for n in clients.names))
    _require_room(len(names))
    return names


def _require_room(sites: int) -> None:
    if sites > (room := psutil.virtual_memory().available // _BYTES_A_SITE):
        raise CoveyError(
            f"a rehearsal starts a site for each of the job's {sites:,} clients, and this machine "
            f"has memory for about {room}. Rehearse with fewer clients."
        )


def _python_names(job: Job, placement: Placement) -> set[str]:
    return {name for plan in job.plans for name in python_names(plan, placement)}


def _needs_file(job: Job) -> bool:
    everyone = clients_by_purpose(job).values()
    rows = (clients.read(at) for clients in everyone for at in range(len(clients)))
    names = _python_names(job, CLIENTS) | _python_names(job, SERVER)
    return bool(names) or any(isinstance(each, LazyData) for each in rows)


def _table_at(table: Composer, site: str) -> dict[str, Any]:
    """The [data] entry by which a site reads its own table in place."""
    data, path = table.spec.data, table.sources.path_of(site).absolute()
    given = {name: getattr(data, name) for name in ("client", "header", "sheet")}
    given["decimal"] = data.notation.decimal_at(site)
    return {"file": str(path)} | {k: v for k, v in given.items() if v}


def _copies(job: Job, job_file: Path, site: str, folder: Path) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for purpose, clients in clients_by_purpose(job).items():
        if site not in clients.names:
            continue
        rows, loader = clients.read(clients.names.index(site)), folder / f"{purpose}_rows.py"
        if isinstance(rows, LazyData):  # reading it takes code, which only the job's file has
            loader = loader.with_stem(f"lazy_{purpose}_rows")
            arguments = str(job_file), purpose, site, _fingerprint(rows)
            loader.write_text(_LAZY_LOADER.format(purpose=purpose, arguments=arguments))
        else:
            loader.write_text(_LOADER.format(purpose=purpose))
            wire.dump(plain(rows.nested()), folder / f"{purpose}.covey")
        data[purpose] = {"loader": f"{loader.name}:{purpose}", "row": str(clients.row)}
    return data


def lazy_rows(job_file: str, purpose: Purpose, site: str, fingerprint: str) -> Columns | LazyData:
    """A rehearsing site's rows with their transforms, from running the job's file again."""
    clients = clients_by_purpose(load_job(Path(job_file)))[purpose]
    rows = clients.read(clients.names.index(site))
    if _fingerprint(rows) != fingerprint:
        raise CoveyError(
            f"{job_file} gives client {site} other rows each time that it runs. A rehearsal's "
            "sites run it to read the data set, so seed whatever makes or splits the data."
        )
    return rows


def _fingerprint(rows: Columns | LazyData) -> str:
    digest = xxhash.xxh3_128()
    for part in rows.in_parts() if isinstance(rows, LazyData) else [rows.arrays]:
        digest.update(b"".join(array.tobytes() for array in part))
    return digest.hexdigest()


def _carry_over(state: Path, id: str) -> None:
    """Move a site's states from earlier rehearsals to the job `id`, since each has a new id."""
    with files.explaining(state):
        new = Workspace.of(state, id)
        new.folder.mkdir(parents=True)
        for earlier in set(new.folder.parent.iterdir()) - {new.folder}:
            old = Workspace(str(earlier))
            for task in old.all_kept():
                with suppress(FileNotFoundError):  # the site may be clearing them away
                    old.kept(task).rename(new.kept(task))
            shutil.rmtree(earlier, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
