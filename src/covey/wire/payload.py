"""The message that holds an exchange's arrays, or a site's state."""

import enum
from dataclasses import dataclass
from typing import Any

from covey.wire.registry import Decomposer, register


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
