"""Reading the files of Stata, SPSS and SAS, with their value labels and their missing values."""

import datetime as dt
import math
from collections.abc import Mapping
from typing import IO, Any

import pyarrow

from covey.errors import CoveyError

_SAS = bytes(12) + b"\xc2\xea\x81\x60"
_STARTS = {b"$FL2": "sav", b"$FL3": "sav", b"<stata_dta>": "dta", _SAS: "sas7bdat"}
_STARTS |= {b"HEADER RECORD*******LIB": "xport"}
# Before Stata 13, a file begins with its version, its byte order, and a 1.
_STARTS |= {bytes([v, order, 1]): "dta" for v in range(104, 116) for order in (1, 2)}
START = max(map(len, _STARTS))  # bytes that tell the format


def format_of(start: bytes) -> str | None:
    return next((name for magic, name in _STARTS.items() if start.startswith(magic)), None)


def read_columns(file: IO[bytes]) -> dict[str, tuple[Any, Any]]:
    """By name, each column's texts and, if it has numbers, those. A labelled value has both.

    Values that the file declares to be missing are missing.
    """
    try:
        import pyreadstat
    except ImportError:
        what = "a file of Stata, SPSS or SAS needs an extra"
        raise CoveyError(f"{what}. Run: pip install pyreadstat") from None

    read = getattr(pyreadstat, f"read_{format_of(file.read(START))}")
    file.seek(0)
    try:
        columns, about = read(file, output_format="dict")
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise CoveyError(f"it cannot be read: {error}. Save it again, in Unicode.") from None
    labels = about.variable_value_labels
    return {name: _column(list(cells), labels.get(name, {})) for name, cells in columns.items()}


def _column(cells: list[Any], labels: Mapping[Any, str]) -> tuple[Any, Any]:
    cells = [None if isinstance(x, float) and math.isnan(x) else x for x in cells]
    texts = {x: labels.get(x) or cell_of(x) for x in set(cells) - {None}}
    has_numbers = all(isinstance(x, int | float) for x in texts)
    numbers = pyarrow.array(cells, pyarrow.float64()) if has_numbers else None
    return pyarrow.array([texts.get(x) or None for x in cells], pyarrow.string()), numbers


def cell_of(value: Any) -> str:
    """A value of any type as a clean CSV file would have it."""
    if isinstance(value, dt.datetime):
        return value.replace(tzinfo=None).isoformat(" ", "seconds")
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
