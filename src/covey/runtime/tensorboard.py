"""A run's history as TensorBoard events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from covey.errors import require_extra
from covey.runtime.checkpoint import RoundRecord
from covey.wire import files


@contextmanager
def writing_events(
    folder: Path, history: list[RoundRecord]
) -> Iterator[Callable[[RoundRecord], None]]:
    """Write `history` in place of any earlier events, and give the function for further rounds."""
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
