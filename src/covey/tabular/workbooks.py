"""One sheet of an xlsx workbook, and the cells that show a value which the file does not hold."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from covey.errors import CoveyError
from covey.tabular.schema import MAX_COLUMNS, name_key

MAX_WORKBOOK = 2**30  # bytes, unpacked
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(1|true)"')


class Gap(NamedTuple):
    """A cell that shows a value which the file does not store. `row` and `column` count from 0."""

    row: int
    column: int
    fault: str


@dataclass(frozen=True)
class Sheet:
    rows: list[list[Any]]
    gaps: list[Gap]

    def refuse_gaps(self, columns: Collection[int], first_row: int) -> None:
        for gap in self.gaps:
            if gap.row >= first_row and gap.column in columns:
                raise CoveyError(gap.fault)


def read_sheet(file: IO[bytes], name: str | None, wanted: Collection[str]) -> Sheet:
    """The sheet of this name, or else the only table among them that has the `wanted` columns."""
    try:
        with warnings.catch_warnings(action="ignore"):  # which are of styles and extensions
            return _read(file, name, set(map(name_key, wanted)))
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, OSError):
        raise CoveyError("it is not a whole xlsx workbook. Save it as one, or as CSV.") from None


def _read(file: IO[bytes], name: str | None, wanted: set[str]) -> Sheet:
    archive = zipfile.ZipFile(file)
    if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK:
        raise CoveyError(f"it unpacks to over {MAX_WORKBOOK:,} bytes. Save it as CSV.")
    sheets = _sheets_in(file, data_only=True).values()
    filled = [sheet for sheet in sheets if any(map(any, sheet.values))]
    chosen = [s for s in filled if name is None or name_key(s.title) == name_key(name)]
    if len(chosen) > 1 and wanted:
        chosen = [sheet for sheet in chosen if _has_header(sheet, wanted)]
    if len(chosen) > 1:
        chosen = list(filter(_is_table, chosen))
    if not filled:
        return Sheet([], [])
    if len(chosen) != 1:
        titles = ", ".join(sheet.title for sheet in filled)
        raise CoveyError(f'its sheets are {titles}. Name one in the job, as sheet = "...".')
    (sheet,) = chosen
    xml = archive.read(sheet._worksheet_path)  # since a sheet that is read only has no merged cells
    gaps = list(_merged_in(xml))
    if _FORMULA.search(xml):
        books = (archive.read(part) for part in archive.namelist() if part.endswith("workbook.xml"))
        formulas = _sheets_in(file, data_only=False)[sheet.title]
        gaps += _unsaved_in(sheet, formulas, any(map(_UNCOMPUTED.search, books)))
    return Sheet(list(map(_without_end, sheet.values)), gaps)


def _sheets_in(file: IO[bytes], data_only: bool) -> dict[str, Any]:
    import openpyxl  # which takes a while

    sheets = openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()
    return {sheet.title: sheet for sheet in sheets}


def _merged_in(xml: bytes) -> Iterator[Gap]:
    """The cells that are merged across rows, of which only the first has the value."""
    from openpyxl.utils import range_boundaries

    for cells in map(bytes.decode, _MERGED.findall(xml)):
        left, top, _, bottom = range_boundaries(cells)
        if bottom > top:
            fault = f"the cells {cells} are merged. Unmerge them, and give each row its value."
            yield Gap(top - 1, left - 1, fault)


def _unsaved_in(values: Any, formulas: Any, is_uncomputed: bool) -> list[Gap]:
    """The formulas with no saved value: nothing, or 0 in a workbook marked for recalculation."""
    found = dict[int, Gap]()  # the last in each column
    for saved, written in zip(*(itertools.chain(*s.rows) for s in (values, formulas)), strict=True):
        is_empty = saved.value is None and saved.data_type != "str"
        if written.data_type == "f" and (is_empty or (is_uncomputed and saved.value == 0)):
            fault = (
                f"the formula in cell {saved.coordinate} has no saved value. Open the workbook in "
                "a spreadsheet program, have it recalculate, and save it."
            )
            found[saved.column] = Gap(saved.row - 1, saved.column - 1, fault)
    return list(found.values())


def _has_header(sheet: Any, wanted: set[str]) -> bool:
    rows = itertools.islice(sheet.values, 100)
    found = (wanted.intersection(map(name_key, map(str, row))) for row in rows)
    return any(2 * len(names) > len(wanted) for names in found)


def _is_table(sheet: Any) -> bool:
    """Whether some row has more than one cell, unlike in a sheet of notes."""
    fills = (len(row) - row.count(None) for row in itertools.islice(sheet.values, 200))
    return any(fill > 1 for fill in fills)


def _without_end(row: Any) -> list[Any]:
    last = max((i for i, cell in enumerate(row) if cell is not None), default=-1)
    if last >= MAX_COLUMNS:
        raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
    return list(row[: last + 1])
