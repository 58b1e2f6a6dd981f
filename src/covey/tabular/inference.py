"""Building a job's schema from what its file states, and from guesses about the local tables."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from covey.errors import CoveyError, first_of
from covey.federation.records import printable
from covey.tabular import numbers
from covey.tabular.files import SAMPLE, TableFile, opened
from covey.tabular.headers import are_row_names, hint, same_name
from covey.tabular.loading import read_cells
from covey.tabular.schema import (
    MAX_CATEGORIES,
    MOST_FOUND,
    Column,
    Kind,
    Notation,
    Schema,
    in_order,
    name_key,
    text_key,
)
from covey.tabular.spec import ColumnEntry, Spec, names, texts

_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|mrn)$|^id[\W_]|^unnamed: \d+$|^__index_level_\d+__$"
    r"|^(u?subj|pat|patient|subject|participant|person|case|record|study|sample)id$"
    r"|(^|[\W_])(id|mrn)[\W_]+(number|no\.?|nr\.?|#)$"
    r"|(patient|subject|participant|case|record|chart|account|member|customer|nhs|serial|row)"
    r"[\W_]*(number|no\.?|nr\.?|#)$)|[a-z]I[Dd]$"
)
# These names mean an identifier only over long numbers. A `phone` of 0 and 1 is a yes or no.
_CODE = re.compile(
    r"(?i)(phone|telefon|^cell(?=.*n[uo])|(^|[\W_])(tel|mobile|fax|ssn|npi|nhs|iban|passport|zip|plz"
    r"|(zip|post|postal|bar)[\W_]?code|(contact|hospital|insurance|security|policy|card)(?=.*n[uo])"
    r"))[\W_]*(number|nummer|num|no|nr|home|work|\d)?\W*$"
)
_COUNTER = re.compile(r"X|\.\.\.1|#|(?i:index|level_0|row|n[or]\.?|patient|subject|case)")
_DIGITS, _LONG, _PADDED = map(re.compile, (r"\+?[\d ()/-]{4,}(\.0)?", r"\d{16,}", r"0\d+"))
_NO_VALUES = {*numbers.NUMBER_MARKS, "none"}
_AMOUNT = re.compile(r"[<>≤≥~$€£]? ?-?\d[\d.,/]* ?[%a-zA-Zµ°€/]{0,7}")
_DATE = re.compile(
    r"(?i)(\d{1,4}([-./]) ?\d{1,2}\2 ?\d{2,4}|\d{1,2}\.?[- ][a-z]{3,9}\.?[- ]\d{2,4}"
    r"|\d{1,2}[a-z]{3}\d{4}|[a-z]{3,9}\.? \d{1,2},? \d{4})([ T:]\d.*)?"
)
# Over a spreadsheet's count of days from 1927 to 2119, these names mean a date.
_DATED = re.compile(
    r"(?i)date(?![a-z])|(?<![a-z])date|datum|fecha|birthday|(^|[\W_])(dob|dod|dt|born|admitted"
    r"|discharged|timestamp)($|[\W_])|[\W_](at|on)$"
)
_SERIAL = re.compile(r"[1-7]\d{4}([.,]\d+)?")
_AS = {"text": "text", "date": "a date"}
_MOST_CLASSES = 20  # different whole numbers, up to which a label may be taken for classes
_PREFACE = """\
# The ranges and the categories come from the file's rows. Make them fit every site, and remove any
# that must not be shared. For a number that is a code, write { categories = [1, 2, 3] }."""


@dataclass(frozen=True)
class Guess:
    """A column's guessed kind. `reason` says why it is text, or else what is doubtful.

    `cells` is a sample of its values, and `unit` is the one that most of its numbers have.
    """

    kind: Kind
    reason: str
    cells: list[str]
    unit: str = ""


def guess_columns(
    paths: Sequence[Path],
    notation: Notation,
    missing: Mapping[str, Collection[str]],
    ignored: Collection[str] = (),
    only_named: bool = False,
) -> dict[str, Guess]:
    """Guess the kind of each column that any of the files has.

    `missing` has the marks for a missing value by column name, and under "" those of all columns.
    With `only_named`, columns that it does not name are ignored.
    """
    marks = {name_key(name): set(map(text_key, each)) for name, each in missing.items()}
    names, cells = dict[str, str](), dict[str, list[str]]()
    for path in paths:
        with opened(path, notation, list(filter(None, missing))) as file:
            keys = [name_key(file.name_at(at)) for at in range(len(file.header))]
            unread = {*map(name_key, ignored), *(k for k in keys if only_named and k not in marks)}
            file.check_columns({at for at, key in enumerate(keys) if key not in unread})
            own = {
                at: {*numbers.MARKS, *marks.get("", ()), *marks.get(key, ())}
                for at, key in enumerate(keys)
            }
            found = dict(enumerate(_some_cells(file, own)))
            named = [at for at, key in enumerate(keys) if file.header[at] or key in marks]
            if file.header is not notation.header and not only_named:
                _refuse_nameless(file, [at for at in found.keys() - named if found[at]])
            for at in named:
                if (first := keys.index(keys[at])) != at and keys[at] not in unread:
                    raise same_name(file.header[at], first, at)
                name = names.setdefault(keys[at], file.name_at(at))
                cells.setdefault(name, []).extend(found[at])
    return {name: _guess(name, found) for name, found in cells.items()}


def _refuse_nameless(file: TableFile, filled: list[int]) -> None:
    has_row_names = are_row_names([row[0] for row in file.sample])
    if names := [file.name_at(at) for at in sorted(filled) if at or not has_row_names]:
        raise CoveyError(
            f"the header has no name for the values in {first_of(names)}. Add one, or in the job "
            f'list "{names[0]}" under `ignore` or in [columns].'
        )


def _some_cells(file: TableFile, marks: Mapping[int, Collection[str]]) -> Iterable[list[str]]:
    """A sample of each column's values, from further down if its first rows are all missing."""
    found = {
        at: [cell for row in file.sample if (cell := row[at].strip()).lower() not in own]
        for at, own in marks.items()
    }
    if (empty := [at for at in found if not found[at]]) and len(file.sample) >= SAMPLE // 2:
        some = (
            f"min_by(c{at}::VARCHAR, n, {SAMPLE}) FILTER "
            f"(NOT {numbers.is_missing(f'c{at}::VARCHAR', marks[at])})"
            for at in empty
        )
        query = (
            f"SELECT {', '.join(some)} FROM (SELECT *, row_number() OVER () n FROM {file.rows()})"
        )
        for at, cells in zip(empty, file.database.sql(query).fetchall()[0], strict=True):
            found[at] = [cell.strip() for cell in cells or ()]
    return found.values()


def _guess(name: str, cells: list[str]) -> Guess:
    values = [cell for cell in cells if cell.lower() not in _NO_VALUES]
    is_code = _CODE.search(name) and _are_most(values, _DIGITS)
    is_counter = _COUNTER.fullmatch(name) and _counts_rows(cells)
    if _IDENTIFIER.search(name) or is_counter or (is_code and _is_varied(cells)):
        return Guess("text", "is named as an identifier", cells)
    if _are_most(values, _LONG) and any(map(numbers.is_rounded, values)):
        return Guess("text", "has more digits than a number can keep", cells)
    if _DATED.search(name) and _are_most(values, _SERIAL):
        return Guess("date", "has dates as numbers of days", cells)
    numeric = set(filter(numbers.is_number, set(values)))
    as_numbers = [cell for cell in values if cell in numeric]
    # A majority of numbers is enough, so that a typo is an error and not a change of kind.
    is_numeric = 2 * len(as_numbers) >= len(values) and (values or not cells)
    is_numeric = is_numeric or len(set(as_numbers)) > max(len(set(values)) / 2, 10)
    if is_numeric and not (is_code or any(map(_PADDED.fullmatch, as_numbers))):
        return Guess("number", _doubt_about(cells), cells)
    if _are_most(values, _DATE):
        return Guess("date", "has dates", cells)
    units = Counter(map(numbers.unit_of, values))
    unit = max(units, key=units.__getitem__, default="")
    has_unit = unit and 2 * units[unit] > len(values)
    if has_unit and _is_varied(cells):
        if bare := next((cell for cell in as_numbers if cell.strip("0.,")), None):
            reason = f"has {bare!r} beside numbers in {unit!r}, and its `unit` is not stated"
            return Guess("text", reason, cells)
        return Guess("number", f"has the unit {unit!r}", cells, unit)
    distinct = len(set(map(text_key, set(cells))))
    is_text = distinct > MOST_FOUND or distinct > max(len(cells) / 2, 10)
    amounts = [cell for cell in values if _AMOUNT.fullmatch(cell) or numbers.unit_of(cell)]
    reason = "has too many different texts to be a category" * is_text
    if has_unit or (2 * len(amounts) > len(values) and distinct > 10):
        odd = next((cell for cell in amounts if not numbers.is_number(cell)), min(amounts))
        reason = f"has values such as {odd!r}, which is no plain number"
    return Guess("text" if is_text else "category", reason, cells)


def _is_varied(cells: list[str]) -> bool:
    return (distinct := len(set(cells))) > 10 or 2 * distinct > len(cells) > 2


def _are_most(values: list[str], pattern: re.Pattern[str]) -> bool:
    return 2 * len(list(filter(pattern.fullmatch, values))) > len(values)


def _counts_rows(cells: list[str]) -> bool:
    whole = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
    steps = sum(b - a == 1 for a, b in itertools.pairwise(whole))
    return len(whole) >= 20 and steps > len(cells) * 0.9


def _doubt_about(cells: list[str]) -> str:
    if numbers.NONE in cells:
        return "has 'None', which counts as no value and not as 0"
    return "seems to number the rows. If so, list it under `ignore`" * _counts_rows(cells)


def schema_of(
    spec: Spec, at_hand: Sequence[Path], for_training: bool, earlier: dict[str, dict[str, Guess]]
) -> tuple[Schema, list[str]]:
    """The job's schema, and notes on the guesses that a user should know of.

    `earlier` keeps the guesses about the files as they are now, for the next call.
    """
    data, notation = spec.data, spec.data.notation
    entries = {n: ColumnEntry(e) if isinstance(e, str) else e for n, e in spec.columns.items()}
    if len(set(map(name_key, entries))) < len(entries):
        raise CoveyError("[columns] has a column twice")
    unread = [*filter(None, [data.client]), *names(data.ignore)]
    is_stored = name_key(data.label or "") not in ("", *map(name_key, spec.derive))
    named = [*entries, *[str(data.label)] * is_stored]
    marks = {n: texts(entries[n].missing) if n in entries else [] for n in [*named, *unread]}
    marks[""] = texts(data.missing)
    how = at_hand, notation, marks, names(data.ignore), bool(spec.study)
    if (key := repr(how)) not in earlier:
        earlier[key] = guess_columns(*how)
    guesses = earlier[key]
    found = {name_key(name): name for name in guesses or data.header or () if name}
    for name in [*named, *unread] if at_hand else ():
        if name_key(name) not in found:
            advice = " If it has no header, name its columns with `header`." * (not data.header)
            raise CoveyError(f"{at_hand[0]} has no column `{name}`. {hint(name, guesses)}{advice}")
    if data.label and name_key(data.label) in map(name_key, unread):
        raise CoveyError(f"the label `{data.label}` is also the `client`, or under `ignore`")

    listed = {name_key(name): name for name in reversed(named)}
    spelling = dict.fromkeys(map(name_key, named), "") | listed if spec.study else found | listed
    columns, notes = {}, []
    for key, name in spelling.items():
        if key in map(name_key, unread):
            continue
        entry, guess = entries.get(name, ColumnEntry()), guesses.get(found.get(key, ""))
        is_amount = entry.range or entry.unit
        kind = entry.kind or ("category" if entry.categories else "number" if is_amount else None)
        kind = kind or ("date" if entry.order else None)
        if key == name_key(data.label or "") and (for_training or not (kind or guess)):
            is_open = for_training and not (kind or data.positive or spec.model.objective)
            kind, entry = _label_kind(spec, name, kind, guess), _as_label(spec, entry)
            is_coded = guess and (guess.kind, kind) == ("number", "category")
            if (
                is_open
                and spec.model.kind == "trees"
                and guess
                and len({*guess.cells}) > 2
                and is_coded
            ):
                advice = 'For an amount, set objective = "reg:squarederror"'
                notes.append(
                    f"the label `{name}` has few whole numbers, taken for classes. {advice}"
                )
        elif not kind and guess and guess.reason:
            if guess.kind not in _AS:
                notes.append(f"`{name}` is taken for a {guess.kind}, and {guess.reason}")
            else:
                what = "no model uses it" if for_training else f"it is taken for {_AS[guess.kind]}"
                notes.append(f"`{name}` {guess.reason}, so {what}")
        kind = (kind or (guess.kind if guess else "number")).strip().lower()
        if guess and kind == "number" and entry.unit is None:
            entry = msgspec.structs.replace(entry, unit=guess.unit)
        columns[name] = _column(name, entry, kind, spec)
    return Schema(columns, notation, clip=spec.privacy.epsilon is not None), notes


def _column(name: str, entry: ColumnEntry, kind: str, spec: Spec) -> Column:
    if kind not in get_args(Kind):
        raise CoveyError(
            f'`{name}` must be "number", "category", "date" or "text", and not {kind!r}'
        )
    fields: dict[str, Any] = {
        "kind": kind,
        "categories": entry.categories and texts(entry.categories),
        "unit": (entry.unit or "").strip(),
        "order": entry.order,
    }
    fields |= {"range": entry.range, "missing": texts(spec.data.missing) + texts(entry.missing)}
    try:
        return msgspec.convert(fields, Column)
    except msgspec.ValidationError as error:
        raise CoveyError(f"column `{name}`: {error}") from None


def _label_kind(spec: Spec, name: str, stated: str | None, guess: Guess | None) -> str:
    has_classes, values = spec.model.has_classes, set(texts(guess.cells if guess else []))
    is_number = stated == "number" if stated else guess is not None and guess.kind == "number"
    if has_classes is False:
        if spec.data.positive != [] or stated == "category" or (values and not is_number):
            way = "another `objective`" if spec.model.objective else 'kind = "logistic"'
            raise CoveyError(f"the label `{name}` has classes, which need {way}")
        return "number"
    is_whole = not (guess and guess.unit)
    is_whole &= all(text.lstrip("-").isdigit() for text in values if numbers.is_number(text))
    if spec.data.positive != [] or not is_number:
        return "category"
    if has_classes is None:
        return stated or ("category" if is_whole and len(values) <= _MOST_CLASSES else "number")
    if not is_whole and len(values) > _MOST_CLASSES:
        way = "another `objective`" if spec.model.objective else 'kind = "linear", "mlp" or "trees"'
        raise CoveyError(f"the label `{name}` has measurements, which need {way}")
    return "category"


def _as_label(spec: Spec, entry: ColumnEntry) -> ColumnEntry:
    has_classes = spec.model.has_classes or spec.data.positive != []
    return msgspec.structs.replace(entry, range=None) if has_classes else entry


def drafted(path: Path, notation: Notation) -> Iterator[str]:
    """The lines of a draft TOML job for the table at `path`."""
    guesses = guess_columns([path], notation, {})
    columns = {n: Column(g.kind, unit=g.unit) for n, g in guesses.items() if g.kind != "date"}
    schema, faults = Schema(columns, notation), list[str]()
    cells = read_cells(path, schema, on_fault=faults.append)
    yield from (f"# {printable(fault, 500)}" for fault in faults)
    yield from ("[data]", f"files = {{ {_key(path.stem)} = {_value(str(path))} }}")
    given = {name: getattr(notation, name) for name in notation.__struct_fields__}
    yield from (f"{name} = {_value(value)}" for name, value in given.items() if value)
    yield from ('# label = "..."', "", _PREFACE, "[columns]")
    values = cells.numbers
    for name, guess in guesses.items():
        entry = _value(guess.kind)
        if name in values and not np.isnan(values[name]).all():
            unit = f", unit = {_value(guess.unit)}" * bool(guess.unit)
            entry = f"{{ range = {_round_about(np.asarray(values[name]))}{unit} }}"
        elif name in cells.categories and 0 < len(cells.categories[name].texts) <= MAX_CATEGORIES:
            entry = f"{{ categories = {_value(in_order(cells.categories[name].texts))} }}"
        yield f"{_key(name)} = {entry}" + f"  # it {guess.reason}" * bool(guess.reason)


def _round_about(values: Any) -> str:
    """A TOML range around `values`, rounded outwards so as not to quote the extreme rows."""
    low, high = (Decimal(repr(float(end(values)))) for end in (np.nanmin, np.nanmax))
    unit = Decimal(10) ** (high - low or abs(high) or Decimal(1)).adjusted()
    first = math.floor(low / unit)
    ends = float(first * unit), float(max(math.ceil(high / unit), first + 1) * unit)
    return f"[{', '.join(repr(end).removesuffix('.0') for end in ends)}]"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
