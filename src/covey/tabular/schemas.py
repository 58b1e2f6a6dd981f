"""A job's schema, from its file and the tables at hand, and drafting a job from a sample."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.federation.records import printable
from covey.tabular import numbers
from covey.tabular.drafts import Guess, guess_columns
from covey.tabular.headers import hint
from covey.tabular.loading import read_cells
from covey.tabular.schema import MAX_CATEGORIES, Column, Kind, Notation, Schema, in_order, name_key
from covey.tabular.spec import ColumnEntry, Spec, names, texts

_MOST_CLASSES = 20  # different whole numbers, up to which a network's label is a class
_PREFACE = """\
# The ranges and the categories come from the file's rows. Make them fit every site, and remove any
# that must not be shared. For a number that is a code, write { categories = [1, 2, 3] }."""


def schema_of(spec: Spec, at_hand: Sequence[Path], for_training: bool) -> tuple[Schema, list[str]]:
    """Also says which guesses a user should know of."""
    data, notation = spec.data, spec.data.notation
    entries = {n: ColumnEntry(e) if isinstance(e, str) else e for n, e in spec.columns.items()}
    if len(set(map(name_key, entries))) < len(entries):
        raise CoveyError("[columns] has a column twice")
    unread = [*filter(None, [data.client]), *names(data.ignore)]
    named = [*entries, *filter(None, [data.label])]
    marks = {n: texts(entries[n].missing) if n in entries else [] for n in [*named, *unread]}
    guesses = guess_columns(
        at_hand, notation, marks | {"": texts(data.missing)}, names(data.ignore)
    )
    found = {name_key(name): name for name in guesses or data.header or () if name}
    for name in [*named, *unread] if at_hand else ():
        if name_key(name) not in found:
            advice = " If it has no header, name its columns with `header`." * (not data.header)
            raise CoveyError(f"{at_hand[0]} has no column `{name}`. {hint(name, guesses)}{advice}")
    if data.label and name_key(data.label) in map(name_key, unread):
        raise CoveyError(f"the label `{data.label}` is also the `client`, or under `ignore`")

    spelling = found | {name_key(name): name for name in reversed(named)}
    columns, notes = {}, []
    for key, name in spelling.items():
        if key in map(name_key, unread):
            continue
        entry, guess = entries.get(name, ColumnEntry()), guesses.get(found.get(key, ""))
        is_amount = entry.range or entry.unit
        kind = entry.kind or ("category" if entry.categories else "number" if is_amount else None)
        if key == name_key(data.label or "") and (for_training or not (kind or guess)):
            kind, entry = _label_kind(spec, name, kind, guess), _as_label(spec, entry)
        elif not kind and guess and guess.reason:
            if guess.kind != "text":
                notes.append(f"`{name}` is taken for a {guess.kind}, and {guess.reason}")
            else:
                what = "no model uses it" if for_training else "it is taken for text"
                notes.append(f"`{name}` {guess.reason}, so {what}")
        kind = (kind or (guess.kind if guess else "number")).strip().lower()
        if guess and kind == "number" and entry.unit is None:
            entry = msgspec.structs.replace(entry, unit=guess.unit)
        columns[name] = _column(name, entry, kind, spec)
    return Schema(columns, notation, clip=spec.privacy.epsilon is not None), notes


def column_named(name: str, schema: Schema, *kinds: Kind) -> str:
    """The schema's own spelling of a name in the job."""
    spellings = {name_key(each): each for each in schema.columns}
    if (found := spellings.get(name_key(name))) is None:
        raise CoveyError(f"there is no column `{name}`. {hint(name, schema.columns)}")
    if kinds and schema.columns[found].kind not in kinds:
        raise CoveyError(f'`{name}` must be "{kinds[0]}" for that. Say so in [columns].')
    return found


def _column(name: str, entry: ColumnEntry, kind: str, spec: Spec) -> Column:
    if kind not in get_args(Kind):
        raise CoveyError(f'`{name}` must be "number", "category" or "text", and not {kind!r}')
    fields: dict[str, Any] = {
        "kind": kind,
        "categories": entry.categories and texts(entry.categories),
        "unit": (entry.unit or "").strip(),
    }
    fields |= {"range": entry.range, "missing": texts(spec.data.missing) + texts(entry.missing)}
    try:
        return msgspec.convert(fields, Column)
    except msgspec.ValidationError as error:
        raise CoveyError(f"column `{name}`: {error}") from None


def _label_kind(spec: Spec, name: str, stated: str | None, guess: Guess | None) -> str:
    kind, values = spec.model.kind, set(texts(guess.cells if guess else []))
    is_number = stated == "number" if stated else guess is not None and guess.kind == "number"
    if kind == "linear":
        if spec.data.positive != [] or stated == "category" or (values and not is_number):
            raise CoveyError(f'the label `{name}` has classes, which need kind = "logistic"')
        return "number"
    is_whole = not (guess and guess.unit)
    is_whole &= all(text.lstrip("-").isdigit() for text in values if numbers.is_number(text))
    if spec.data.positive != [] or not is_number:
        return "category"
    if kind == "mlp":
        return stated or ("category" if is_whole and len(values) <= _MOST_CLASSES else "number")
    if not is_whole and len(values) > _MOST_CLASSES:
        raise CoveyError(
            f'the label `{name}` has measurements, which need kind = "linear" or "mlp"'
        )
    return "category"


def _as_label(spec: Spec, entry: ColumnEntry) -> ColumnEntry:
    has_classes = spec.model.kind == "logistic" or spec.data.positive != []
    return msgspec.structs.replace(entry, range=None) if has_classes else entry


def drafted(path: Path, notation: Notation) -> Iterator[str]:
    """The lines of a job's file."""
    guesses = guess_columns([path], notation, {})
    columns = {name: Column(guess.kind, unit=guess.unit) for name, guess in guesses.items()}
    schema, faults = Schema(columns, notation), list[str]()
    cells = read_cells(path, schema, on_fault=faults.append)
    yield from (f"# {printable(fault, 500)}" for fault in faults)
    yield from ("[data]", f"files = {{ {_key(path.stem)} = {_value(str(path))} }}")
    given = {name: getattr(notation, name) for name in notation.__struct_fields__}
    yield from (f"{name} = {_value(value)}" for name, value in given.items() if value)
    yield from ('# label = "..."', "", _PREFACE, "[columns]")
    values = dict(zip(schema.of_kind("number"), cells.numbers.T, strict=True))
    for name, guess in guesses.items():
        entry = _value(guess.kind)
        if name in values and not np.isnan(values[name]).all():
            unit = f", unit = {_value(guess.unit)}" * bool(guess.unit)
            entry = f"{{ range = {_round_about(values[name])}{unit} }}"
        elif name in cells.categories and 0 < len(cells.categories[name].texts) <= MAX_CATEGORIES:
            entry = f"{{ categories = {_value(in_order(cells.categories[name].texts))} }}"
        yield f"{_key(name)} = {entry}" + f"  # it {guess.reason}" * bool(guess.reason)


def _round_about(values: Any) -> str:
    """Limits in round numbers, so that they are no one row's values."""
    low, high = (Decimal(repr(float(end(values)))) for end in (np.nanmin, np.nanmax))
    unit = Decimal(10) ** (high - low or abs(high) or Decimal(1)).adjusted()
    first = math.floor(low / unit)
    ends = float(first * unit), float(max(math.ceil(high / unit), first + 1) * unit)
    return f"[{', '.join(repr(end).removesuffix('.0') for end in ends)}]"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
