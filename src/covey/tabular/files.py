"""A file of any format as one thing: a header, and rows that DuckDB can query."""

import abc
import csv
import functools
import io
import itertools
import os
import re
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

import charset_normalizer
import duckdb
import numpy as np
import pyarrow
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular import statistical_files
from covey.tabular.headers import Line, find_header, name_at
from covey.tabular.numbers import quoted, trimmed
from covey.tabular.schema import MAX_COLUMNS, Notation
from covey.tabular.workbooks import read_sheet
from covey.wire import files

SAMPLE = 1000  # rows, from which the header and the kinds of column are found
MAX_ROW = 2_000_000  # bytes, which is DuckDB's own limit
_ALL_BUT_QUOTES_AND_ENDS = bytes(set(range(256)) - set(b'"\r\n'))
_LONG_ROW = f"has over {MAX_ROW:,} bytes. Shorten it, or look for a quote that is not closed."
_MAX_ODD_ROWS = 100_000  # that are blank, but not of the table's width
_EXACT = "DOUBLE|U?INTEGER|U?(TINY|SMALL|BIG)INT"
_ROUNDED = r"FLOAT|DECIMAL\(.*"  # which go by way of their digits, so that 0.1 is the usual 0.1
_ENCODINGS, _UTF_16 = ["utf_8", "utf_16", "cp1252"], (b"\xff\xfe", b"\xfe\xff")
# Other alphabets also decode as Windows-1252, but into words with no unaccented letter.
_ACCENTED, _ALL_ACCENTED = (
    re.compile("[À-ÖØ-öø-ÿ]"),
    re.compile(r"(?<![A-Za-zÀ-ÿ])[À-ÿ]++(?![A-Za-z])"),
)
# A number with commas that fills a cell between other separators, which misleads the sniffer.
_WITH_COMMA = re.compile(r"(?m)(?:(?<=[;\t|])[-+.\d ]+,\d+(?=[;\t|]|$)|^[-+.\d ]+,\d+(?=[;\t|]))")
_SETTINGS: Any = {
    "autoinstall_known_extensions": False,
    "temp_directory": "",
    # The first optimiser takes time quadratic in the columns. The second turns a long IN list into
    # a join, which returns rows in any order.
    "disabled_optimizers": "common_subexpressions,in_clause",
}


@contextmanager
def opened(path: Path, notation: Notation, wanted: Collection[str]) -> Iterator["TableFile"]:
    """Open a table, and put its path in any error.

    The content decides the format, and the `wanted` column names help to find the header.
    """
    with files.explaining(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        database = stack.enter_context(duckdb.connect(config=_SETTINGS))
        database.execute("SET enable_progress_bar = false")
        database.execute("SET streaming_buffer_size = '32MB'")  # so that it reads ahead
        kinds = {b"PAR1": _Parquet, b"PK\3\4": _Workbook}
        try:
            if (start := file.read(statistical_files.START)).startswith(b"\xd0\xcf\x11\xe0"):
                raise CoveyError("it is an old or encrypted workbook. Save it as xlsx or CSV.")
            file.seek(0)
            reader = (
                _Statistical if statistical_files.format_of(start) else kinds.get(start[:4], _Text)
            )
            yield reader(file, database, stack, notation, wanted)
        except UnicodeError:
            raise CoveyError(f"{path}: it is no table in one encoding. Save it as UTF-8.") from None
        except csv.Error:
            raise CoveyError(f"{path}: a row {_LONG_ROW}") from None
        except (CoveyError, duckdb.Error) as error:
            kind = type(error) if isinstance(error, CoveyError) else CoveyError
            raise kind(f"{path}: {str(error).splitlines()[0]}") from None


def text_at(column: int) -> str:
    """SQL for a cell as text."""
    return f"coalesce(c{column}::VARCHAR, '')"


def distinct(texts: Any) -> tuple[list[str], NDArray[Any]]:
    """The different texts in Arrow dictionary arrays, and each row's position among them."""
    found = texts.unify_dictionaries().combine_chunks()
    return found.dictionary.to_pylist(), np.from_dlpack(found.indices)


class TableFile(abc.ABC):
    """An open table that DuckDB can query, with one subclass for each file format.

    Column `i` is `c{i}` in queries, and `sample` has the first rows as text. `usual_sign` is the
    decimal sign that goes with the file's separator, if any does.
    """

    header: list[str]
    sample: list[Line]
    usual_sign: str | None = None
    may_have_underscores = True  # in its rows
    _is_filtered = False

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
    def _all_rows(self) -> str: ...

    def rows(self) -> str:
        """SQL for the rows that are not blank."""
        if not self._is_filtered:
            return self._all_rows()
        joined = f"{self._all_rows()} POSITIONAL JOIN kept"
        return f"(SELECT * EXCLUDE (is_kept) FROM {joined} WHERE is_kept)"

    def keep(self, rows: NDArray[np.bool]) -> None:
        """From now on, have only these rows, so that no other decides how a cell is read."""
        self.database.register("kept", pyarrow.table({"is_kept": rows}))
        self.sample, self._is_filtered = list(itertools.compress(self.sample, rows)), True

    @abc.abstractmethod
    def row_with(self, column: int, cell: str) -> int:
        """The number of the first row with this cell, as a spreadsheet would show it."""

    def name_at(self, column: int) -> str:
        return name_at(column, self.header)

    def place_of(self, column: int, cell: str) -> str:
        row, name = self.row_with(column, cell), self.name_at(column)
        return f"row {row}, column `{name}`: {cell.strip()!r:.60}"

    def typed(self, column: int) -> str | None:
        """SQL for a cell that is stored as a number, which gives NULL for one that is text."""
        return None

    def written(self, column: int) -> list[str]:
        """Those cells of the sample that are stored as text."""
        return [row[column] for row in self.sample]

    def check_columns(self, columns: Collection[int]) -> None:  # noqa: B027
        """Raise if one of these columns shows a value that the file does not store."""

    def check_rows(self) -> None:  # noqa: B027
        """After a query of all the rows, raise if it skipped any that is not blank."""


class _Parquet(TableFile):
    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        source = f"read_parquet({_path_of(self._file)})"
        found = self.database.sql(f"FROM {source}")
        self.header = [" ".join(name.split()) for name in found.columns]
        if len(self.header) > MAX_COLUMNS:
            raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
        kinds = [str(kind) for kind in found.types]
        self._typed = {
            i: f"c{i}{'::VARCHAR' * bool(re.fullmatch(_ROUNDED, kind))}::DOUBLE"
            for i, kind in enumerate(kinds)
            if re.fullmatch(f"{_EXACT}|{_ROUNDED}", kind)
        }
        cells = (f"#{i + 1}{'::VARCHAR' * (i not in self._typed)} c{i}" for i in range(len(kinds)))
        self._rows = f"(SELECT {', '.join(cells)} FROM {source})"
        texts = f"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {self._rows} LIMIT {SAMPLE}"
        self.sample = list(self.database.sql(texts).fetchall())
        _refuse_huge_rows(self.sample)

    def typed(self, column: int) -> str | None:
        return f"coalesce({self._typed[column]}, 'nan'::DOUBLE)" if column in self._typed else None

    def written(self, column: int) -> list[str]:
        return [] if column in self._typed else super().written(column)

    def _all_rows(self) -> str:
        return self._rows

    def row_with(self, column: int, cell: str) -> int:
        numbered = f"(SELECT row_number() OVER () n, c{column}::VARCHAR c FROM {self._rows})"
        query = f"SELECT min(n) FROM {numbered} WHERE c = {quoted(cell)}"
        return int(self.database.sql(query).fetchall()[0][0])


class _Text(TableFile):
    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        self._bytes = _scanned(self._file)
        self._text = self._stack.enter_context(io.TextIOWrapper(self._file, self._bytes.encoding))
        self._separator = self._find_separator()
        self.usual_sign = {",": ".", ";": ","}.get(self._separator)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
        if self._bytes.may_have_huge_row:  # over which DuckDB would take minutes
            _refuse_huge_rows(self._records())
        head = list(itertools.islice(self._records(), SAMPLE))
        self.header, self._above = find_header(head, wanted, notation)
        self.may_have_underscores = self._bytes.has_underscores or not self._above
        filled = [record for record in head[self._above :] if not _is_blank(record)]
        width = Counter(map(len, filled)).most_common(1)[0][0] if filled else len(self.header)
        if not any(any(r[len(self.header) :]) for r in filled) and not any(self.header[width:]):
            self.header = [*self.header, *[""] * width][:width]  # as separators at a row's end make
        self.sample = [record for record in filled if len(record) == len(self.header)]

    def _find_separator(self) -> str:
        self._text.seek(0)
        lines = [line.rstrip("\n") for line in itertools.islice(self._text, 120) if line.strip()]
        lines = [line for line in lines if len(line) < MAX_ROW // 8]
        # The sniffer trusts the first line, so any title is moved to the end.
        quotes = itertools.accumulate(line.count('"') for line in lines[: len(lines) // 2 + 1])
        cut = max((i + 1 for i, count in enumerate(quotes) if count % 2 == 0), default=0)
        with _scratch() as sample:
            sample.write(_WITH_COMMA.sub("0", "\n".join(lines[cut:] + lines[:cut])) + "\n")
            sample.flush()
            options = "all_varchar = true, ignore_errors = true, comment = '', header = false"
            query = f"SELECT Delimiter FROM sniff_csv({_path_of(sample)}, {options})"
            return str(self.database.sql(query).fetchall()[0][0]) if lines else ","

    def _records(self, strict: bool = False) -> Iterator[Line]:
        self._text.seek(0)
        lines = iter(self._text.readline, "")
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=strict)

    @functools.cached_property
    def _is_parallel(self) -> bool:
        """Whether DuckDB is to read the file in several threads.

        A thread that begins inside a cell of several lines can take those for faulty rows. But one
        thread alone passes over a quote that is never closed, so it gets only files with none.
        """
        if not self._bytes.has_broken_cells:
            return True
        try:
            deque(self._records(strict=True), 0)
        except csv.Error:
            return True
        return False

    @functools.cached_property
    def _plain(self) -> str:
        """The SQL path of the file, or of a plain copy of it.

        DuckDB takes only UTF-8 with one kind of line end, and misreads stray quotes in the rows
        that it skips. So any other file is copied.
        """
        deque(itertools.islice(self._records(), self._above), 0)
        has_quotes = b'"' in os.pread(self._text.fileno(), min(self._text.tell(), 2**24), 0)
        if self._text.encoding.startswith("utf-8") and not (has_quotes or self._bytes.has_returns):
            return _path_of(self._text)
        copy = self._stack.enter_context(_scratch())
        copy.write("-\n" * self._above)
        shutil.copyfileobj(self._text, copy, 2**18)
        copy.flush()
        return _path_of(copy)

    def _all_rows(self) -> str:
        cells = [f"c{i}" for i in range(len(self.header))]
        source = (
            f"read_csv({self._plain}, skip = {self._above}, "
            f"columns = {dict.fromkeys(cells, 'VARCHAR')}, "
            f"delim = {quoted(self._separator)}, quote = '\"', escape = '\"', header = false, "
            f"max_line_size = {MAX_ROW}, buffer_size = {2 * MAX_ROW}, "
            f"parallel = {self._is_parallel}, "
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
            if "SIZE" in kind:
                raise CoveyError(f"row {line} {_LONG_ROW}")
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

    def _numbered(self) -> Iterator[tuple[int, Line]]:
        return itertools.islice(enumerate(self._records(), 1), self._above, None)


class _Workbook(TableFile):
    """One sheet. Beside each cell's text is `n{i}`, its value if it is stored as a number."""

    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        self._sheet = read_sheet(self._file, notation.sheet, wanted)
        width = max(map(len, self._sheet.rows), default=0)
        cells = [[*row, *[None] * (width - len(row))] if row else [] for row in self._sheet.rows]
        texts = [["" if cell is None else str(cell) for cell in row] for row in cells]
        _refuse_huge_rows(texts)
        if len(_filled(texts[:SAMPLE], 0)) < 2:  # perhaps since all its rows are formulas
            self._sheet.refuse_gaps(range(MAX_COLUMNS), 0)
        self.header, self._above = find_header(texts[:SAMPLE], wanted, notation)
        if len(self.header) != width:
            raise CoveyError(f"it has {width} columns, and `header` names {len(self.header)}")
        self._numbers = _filled(texts, self._above)
        self._texts = [texts[n] for n in self._numbers]
        typed = [list(map(_as_stored, cells[n])) for n in self._numbers]
        self.sample = list(self._texts[:SAMPLE])
        self._written = [
            [text if number is None else "" for text, number in zip(*pair, strict=True)]
            for pair in zip(self.sample, typed, strict=False)
        ]
        columns = {}
        for i in range(width):
            columns[f"c{i}"] = pyarrow.array([r[i] or None for r in self._texts], pyarrow.string())
            columns[f"n{i}"] = pyarrow.array([row[i] for row in typed], pyarrow.float64())
        self.database.register("sheet", pyarrow.table(columns))

    def _all_rows(self) -> str:
        return "sheet"

    def typed(self, column: int) -> str:
        return f"n{column}"

    def written(self, column: int) -> list[str]:
        return [row[column] for row in self._written]

    def keep(self, rows: NDArray[np.bool]) -> None:
        super().keep(rows)
        self._written = list(itertools.compress(self._written, rows))

    def row_with(self, column: int, cell: str) -> int:
        rows = zip(self._numbers, self._texts, strict=True)
        return next((n + 1 for n, row in rows if row[column].strip() == cell.strip()), 0)

    def check_columns(self, columns: Collection[int]) -> None:
        self._sheet.refuse_gaps(columns, self._above)


class _Statistical(TableFile):
    """A file of Stata, SPSS or SAS. As text a value is its label, and as a number its code."""

    def _open(self, notation: Notation, wanted: Collection[str]) -> None:
        found, columns = statistical_files.read_columns(self._file), dict[str, Any]()
        if len(found) > MAX_COLUMNS:
            raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
        for i, (texts, numbers) in enumerate(found.values()):
            columns |= {f"c{i}": texts} | ({} if numbers is None else {f"n{i}": numbers})
        self.header, self._table = list(found), pyarrow.table(columns)
        first = ([x or "" for x in texts[:SAMPLE].to_pylist()] for texts, _ in found.values())
        self.sample = list(zip(*first, strict=True))
        self.database.register("sheet", self._table)

    def _all_rows(self) -> str:
        return "sheet"

    def typed(self, column: int) -> str | None:
        is_typed = f"n{column}" in self._table.column_names
        return f"coalesce(n{column}, 'nan'::DOUBLE)" if is_typed else None

    def written(self, column: int) -> list[str]:
        return [] if self.typed(column) else super().written(column)

    def row_with(self, column: int, cell: str) -> int:
        return int(self._table[f"c{column}"].index(cell).as_py()) + 1


def _as_stored(cell: Any) -> float | None:
    """A cell's value if the workbook stores it as a number. Booleans do not count."""
    return float(repr(cell)) if type(cell) in (int, float) else None


def _filled(records: Sequence[Line], start: int) -> list[int]:
    return [n for n in range(start, len(records)) if not _is_blank(records[n])]


class _Bytes(NamedTuple):
    encoding: str
    has_returns: bool
    has_underscores: bool  # after the first line
    may_have_huge_row: bool
    has_broken_cells: bool  # which go on over several lines


def _scanned(file: IO[bytes]) -> _Bytes:
    """Find a text file's encoding and quirks. The first non-ASCII bytes may come late in it."""
    telling, quotes = None, 0
    has_returns = has_underscores = has_broken_cells = is_suspect = was_open = False
    for start in range(0, os.fstat(file.fileno()).st_size, MAX_ROW):
        block = os.pread(file.fileno(), MAX_ROW, start)
        if telling is None and not block.isascii():
            telling = start
        if not (end := _end_of_lines(block)) and len(block) == MAX_ROW:
            raise CoveyError(f"a row {_LONG_ROW}")
        has_returns |= b"\r" in block
        has_underscores |= b"_" in (block if start else re.sub(rb"\A[^\r\n]*", b"", block, count=1))
        if b'"' in block:
            quotes += block.count(b'"')
            lines = block.translate(None, _ALL_BUT_QUOTES_AND_ENDS).strip(b'"')
            has_broken_cells |= b'"' in lines.replace(b'""', b"")
        is_open = (quotes - block.count(b'"', end)) % 2 == 1
        is_suspect |= (was_open and is_open) or _has_huge_line(block)
        was_open = is_open
    part = os.pread(file.fileno(), 2**20 if telling is None else 2 * MAX_ROW, telling or 0)
    if len(part) == 2 * MAX_ROW and not part.startswith(_UTF_16):
        part = part[: _end_of_lines(part)]
    fitting = charset_normalizer.from_bytes(part, cp_isolation=_ENCODINGS, threshold=1)
    found = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if found is None or "\0" in str(found).partition("\n")[0]:
        raise CoveyError(
            "it is not a CSV, TSV, Parquet or xlsx file, nor one of Stata, SPSS or SAS. "
            "Save it as CSV, in UTF-8."
        )
    if found.encoding == "cp1252" and not _is_western(str(found)):
        raise CoveyError("it is neither in Unicode nor in Windows-1252. Save it as UTF-8.")
    encoding = "utf-8-sig" if found.encoding == "utf_8" else found.encoding
    return _Bytes(encoding, has_returns, has_underscores, is_suspect, has_broken_cells)


def _is_western(text: str) -> bool:
    odd = _ACCENTED.findall("".join(_ALL_ACCENTED.findall(text)))
    return len(set(odd)) < 2 or 2 * len(odd) <= len(_ACCENTED.findall(text))


def _end_of_lines(block: bytes) -> int:
    return 1 + (end if (end := block.rfind(b"\n")) >= 0 else block.rfind(b"\r"))


def _has_huge_line(block: bytes) -> bool:
    """Whether a line is too long or too wide. A look at every 8 KiB rules out most blocks."""
    if all(block.find(b"\n", i, i + 2**13) >= 0 for i in range(0, len(block) - 2**13, 2**13)):
        return False
    line = max(block.splitlines(), key=len)
    return len(line) > MAX_ROW // 2 or any(line.count(each) > MAX_COLUMNS for each in b",;\t|")


def _refuse_huge_rows(records: Iterable[Line]) -> None:
    for record in records:
        if len(",".join(record).encode()) >= MAX_ROW:
            raise CoveyError(f"a row {_LONG_ROW}")
        if len(record) > MAX_COLUMNS:
            raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")


def _is_blank(record: Line) -> bool:
    return not any(map(str.strip, record))


def _scratch() -> TextIO:
    """A file with no name, so that no crash leaves rows behind."""
    return tempfile.TemporaryFile("w+", encoding="utf-8")


def _path_of(file: IO[Any]) -> str:
    """An open file's path as SQL. DuckDB would read its real name as a pattern or a partition."""
    return f"'/dev/fd/{file.fileno()}'"
