"""Parsing numbers with either decimal sign. Only the forms 1,234 and 1.234 are ambiguous."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Sequence

MARKS = ("", "?", ".", "na", "n/a", "#n/a", "nan", "null", "<na>")  # for a missing value
NUMBER_MARKS = (*MARKS, "-", "--", "\u2013", "n.a.")
NONE = "None"  # as Python writes no value. A person who types "none" may mean 0.

_GAPS = " '\u2019\u00a0\u202f"  # between thousands
_MINUS = "\u2212"
_OTHER = {".": ",", ",": "."}
_SHAPE = str.maketrans("23456789", "1" * 8)
_PLAIN = {s: str.maketrans(s + _MINUS, ".-", _OTHER[s] + _GAPS) for s in _OTHER}
_AMOUNT = re.compile(r"([$€£¥]?) ?([-+\u2212]?\d[\d.,]*)\s?((?:[^\W\d_]|[%°$€£/])[\w%°/ ]{0,11})?")


def _written_with(sign: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_OTHER[sign]}{_GAPS}]\d{{3}})+"
    plain = rf"(?:\d+(?:[{sign}]\d*)?|[{sign}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"[-+{_MINUS}]?(?:{plain}|{grouped}(?:[{sign}]\d*)?)", re.ASCII)


_FORMS = {sign: _written_with(sign) for sign in _OTHER}


def signs_of(cell: str) -> set[str]:
    """The decimal signs with which `cell` reads as a number."""
    return {sign for sign, form in _FORMS.items() if form.fullmatch(cell.strip())}


def is_number(cell: str) -> bool:
    return bool(_FORMS["."].fullmatch(cell.strip()) or _FORMS[","].fullmatch(cell.strip()))


def is_plain(text: str) -> bool:
    """Whether it is a number as a program writes it."""
    return bool(re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", text, re.ASCII))


def is_ambiguous(cell: str) -> bool:
    return ("." in cell or "," in cell) and len(signs_of(cell)) == 2


def is_rounded(cell: str) -> bool:
    """Whether it is a whole number that a float64 cannot hold."""
    return bool(re.fullmatch(r"[-+]?\d{16,300}", cell)) and int(cell) != float(cell)


def unit_of(cell: str) -> str:
    """A cell's unit: the text after its number, or a currency sign before it."""
    found = None if is_number(cell) else _AMOUNT.fullmatch(cell.strip())
    return found[1] + (found[3] or "") if found and is_number(found[2]) else ""


def without_unit(cell: str, unit: str) -> str:
    """Strip `unit` from a cell. Only % may not be left out, since 0.9 might then mean 90%."""
    bare = cell.removeprefix(unit).removesuffix(unit).strip()
    if len(unit) > 3 and unit.endswith("s"):  # 1 day, among days
        bare = bare.removesuffix(unit[:-1]).strip()
    return "unreadable" if unit == "%" and bare == cell else bare


def shape_of(cell: str) -> str:
    """The cell with each nonzero digit as 1. It parses alike, and a column has few such shapes."""
    return cell.translate(_SHAPE)


class Usage:
    """How the shapes of one column's cells use the point and the comma.

    `shown` has, for each of the two, the decimal signs of the cells in which its use is clear.
    """

    def __init__(self, shapes: Iterable[str]) -> None:
        signs = {shape: found for shape in set(shapes) if (found := signs_of(shape))}
        clear = {shape: min(found) for shape, found in signs.items() if len(found) == 1}
        self.shown = {mark: {s for shape, s in clear.items() if mark in shape} for mark in _OTHER}
        self.is_all_points = bool(signs) and all("." in shape for shape in signs)

    def signs(self, decimal: str | None, has_points: bool) -> dict[str, str | None]:
        """For the marks "." and ",", the decimal sign of an ambiguous cell such as 1.234, or None.

        `has_points` says that the rest of the file uses decimal points.
        """
        given = {".": decimal or ("." if has_points and self.is_all_points else None), ",": decimal}
        return {
            mark: None if len(shown) > 1 else min(shown, default=given[mark])
            for mark, shown in self.shown.items()
        }


def values_of(cells: list[str], shapes: list[str], signs: dict[str, str | None]) -> list[float]:
    """Parse the cells. One that is no number, or that `signs` leaves ambiguous, gives infinity."""

    def sign_of(shape: str) -> str | None:
        is_open = is_ambiguous(shape)
        return (
            signs["." if "." in shape else ","] if is_open else min(signs_of(shape), default=None)
        )

    plain = {shape: _PLAIN[sign] for shape in set(shapes) if (sign := sign_of(shape))}
    pairs = zip(cells, map(plain.get, shapes), strict=True)
    return [float(cell.translate(table)) if table else math.inf for cell, table in pairs]


def is_missing(cell: str, marks: Collection[str]) -> str:
    """SQL for whether `cell` is NULL or one of the `marks` for a missing value."""
    listed = ", ".join(quoted(mark.strip().lower()) for mark in sorted(marks))
    return f"({cell} IS NULL OR lower({trimmed(cell)}) IN ({listed}))"


def trimmed(cell: str) -> str:
    return f"trim({cell}, ' \t\n\u00a0')"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def as_text(cell: str) -> str:
    """Escape a cell that a spreadsheet would take for a formula, with a leading apostrophe."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not is_number(cell) else cell


def in_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """It has a byte order mark, without which Excel takes it for another encoding."""
    lines = ([as_text(x) if isinstance(x, str) else x for x in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(lines)
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "replace")
