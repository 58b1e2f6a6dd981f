"""A round's line of the history, the warnings that it gives rise to, and TensorBoard's events."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from covey.errors import require_extra
from covey.ir.outcome import Outcome, names_by_reason, reason_for, traceback_of
from covey.job.contract import SCORING_BYTES
from covey.job.sampling import DROPPED
from covey.privacy.accounting import rounded_up
from covey.runs.checkpoint import RoundRecord
from covey.wire import files

_USUAL_CAUSES = (
    "  Look for a NaN in its rows, a label beyond the model's classes, or too high a rate."
)
_OF_THE_ROUND = {
    "round",
    "seconds",
    "clock",
    "clients",
    "bytes_up",
    "bytes_down",
    "left_out",
    "validation_left_out",
    "test_left_out",
    *SCORING_BYTES["up"],
    *SCORING_BYTES["down"],
}


def metrics_in(record: RoundRecord) -> dict[str, float]:
    """The numbers in a line that are about learning or privacy, and not about the round itself."""
    return {n: x for n, x in record.items() if n not in _OF_THE_ROUND and type(x) in (int, float)}


def bytes_to_score(record: RoundRecord, way: str) -> int:
    """What scoring at the clients sent "up" or "down", beyond the round's own bytes."""
    return sum(record.get(name, 0) for name in SCORING_BYTES[way])


def rounded(name: str, value: object) -> str:
    """A metric to four digits, or nothing if it has no value. An epsilon is never understated."""
    if not isinstance(value, int | float):
        return ""
    return f"{rounded_up(value) if name == 'epsilon' else value:.4g}"


def record_of(
    names: Sequence[str],
    number: int,
    cohort: list[int],
    dropped: list[int],
    outcome: Outcome,
    metrics: RoundRecord,
    seconds: float,
    is_masked: bool,
) -> RoundRecord:
    record = {
        "round": number,
        "seconds": seconds,
        "clients": len(cohort) - len(outcome.left_out),
        "train_loss": None,
        **metrics,
        **outcome.facts,
        "bytes_up": outcome.bytes_up,
        "bytes_down": outcome.bytes_down,
        "left_out": len(outcome.left_out) + len(dropped),
    }
    if is_masked:
        record["masked"] = outcome.masked
    if record["left_out"]:
        reasons = {cohort[p]: reason_for(error) for p, error in sorted(outcome.left_out.items())}
        reasons |= dict.fromkeys(dropped, DROPPED)
        record["reasons"] = names_by_reason((names[c], why) for c, why in reasons.items())
    if outcome.void:
        record["skipped"] = str(outcome.void)
    # Through JSON, so that it is as a resumed run reads it.
    return msgspec.json.decode(msgspec.json.encode(record), type=RoundRecord)


def news(record: RoundRecord, outcome: Outcome, told: set[str]) -> list[str]:
    """Warnings for the round's problems that are not in `told` yet, which it then updates."""
    failures = {reason_for(error): error for _, error in sorted(outcome.left_out.items())[::-1]}
    notes = {
        reason: f"round {record['round']} left out client {record['reasons'][reason][0]}"
        for reason in failures
        if reason != DROPPED
    }
    if "skipped" in record:
        notes[record["skipped"]] = f"round {record['round']} changed nothing"
    for purpose in ("validation", "test"):
        if record.get(f"{purpose}_loss", 0) is None and f"{purpose}_left_out" not in record:
            advice = f"look for a NaN or a label out of range in the {purpose} data"
            notes[advice] = f"{purpose}_loss is not finite"
    if record.get("secure_clipped"):
        notes["raise `bound` or `max_weight`, unless that is meant"] = "secure clipped an update"
    new = {reason: note for reason, note in notes.items() if reason not in told}
    told.update(new)
    traces = {reason: traceback_of(failures[reason]) for reason in new.keys() & failures.keys()}
    traces |= {reason: _USUAL_CAUSES for reason in traces if "not finite (NaN" in reason}
    return [f"{note}: {reason}\n{traces.get(reason, '')}".rstrip() for reason, note in new.items()]


@contextmanager
def writing_events(
    folder: Path, history: list[RoundRecord]
) -> Iterator[Callable[[RoundRecord], None]]:
    """Replaces TensorBoard's events with `history`, and yields a function that adds a round."""
    require_extra("tensorboard", "TensorBoard output")
    from tensorboard.summary import Writer

    def add(record: RoundRecord) -> None:
        with files.explaining(folder):
            for name, value in record.items():
                if name != "round" and isinstance(value, int | float):
                    writer.add_scalar(name, float(value), record["round"])
            writer.flush()

    with files.explaining(folder):
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        writer = Writer(str(folder))
    try:
        for record in history:
            add(record)
        yield add
    finally:
        with files.explaining(folder):
            writer.close()
