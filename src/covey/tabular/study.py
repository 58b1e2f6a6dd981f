"""From a TOML file to jobs. Training is the second of two, after a survey of the columns."""

import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from covey import analytics
from covey.analytics.pools import checked_delta
from covey.data.clients import Clients, Source
from covey.data.columns import read_columns
from covey.data.table import Table
from covey.errors import CoveyError
from covey.ir import trees
from covey.job.job import Description, Job
from covey.runs.checkpoint import RoundRecord
from covey.runs.folder import RunFolder
from covey.tabular import preparing, remarks
from covey.tabular.cells import HELD_OUT, UNLABELLED, USED, Cells, Split
from covey.tabular.inference import column_named, schema_of
from covey.tabular.loading import read_cells
from covey.tabular.readings import Examples, Reading, Survey
from covey.tabular.remarks import on_sites, refuse_other_codes
from covey.tabular.schema import Schema, name_key
from covey.tabular.spec import Data, Stats, names, read_spec, texts
from covey.tabular.summary import Summary
from covey.tabular.survey import Surveyor, with_events

RunSurvey = Callable[
    [Job], RoundRecord
]  # runs a job of one round, and gives its line of the history


@dataclass
class Sources:
    """A TOML job's data files, read into clients.

    Unless `is_local`, the rows are at the sites, and local files only show the columns. `notes`
    collects warnings about the files. `outcome` is the label or event column with its positive
    values, if the job lists no other values of it.
    """

    data: Data
    job_file: Path
    is_local: bool
    notes: dict[str, None] = field(default_factory=dict)
    outcome: tuple[str, list[str]] | None = None
    _kept: tuple[Schema, dict[str, Cells]] | None = None

    @property
    def paths(self) -> list[Path]:
        clients = self.data.files or [""] * bool(self.data.file)
        return [self.data.path_of(name, self.job_file) for name in clients]

    def at_hand(self) -> list[Path]:
        if self.is_local and not self.paths:
            raise CoveyError(
                f"{self.job_file} names no `file` or `files`, so it runs only at sites"
            )
        return [path for path in self.paths if self.is_local or path.exists()]

    def clients(self, reading: Reading, min_cell: int) -> Clients:
        """The clients, each read as its own site would. Training reuses the cells of its survey."""
        blank = read_columns(reading.arrays(Cells.blank(reading.schema), min_cell))
        names, parties = list(self.data.files), [blank.arrays]
        if self.is_local:
            schema, owned = self._kept or (reading.schema, dict(self._cells(reading.schema)))
            is_first = isinstance(reading, Survey) and reading.label
            if not self._kept:
                label = reading.label if isinstance(reading, Survey) else reading.preparation.label
                self.notes |= dict.fromkeys(
                    on_sites(owned, schema, label, texts(self.data.positive))
                )
                if self.outcome:
                    refuse_other_codes(owned, *self.outcome)
            names, self._kept = list(owned), (schema, dict(owned)) if is_first else None
            each = (owned.pop(name).narrowed(schema, reading.schema) for name in names)
            parties = [read_columns(reading.arrays(cells, min_cell)).arrays for cells in each]
        name, sites = self.data.name or self.job_file.stem, list(self.data.files) or None
        source = Source(name, sites, self.is_local, msgspec.json.encode(reading))
        return Clients(blank.row, names, Table.joining(parties), {}, source)

    def _cells(self, schema: Schema) -> Iterator[tuple[str, Cells]]:
        first_with = dict[Path, str]()
        for name in self.data.files:
            path = self.data.path_of(name, self.job_file)
            if (first := first_with.setdefault(path.resolve(), name)) != name:
                self.notes[f"{name} has the same file as {first}, so its rows count twice"] = None
            is_alone = len(self.data.files) == 1 and not isinstance(self.data.decimal, dict)
            yield name, self._read(path, schema, None, None if is_alone else name)
        if self.data.file:
            (path,), client = self.paths, self.data.client
            cells = self._read(path, schema, client, None)
            if not (owned := cells.by_owner()):
                raise CoveyError(f"{path} has no row with a `{client}`")
            if lost := len(cells) - sum(map(len, owned.values())):
                self.notes[f"{path.name}: dropped {lost:,} of its rows, with no `{client}`"] = None
            yield from ((name, cells.at(rows)) for name, rows in owned.items())

    def _read(self, path: Path, schema: Schema, client: str | None, site: str | None) -> Cells:
        cells = read_cells(path, schema, client, site=site)
        if cells.clipped:
            self.notes |= dict.fromkeys(f"{path.name}: {text}" for text in cells.misfits(schema))
        return cells


class Study:
    """A TOML job on a table, which gives its statistics or its training job.

    With `is_local`, the rows are those of the local files. `say` gets notes for the user.
    """

    def __init__(self, path: Path, is_local: bool, say: Callable[[str], None]) -> None:
        self.path, self.spec, self._say = path, read_spec(path), say
        self.sources = Sources(self.spec.data, path, is_local)
        self._notes: list[str] = []
        checked_delta(self.spec.privacy.delta)

    def statistics(self, run: RunSurvey) -> Summary:
        schema, requested = self._schema(for_training=False), self.spec.stats
        distinct = [column_named(name, schema, "text") for name in names(requested.distinct)]
        if curve := requested.survival:
            time, event = (
                column_named(curve.time, schema, "number"),
                column_named(curve.event, schema),
            )
            requested = replace(
                requested, survival=(curve := replace(curve, time=time, event=event))
            )
            self.sources.outcome = _unlisted(schema, event, texts(curve.positive))
            schema = with_events(schema, curve)
        if self.spec.privacy.epsilon:
            preparing.require_limits(schema)
        found = self._surveyed(Survey(schema, distinct=distinct), requested, run)
        self._note(*remarks.on_statistics(found, distinct))
        return found

    def job(self, run: RunSurvey, out: Path | None = None) -> Job:
        """Make the training job, first calling `run` on a survey unless the job has an epsilon.

        A run that is in `out` already keeps the way in which its rows were held out.
        """
        from covey.tabular import fitting, network  # which statistics need not wait for

        spec, is_private = self.spec, self.spec.privacy.epsilon is not None
        if not spec.data.label:
            raise CoveyError(f"{self.path}: to train, name the `label` column under [data]")
        schema = self._schema(for_training=True)
        columns = schema.of_kind("number", "category")
        schema = replace(
            schema, columns={name: columns[name] for name in sorted(columns, key=name_key)}
        )
        label, positive = column_named(spec.data.label, schema), texts(spec.data.positive)
        self.sources.outcome = _unlisted(schema, label, positive)
        can_score = self.sources.is_local or not is_private
        split, found = Split(spec.train.held_out * can_score, spec.train.seed or 0, "values"), None
        if out and RunFolder(out).read() and RunFolder(out).settings().first_release == "0.1.0":
            split = replace(split, by="position")
        if is_private:
            preparation = preparing.from_schema(schema, label, positive)
        else:
            found = self._surveyed(Survey(schema, label, split), None, run)
            gc.collect()  # the survey's copy of the rows is in a cycle
            preparation = preparing.from_summary(schema, label, positive, found)
            self._note(*remarks.on_training(found, schema, preparation))
        unused = {n: c for n, c in schema.columns.items() if n not in preparation.schema.columns}
        net = network.Network(preparation)
        clients = self._clients(Examples(preparation, split, unused))
        how, test = fitting.fitting_for(spec, net, found), None
        if is_private and self.sources.is_local:
            test = self._held_out(clients, label)
        job = Job(
            how.algorithm,
            clients,
            spec.train.rounds or how.rounds,
            cohort=spec.train.cohort,
            seed=spec.train.seed,
            test=test,
            metrics=network.at_server(net) if test else None,
        )
        facts = {"model": spec.model.kind, "label": label, "algorithm": how.method}
        facts |= {
            "held out": f"{split.share:.0%}",
            "compressed": "yes" if spec.train.compress else "no",
        }
        job.description = Description(self.path.name, facts, "", self._notes, found, preparation)
        return job

    def _schema(self, for_training: bool) -> Schema:
        if not (at_hand := self.sources.at_hand()):
            if not (self.spec.columns or self.spec.data.header):
                raise CoveyError(
                    f"{self.path} has no [columns], and none of its files is here to show them.\n"
                    "  Have a site run `covey schema FILE`, and put the result in the job."
                )
            self._note("none of the job's files is here, so it uses only the columns that it names")
        schema, notes = schema_of(self.spec, at_hand, for_training)
        self._note(*notes)
        return schema

    def _surveyed(self, reading: Survey, requested: Stats | None, run: RunSurvey) -> Summary:
        surveyor, privacy = Surveyor(reading, requested), self.spec.privacy
        algorithm = analytics.algorithm(
            surveyor.statistics,
            secure=privacy.secure,
            min_cell=privacy.min_cell,
            epsilon=privacy.epsilon,
            delta=privacy.delta,
        )
        job = Job(algorithm, self._clients(reading), rounds=1, seed=self.spec.train.seed)
        source = job.clients.source and job.clients.source.name, list(self.spec.data.files)
        digest = xxhash.xxh3_64_hexdigest(
            msgspec.json.encode([reading, requested, privacy, source])
        )
        job.description = Description(f"statistics for {self.path.name}", {"survey": digest})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "round 1 changed nothing")  # which is an error here
            record = run(job)
        if "skipped" in record:
            raise CoveyError(f"the statistics could not be found: {record['skipped']}")
        found = replace(surveyor.summary(record), privacy=record.get("privacy", ""))
        for reason, sites in found.left_out.items():
            self._note(f"the statistics lack {', '.join(sites)}: {reason}")
        return found

    def _clients(self, reading: Survey | Examples) -> Clients:
        clients = self.sources.clients(reading, self.spec.privacy.min_cell)
        self._note(*self.sources.notes)
        return clients

    def _held_out(self, clients: Clients, label: str) -> object:
        """The held-out rows as a local test set, since a private job's sites send no scores."""
        rows = trees.unflatten(clients.row, clients.table.columns)
        if dropped := np.count_nonzero(rows[1]["role"] == UNLABELLED):
            self._note(f"dropped {dropped:,} of the rows, with no `{label}` among those listed")
        if not (is_held := rows[1]["role"] == HELD_OUT).any():
            return None
        self._note("the scores are of held-out rows on this machine, and have no noise")
        x, y = trees.mapped(lambda column: column[is_held], rows)
        return x, y | {"role": np.full_like(y["role"], USED)}

    def _note(self, *notes: str) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._say(note)


def _unlisted(schema: Schema, name: str, positive: list[str]) -> tuple[str, list[str]] | None:
    return (name, positive) if positive and not schema.columns[name].categories else None
