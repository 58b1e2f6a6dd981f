"""Finding a table's header among a file's first rows, and a job's columns in it."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

from covey.errors import CoveyError
from covey.tabular.numbers import is_number
from covey.tabular.schema import MAX_COLUMNS, Notation, name_key, text_key

Line = Sequence[str]

_MAX_TITLE = 100  # rows above a header
_MAX_SUBHEADER = 3  # rows under it
_IGNORE = "A job can do without a column that it lists under `ignore`."


class NoHeader(CoveyError):
    pass


def find_header(
    head: Sequence[Line], wanted: Collection[str], notation: Notation
) -> tuple[list[str], int]:
    """The columns' names, and how many rows precede the data."""
    names, above = _names_in(head, wanted, notation.header)
    listed = set(map(text_key, notation.subheader or ())) - {""}
    under = [i for i in range(above, len(head)) if any(map(str.strip, head[i]))]
    for i in under[:_MAX_SUBHEADER]:
        cells = ((at, cell) for at, cell in enumerate(head[i]) if text_key(cell) in listed)
        later = [head[n] for n in under[_MAX_SUBHEADER:]]
        if all(any(cell in row[at : at + 1] for row in later) for at, cell in cells):
            break  # since a cell that comes again in its column is data
        above = i + 1
    return names, above


def _names_in(
    head: Sequence[Line], wanted: Collection[str], given: list[str] | None
) -> tuple[list[str], int]:
    """Find the header row and its names. `given` names the columns of a file that has none."""
    top, keys = head[:_MAX_TITLE], set(map(name_key, given or wanted))
    fills = [sum(bool(cell.strip()) for cell in record) for record in head]
    if not any(fills):
        raise CoveyError("it is empty")
    if max(map(len, head)) > MAX_COLUMNS:
        raise CoveyError(f"it has over {MAX_COLUMNS:,} columns")
    found = [len(keys.intersection(map(name_key, record))) for record in top]
    if max(found) > (len(keys) / 2 if given else 0):
        at = max(range(len(top)), key=lambda i: (found[i], fills[i] > 1, _is_wordy(top[i])))
        return [" ".join(cell.split()) for cell in top[at]], at + 1
    if given:
        rows = (i for i, record in enumerate(head) if fills[i] > 1 or any(map(is_number, record)))
        return given, next(rows, 0)
    usual = Counter(filter(None, fills)).most_common(1)[0][0]
    widths = [fill + (fill > 0 and not r[0].strip()) for fill, r in zip(fills, head, strict=True)]
    wide = [i for i, width in enumerate(widths) if fills[i] >= usual - 1 and 2 * width > usual]
    at = next((i for i in wide if not _is_title(head[i])), wide[0])
    if _is_data(head[at], head[at + 1 :]):
        if not (at and fills[at - 1] > 1 and _is_wordy(head[at - 1])) or _is_title(head[at - 1]):
            raise NoHeader(
                f"row {at + 1} has values where a header has a name for each column. If it has no "
                'header, name its columns, as header = ["age", "sex"] or with --header.'
            )
        at -= 1  # to a header that lacks several names
    return [" ".join(cell.split()) for cell in head[at]], at + 1


def name_at(position: int, header: Sequence[str]) -> str:
    """A column's name, or "column N" if it has none."""
    return header[position] or f"column {position + 1}"


def position_of(name: str, header: Sequence[str]) -> int:
    found = [i for i, each in enumerate(header) if each == name] or [
        i for i in range(len(header)) if name_key(name_at(i, header)) == name_key(name)
    ]
    if len(found) > 1:
        raise same_name(name, *found[:2])
    if not found:
        raise CoveyError(f"it has no column `{name}`. {hint(name, header)} {_IGNORE}")
    return found[0]


def same_name(name: str, first: int, second: int) -> CoveyError:
    what = f"columns {first + 1} and {second + 1} are both called `{name}`"
    return CoveyError(f"{what}, if case, spaces and underscores are left aside. Rename one.")


def are_row_names(cells: Sequence[str]) -> bool:
    """Whether these cells look like the row index that R and pandas write as a first column."""
    cells = [cell.strip() for cell in cells]
    if all(re.fullmatch(r"\d{1,18}", cell) for cell in cells):
        rises = sum(int(a) < int(b) for a, b in itertools.pairwise(cells))
        return len(set(cells)) == len(cells) or rises >= 0.75 * len(cells)
    are_amounts = 2 * sum(is_number(cell) and not cell.isdigit() for cell in cells) > len(cells)
    return len(set(cells)) == len(cells) and not are_amounts


def hint(name: str, names: Collection[str]) -> str:
    by_key = {name_key(each): each for each in names if each}
    if close := difflib.get_close_matches(name_key(name), by_key, 1):
        return f"Did you mean `{by_key[close[0]]}`?"
    return f"The columns are {', '.join(by_key.values()):.300}."


def _is_wordy(record: Line) -> bool:
    filled = [cell for cell in record if cell.strip()]
    return 2 * sum(map(is_number, filled)) < len(filled)


def _is_data(record: Line, below: Sequence[Line]) -> bool:
    """Whether a row looks like data: it is mostly numbers, or its cells recur in their columns."""
    others = [row for row in below if len(row) == len(record) and row != record]
    again = sum(any(row[i] == cell for row in others) for i, cell in enumerate(record) if cell)
    return not _is_wordy(record) or (again > 1 and 2 * again > len(record))


def _is_title(record: Line) -> bool:
    """Whether a row has a caption and its value, such as `Date:` and then a date."""
    pairs = itertools.pairwise(record)
    return any(a.strip().endswith(":") and b.strip()[:1].isdigit() for a, b in pairs)
