"""Finding a table's header among a file's first rows, and a job's columns in it."""

import difflib
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from covey.errors import CoveyError
from covey.tables.numbers import is_number
from covey.tables.schema import MAX_COLUMNS, name_key

Record = Sequence[str]

_MAX_TITLE = 100  # rows above a header
_IGNORE = "A job can do without a column that it lists under `ignore`."


class NoHeader(CoveyError):
    pass


def find_header(
    head: Sequence[Record], wanted: Collection[str], given: list[str] | None
) -> tuple[list[str], int]:
    """The columns' names, and how many rows precede the data. `given` names a file without any."""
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
    if not _is_wordy(head[at]):
        raise NoHeader(
            f"row {at + 1} has numbers where a header has names. "
            'If it has no header, name its columns, as header = ["age", "sex"] or with --header.'
        )
    return [" ".join(cell.split()) for cell in head[at]], at + 1


def position_of(name: str, header: Sequence[str]) -> int:
    exact = [i for i, each in enumerate(header) if each == name]
    found = exact or [i for i, each in enumerate(header) if name_key(each) == name_key(name)]
    if len(found) > 1:
        raise CoveyError(f"columns {found[0] + 1} and {found[1] + 1} are both called `{name}`")
    if not found:
        raise CoveyError(f"it has no column `{name}`. {hint(name, header)} {_IGNORE}")
    return found[0]


def hint(name: str, names: Collection[str]) -> str:
    by_key = {name_key(each): each for each in names if each}
    if close := difflib.get_close_matches(name_key(name), by_key, 1):
        return f"Did you mean `{by_key[close[0]]}`?"
    return f"The columns are {', '.join(by_key.values()):.300}."


def _is_wordy(record: Record) -> bool:
    filled = [cell for cell in record if cell.strip()]
    return 2 * sum(map(is_number, filled)) < len(filled)


def _is_title(record: Record) -> bool:
    """As in `Date:`, and then a date."""
    pairs = itertools.pairwise(record)
    return any(a.strip().endswith(":") and b.strip()[:1].isdigit() for a, b in pairs)
