"""A site's one TOML file. With no policy, no job runs unasked and no metric leaves."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from covey import types
from covey.errors import CoveyError
from covey.federation.certificates import read_roster
from covey.federation.messages import MAX_WAIT
from covey.federation.records import Count, Name, Positive, Seconds
from covey.wire import Secret, files

FILE = "site.toml"
TEMPLATE = """\
# Paths are relative to this file. After a change, start the site again.

[data]
# scans = "scans.npz"
# notes = { file = "notes.npz", budget = { epsilon = 8, delta = 1e-6 } }  # only with noise

[policy]
approve_from = []           # submitters whose jobs need no `covey approve`
metrics = []                # those that may leave, as in ["train_loss", "test_*"]
min_cohort = 3              # the least quorum that a job may have
min_examples = 10           # with fewer rows, nothing is sent
max_bytes = 10_000_000_000  # the most that is sent in a round
min_seconds_between = 0     # between two contributions from one data set
secure_threshold = 0        # above 0, all must leave in secure sums of at least so many sites
# roster = "roster.pem"     # the certificates of the only sites to mask with
"""


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Allowance(_Table, frozen=True):
    """All that a data set may ever spend, to protect one of its rows or the site as a whole."""

    epsilon: Annotated[float, msgspec.Meta(gt=0, le=500)]
    delta: Annotated[float, msgspec.Meta(ge=1e-12, lt=1)]
    unit: Literal["row", "site"] = "row"


class DataSet(_Table, frozen=True):
    """Either a `file` of arrays, or a `loader` as "file.py:function" that gives rows of `row`."""

    file: str | None = None
    fields: list[str] | None = None
    loader: str | None = None
    row: str | None = None
    submitters: list[Name] | None = None
    budget: Allowance | None = None


class Policy(_Table, frozen=True):
    approve_from: list[Name] = []
    metrics: list[Name] = []
    min_cohort: Positive = 3
    min_examples: Count = 10
    max_bytes: Count = 10_000_000_000
    unknown_sizes: bool = False
    min_seconds_between: Seconds = 0
    secure_threshold: Count = 0
    roster: str | None = None


class Limits(_Table, frozen=True):
    """Of one task. With no `memory_mb`, it may have four fifths of the machine's memory."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 3600
    memory_mb: Positive | None = None
    grace: Seconds = 5


class _File(_Table, frozen=True):
    coordinator: str | None = None
    proxy: str | None = None
    heartbeat: Annotated[float, msgspec.Meta(ge=0.1, le=MAX_WAIT)] = 20
    state: str = "state"
    data: dict[Name, str | DataSet] = {}
    python: dict[Name, str] = {}
    policy: Policy = Policy()
    engine: Limits = Limits()


@dataclass(frozen=True)
class Settings:
    """Every path in it is absolute. `folder` has the key and the certificate.

    `roster` has the keys of the only sites to mask with, if the owner has pinned any.
    """

    folder: Path
    state: Path
    coordinator: str | None
    proxy: Secret[str] | None
    heartbeat: float
    data: dict[str, DataSet]
    python: dict[str, str]
    policy: Policy
    engine: Limits
    roster: dict[str, bytes] | None


def read_settings(path: Path) -> Settings:
    """From the file, or from the folder that has it."""
    path = (path / FILE if path.is_dir() else path).absolute()

    def beside(name: str) -> str:
        return str(path.parent / Path(name).expanduser())

    try:
        with files.explaining(path):
            text = path.read_text("utf-8-sig")
        given = msgspec.toml.decode(text, type=_File)
        data = {name: _data_set(name, entry) for name, entry in given.data.items()}
    except UnicodeError:
        raise CoveyError(f"{path} is not in UTF-8. Save it again with that encoding.") from None
    except ValueError as error:
        raise CoveyError(
            f"{path}: {str(error).replace('$.', '')}{_advice(str(error), text)}"
        ) from None
    for name, entry in data.items():
        key = "file" if entry.file else "loader"
        data[name] = msgspec.structs.replace(entry, **{key: beside(getattr(entry, key))})
    return Settings(
        path.parent,
        Path(beside(given.state)),
        given.coordinator,
        Secret(given.proxy) if given.proxy else None,
        given.heartbeat,
        data,
        {name: beside(file) for name, file in given.python.items()},
        given.policy,
        given.engine,
        read_roster(Path(beside(given.policy.roster))) if given.policy.roster else None,
    )


def _data_set(name: str, entry: str | DataSet) -> DataSet:
    entry = DataSet(file=entry) if isinstance(entry, str) else entry
    is_file = entry.file and not (entry.loader or entry.row)
    is_loader = ":" in (entry.loader or "") and entry.row and not (entry.file or entry.fields)
    if name in _File.__struct_fields__ and "://" in (entry.file or ""):
        raise ValueError(f"`{name}` is under [data]. Move it above the first heading.")
    if not (is_file or is_loader):
        raise ValueError(
            f'data.{name} must be "a.npz", {{ file = "a.npz", fields = ["x", "y"] }} or '
            '{ loader = "a.py:function", row = "<float32[4],int64>" }'
        )
    if entry.fields and len(set(entry.fields)) < len(entry.fields):
        raise ValueError(f"data.{name} has a field twice")
    try:
        types.parse(entry.row or "<>")
    except CoveyError as error:
        raise ValueError(f"the row of data.{name} is not a type: {error}") from None
    return entry


def _advice(error: str, text: str) -> str:
    if place := re.search(r"at line (\d+)", error):
        line = re.sub("//.*@", "//", text.split("\n")[int(place[1]) - 1].strip())  # a password
        return f"\n  {line!r:.200}\n  Put text in 'single quotes', and write true and false so."
    if ".budget" in error:
        return '. Write budget = { epsilon = 8, delta = 1e-6 }, with any unit as "row" or "site".'
    if not (unknown := re.search(r"unknown field `(.*?)`", error)):
        return ""
    if "$.data" in error:
        return f". A data set has the keys {', '.join(DataSet.__struct_fields__)}."
    tables = {
        "at the top": _File,
        "in [policy]": Policy,
        "in [engine]": Limits,
        "in a data set": DataSet,
    }
    homes = {key: home for home, table in tables.items() for key in table.__struct_fields__}
    close = difflib.get_close_matches(unknown[1].lower(), homes, 1)
    return f". Did you mean `{close[0]}`, {homes[close[0]]}?" if close else ""
