"""The commands that write, run and explain a job on this machine."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import covey as cv
from covey.cli.common import (
    SHOWN,
    Deadline,
    JobFile,
    OverSelection,
    Quorum,
    RoundRecord,
    Wait,
    note,
    plain_warnings,
    say,
)
from covey.deploy.job_files import is_toml, load_job, load_table
from covey.errors import CoveyError
from covey.federation.records import printable
from covey.runs.progress import summary
from covey.wire import files

_FOLDER = Path(__file__).parents[1] / "examples"
_NAMES = sorted(path.name for path in _FOLDER.glob("*.*"))
Out = Annotated[Path | None, typer.Option(help="The run's folder. Give it again to resume.")]


def example(name: Annotated[str, typer.Argument(help=f"One of {', '.join(_NAMES)}.")]) -> None:
    """Write an example job into the current folder."""
    if name not in _NAMES:
        raise CoveyError(f"there is no example {name!r}. Choose one of {', '.join(_NAMES)}.")
    if (path := Path(name)).exists():
        raise CoveyError(f"{name} is here already, and is left as it is. Move it away first.")
    text = (_FOLDER / name).read_text(encoding="utf-8")
    with files.explaining(path):
        path.write_text(text, encoding="utf-8")
    opening = text.split('"""')[1] if path.suffix == ".py" else text.partition("\n\n")[0]
    print(f"Wrote {name}.\n\n{opening.strip()}")


def simulate(
    job_file: JobFile,
    out: Out = None,
    workers: Annotated[
        int | None, typer.Option(help="Threads, or Ray actors. The default is one a core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the clients on this Ray cluster.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write TensorBoard events.")
    ] = False,
    masking: Annotated[
        bool, typer.Option("--masking", help="Run secure sums through the real protocol.")
    ] = False,
    vectorize: Annotated[
        bool | None,
        typer.Option(
            help="Train many clients at once. By default, only a GPU does.", show_default=False
        ),
    ] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although the job's code has changed.")
    ] = False,
) -> None:
    """Simulate a job on this machine."""
    with _resumable(out):
        if is_toml(job_file):
            if ray:
                raise CoveyError("a job on a table runs on this machine. Leave out --ray.")
            if vectorize:
                raise CoveyError("a job on a table has no clients to vectorize. Leave that out.")
            _simulate_table(job_file, out, tensorboard, masking, accept_changes)
            return
        job = load_job(job_file)
        with plain_warnings():
            run = cv.simulate(
                job,
                out,
                workers=workers,
                ray=ray,
                progress=True,
                tensorboard=tensorboard,
                masking=masking,
                vectorize=vectorize,
                accept_changes=accept_changes,
            )
    _report(run.history, job, out)


def _simulate_table(
    job_file: Path, out: Path | None, tensorboard: bool, masking: bool, accept_changes: bool
) -> None:
    from covey.runs.folder import RunFolder
    from covey.simulator.questions import AtHand

    table, folder = (
        load_table(job_file, True, note),
        RunFolder(out, accept_changes) if out else None,
    )
    prepared = AtHand().prepared(table, table.train(table.spec), folder, masking)
    with plain_warnings():
        run = prepared.run(folder, SHOWN, tensorboard)
    _report(run.history, None, out)


def explain(job_file: JobFile) -> None:
    """Say what runs where in a round, and what leaves a client."""
    if not is_toml(job_file):
        print(cv.explain(load_job(job_file)))
        return
    table = load_table(job_file, False, note)
    question = table.train(table.spec) if table.spec.data.label else table.stats(table.spec.stats)
    question = table.placed(question, table.rules(len(table.spec.data.files) or 2**14, True))
    selection, threshold = question.selection, question.rules.threshold
    lines = [
        f"Each site's own code reads {', '.join(selection.schema.columns)}, in "
        f"{selection.rows_in_words}.",
        "It sends counts first, and then sums. They give:",
        *(f"  {what}" for what in question.method.in_words(selection)),
        f"The sums are masked, if there are {threshold} sites or more."
        if threshold
        else "The sums are not masked.",
        *["Each site adds its own noise to them."] * bool(question.rules.noise),
    ]
    print(*(printable(line, 10**5) for line in lines), sep="\n")


def rehearse(
    job_file: JobFile,
    out: Out = None,
    quorum: Quorum = None,
    over_selection: OverSelection = 1.0,
    deadline: Deadline = 600,
    wait: Wait = 600,
) -> None:
    """Run a job as a real federation on this machine.

    This starts a coordinator, and a site process for each of the job's clients.
    """
    from covey.deploy.rehearsal import rehearsed
    from covey.runs.folder import RunFolder

    options = {"over_selection": over_selection, "deadline": deadline, "wait": wait}
    with _resumable(out), rehearsed(job_file, out, quorum, options, say, SHOWN) as (folder, job):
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


def _report(history: list[RoundRecord], job: "cv.Job | None", out: Path | None) -> None:
    from covey.job.best import Best

    if all("skipped" in record for record in history):
        raise cv.CoveyError("every round was skipped, so nothing was learned")
    where = f" The history, the model and the report are in {out}" if out else ""
    early = ""
    done = len(history)
    if "importance" in history[-1] and not job:
        best = Best(history, "min:validation_loss").round
        early = f" with the trees of its best round, {best}," * bool(best)
    elif history[-1].get("done") is True:
        early = " with the algorithm converged"
    elif job and done < job.rounds:
        is_spent = job.guarantee and not job.guarantee.allows(done + 1)
        early = " with the privacy budget spent" if is_spent else " with no better loss in sight"
    last = f": {text}" if (text := summary(history[-1])) else ""
    print(f"Finished{early} at round {done}{last}.{where}")
