"""The commands that run a job on this machine, or say what it would do."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import covey as cv
from covey.cli.common import Deadline, JobFile, OverSelection, Quorum, Wait, note
from covey.cli.job_files import is_study, load_job, load_study, simulated
from covey.cli.progress import ON_TERMINAL, RoundRecord, show_progress, summary

Out = Annotated[Path | None, typer.Option(help="The run's folder. The same one resumes.")]


def simulate(
    job_file: JobFile,
    out: Out = None,
    workers: Annotated[int | None, typer.Option(help="Threads or actors. One a core.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the clients on this Ray cluster.")
    ] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write events.")] = False,
    masking: Annotated[
        bool, typer.Option("--masking", help="Run secure sums through the real protocol.")
    ] = False,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although the job's code has changed.")
    ] = False,
) -> None:
    """Run a job on this machine."""
    with _resumable(out):
        job = load_job(job_file, out=out, say=note)
        with show_progress(job.rounds) as on_round:
            run = cv.simulate(
                job,
                out,
                workers=workers,
                ray=ray,
                on_round=on_round,
                tensorboard=tensorboard,
                masking=masking,
                accept_changes=accept_changes,
            )
    _report(run.history, job, out)


def explain(job_file: JobFile) -> None:
    """Say what runs where in a round, and what leaves a client."""
    if not is_study(job_file):
        print(cv.explain(load_job(job_file)))
        return
    study = load_study(job_file, is_local=False, say=note)
    paths = study.sources.paths
    study.sources.is_local = bool(paths) and all(map(Path.exists, paths))

    def survey(job: "cv.Job") -> dict[str, Any]:
        print(f"First, a survey of the columns.\n{cv.explain(job)}\n\nThen the training.")
        if not study.sources.is_local:
            print("Its sizes depend on what the survey finds.")
            raise typer.Exit
        return simulated(job)

    print(cv.explain(study.job(survey)))


def rehearse(
    job_file: JobFile,
    out: Out = None,
    quorum: Quorum = 1,
    over_selection: OverSelection = 1.0,
    deadline: Deadline = 600,
    wait: Wait = 600,
) -> None:
    """Run a job through a real coordinator and a real site for each client, on this machine."""
    from covey.cli.rehearsal import Rehearsal
    from covey.runtime.folder import RunFolder

    options = {"over_selection": over_selection, "deadline": deadline, "wait": wait}
    with _resumable(out), tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        try:
            with Rehearsal(job_file, folder, quorum, options, ON_TERMINAL) as rehearsal:
                rehearsal.train(job := load_job(job_file, rehearsal.survey, out=out, say=note))
        except cv.CoveyError as error:
            if (folder / "rehearsal").exists():
                where = out / "rehearsal" if out else "the folder that --out names"
                error.add_note(f"Each site's log, with any traceback, is in {where}.")
            raise
        found = RunFolder(folder).read()  # unlike cv.open_run, this copies no weights
        _report(found[1] if found else [], job, out)


@contextmanager
def _resumable(out: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        advice = "Run the same command to go on." if out else "With --out, a run can be resumed."
        print(f"\nStopped. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def _report(history: list[RoundRecord], job: "cv.Job", out: Path | None) -> None:
    if all("skipped" in record for record in history):
        raise cv.CoveyError("every round was skipped, so nothing was learned")
    where = f" The history, the model and the report are in {out}" if out else ""
    early = ""
    done = len(history)
    if history[-1].get("done") is True:
        early = ", as the algorithm was done,"
    elif done < job.rounds:
        is_spent = job.guarantee and not job.guarantee.allows(done + 1)
        early = " with the privacy budget spent" if is_spent else " with no better loss in sight"
    last = f": {text}" if (text := summary(history[-1])) else ""
    print(f"Finished{early} at round {done}{last}.{where}")
