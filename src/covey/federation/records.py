"""Typed records in the wire format. Their fields are checked when they are read."""

import functools
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from covey import wire
from covey.errors import CoveyError

# Ids name files, so they can be nothing but hex digits.
JobId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
TaskId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]

MAX_HEADER = 2**22

R = TypeVar("R", bound="Record")


class Record(msgspec.Struct, frozen=True):
    """The base of protocol messages. Each subclass gets a wire tag such as `covey.check_in`."""

    def __init_subclass__(cls) -> None:
        decompose = functools.partial(msgspec.to_builtins, builtin_types=[bytes])
        rebuild = functools.partial(msgspec.convert, type=cls, builtin_types=[bytes])
        wire.register(wire.Decomposer(cls, tag_of(cls), lambda r: _lists(decompose(r)), rebuild))


def tag_of(kind: type) -> str:
    return "covey." + re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower()


def read(source: bytes | Path, kind: type[R]) -> R:
    """A record of this kind, from bytes or a file. No other type is ever rebuilt from them."""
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


def _lists(value: Any) -> Any:
    """`value` with lists for its tuples, which would need a tag."""
    if isinstance(value, dict):
        return {key: _lists(item) for key, item in value.items()}
    return list(map(_lists, value)) if isinstance(value, list | tuple) else value
