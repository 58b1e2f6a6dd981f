"""The run folder, which can be resumed after a crash at any moment, and its model files.

A round is committed when its checkpoint replaces the previous one. The models and the line of the
history are written next, and can be rebuilt from that checkpoint.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from covey import wire
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.models.forms import by_name
from covey.runs.checkpoint import Checkpoint, RoundRecord, restated
from covey.runs.settings import FORMAT, RunSettings, continued
from covey.wire import files

_NOT_IN_SAFETENSORS = ("str", "complex128")
_ODD_CODES = {"bool": "BOOL", "bfloat16": "BF16"}  # the others are as in F32, U8 and C64
SETTINGS, CHECKPOINT, HISTORY = "run.json", "checkpoint.covey", "history.jsonl"
LATEST, BEST = "model.safetensors", "best.safetensors"
NOISE_KEY = "noise.key"
REHEARSAL_LOG = "rehearsal/coordinator.log"  # which also marks a rehearsal from before covey 0.9
PREPARATION = "covey_preparation"  # in a model's metadata


def write_model(
    checkpoint: Checkpoint, path: Path, more: dict[str, str], sync: bool = True
) -> None:
    """Writes the weights as safetensors, named by path as in `layers.0.w`, with `more` metadata.

    The safetensors library is not used, because it either copies every array or writes through a
    temporary file that a crash would leave behind.
    """
    named = [
        (name, np.asarray(array, array.dtype.newbyteorder("<"), order="C"))
        for name, array in by_name(checkpoint.weights).items()
        if trees.tensor_type(array).dtype not in _NOT_IN_SAFETENSORS
    ]
    named.sort(key=lambda item: -item[1].itemsize)  # which aligns them all
    metadata = {"covey_format": str(checkpoint.format), "round": str(checkpoint.record["round"])}
    header: dict[str, Any] = {"__metadata__": metadata | more}
    ends = itertools.accumulate(array.nbytes for _, array in named)
    for (name, x), end in zip(named, ends, strict=True):
        code = _ODD_CODES.get(x.dtype.name, f"{x.dtype.kind.upper()}{8 * x.itemsize}")
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": (end - x.nbytes, end)}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with files.replacing(path, sync) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in named:
            file.write(array.reshape(-1).view(np.uint8).data)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], accept_changes: bool = False) -> None:
        """With `accept_changes`, a job whose code differs may go on with the run."""
        self.accept_changes = accept_changes
        if "://" in os.fspath(path):
            raise mistake(f"{path} is a URL", "A run folder is a path on this machine.")
        self.path = Path(path).expanduser().absolute()
        self._metadata: dict[str, str] = {}
        self._keeps_best = True
        if self.path.is_file():
            raise mistake(f"{self.path} is a file, not a folder")

    def read(self) -> tuple[Checkpoint, list[RoundRecord]] | None:
        """The last checkpoint and the history up to it, or None if no round has been committed."""
        with files.explaining(self.path):
            if not (self.path / CHECKPOINT).exists():
                has_model = (self.path / LATEST).exists() or (self.path / BEST).exists()
                if has_model or b"\n" in self._read(HISTORY):
                    raise self._damaged(f"It has results, but no {CHECKPOINT}.")
                return None
        settings = self.settings()
        checkpoint = wire.load(self.path / CHECKPOINT)
        if not isinstance(checkpoint, Checkpoint) or checkpoint.format != FORMAT:
            raise self._damaged(f"{CHECKPOINT} is not a checkpoint in format {FORMAT}.")
        earlier = checkpoint.record["round"] - 1
        # A live run only adds lines, so by now the history has all that precede the checkpoint.
        lines = self._read(HISTORY).split(b"\n")[:-1]  # what follows the last one is torn
        try:
            history = [msgspec.json.decode(line, type=RoundRecord) for line in lines[:earlier]]
        except msgspec.DecodeError as error:
            raise self._damaged(f"A line of {HISTORY} cannot be read: {error}") from None
        if [record.get("round") for record in history] != list(range(1, earlier + 1)):
            raise self._damaged(f"{HISTORY} does not hold rounds 1 to {earlier}, in order.")
        words, delta = settings.description.privacy, settings.job["delta"]
        return checkpoint, restated(words, delta, checkpoint, [*history, checkpoint.record])[1]

    @contextmanager
    def claimed(
        self, settings: RunSettings
    ) -> Iterator[tuple[Checkpoint, list[RoundRecord]] | None]:
        """Locks the folder for a job, repairs it after any crash, and yields what `read` gives."""
        with files.sole_use(self.path):
            found = self.read()
            if found:
                done, where = len(found[1]), str(self.path)
                settings = continued(self.settings(), settings, done, where, self.accept_changes)
                if len(found[1]) > settings.rounds:
                    what = f"{self.path} already has {len(found[1])} rounds"
                    raise mistake(what, "Ask for at least so many, or read it with cv.open_run.")
            elif (self.path / SETTINGS).exists() or self._read(HISTORY):
                self.settings()  # which refuses another program's files of those names
            self._restore(settings, found)
            yield found

    def commit(self, checkpoint: Checkpoint) -> None:
        wire.dump(checkpoint, self.path / CHECKPOINT)
        self._write_models(checkpoint)
        with files.explaining(self.path / HISTORY), (self.path / HISTORY).open("ab") as history:
            history.write(_lines([checkpoint.record]))
            history.flush()
            os.fsync(history.fileno())

    def write_settings(self, settings: RunSettings) -> None:
        self._write(SETTINGS, msgspec.json.format(msgspec.json.encode(settings)) + b"\n")

    def best_weights(self, like: Any) -> Any:
        """The best round's weights in the form of a checkpoint's, or None if there are none."""
        if not (path := self.path / BEST).exists():
            return None
        with files.explaining(path):
            content = path.read_bytes()
        try:
            stored = {name: part["data"] for name, part in safetensors.deserialize(content)}
            arrays = [
                np.frombuffer(stored[name], x.dtype).reshape(x.shape) if name in stored else x
                for name, x in by_name(like).items()
            ]
        except (safetensors.SafetensorError, ValueError) as error:
            raise self._damaged(f"{BEST} cannot be read: {error}") from None
        return trees.unflatten(trees.split(like)[0], map(np.array, arrays))

    def noise_key(self) -> bytes:
        """The key of the privacy noise, or empty bytes if the folder has none."""
        return self._read(NOISE_KEY)

    def keep_noise_key(self, key: bytes | None) -> None:
        """Saves the key, or with None deletes it. It can remove the noise, so its mode is 0600."""
        path = self.path / NOISE_KEY
        if key is None:
            with files.explaining(path):
                path.unlink(missing_ok=True)
            return
        with files.replacing(path) as file:
            os.chmod(file.name, 0o600)
            file.write(key)

    def _restore(
        self, settings: RunSettings, found: tuple[Checkpoint, list[RoundRecord]] | None
    ) -> None:
        with files.explaining(self.path):
            files.remove_partial_files(self.path)
        self.write_settings(settings)
        if preparation := settings.description.preparation:
            self._metadata = {PREPARATION: msgspec.json.encode(preparation).decode()}
            # Its scores are of the sites' own rows, with no noise, so they must not pick a model.
            self._keeps_best = not settings.description.privacy
        if settings.description.privacy and settings.has_seeded_noise:
            self._metadata["covey_privacy"] = settings.description.privacy
        if found:
            self._write_models(found[0])
        self._write(HISTORY, _lines(found[1] if found else []))

    def _write_models(self, checkpoint: Checkpoint) -> None:
        # The last checkpoint can always make the latest model again, but not an earlier best one.
        write_model(checkpoint, self.path / LATEST, self._metadata, sync=checkpoint.is_best)
        if checkpoint.is_best and self._keeps_best:
            try:
                files.replace_with_link(self.path / BEST, self.path / LATEST)
            except CoveyError:  # some file systems have no links
                write_model(checkpoint, self.path / BEST, self._metadata)

    def settings(self) -> RunSettings:
        try:
            fields = msgspec.json.decode(self._read(SETTINGS), type=RoundRecord)
            if isinstance(version := fields.get("format"), int) and version > FORMAT:
                raise mistake(f"{self.path} has format {version}, and needs a newer covey")
            fields.setdefault("is_rehearsal", (self.path / REHEARSAL_LOG).exists())
            return msgspec.convert(fields, RunSettings)
        except msgspec.DecodeError as error:
            raise self._damaged(f"{SETTINGS} is missing or cannot be read: {error}") from None

    def _read(self, name: str) -> bytes:
        path = self.path / name
        with files.explaining(path):
            return path.read_bytes() if path.exists() else b""

    def _write(self, name: str, content: bytes) -> None:
        with files.replacing(self.path / name) as file:
            file.write(content)

    def _damaged(self, cause: str) -> CoveyError:
        what = f"{self.path} is not a whole run folder, and is left as it is"
        return mistake(what, cause, "Restore it from a copy, or use another folder.")


def _lines(records: list[RoundRecord]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)
