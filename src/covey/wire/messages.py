"""The message that holds an exchange's arrays, or a site's state."""

import enum
import io
import mmap
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.errors import CoveyError, mistake
from covey.wire import files, layout
from covey.wire.encoding import Encoded, decode
from covey.wire.registry import STANDARD, Decomposer, register

File = str | os.PathLike[str] | BinaryIO
_BLOCK = 2**18  # small enough to be still in the cache when it is hashed
_MAX_UNMAPPED = 2**26
register(*STANDARD)


def dumps(value: Any) -> memoryview:
    """`value` as a message, in a read-only buffer."""
    encoded = Encoded(value)
    _, size = _extent(len(encoded.header), encoded.body_size)
    memory, position = layout.aligned_bytes(size).data, 0
    for block in _blocks(encoded):
        memory[position : position + len(block)] = block
        position += len(block)
    return memory.toreadonly()


def loads(data: Any, *, tags: Collection[str] | None = None) -> Any:
    """The value in a bytes-like message. Its arrays are read-only views of `data`.

    With `tags`, only the registered types that have those are rebuilt.
    """
    with _refusing("the message"):
        try:
            view = memoryview(data).cast("B").toreadonly()
        except TypeError:
            raise CoveyError(f"It is a {type(data).__name__}, not contiguous bytes.") from None
        _check_size(len(view), _read_prefix(view[: layout.PREFIX.size], 2**65)[-1])
        return _decode_whole(view, tags)


def dump(value: Any, file: File) -> None:
    """Write `value` a block at a time, to a binary stream or in place of the file at a path."""
    if isinstance(file, str | os.PathLike):
        with files.replacing(Path(file)) as stream:
            return dump(value, stream)
    _require_stream(file, "write", "wire.dump(value, file)")
    for block in _blocks(Encoded(value)):
        while block:  # an unbuffered stream may take only a part, and a plain writer says nothing
            written: int | None = file.write(block)
            if written is None and isinstance(file, io.RawIOBase):
                raise mistake("cannot write to a stream that does not block")
            block = block[len(block) if written is None else written :]
    return None


def load(
    file: File,
    *,
    tags: Collection[str] | None = None,
    max_bytes: int = layout.MAX_BYTES,
    max_header: int = layout.MAX_HEADER,
) -> Any:
    """Read the file at a path, or the next message in a binary stream.

    A file over 64 MiB is mapped, so it must not be overwritten in place while its arrays live.
    At the end of a stream, the error is also an EOFError.
    """
    if not isinstance(file, str | os.PathLike):
        _require_stream(file, "read", "wire.load(file), or wire.loads(data) for bytes")
        with _refusing("the stream"):
            view = _read_stream(file, max_bytes, max_header)
            return _decode_whole(view, tags)
    with files.explaining(Path(file)), open(file, "rb") as stream, _refusing(os.fspath(file)):
        *_, size = _read_prefix(stream.read(layout.PREFIX.size), max_bytes, max_header)
        _check_size(os.fstat(stream.fileno()).st_size, size)
        stream.seek(0)
        if size <= _MAX_UNMAPPED:
            stream.readinto(memory := layout.aligned_bytes(size).data)
            return _decode_whole(memory.toreadonly(), tags)
        checksum = xxhash.xxh3_64()
        for start in range(0, end := size - layout.CHECKSUM_SIZE, _BLOCK):
            checksum.update(stream.read(min(_BLOCK, end - start)))
        view = memoryview(mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ))
        return _decode(view, checksum.digest(), tags)


class _EndOfStream(CoveyError, EOFError):
    pass


def _require_stream(file: Any, method: str, usage: str) -> None:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise mistake(f"expected a path or a binary stream, not {file!r:.60}", f"Write {usage}.")


def _extent(header: int, body: int) -> tuple[int, int]:
    """Where the body starts, and the size of the whole message."""
    start = layout.PREFIX.size + header
    start = layout.aligned(start) if body else start
    return start, start + body + layout.CHECKSUM_SIZE


def _blocks(encoded: Encoded) -> Iterator[memoryview]:
    checksum = xxhash.xxh3_64()
    for block in _content(encoded):
        yield memoryview(block)
        checksum.update(block)
    yield memoryview(checksum.digest())


def _content(encoded: Encoded) -> Iterator[Any]:
    sizes = len(encoded.header), encoded.body_size
    head = layout.PREFIX.pack(layout.MAGIC, layout.VERSION, *sizes) + encoded.header
    yield head.ljust(_extent(*sizes)[0], b"\0")
    position = 0
    for offset, array in encoded.arrays:
        yield bytes(offset - position)
        yield from _bytes_of(array)
        position = offset + array.nbytes


def _bytes_of(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """The array in row-major order, copied a block at a time if it does not lie so already."""
    if array.flags.c_contiguous or array.nbytes <= _BLOCK or array.size == 1:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        yield from (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
    elif len(array) == 1:
        yield from _bytes_of(array[0])
    else:
        rows = max(1, _BLOCK * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _bytes_of(array[start : start + rows])


def _read_prefix(
    prefix: bytes | memoryview, max_bytes: int, max_header: int = layout.MAX_HEADER
) -> tuple[int, int, int]:
    """The size of the header, the start of the body, and the size of the whole message."""
    if prefix[: len(layout.MAGIC)] != layout.MAGIC[: len(prefix)]:
        raise CoveyError("It is not in covey's format.")
    if len(prefix) < layout.PREFIX.size:
        raise CoveyError("It is cut short." if prefix else "It is empty.")
    _, version, header, body = layout.PREFIX.unpack(prefix)
    if version != layout.VERSION:
        advice = "It is damaged, or needs a newer covey."
        raise CoveyError(f"Its format has version {version}, not {layout.VERSION}. {advice}")
    start, size = _extent(header, body)
    if header > (limit := min(max_header, layout.MAX_HEADER)):
        raise CoveyError(f"Its header claims {header:,} bytes, over {limit:,}.")
    if size > max_bytes:
        raise CoveyError(f"It claims {size:,} bytes, over the limit of {max_bytes:,}.")
    return header, start, size


def _check_size(found: int, claimed: int) -> None:
    if found != claimed:
        fault = "It is cut short" if found < claimed else "Other data follows it"
        raise CoveyError(f"{fault}: there are {found:,} bytes, and it claims {claimed:,}.")


def _read_stream(stream: BinaryIO, max_bytes: int, max_header: int) -> memoryview:
    """One message. Memory grows with what arrives, never with what the prefix claims."""
    data = bytearray()

    def fill(size: int) -> None:
        while len(data) < size and (block := stream.read(min(_BLOCK, size - len(data)))):
            data.extend(block)

    fill(layout.PREFIX.size)
    if not data:
        raise _EndOfStream("cannot read the stream: it has no further message")
    *_, size = _read_prefix(bytes(data), max_bytes, max_header)
    fill(size)
    _check_size(len(data), size)
    return memoryview(data).toreadonly()


def _decode_whole(view: memoryview, tags: Collection[str] | None) -> Any:
    return _decode(view, xxhash.xxh3_64_digest(view[: -layout.CHECKSUM_SIZE]), tags)


def _decode(view: memoryview, checksum: bytes, tags: Collection[str] | None) -> Any:
    if view[-layout.CHECKSUM_SIZE :] != checksum:
        raise CoveyError("It is damaged: its checksum does not match.")
    header, start, _ = _read_prefix(view[: layout.PREFIX.size], len(view))
    return decode(view[layout.PREFIX.size :][:header], view[start : -layout.CHECKSUM_SIZE], tags)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except _EndOfStream:
        raise
    except CoveyError as error:
        raise mistake(f"cannot read {what}", str(error)) from error.__cause__


class PayloadKind(enum.Enum):
    DOWNLOAD = enum.auto()
    CONTRIBUTION = enum.auto()
    KEPT = enum.auto()
    STATE = enum.auto()


@dataclass(frozen=True)
class Payload:
    """`about` ties it to its place in a job. A value is an array, or a list of elements."""

    kind: PayloadKind
    about: str
    values: list[Any]


_DECOMPOSERS = (
    Decomposer(Payload, "covey.payload"),
    Decomposer(PayloadKind, "covey.payload_kind"),
)
register(*_DECOMPOSERS)
TAGS = [decomposer.tag for decomposer in _DECOMPOSERS]
