"""Detecting rows of a table that are not data: further header rows, totals and footnotes."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.cells import Coded
from covey.tabular.files import SAMPLE, TableFile, text_at
from covey.tabular.headers import Line
from covey.tabular.numbers import NUMBER_MARKS, quoted
from covey.tabular.schema import Column, text_key

_LEAST_CHANCE = 0.02  # of a first row that counts as data
_DIGITS = "0"  # for any cell that begins with a number
_NUMBERED = re.compile(r"\d+[a-z]?[.):] +[^\W\d]|\W*10[\^*]")  # as a question or a unit may be
_TOTAL = (
    r"\s*(totals?|grand total|sum|mean|average|avg|median|minimum|maximum|standard deviation"
    r"|st(d\.? ?)?dev|summe|gesamt|mittelwert) ?(\(.*\))?:*\s*"
)
_FOOTNOTE = r"(?s)\s*[*†#].*|.*\pL: .*|\s*(\S+\s+){3,}\S.*"
_FOOTER = (
    "a row at its end seems to be a total, a mean or a footnote. Remove it, or if it is data, move "
    "it up."
)
_FEWEST_SUMMED = 8  # numbers other than 0, below which a last one may equal their sum by chance


def refuse_a_subheader(file: TableFile, columns: Mapping[int, Column]) -> None:
    """Raise if the first row seems to continue the header. `columns` are those read, by index."""
    anywhere = {mark for column in columns.values() for mark in column.missing}
    marks = [columns[i].missing if i in columns else anywhere for i in range(len(file.header))]
    if (at := _odd_column(file.sample, marks)) is not None:
        cell = file.sample[0][at].strip()
        raise CoveyError(
            f"row {file.row_with(at, cell)} seems to continue the header, with {cell!r:.60} under "
            f"`{file.name_at(at)}`. To pass over it, give subheader = [{cell!r:.200}] under "
            "[data], or --subheader. If it is data, correct it or move it down."
        )


def _odd_column(sample: Sequence[Line], marks: Sequence[Collection[str]]) -> int | None:
    """If the first row is unlike all the others, the column that shows this best.

    It is unlike them if each of its cells is new to its column, with all numbers as one value, and
    the Good-Turing estimate makes that unlikely for data. Missing `marks` alone show nothing.
    """
    chances = {}
    for at, (first, *rest) in enumerate(zip(*sample, strict=True)):
        if (value := _value_of(first)) in NUMBER_MARKS:
            continue
        counts = Counter(value for value in map(_value_of, rest) if value not in NUMBER_MARKS)
        if value in counts or value == _DIGITS:
            return None
        once = sum(count == 1 for count in counts.values())
        chances[at] = 0 if counts.keys() == {_DIGITS} else (once + 1) / (counts.total() + 1)
    unmarked = (at for at in chances if text_key(sample[0][at]) not in map(text_key, marks[at]))
    telling = [at for at in unmarked if chances[at] < 1]
    if not telling or len(sample[0]) == 1 or math.prod(chances.values()) >= _LEAST_CHANCE:
        return None
    return min(telling, key=chances.__getitem__)


def _value_of(cell: str) -> str:
    is_number = re.match(r"\W*\d", cell) and not _NUMBERED.match(cell)
    return _DIGITS if is_number else cell.strip().lower()


def refuse_a_second_header(file: TableFile, categories: Mapping[int, Coded]) -> None:
    """Raise if the header recurs among the rows, as it does in concatenated files."""
    names = {at: name for at, name in enumerate(file.header) if name}
    if len(names) > 1 and any(text_key(file.header[at]) in c.keys for at, c in categories.items()):
        same = " AND ".join(f"trim({text_at(at)}) = {quoted(name)}" for at, name in names.items())
        if file.database.sql(f"SELECT 1 FROM {file.rows()} WHERE {same} LIMIT 1").fetchall():
            raise CoveyError("its header comes again among the rows. Remove it there.")


def is_footer(file: TableFile) -> str:
    """SQL for whether a row says that it sums up the others, or has a sentence and nothing else."""
    firsts = (text_at(i) for i in range(min(len(file.header), 3)) if any(file.written(i)))
    tests = [f"regexp_full_match({cell}, '(?i){_TOTAL}')" for cell in firsts]
    if len(file.header) > 2 and any(file.written(0)):
        are_empty = " AND ".join(f"{text_at(i)} = ''" for i in range(1, min(len(file.header), 9)))
        is_sentence = f"regexp_full_match({text_at(0)}, '{_FOOTNOTE}')"
        tests.append(f"CASE WHEN c1 IS NULL THEN {are_empty} AND {is_sentence} ELSE false END")
    return f"({' OR '.join(tests) or 'false'})::UTINYINT"


def refuse_a_footer(flags: Any) -> None:
    """Raise if the last rows say that they are totals or footnotes. `flags` come from `is_footer`.

    A word such as "total" may be a category, so it counts only if no earlier row is flagged.
    """
    rows = np.flatnonzero(np.from_dlpack(flags.combine_chunks()))
    if len(rows) and rows[0] >= max(len(flags) - len(rows) - 2, len(rows) + 1):
        raise CoveyError(_FOOTER)


def refuse_a_total(column: NDArray[np.float64]) -> None:
    if _ends_in_its_sum(column) or _ends_in_its_mean(column):
        raise CoveyError(_FOOTER)


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_its_sum(column: NDArray[np.float64]) -> bool:
    """Whether the last value is the sum of the others. The first rows rule out most columns."""
    last, others = column[-1:], column[:-1]
    if not np.isfinite(last).any() or (abs(others[:SAMPLE]) >= abs(last)).any():
        return False
    terms = others[np.isfinite(others) & (others != 0)]
    return len(terms) >= _FEWEST_SUMMED and math.isclose(terms.sum(), last[0], rel_tol=1e-6)


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_its_mean(column: NDArray[np.float64]) -> bool:
    """Whether the last value is the others' mean, with more decimals than they have."""
    first = column[:-1][:SAMPLE]
    if len(first := first[np.isfinite(first)]) < _FEWEST_SUMMED:
        return False
    last, spread = float(column[-1]), first.std()
    decimals = next((n for n in range(5) if (first.round(n) == first).all()), 5)
    if round(last, decimals) == last or not abs(first.mean() - last) < spread / 5 or last in first:
        return False
    return bool(abs(column[:-1].mean(where=np.isfinite(column[:-1])) - last) < 1e-7 * spread)
