"""A site's settings, from `site.toml`. By default, jobs need approval and may report no metric."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from covey import types
from covey.errors import CoveyError
from covey.federation.identity import KEY, Identity, Role, read_roster
from covey.federation.messages import MAX_WAIT
from covey.federation.records import Count, Name, Positive, Seconds
from covey.tabular.filters import filter_of
from covey.tabular.schema import Order, name_key
from covey.tabular.spec import Cell, OneOrMany
from covey.wire import Secret
from covey.wire.files import Homes, read_toml

FILE = "site.toml"
TEMPLATE = """\
# Paths are relative to this file. After a change, start the site again.
# notify = ["mail", "-s", "covey needs a decision", "steward@example.org"]

[data]
# visits = "visits.csv"
# scans = "scans.npz"
# notes = { file = "notes.npz", budget = { epsilon = 8, delta = 1e-6 } }  # only with noise

[policy]
approve_from = []           # submitters whose jobs need no `covey approve`
metrics = ["*"]             # those that may leave: all, or some as in ["train_loss", "test_*"]
min_quorum = 3              # the least quorum that a job may have
min_rows = 10               # with fewer rows, nothing is sent
min_cell = 5                # covey's statistics show no count of fewer rows
max_bytes = 10_000_000_000  # the most that is sent in a round
min_seconds_between = 0     # between two contributions from one data set
secure_threshold = 0        # above 0, all must leave in secure sums of at least so many sites
# roster = "roster.pem"     # the certificates of the only sites to mask with
"""


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PrivacyBudget(_Table, frozen=True):
    """The most privacy that a data set may ever spend, for one row or for the site as a whole."""

    epsilon: Annotated[float, msgspec.Meta(gt=0, le=500)]
    delta: Annotated[float, msgspec.Meta(ge=1e-12, le=0.01)]
    unit: Literal["row", "site"] = "row"


class Source(_Table, frozen=True):
    """The site's own column for one of a study's, with its `values` recoded or else scaled."""

    name: str = msgspec.field(default="", name="from")
    values: dict[str, Cell] = {}
    factor: float = 1.0
    offset: float = 0.0
    missing: OneOrMany = []
    order: Order | None = None

    def __post_init__(self) -> None:
        if not (self.factor and math.isfinite(self.factor + self.offset)):
            raise ValueError("`factor` and `offset` must be finite, and `factor` not 0")
        if self.values and self.is_scaled:
            raise ValueError("a column has either `values`, or a `factor` and an `offset`")

    @property
    def is_scaled(self) -> bool:
        return (self.factor, self.offset) != (1, 0)


class DataSet(_Table, frozen=True):
    """An entry of [data]: a `file`, a database's `url` with a `query`, or a `loader`
    ("file.py:function") with rows of type `row`. A loader is given the `file`, if there is one.

    Any other file but NumPy's is a table. If `client` names one of its columns, the site uses only
    the rows that have the site's name there. `columns` has all that it serves, by studies' names
    for them, and `where` chooses its rows, by its own names.
    """

    file: str | None = None
    fields: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    loader: str | None = None
    row: str | None = None
    submitters: list[Name] | None = None
    budget: PrivacyBudget | None = None
    client: str | None = None
    header: list[str] | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    subheader: list[str] | None = None
    url: str | None = None
    query: str | None = None
    password_env: str | None = None
    password_file: str | None = None
    columns: Annotated[dict[str, str | Source], msgspec.Meta(min_length=1)] | None = None
    where: str | None = None

    @property
    def is_table(self) -> bool:
        is_arrays = self.loader or (self.file or "").lower().endswith((".npz", ".npy"))
        return bool(self.url or (self.file and not is_arrays))

    @property
    def is_mapped(self) -> bool:
        return self.columns is not None or self.where is not None

    @property
    def loader_file(self) -> str:
        return (self.loader or "").rpartition(":")[0]

    @property
    def sqlite_file(self) -> str:
        return found[1] if (found := re.fullmatch(r"sqlite:///([^?]+)", self.url or "")) else ""

    @property
    def origin(self) -> str:
        return self.file or self.loader or self.url or ""


class Policy(_Table, frozen=True):
    """The [policy] table: the rules that every job must keep at this site."""

    approve_from: list[Name] = []
    metrics: list[Name] = msgspec.field(default_factory=lambda: ["*"])
    min_quorum: Positive = 3
    min_rows: Count = 10
    min_cell: Annotated[int, msgspec.Meta(ge=0, le=10**6)] = 5
    max_bytes: Count = 10_000_000_000
    unknown_sizes: bool = False
    min_seconds_between: Seconds = 0
    secure_threshold: Count = 0
    roster: str | None = None


class Limits(_Table, frozen=True):
    """The limits of one task. With no `memory_mb`, it may use four fifths of the machine's.

    `reads` has further paths that the owner's own code may read from inside the sandbox.
    """

    seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 3600
    memory_mb: Positive | None = None
    grace: Seconds = 5
    sandbox: bool = True
    reads: list[str] = []


class _File(_Table, frozen=True):
    coordinator: str | None = None
    proxy: str | None = None
    trust: str | None = None
    notify: list[str] = []
    heartbeat: Annotated[float, msgspec.Meta(ge=0.1, le=MAX_WAIT)] = 20
    state: str = "state"
    data: dict[Name, str | DataSet] = {}
    python: dict[Name, str] = {}
    policy: Policy = Policy()
    engine: Limits = Limits()


_HOMES: Homes = {
    "": (_File, "at the top"),
    "policy": (Policy, "in [policy]"),
    "engine": (Limits, "in [engine]"),
    "data[...]": (DataSet, "in a data set"),
    "data[...].columns[...]": (Source, "in an entry of `columns`"),
    "data[...].budget": (
        PrivacyBudget,
        'in a budget, as visits = { file = "visits.csv", budget = { ... } }',
    ),
}


@dataclass(frozen=True)
class SiteSettings:
    """A site's checked settings, with absolute paths. `folder` has the key and the certificate.

    `roster` has the keys of the only sites to mask with, if the owner has pinned any. `trust` has
    the authority of a proxy that inspects TLS, and `file` is that of these settings.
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
    trust: Path | None
    notify: list[str]
    file: Path

    @property
    def secrets(self) -> list[Path]:
        passwords = (each.password_file for each in self.data.values())
        return [self.folder / KEY, self.file, *map(Path, filter(None, passwords))]

    def identity(self) -> Identity:
        """Renewed certificates are kept in the state, since the folder may be read-only."""
        return Identity(self.folder, Role.SITE, kept=self.state)


def read_settings(path: Path) -> SiteSettings:
    """Read a site's settings from its TOML file, or from the folder that has it."""
    path = (path / FILE if path.is_dir() else path).absolute()

    def beside(name: str) -> str:
        return str(path.parent / Path(name).expanduser())

    given = read_toml(path, _File, _HOMES)
    try:
        data = {name: _data_set(name, entry) for name, entry in given.data.items()}
    except ValueError as error:
        raise CoveyError(f"{path}: {error}") from None
    for name, entry in data.items():
        paths = {key: getattr(entry, key) for key in ("file", "loader", "password_file")}
        data[name] = msgspec.structs.replace(entry, **{k: beside(x) for k, x in paths.items() if x})
        if entry.sqlite_file:
            data[name] = msgspec.structs.replace(
                data[name], url=f"sqlite:///{beside(entry.sqlite_file)}"
            )
    return SiteSettings(
        path.parent,
        Path(beside(given.state)),
        given.coordinator,
        Secret(given.proxy) if given.proxy else None,
        given.heartbeat,
        data,
        {name: beside(file) for name, file in given.python.items()},
        given.policy,
        msgspec.structs.replace(given.engine, reads=list(map(beside, given.engine.reads))),
        read_roster(Path(beside(given.policy.roster))) if given.policy.roster else None,
        Path(beside(given.trust)) if given.trust else None,
        [beside(x) if i == 0 and "/" in x else x for i, x in enumerate(given.notify)],
        path,
    )


def _data_set(name: str, entry: str | DataSet) -> DataSet:
    entry = DataSet(file=entry) if isinstance(entry, str) else entry
    is_file = entry.file and not (entry.loader or entry.row)
    is_loader = ":" in (entry.loader or "") and entry.row and not entry.fields
    if name in _File.__struct_fields__ and "://" in (entry.file or ""):
        raise ValueError(f"`{name}` is under [data]. Move it above the first heading.")
    if any([entry.url, entry.query, entry.password_env, entry.password_file]):
        _check_database(name, entry)
    elif not (is_file or is_loader):
        raise ValueError(
            f'data.{name} must be "a.csv", "a.npz", {{ file = "a.npz", fields = ["x", "y"] }} or '
            '{ loader = "a.py:function", row = "<float32[4],int64>" }'
        )
    if not entry.is_table and (entry.client or entry.header or entry.decimal or entry.sheet):
        raise ValueError(f"data.{name} is no table, so it has no client, header, decimal or sheet")
    if entry.is_mapped and not entry.is_table:
        raise ValueError(f"data.{name} is no table, so it has no `columns` or `where`")
    if "where" in (entry.columns or ()):
        raise ValueError(f"`where` is under [data.{name}.columns]. Move it up to [data.{name}].")
    if entry.columns and (
        entry.fields or len(set(map(name_key, entry.columns))) < len(entry.columns)
    ):
        raise ValueError(f"data.{name} must list each of its `columns` once, and then no `fields`")
    if entry.fields and len(set(entry.fields)) < len(entry.fields):
        raise ValueError(f"data.{name} has a field twice")
    try:
        if entry.where is not None:
            filter_of(entry.where)
    except CoveyError as error:
        raise ValueError(f"the `where` of data.{name} cannot be used: {error}") from None
    try:
        types.parse(entry.row or "<>")
    except CoveyError as error:
        raise ValueError(f"the row of data.{name} is not a type: {error}") from None
    return entry


def _check_database(name: str, entry: DataSet) -> None:
    if not (entry.url and entry.query) or entry.file or entry.loader or entry.row:
        raise ValueError(
            f"data.{name} needs both a `url` and a `query`, and then no file or loader"
        )
    if re.search(r"://[^/@]*:[^@]*@|(?i:[?&;]p(assword|wd)=)", entry.url):
        raise ValueError(
            f"data.{name} has a password in its `url`. Give `password_env` or `password_file`."
        )
    if entry.password_env and entry.password_file:
        raise ValueError(f"data.{name} needs only one of `password_env` and `password_file`")
