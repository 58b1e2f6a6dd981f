"""Checking all that a site needs before it runs. Nothing but a greeting leaves it."""

import asyncio
import datetime as dt
import functools
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from covey.data.lazy_data import LazyData
from covey.errors import CoveyError, first_of
from covey.federation import records
from covey.federation.identity import Identity, fingerprint
from covey.federation.link import Link
from covey.federation.messages import Cause, Failure, Hello, Versions
from covey.federation.records import printable
from covey.site import memory, sandbox
from covey.site.data_sets import read_rows, row_type
from covey.site.engines import Scope, start
from covey.site.forecast import asked_of, demands_of, of_table
from covey.site.history import History, balance
from covey.site.orders import Context, failing_as
from covey.site.own_code import RunFile, run_own
from covey.site.questions import Asked
from covey.site.settings import DataSet, SiteSettings
from covey.site.tables import file_of, known_columns, notation_of
from covey.tabular.files import opened
from covey.tabular.filters import filter_of
from covey.tabular.headers import NoHeader, position_of
from covey.tabular.question import Proposal
from covey.tabular.schema import Notation

MAX_SKEW = 300  # seconds
Check = tuple[str, bool, str]  # its name, whether it passed, and what was found


def preflight(
    settings: SiteSettings, studies: Sequence[tuple[str, str, Asked]] = ()
) -> Iterator[Check]:
    """`studies` has the title, the data set and the bounds of any beside those on offer."""
    site = ""
    try:
        identity = settings.identity()
    except CoveyError as error:
        yield "certificate", False, str(error)
    else:
        member, site = identity.member, identity.member.name
        days = (member.expires - dt.datetime.now(dt.UTC)).days
        authority = f"The authority's fingerprint is {fingerprint(identity.authority)}."
        yield "certificate", True, f"site {member.name}, valid for {days} more days. {authority}"
        yield from _coordinator(settings, identity)
    is_wanted = settings.engine.sandbox
    yield "sandbox", not (is_wanted and sandbox.unavailable()), sandbox.in_words(is_wanted)
    yield "memory", True, memory.in_words(settings.engine)
    if not settings.data:
        yield (
            "data",
            False,
            'there is none. Under [data], add a line such as visits = "visits.csv".',
        )
    loaders, run = {}, functools.cache(run_own)
    for name, data_set in settings.data.items():
        yield (check := checked(settings, name, run))
        if data_set.loader and check[1]:
            loaders[name] = data_set
    run.cache_clear()
    if loaders and is_wanted and not sandbox.unavailable():
        yield _in_the_sandbox(settings, Context(site, loaders, {}, 0, 0))
    for title, name, asked in [*_offered(settings), *studies]:
        yield from _study(settings, site, title, name, asked)
    yield from _privacy(settings)
    for program in settings.notify[:1]:
        can_run = bool(shutil.which(program))
        yield "notify", can_run, f"{program} {'can be run' if can_run else 'is no program to run'}"
    for name, file in settings.python.items():
        found = Path(file).is_file()
        yield (
            "python",
            found,
            f"`{name}` is to come from {file}{', which is missing' * (not found)}",
        )


def checked(settings: SiteSettings, name: str, run: RunFile = run_own) -> Check:
    return _table(settings, name) if settings.data[name].is_table else _arrays(settings, name, run)


def _in_the_sandbox(settings: SiteSettings, context: Context) -> Check:
    """Run the loaders as an engine would, which can reach less than this process."""
    with tempfile.TemporaryDirectory() as scratch:
        scope = Scope("plan", tuple(context.data))
        command, environment = start(settings, scope, Path(scratch), "covey.site.trial")
        given = records.dumps(context)
        done = subprocess.run(command, input=given, env=environment, capture_output=True)
    if fault := done.stdout.decode().partition("\nTraceback")[0]:
        return "loaders", False, fault
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return "loaders", False, f"the sandbox ended with the code {done.returncode}. {last}"
    return "loaders", True, "they also run in the sandbox"


def _offered(settings: SiteSettings) -> Iterator[tuple[str, str, Asked]]:
    if settings.state.exists():
        with closing(History(settings.state)) as history:
            jobs = history.open_jobs()
        for job in jobs:
            for demand in demands_of(job):
                if demand.question and isinstance(asked := asked_of(demand.question), Proposal):
                    yield job["title"], demand.data_set, asked


def _study(
    settings: SiteSettings, site: str, title: str, name: str, asked: Asked
) -> Iterator[Check]:
    if name not in settings.data or not settings.data[name].is_table:
        yield "study", False, printable(f"{title!r} wants a table `{name}`, and there is none")
        return
    for text, fits, _ in of_table(asked, settings.data[name], site, settings.policy.min_rows):
        yield "study", fits, printable(f"{title!r:.60}: {text}", 1000)


def _coordinator(settings: SiteSettings, identity: Identity) -> Iterator[Check]:
    async def greet(link: Link) -> Hello:
        async with link:
            return await link.hello()

    try:
        link = Link(identity, settings.coordinator, settings.proxy, settings.trust)
        hello = asyncio.run(greet(link))
    except CoveyError as error:
        yield "network", False, str(error)
        return
    yield "network", True, f"{link.route} answers, and accepts this site"
    skew = time.time() - hello.time
    way, advice = "ahead of" if skew > 0 else "behind", ". Set it right." * (abs(skew) > MAX_SKEW)
    yield "clock", not advice, f"{abs(skew):.0f} s {way} the coordinator's{advice}"
    here, there = Versions.here(), hello.versions
    pairs = ((here.covey, there.covey), (here.jax, there.jax))
    agree = all(ours.split(".")[:2] == theirs.split(".")[:2] for ours, theirs in pairs)
    found = (
        f"covey {here.covey} and JAX {here.jax} here; covey {there.covey} and JAX {there.jax} there"
    )
    yield "versions", agree, printable(found) + ". Install the same." * (not agree)


def _privacy(settings: SiteSettings) -> Iterator[Check]:
    for name, data_set in settings.data.items():
        if data_set.budget:
            with closing(History(settings.state)) as history:
                yield "budget", True, balance(history, name, data_set.budget)
            for other in settings.data.keys() - {name}:
                if _origin(settings.data[other]) == _origin(data_set):
                    what = f"`{other}` has the rows of `{name}`, and is not charged to its budget"
                    yield "budget", False, f"{what}. Keep one name."
    if settings.roster is not None:
        yield "roster", True, printable(f"it masks only with {first_of(sorted(settings.roster))}")


def _origin(data_set: DataSet) -> tuple[Path, str | None]:
    return Path(data_set.origin).resolve(), data_set.sheet or data_set.query


def _arrays(settings: SiteSettings, name: str, run: RunFile) -> Check:
    data_set, least = settings.data[name], settings.policy.min_rows
    try:
        row = row_type(data_set)
        data = read_rows(data_set, row, {}, run)
        with failing_as(Cause.UNREADABLE):
            parts = data.in_parts() if isinstance(data, LazyData) else [data.arrays]
            floats = (x for part in parts for x in part if x.dtype.kind in "fc")
            has_gaps = any(not np.isfinite(x).all() for x in floats)
    except Failure as failure:
        return "data", False, f"`{name}`: {failure.detail.reveal()}"
    too_few = f", fewer than min_rows, {least}" * ((rows := len(data)) < least)
    gaps = ", with NaN or infinity, which few jobs take" * has_gaps
    return "data", not too_few, f"`{name}` has {rows:,} rows of {row}{too_few}{gaps}"


def _table(settings: SiteSettings, name: str) -> Check:
    data_set = settings.data[name]
    try:
        own = [*known_columns(data_set), *(filter_of(data_set.where)[1] if data_set.where else ())]
        notation = notation_of(data_set, Notation())
        with file_of(data_set) as path, opened(path, notation, own) as file:
            ((rows,),) = file.database.sql(f"SELECT count(*) FROM {file.rows()}").fetchall()
            file.check_rows()
            file.check_columns(range(len(file.header)))
            columns = printable(", ".join(filter(None, file.header)), 2000)
            for column in own * data_set.is_mapped:
                position_of(column, file.header)
    except NoHeader:
        is_usable = not (data_set.fields or data_set.budget or data_set.is_mapped)
        who = "a job, or `header` here," if is_usable else "`header` here"
        return "data", is_usable, f"`{name}` has no header, so {who} must name its columns"
    except CoveyError as error:
        return "data", False, f"`{name}`: {error}"
    least = settings.policy.min_rows
    too_few = f". That is fewer than min_rows, {least}" * (rows < least)
    return "data", not too_few, f"`{name}` has {rows:,} rows of {columns}{too_few}"
