"""`covey study`: proposing a study to sites, and running its analyses."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.common import MemberOption, Rehearse, SitesAs, Wait, note, say
from covey.deploy.connection import Connection
from covey.deploy.job_files import load_table
from covey.errors import CoveyError

app = typer.Typer(help="Propose a study of a table, and run its analyses.", no_args_is_help=True)

StudyFile = Annotated[Path, typer.Argument(metavar="FILE", help="A TOML file with [study].")]


@app.command()
def propose(file: StudyFile, member: MemberOption) -> None:
    """Offer a study to the sites, and print its id.

    Each site's owner approves it once. Every question inside its bounds is then answered at once.
    """
    print(Connection(member, say).propose(file))


@app.command()
def run(
    file: StudyFile,
    out: Annotated[Path, typer.Option(help="A new folder for the report, tables and figures.")],
    rehearse: Rehearse = False,
    member: SitesAs = None,
    wait: Wait = 86400,
) -> None:
    """Run a study's analyses, and write a report as a page and in Word, with tables and figures.

    By default, this reads the study's files on this machine. With --as, it asks the real sites,
    under your latest open study of the same title.
    """
    from covey.deploy.analyses import analyses_in, run_analyses
    from covey.deploy.questions import AtSites, OpenStudy
    from covey.deploy.rehearsal import Rehearsal
    from covey.deploy.study import Place
    from covey.simulator.questions import AtHand

    if member and rehearse:
        raise CoveyError("give either --as or --rehearse")
    analyses = analyses_in(table := load_table(file, member is None, note))
    assert table.spec.study
    with ExitStack() as stack:
        place: Place = AtHand()
        if member:
            study = OpenStudy.titled(member, table.spec.study.title)
            place = AtSites(member, None, {"wait": wait}, say, study)
        elif rehearse:
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            place = stack.enter_context(Rehearsal(logs, None, {}, say))
        sections = run_analyses(analyses, place, out, say)
    print(f"The report and the tables are in {out}")
    if refused := [each.title for each in sections if each.refusal]:
        raise CoveyError(f"there is no result for {', '.join(refused)}. The report says why.")
