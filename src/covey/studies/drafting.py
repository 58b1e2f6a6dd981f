"""Drafting a job from a sample file."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from covey.federation.records import printable
from covey.tables.drafts import guess_columns
from covey.tables.loading import read_cells
from covey.tables.schema import MAX_CATEGORIES, Column, Notation, Schema, in_order

_PREFACE = """\
# The ranges and the categories come from the file's rows. Make them fit every site, and remove any
# that must not be shared. For a number that is a code, write { categories = [1, 2, 3] }."""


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
