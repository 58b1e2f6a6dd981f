"""A CSV, Parquet or xlsx file as one thing: a header, and rows that DuckDB can query."""

import abc
import csv
import functools
import io
import itertools
import os
import re
import shutil
import tempfile
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import charset_normalizer
import duckdb

from covey.errors import CoveyError
from covey.tables.headers import Record, find_header
from covey.tables.numbers import quoted, trimmed
from covey.tables.schema import MAX_COLUMNS, Notation, name_key
from covey.wire import files

SAMPLE = 1000  # rows, from which kinds of column and decimal signs are found
MAX_WORKBOOK = 2**30  # bytes, unpacked
_MAX_ODD_ROWS = 100_000  # that are blank, but not of the table's width
_NUMERIC = "DOUBLE|U?INTEGER|U?(TINY|SMALL|BIG)INT"
_ENCODINGS, _UTF_16 = ["utf_8", "utf_16", "cp1252"], (b"\xff\xfe", b"\xfe\xff")
# A number with commas that fills a cell between other separators, which misleads the sniffer.
_WITH_COMMA = re.compile(r"(?m)(?:(?<=[;\t|])[-+.\d ]+,\d+(?=[;\t|]|$)|^[-+.\d ]+,\d+(?=[;\t|]))")
_SETTINGS: Any = {
    "autoinstall_known_extensions": False,
    "temp_directory": "",
    # The first takes a time that goes with the columns squared. The second makes a join of a long
    # IN list, and a join gives rows in any order.
    "disabled_optimizers": "common_subexpressions,in_clause",
}


@contextmanager
def opened(path: Path, notation: Notation, wanted: Collection[str]) -> Iterator["TableFile"]:
    """Its content tells its format, and the `wanted` columns its header. Errors get its name."""
    with files.explaining(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        database = stack.enter_context(duckdb.connect(config=_SETTINGS))
        database.execute("SET enable_progress_bar = false")
        kinds = {b"PAR1": _Parquet, b"PK\3\4": _Workbook}
        try:
            if (start := file.read(4)) == b"\xd0\xcf\x11\xe0":
                raise CoveyError("it is an old or encrypted workbook. Save it as xlsx or CSV.")
            file.seek(0)
            yield kinds.get(start, _Text)(file, database, stack, notation, wanted)
        except UnicodeError:
            raise CoveyError(f"{path}: it is no table in one encoding. Save it as UTF-8.") from None
        except (CoveyError, csv.Error, duckdb.Error) as error:
            kind = type(error) if isinstance(error, CoveyError) else CoveyError
            raise kind(f"{path}: {str(error).splitlines()[0]}") from None


class TableFile(abc.ABC):
    """Column `i` is `c{i}` in queries. It is text, unless it is one of the `numeric`.

    `sample` has the first rows as text. In a file that `may_group`, 1.234 may be a thousand.
    `unusual_sign` is the decimal sign that files with its separator seldom have.
    """

    header: list[str]
    sample: list[Record]
    numeric: Collection[int] = ()
    may_group = False
    unusual_sign: str | None = None

    def __init__(
        self,
        file: IO[bytes],
        database: duckdb.DuckDBPyConnection,
        stack: ExitStack,
        notation: Notation,
        wanted: Collection[str],
    ) -> None:
        self._file, self.database, self._stack = file, database, stack
        self._open(notation, wanted)

    @abc.abstractmethod
    def _open(self, notation: Notation, wanted: Collection[str]) -> None: ...

    @abc.abstractmethod
    def rows(self) -> str:
        """SQL for the rows that are not blank."""

    @abc.abstractmethod
    def row_with(self, column: int, cell: str) -> int:
        """The number of the first row with this cell, as a spreadsheet would show it."""

    def check_rows(self) -> None:  # noqa: B027
        """After a query of all the rows: refuse if any was passed over that is not blank."""


class _Parquet(TableFile):
    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        source = f"read_parquet({_path_of(self._file)})"
        found = self.database.sql(f"FROM {source}")
        self.header = [" ".join(name.split()) for name in found.columns]
        if len(self.header) > MAX_COLUMNS:
            raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
        kinds = [str(kind) for kind in found.types]
        self.numeric = {i for i, k in enumerate(kinds) if re.fullmatch(_NUMERIC, k)}
        cells = (f"#{i + 1}{'::VARCHAR' * (i not in self.numeric)} c{i}" for i in range(len(kinds)))
        self._rows = f"(SELECT {', '.join(cells)} FROM {source})"
        texts = f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {self._rows} LIMIT {SAMPLE}"
        self.sample = list(self.database.sql(texts).fetchall())

    def rows(self) -> str:
        return self._rows

    def row_with(self, column: int, cell: str) -> int:
        numbered = f"(SELECT row_number() OVER () n, c{column}::VARCHAR c FROM {self._rows})"
        query = f"SELECT min(n) FROM {numbered} WHERE c = {quoted(cell)}"
        return int(self.database.sql(query).fetchall()[0][0])


class _Text(TableFile):
    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        self._text = self._decoded(notation, wanted)
        self._separator = self._find_separator()
        self.may_group = self._separator == ";"
        self.unusual_sign = {",": ",", ";": "."}.get(self._separator)
        head = list(itertools.islice(self._records(), SAMPLE))
        self.header, self._above = find_header(head, wanted, notation.header)
        filled = [record for record in head[self._above :] if not _is_blank(record)]
        width = Counter(map(len, filled)).most_common(1)[0][0] if filled else len(self.header)
        if not any(any(r[len(self.header) :]) for r in filled) and not any(self.header[width:]):
            self.header = [*self.header, *[""] * width][:width]  # as separators at a row's end make
        self.sample = [record for record in filled if len(record) == len(self.header)]

    def _decoded(self, notation: Notation, wanted: Collection[str]) -> TextIO:
        start = self._file.read(2**20)
        start = start[: start.rfind(b"\n") + 1 or None] if start[:2] not in _UTF_16 else start
        fitting = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS, threshold=1)
        found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if found is None or "\0" in str(found):
            raise CoveyError("it is not a CSV, TSV, Parquet or xlsx file")
        encoding = "utf-8-sig" if found.encoding == "utf_8" else found.encoding
        return self._stack.enter_context(io.TextIOWrapper(self._file, encoding))

    def _find_separator(self) -> str:
        self._text.seek(0)
        lines = [line.rstrip("\n") for line in itertools.islice(self._text, 120) if line.strip()]
        # The sniffer trusts the first line, so any title is moved to the end.
        quotes = itertools.accumulate(line.count('"') for line in lines[: len(lines) // 2 + 1])
        cut = max((i + 1 for i, count in enumerate(quotes) if count % 2 == 0), default=0)
        with _scratch() as sample:
            sample.write(_WITH_COMMA.sub("0", "\n".join(lines[cut:] + lines[:cut])) + "\n")
            sample.flush()
            options = "all_varchar = true, ignore_errors = true, comment = '', header = false"
            query = f"SELECT Delimiter FROM sniff_csv({_path_of(sample)}, {options})"
            return str(self.database.sql(query).fetchall()[0][0]) if lines else ","

    def _records(self) -> Iterator[Record]:
        self._text.seek(0)
        lines = iter(self._text.readline, "")
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True)

    @functools.cached_property
    def _plain(self) -> str:
        """DuckDB takes only UTF-8 with one kind of line end, and misreads stray quotes in the rows
        that it skips. So any other file is copied.
        """
        deque(itertools.islice(self._records(), self._above), 0)
        has_quotes = b'"' in os.pread(self._text.fileno(), min(self._text.tell(), 2**24), 0)
        if self._text.encoding.startswith("utf-8") and not (has_quotes or _has_returns(self._text)):
            return _path_of(self._text)
        copy = self._stack.enter_context(_scratch())
        copy.write("-\n" * self._above)
        shutil.copyfileobj(self._text, copy, 2**18)
        copy.flush()
        return _path_of(copy)

    def rows(self) -> str:
        cells = [f"c{i}" for i in range(len(self.header))]
        source = (
            f"read_csv({self._plain}, skip = {self._above}, "
            f"columns = {dict.fromkeys(cells, 'VARCHAR')}, "
            f"delim = {quoted(self._separator)}, quote = '\"', escape = '\"', header = false, "
            f"auto_detect = false, store_rejects = true, rejects_limit = {_MAX_ODD_ROWS})"
        )
        is_filled = " OR ".join(f"{trimmed(cell)} <> ''" for cell in cells)
        return f"(FROM {source} WHERE CASE WHEN ascii(c0) > 32 THEN true ELSE {is_filled} END)"

    def row_with(self, column: int, cell: str) -> int:
        found = (n for n, r in self._numbered() if r[column:] and r[column].strip() == cell.strip())
        return next(found, 0)

    def check_rows(self) -> None:
        query = "SELECT line, csv_line, error_type FROM reject_errors ORDER BY line"
        odd = self.database.sql(query).fetchall()
        blank = f'{self._separator} \t\n"\x1a'
        if faults := [(line, kind) for line, text, kind in odd if text.strip(blank)]:
            (line, kind), width = faults[0], len(self.header)
            if "ENCODING" in kind:
                raise UnicodeError
            if "COLUMNS" not in kind:
                raise CoveyError(f"row {line} has a quote that is not closed in time")
            uneven = ((n, r) for n, r in self._numbered() if len(r) != width and not _is_blank(r))
            number, record = next(uneven, (line, None))
            raise CoveyError(
                f"row {number} has {len(record) if record else 'another number of'} cells, and "
                f"the header has {width}. Remove the row, or put quotes round any cell with a "
                f"{self._separator!r} in it."
            )
        if len(odd) >= _MAX_ODD_ROWS:
            raise CoveyError("it has too many rows of only spaces or separators. Remove them.")

    def _numbered(self) -> Iterator[tuple[int, Record]]:
        return itertools.islice(enumerate(self._records(), 1), self._above, None)


class _Workbook(_Text):
    """One sheet, which is written out as text with a row for each of its own."""

    def _decoded(self, notation: Notation, wanted: Collection[str]) -> TextIO:
        text = self._stack.enter_context(_scratch())
        try:
            rows = _sheet_in(self._file, notation.sheet, set(map(name_key, wanted)))
        except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, OSError):
            raise CoveyError(
                "it is not a whole xlsx workbook. Save it as one, or as CSV."
            ) from None
        width = max(map(len, rows), default=0)
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([*row, *[""] * (width - len(row))] if row else () for row in rows)
        return text

    def _find_separator(self) -> str:
        return ","


def _sheet_in(file: IO[bytes], name: str | None, wanted: set[str]) -> list[list[Any]]:
    """The rows of the sheet of this name, or of the only one with any, or with `wanted` columns."""
    import openpyxl  # which takes a while

    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK:
        raise CoveyError(f"it unpacks to over {MAX_WORKBOOK:,} bytes. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # which are of styles and extensions
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()
        filled = [sheet for sheet in book.worksheets if any(map(any, sheet.values))]
        chosen = [s for s in filled if name is None or name_key(s.title) == name_key(name)]
        if len(chosen) > 1 and wanted:
            chosen = [sheet for sheet in chosen if _has_header(sheet, wanted)]
        if filled and len(chosen) != 1:
            titles = ", ".join(sheet.title for sheet in filled)
            raise CoveyError(f'its sheets are {titles}. Name one in the job, as sheet = "...".')
        return [_without_end(row) for sheet in chosen for row in sheet.values]


def _has_header(sheet: Any, wanted: set[str]) -> bool:
    rows = itertools.islice(sheet.values, 100)
    found = (wanted.intersection(map(name_key, map(str, row))) for row in rows)
    return any(2 * len(names) > len(wanted) for names in found)


def _without_end(row: Any) -> list[Any]:
    last = max((i for i, cell in enumerate(row) if cell is not None), default=-1)
    if last >= MAX_COLUMNS:
        raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
    return [_unmistakable(cell) if isinstance(cell, float) else cell for cell in row[: last + 1]]


def _unmistakable(number: float) -> str:
    """As text, 1.025 could be taken for a thousand."""
    return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(number))


def _is_blank(record: Record) -> bool:
    return not any(map(str.strip, record))


def _scratch() -> TextIO:
    """A file with no name, so that no crash leaves rows behind."""
    return tempfile.TemporaryFile("w+", encoding="utf-8")


def _has_returns(file: TextIO) -> bool:
    starts = range(0, os.fstat(file.fileno()).st_size, 2**20)
    return any(b"\r" in os.pread(file.fileno(), 2**20, start) for start in starts)


def _path_of(file: IO[Any]) -> str:
    """As SQL. DuckDB would take parts of a file's own name for patterns or partitions."""
    return f"'/dev/fd/{file.fileno()}'"
