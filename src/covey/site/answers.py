"""Answering one exchange of a question at a site: from the download's file to the upload's."""

from pathlib import Path

import numpy as np

from covey import wire
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.messages import Cause, Failure, Report, Task
from covey.federation.offers import SignedOffer
from covey.privacy.noise import Entropy
from covey.privacy.rings import masked_bytes
from covey.site.fingerprints import Fingerprint, changed, stored_at
from covey.site.orders import (
    RELEASES,
    Context,
    Order,
    Overlapping,
    Release,
    Result,
    Step,
    Workspace,
    failing_as,
    snapshots_of,
)
from covey.site.policy import require_rows
from covey.site.tables import Tables
from covey.tabular.asking import Answering, Unprepared
from covey.tabular.audit import Overlap
from covey.tabular.pool import Party, pin_sites
from covey.tabular.question import Question, decoded
from covey.tabular.releases import Memory
from covey.wire import files
from covey.wire.messages import TAGS, Payload, PayloadKind


class LoadedQuestions:
    """The engine's questions, which share the table and the memory of earlier results."""

    def __init__(self, context: Context) -> None:
        self._shared = context, Tables(context.site), Memory(Path(context.state) / RELEASES)
        self._questions: dict[Workspace, LoadedQuestion] = {}

    def carry_out(self, order: Order) -> Result:
        self._questions = {job: x for job, x in self._questions.items() if job in order.running}
        if order.job not in self._questions:
            self._questions[order.job] = LoadedQuestion(order.job, *self._shared)
        return self._questions[order.job].carry_out(order)


class LoadedQuestion:
    """A question in the engine, which holds its rows and its steps so far between tasks."""

    def __init__(self, files: Workspace, context: Context, tables: Tables, memory: Memory) -> None:
        self._files, self._context, self._tables = files, context, tables
        with failing_as(Cause.MALFORMED):
            self._offer = records.read(files.offer, SignedOffer).offer()
            part = self._offer.parts["train"]
            self._question = decoded(part.question or b"", Question)
        self._party = Party(context.site, context.min_cell, memory, part.data_set, pin=self._pin)
        self._answering: Answering | None = None

    def carry_out(self, order: Order) -> Result:
        task = order.task
        assert task
        self._party.approved = approved = order.overlaps or []
        with failing_as(Cause.MALFORMED):
            found = wire.load(self._files.download(task.id), tags=TAGS)
            if not isinstance(found, Payload) or found.about != task.place():
                raise CoveyError("It is not the download of this task.")
            download = found.values[0].tobytes()
        answering = self._answering = self._answering or self._begun(task)
        with failing_as(Cause.RAISED):
            try:
                upload = answering.reply(download, Entropy())
            except Unprepared as error:
                raise Failure(Cause.STOPPED, str(error)) from None
            except Overlap as overlap:
                wire.dump(
                    Overlapping([*approved, *overlap.earlier], str(overlap)),
                    self._files.new_overlap,
                )
                raise Failure(Cause.OVERLAP, str(overlap)) from None
        values = [np.frombuffer(upload.clear, np.uint8), *upload.vectors]
        path = (self._files.unmasked if upload.summands else self._files.upload)(task.id)
        with files.replacing(path, sync=False) as file:
            wire.dump(Payload(PayloadKind.CONTRIBUTION, task.id, values), file)
        sites = answering.pool.sites if upload.summands else []
        step = Step(upload.summands, sites, [Release(*charge, True) for charge in upload.charges])
        size = len(upload.clear) + masked_bytes(upload.summands, len(sites))
        return Result(
            Report(Cause.DONE),
            rows=self._rows,
            bytes_up=size,
            step=step,
            chosen=len(answering.pool.rows),
        )

    def _begun(self, task: Task) -> Answering:
        """Read the rows, unless they differ from those of the question's earlier tasks."""
        name, schema = self._party.data_set, self._question.selection.schema
        data_set, path = self._context.data[name], self._files.fingerprint(task.purpose)
        snapshot = snapshots_of(Path(self._context.state), name) / task.job
        file, cells = self._tables.read(data_set, Path(data_set.file or snapshot), schema)
        # Under a budget, any change to the file counts. If only the cells that a job reads did, the
        # job could choose them so that the site's leaving tells of one row.
        found = Fingerprint(name, file if data_set.budget else cells.digest(schema.columns))
        if (stored_at(path, name) or found) != found:
            raise changed(name, data_set)
        require_rows(len(cells), self._context.min_rows)
        found.keep(path)
        self._rows = len(cells)
        return Answering(self._question, cells, self._party, task.job, self._offer.title)

    def _pin(self, sites: list[str]) -> None:
        """Refuse a roll call that the offer does not allow, or that differs from the first."""
        least = max(self._offer.terms.quorum, self._question.rules.threshold)
        is_named = self._context.site in sites and set(sites) <= set(
            self._offer.parts["train"].sites
        )
        with failing_as(Cause.MASKING):
            if not is_named or not least <= len(set(sites)) == len(sites):
                raise CoveyError(f"the question cannot be asked of the sites {sites}")
            pin_sites(self._files.sites, sites)
