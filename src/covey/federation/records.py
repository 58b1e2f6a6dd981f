"""Typed records in the wire format. Their fields are checked when they are read."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, cast

import msgspec

from covey import wire
from covey.errors import CoveyError
from covey.wire.layout import Form
from covey.wire.messages import framed, header_of

# Ids name files, so they can be nothing but hex digits.
JobId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
TaskId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]

MAX_HEADER = 2**22
_MAX_PLAIN = 2**17  # bytes of a record that msgspec writes and reads in one step

_WELL_FORMED = msgspec.msgpack.Decoder(msgspec.Raw)  # checks each claimed length, allocating none

R = TypeVar("R", bound="Record")


class Record(msgspec.Struct, frozen=True):
    """The base of protocol messages. Each subclass gets a wire tag such as `covey.check_in`."""

    def __init_subclass__(cls) -> None:
        decompose = functools.partial(msgspec.to_builtins, builtin_types=[bytes])
        rebuild = functools.partial(msgspec.convert, type=cls, builtin_types=[bytes])
        wire.register(wire.Decomposer(cls, tag_of(cls), lambda r: _lists(decompose(r)), rebuild))


def tag_of(kind: type) -> str:
    return "covey." + re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower()


def dumps(record: Record) -> bytes:
    """A record's message. A small one has all its text and bytes in the header, and no body."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if len(fields := msgspec.msgpack.encode(record)) <= _MAX_PLAIN:
            return framed(_plain(type(record))[0] + fields)
    return bytes(wire.dumps(record))


def read(source: bytes | Path, kind: type[R]) -> R:
    """A record of this kind, from bytes or a file. No other type is ever rebuilt from them."""
    if isinstance(source, bytes) and len(source) <= _MAX_PLAIN:
        (opening, decoder), header = _plain(kind), header_of(source)
        if header.startswith(opening):
            with contextlib.suppress(ValueError, RecursionError):  # the general way says why
                fields = header[len(opening) :]
                _WELL_FORMED.decode(fields)
                return cast(R, decoder.decode(fields))
    tags = [tag_of(kind)]
    if isinstance(source, Path):
        value = wire.load(source, tags=tags, max_header=MAX_HEADER)
    else:
        value = wire.loads(source, tags=tags)
    if not isinstance(value, kind):
        raise CoveyError(f"expected a message of the kind {tags[0]}")
    return value


def printable(text: str, limit: int = 300) -> str:
    """Another party's text on one line, where it can neither move the cursor nor forge a line."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return shown + "..." * (len(text) > limit)


def printable_lines(text: str) -> str:
    """Another party's text, with its line breaks but no other control character."""
    return "\n".join(printable(line, 1000) for line in text.split("\n"))


@functools.cache
def _plain(kind: type[Record]) -> tuple[bytes, "msgspec.msgpack.Decoder[Any]"]:
    """What precedes a record's fields in its header, and a decoder for plain fields."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError("a value is not plain")

    marked = [msgspec.msgpack.Ext(Form.TAGGED.value, b""), tag_of(kind), None]
    return msgspec.msgpack.encode(marked)[:-1], msgspec.msgpack.Decoder(kind, ext_hook=refuse)


def _lists(value: Any) -> Any:
    """`value` with lists for its tuples, which would need a tag."""
    if isinstance(value, dict):
        return {key: _lists(item) for key, item in value.items()}
    return list(map(_lists, value)) if isinstance(value, list | tuple) else value


def job_id(text: str) -> JobId:
    """A job's id, from its hash or from the id as a person has pasted it."""
    return text.strip().lower()[:16]
