"""Parsing dates as people write them, into days since 1970-01-01."""

import datetime as dt
import math
import re
from collections.abc import Sequence

from covey.tabular.numbers import is_number
from covey.tabular.schema import Order

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_TIME = r"(?:[ T:,]+(?P<h>\d\d?):(?P<min>\d\d)(?::(?P<s>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?)?"
_YEAR, _DAY, _NAME = r"(?P<y>\d{4})", r"(?P<d>\d\d?)", r"(?P<m>[a-z]{3,9})\.?"
_FORMS = [
    re.compile(form + _TIME, re.IGNORECASE | re.ASCII)
    for form in (
        rf"{_YEAR}[-./](?P<m>\d\d?)[-./]{_DAY}",
        rf"{_DAY}\. ?(?P<m>\d\d?)\. ?{_YEAR}",
        rf"{_DAY}\.?[- ]?{_NAME}[- ]?{_YEAR}",
        rf"{_NAME} {_DAY},? {_YEAR}",
        rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
    )
]


def order_shown(cells: Sequence[str]) -> Order | None:
    """Whether dates such as 01/02/2024 begin with the day or the month, if the cells prove it."""
    found = [match for cell in cells if (match := _FORMS[-1].fullmatch(cell.strip()))]
    is_day = [any(int(match[part]) > 12 for match in found) for part in ("first", "second")]
    return None if is_day[0] == is_day[1] else "dmy" if is_day[0] else "mdy"


def days_of(cell: str, order: Order | None) -> float:
    """A date's days, with its time as a fraction. One that cannot be read gives infinity."""
    try:
        moment = _moment(cell.strip(), order)
    except (ValueError, KeyError):
        return math.inf
    return (moment.replace(tzinfo=moment.tzinfo or dt.UTC) - _EPOCH) / dt.timedelta(1)


def why_unread(cell: str) -> str:
    if _FORMS[-1].fullmatch(cell.strip()) and min(days_of(cell, o) for o in ("dmy", "mdy")) < 1e9:
        return 'may begin with the day or the month. Give the column order = "dmy" or "mdy".'
    if is_number(cell):
        return (
            "is a number, and programs count days from different years. Save the column as dates, "
            'or make it a "number".'
        )
    return "is no date with a year of four digits. Correct it, or list it under `missing`."


def _moment(cell: str, order: Order | None) -> dt.datetime:
    if not (match := next(filter(None, (form.fullmatch(cell) for form in _FORMS)), None)):
        return dt.datetime.fromisoformat(cell)
    parts = match.groupdict("0")
    if "first" in parts:
        ways = {"dmy": ("first", "second"), "mdy": ("second", "first")}
        is_same = int(parts["first"]) == int(parts["second"])
        parts["d"], parts["m"] = map(parts.__getitem__, ways[order or "dmy" * is_same])
    month = int(parts["m"]) if parts["m"].isdigit() else _MONTHS.index(parts["m"][:3].lower()) + 1
    hour, half = int(parts["h"]), parts["half"].lower()
    hour = hour if half == "0" else hour % 12 + 12 * (half == "pm")
    start = dt.datetime(int(parts["y"]), month, int(parts["d"]), hour, int(parts["min"]))
    return start + dt.timedelta(seconds=float(parts["s"]))
