"""Checking all that a site needs before it runs. Nothing but a greeting leaves it."""

import asyncio
import datetime as dt
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from covey.data.lazy_data import LazyData
from covey.errors import CoveyError, first_of
from covey.federation.identity import Identity, Role, fingerprint
from covey.federation.link import Link
from covey.federation.messages import Cause, Failure, Hello, Versions
from covey.federation.records import printable
from covey.site.data_sets import read_rows, row_type
from covey.site.history import History, balance
from covey.site.orders import failing_as
from covey.site.settings import DataSet, SiteSettings
from covey.site.tables import notation_of
from covey.tabular.files import opened
from covey.tabular.headers import NoHeader
from covey.tabular.schema import Notation

MAX_SKEW = 300  # seconds
Check = tuple[str, bool, str]  # its name, whether it passed, and what was found


def preflight(settings: SiteSettings) -> Iterator[Check]:
    try:
        identity = Identity(settings.folder, Role.SITE)
    except CoveyError as error:
        yield "certificate", False, str(error)
    else:
        member = identity.member
        days = (member.expires - dt.datetime.now(dt.UTC)).days
        authority = f"The authority's fingerprint is {fingerprint(identity.authority)}."
        yield "certificate", True, f"site {member.name}, valid for {days} more days. {authority}"
        yield from _coordinator(settings, identity)
    if not settings.data:
        yield (
            "data",
            False,
            'there is none. Under [data], add a line such as visits = "visits.csv".',
        )
    for name in settings.data:
        yield (_table if settings.data[name].is_table else _arrays)(settings, name)
    yield from _privacy(settings)
    for name, file in settings.python.items():
        found = Path(file).is_file()
        yield (
            "python",
            found,
            f"`{name}` is to come from {file}{', which is missing' * (not found)}",
        )


def _coordinator(settings: SiteSettings, identity: Identity) -> Iterator[Check]:
    async def greet(link: Link) -> Hello:
        async with link:
            return await link.hello()

    try:
        link = Link(identity, settings.coordinator, settings.proxy)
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
    return Path(data_set.file or data_set.loader or "").resolve(), data_set.sheet


def _arrays(settings: SiteSettings, name: str) -> Check:
    data_set, least = settings.data[name], settings.policy.min_rows
    try:
        row = row_type(data_set)
        data = read_rows(data_set, row, {})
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
        with opened(Path(str(data_set.file)), notation_of(data_set, Notation()), ()) as file:
            ((rows,),) = file.database.sql(f"SELECT count(*) FROM {file.rows()}").fetchall()
            file.check_rows()
            file.check_columns(range(len(file.header)))
            columns = printable(", ".join(filter(None, file.header)))
    except NoHeader:
        is_usable = not (data_set.fields or data_set.budget)
        who = "a job, or `header` here," if is_usable else "`header` here"
        return "data", is_usable, f"`{name}` has no header, so {who} must name its columns"
    except CoveyError as error:
        return "data", False, f"`{name}`: {error}"
    least = settings.policy.min_rows
    too_few = f". That is fewer than min_rows, {least}" * (rows < least)
    return "data", not too_few, f"`{name}` has {rows:,} rows of {columns}{too_few}"
