"""A round's line of the history."""

from collections import defaultdict

import msgspec
import numpy as np

from covey.errors import warn
from covey.ir import trees
from covey.ir.outcome import Outcome, reason_for
from covey.runtime.checkpoint import Record
from covey.runtime.job import Job
from covey.types.analysis import leaves

_NAMES_SHOWN = 10


def record_of(
    job: Job, number: int, cohort: list[int], outcome: Outcome, tested: Record, seconds: float
) -> Record:
    metrics_type = job.program.result.parts[-1]
    measured = [np.asarray(x).tolist() for x in outcome.outputs[len(job.initial_state) :]]
    metrics = trees.unflatten(metrics_type, measured or [None] * len(leaves(metrics_type)))
    record = {
        "round": number,
        "seconds": seconds,
        "clients": len(cohort) - len(outcome.left_out),
        "train_loss": None,
        **dict(metrics),
        **tested,
        "bytes_up": outcome.bytes_up,
        "bytes_down": outcome.bytes_down,
        "left_out": len(outcome.left_out),
    }
    if outcome.left_out:
        names = defaultdict(list)
        for position, error in sorted(outcome.left_out.items()):
            names[reason_for(error)].append(job.clients.names[cohort[position]])
        record["reasons"] = {reason: who[:_NAMES_SHOWN] for reason, who in names.items()}
    if outcome.void:
        record["skipped"] = str(outcome.void)
    # Through JSON, so that it is as a resumed run reads it.
    return msgspec.json.decode(msgspec.json.encode(record), type=Record)


def warn_once(record: Record, told: set[str]) -> None:
    """Say that something went wrong the first time it does. The history has every time."""
    notes = {
        reason: f"round {record['round']} left out client {names[0]}"
        for reason, names in record.get("reasons", {}).items()
    }
    if "skipped" in record:
        notes[record["skipped"]] = f"round {record['round']} changed nothing"
    if record.get("test_loss", 0) is None:
        notes["look for a NaN or a label out of range in the test data"] = "test_loss is not finite"
    for reason in notes.keys() - told:
        warn(f"{notes[reason]}: {reason}")
    told.update(notes)
