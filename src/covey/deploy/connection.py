"""`cv.connect`: a member's jobs at a running coordinator."""

import datetime as dt
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from covey.deploy import submitting
from covey.deploy.job_files import is_toml, job_from, load_table
from covey.deploy.submitting import Say, follow, linked, logged, noting
from covey.errors import CoveyError, mistake
from covey.federation.identity import Identity, Role
from covey.federation.messages import JobList, JobState, JobStatus, Sites
from covey.federation.records import job_id
from covey.runs.progress import Callback, progress_of

if TYPE_CHECKING:  # so that a command which needs none of these starts quickly
    import pandas as pd

    from covey.job.job import Job
    from covey.runs.run import Run

PathLike = str | os.PathLike[str]


def connect(member: PathLike) -> "Connection":
    """Returns a connection to a federation's coordinator, through which to run jobs at its sites.

    This only reads the folder. Each later call dials the address in its certificate, so a
    connection outlasts a restart of the coordinator. Notes go to the logger `covey`.

    Args:
        member: The folder with your key and certificate, as a submitter or an admin.

    Returns:
        A `cv.Connection`.

    Examples:
        >>> try:
        ...     run = cv.connect("fed/alice").submit("job.py").wait()
        ... except cv.CoveyError as error:
        ...     print("fed/alice" in str(error))  # there is no federation here
        True
    """
    return Connection(Path(member).expanduser().absolute(), logged)


class Connection:
    """A member's way to a coordinator, from `cv.connect`.

    Examples:
        >>> def train(federation: cv.Connection, job: cv.Job) -> cv.Run:
        ...     return federation.submit(job, quorum=3).wait("runs/first")
    """

    def __init__(self, member: Path, say: Say) -> None:
        self._member, self._say = member, say
        self._name = Identity(member, Role.SUBMITTER, Role.ADMIN).member.name

    def submit(
        self,
        job: "Job | PathLike",
        *,
        title: str | None = None,
        quorum: int | None = None,
        over_selection: float = 1.0,
        deadline: float = 600,
        wait: float = 86400,
        leave_out: str | Collection[str] = (),
    ) -> "SubmittedJob":
        """Offers a job to the sites, and returns at once. It starts when their owners approve.

        Python code never travels. If the job has any, each site must install a file that defines
        the same `job`.

        Args:
            job: A `cv.Job`, a Python file that defines `job`, or a TOML job.
            title: What the owners see a job in Python as. The default is its file's name, or else
                its algorithm's.
            quorum: The fewest sites that make a round. The default is more than half of its sites,
                and at least three if it has as many.
            over_selection: Asks so many times the cohort, and takes the first to answer.
            deadline: The seconds that sites have for one exchange.
            wait: The seconds without a quorum after which the job fails.
            leave_out: Metrics of the round not to ask for.

        Returns:
            A `cv.SubmittedJob`.
        """
        options = {"deadline": deadline, "wait": wait, "over_selection": over_selection}
        left_out = {leave_out} if isinstance(leave_out, str) else set(leave_out)
        if isinstance(job, str | os.PathLike) and is_toml(Path(job)):
            if title:
                raise mistake("a TOML job has its file's name as its title", "Leave out `title`.")
            return self.job(self._submit_table(Path(job), quorum, options, left_out))
        terms = title, quorum, options, sorted(left_out)
        id, placed = submitting.submit(self._member, job_from(job), *terms, self._say)
        return SubmittedJob(self._member, id, self._say, placed)

    def _submit_table(
        self, file: Path, quorum: int | None, options: dict[str, float], leave_out: set[str]
    ) -> str:
        from covey.deploy.questions import AtSites

        spec = (table := load_table(file, False, noting(self._say))).spec
        if spec.study and not spec.data.label:
            raise CoveyError(f"{file} is a study. Offer it with `propose`, and not with `submit`.")
        if leave_out - {"by_client"}:
            raise CoveyError(
                "a job on a table can leave out only by_client. For no scores, set held_out = 0."
            )
        if leave_out:
            train = msgspec.structs.replace(spec.train, by_client=False)
            spec = msgspec.structs.replace(spec, train=train)
        return AtSites(self._member, quorum, options, self._say).submit(table, table.train(spec))

    def propose(self, study: PathLike) -> str:
        """Offers a study to the sites, and returns its id for `cv.Study.connect`.

        Each site's owner approves it once. Every question inside its bounds is then answered.

        Args:
            study: A TOML file with `[study]`.
        """
        from covey.deploy.analyses import analyses_in
        from covey.deploy.questions import AtSites

        if (table := load_table(Path(study), False, noting(self._say))).spec.analysis:
            analyses_in(table)  # so that a fault shows before any owner is asked
        return AtSites(self._member, say=self._say).propose(table)

    def job(self, id: str) -> "SubmittedJob":
        """Returns a job or a study that was submitted earlier, as by another process.

        Its runs have their weights as NumPy arrays, as those of `cv.open_run` do.

        Args:
            id: Its id, or its whole hash.
        """
        return SubmittedJob(self._member, job_id(id), self._say)

    def jobs(self) -> "pd.DataFrame":
        """Returns your jobs and studies by id, the latest last. An admin gets everyone's."""
        import pandas as pd

        statuses = linked(self._member, lambda link: link.ask("GET", "/jobs", JobList)).jobs
        rows = [
            (
                s.id,
                s.title,
                s.submitter,
                _time(s.submitted),
                s.state.value,
                s.done,
                s.rounds,
                s.note,
            )
            for s in statuses
        ]
        names = ["id", "title", "submitter", "submitted", "state", "done", "rounds", "note"]
        return pd.DataFrame(rows, columns=names).set_index("id")

    def sites(self) -> "pd.DataFrame":
        """Returns the sites that have connected, with their data sets, by name."""
        import pandas as pd

        known = linked(self._member, lambda link: link.ask("GET", "/sites", Sites)).sites
        rows = [(s.name, _time(s.last_seen), s.versions.covey, s.data_sets) for s in known]
        names = ["site", "last_seen", "covey", "data_sets"]
        return pd.DataFrame(rows, columns=names).set_index("site").sort_index()

    def __repr__(self) -> str:
        return f"Connection as {self._name}"


class SubmittedJob:
    """A job at a coordinator, which runs on whether or not this process does.

    Attributes:
        id: What `Connection.job` and the commands know it by.

    Examples:
        >>> def result_so_far(job: cv.SubmittedJob) -> cv.Run:
        ...     if job.status().state == "running":
        ...         job.cancel()
        ...     return job.download()
    """

    def __init__(self, member: Path, id: str, say: Say, job: "Job | None" = None) -> None:
        self.id = id
        self._member, self._say, self._job = member, say, job

    def status(self) -> JobStatus:
        """Returns its `state`, how many of its `rounds` are `done`, and a `note`.

        The state is `"running"`, `"finished"`, `"failed"` or `"cancelled"`. The note says what a
        running job waits for, or why it failed.
        """
        return self._ask("GET", "")

    def wait(
        self,
        out: PathLike | None = None,
        *,
        on_round: Callback | None = None,
        progress: bool | None = None,
    ) -> "Run":
        """Follows the job to its end, and returns its `cv.Run`. An interrupt leaves it running.

        It raises if the job fails or is cancelled. `download` then gives the finished rounds.

        Args:
            out: A new folder for the run, with its model and its report.
            on_round: Called with each line of the history, from the first round on. Returning
                `True` cancels the job, which may have run further rounds by then.
            progress: Whether to show the rounds as they end, as for `cv.simulate`.
        """
        from covey.federation.client import require_new

        if out is not None:
            require_new(Path(out).expanduser())
        try:
            follow(self._member, self.id, self._say, progress_of(on_round, progress))
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The job goes on. `job({self.id!r})` of a connection finds it.")
            raise
        return self.download(out)

    def download(self, out: PathLike | None = None) -> "Run":
        """Returns the `cv.Run` of the rounds that have finished. Clients' states stay at the sites.

        Args:
            out: A new folder for the run, with its model and its report.
        """
        from covey.deploy.table_runs import with_scores
        from covey.runs.run import open_run
        from covey.runs.weights import in_form_of

        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run") if out is None else Path(out).expanduser()
            submitting.download(self._member, self.id, folder, with_report=out is not None)
            run = open_run(folder)
        return in_form_of(self._job, run) if self._job else with_scores(run)

    def cancel(self) -> JobStatus:
        """Stops the job or ends the study, and returns its status. Finished rounds are kept."""
        if (status := self._ask("POST", "/cancel")).state is JobState.RUNNING:
            raise CoveyError(
                f"job {self.id} is cancelled, but its own code still runs at the coordinator. If "
                "that does not end, the coordinator's owner must start it again."
            )
        return status

    def resume(self) -> JobStatus:
        """Continues a job that failed or was cancelled, and returns its status."""
        return self._ask("POST", "/resume")

    def _ask(self, method: str, action: str) -> JobStatus:
        path = f"/jobs/{self.id}{action}"
        return linked(self._member, lambda link: link.ask(method, path, JobStatus))

    def __repr__(self) -> str:
        return f"SubmittedJob {self.id}"


def _time(seconds: float) -> dt.datetime:
    return dt.datetime.fromtimestamp(round(seconds))
