"""Reading the files of Stata, SPSS and SAS, with their value labels and their missing values."""

import datetime as dt
import math
from pathlib import Path
from typing import IO, Any

from covey.errors import CoveyError

_SAS = bytes(12) + b"\xc2\xea\x81\x60"
_STARTS = {b"$FL2": "sav", b"$FL3": "sav", b"<stata_dta>": "dta", _SAS: "sas7bdat"}
_STARTS |= {b"HEADER RECORD*******LIB": "xport"}
# Before Stata 13, a file begins with its version, its byte order, and a 1.
_STARTS |= {bytes([v, order, 1]): "dta" for v in range(104, 116) for order in (1, 2)}
START = max(map(len, _STARTS))  # bytes that tell the format


def format_of(start: bytes) -> str | None:
    return next((name for magic, name in _STARTS.items() if start.startswith(magic)), None)


def catalog_of(path: Path) -> Path | None:
    """The file beside a SAS table that has its value labels: of its name, or else of SAS's own."""
    if path.suffix.lower() not in (".sas7bdat", ".xpt"):
        return None
    names = (path.with_name(f"{stem}.sas7bcat") for stem in (path.stem, "formats"))
    return next(filter(Path.is_file, names), None)


def read_columns(file: IO[bytes]) -> dict[str, tuple[Any, Any]]:
    """By name, each column's texts and, if it has numbers, those. A labelled value has both.

    A value that the file declares to be missing has no number, and the text "?".
    """
    try:
        import pyreadstat
    except ImportError:
        what = "a file of Stata, SPSS or SAS needs an extra"
        raise CoveyError(f"{what}. Run: pip install pyreadstat") from None

    read = getattr(pyreadstat, f"read_{(kind := format_of(file.read(START)))}")
    file.seek(0)
    what = "it"
    try:
        columns, about = read(
            file, output_format="dict", **{"user_missing": True} if kind != "xport" else {}
        )
        if catalog := catalog_of(Path(file.name)):
            what = catalog.name
            formats = pyreadstat.read_sas7bcat(catalog, output_format="dict")[1]
            labels = {_bare(name): each for name, each in formats.value_labels.items()}
            for name, format in about.original_variable_types.items():
                about.variable_value_labels[name] = labels.get(_bare(format or ""), {})
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise CoveyError(f"{what} cannot be read: {error}. Save it again, in Unicode.") from None
    return {name: _column(list(cells), name, about) for name, cells in columns.items()}


def _bare(format: str) -> str:
    """The name of a format of SAS, without the width that a column may give it."""
    return format.upper().rstrip("0123456789.")


def _column(cells: list[Any], name: str, about: Any) -> tuple[Any, Any]:
    import pyarrow  # which a site's own process does without

    cells = [None if isinstance(x, float) and math.isnan(x) else x for x in cells]
    labels, different = about.variable_value_labels.get(name, {}), set(cells) - {None}
    declared = different & {*about.missing_user_values.get(name, ())}
    for span in about.missing_ranges.get(name, ()):
        alike = (x for x in different if isinstance(x, str) == isinstance(span["lo"], str))
        declared |= {x for x in alike if span["lo"] <= x <= span["hi"]}
    texts = {x: "?" if x in declared else labels.get(x) or cell_of(x) or None for x in different}
    numbers = None
    if all(isinstance(x, int | float) for x in different - declared):
        numbers = pyarrow.array([None if x in declared else x for x in cells], pyarrow.float64())
    return pyarrow.array(list(map(texts.get, cells)), pyarrow.string()), numbers


def cell_of(value: Any) -> str:
    """A value of any type as a clean CSV file would have it."""
    if isinstance(value, dt.datetime):
        return value.replace(tzinfo=None).isoformat(" ", "seconds")
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
