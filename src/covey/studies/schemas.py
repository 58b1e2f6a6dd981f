"""A job's schema: what its file states, and otherwise what the files at hand suggest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from covey.errors import CoveyError
from covey.studies.spec import ColumnEntry, Spec, names, texts
from covey.tables import numbers
from covey.tables.drafts import Guess, guess_columns
from covey.tables.headers import hint
from covey.tables.schema import Column, Kind, Schema, name_key

_MOST_CLASSES = 20  # different whole numbers, up to which a network's label is a class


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
