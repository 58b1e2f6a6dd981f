"""What a run says of itself, beside what decides its results."""

from typing import Any

import msgspec


class Description(msgspec.Struct, frozen=True, omit_defaults=True):
    """`facts` are settings in words. The last three are for a job on a table.

    Its `summary` and `preparation` are covey.tabular's types, or plain data once they are stored.
    """

    title: str = ""
    facts: dict[str, str] = {}
    privacy: str = ""
    notes: list[str] = []
    summary: Any = None
    preparation: Any = None
