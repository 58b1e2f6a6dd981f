"""Reading a site's own columns as a study's: with other names, codes and units, and a filter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError, first_of
from covey.site.settings import DataSet, Source
from covey.tabular import spec
from covey.tabular.cells import MISSING, Cells, Coded, hash_of
from covey.tabular.expressions import columns_in, evaluated, parts_of, values_sought, written
from covey.tabular.filters import filter_of
from covey.tabular.numbers import NUMBER_MARKS, is_plain
from covey.tabular.schema import Column, Schema, cased_among, name_key, text_key

_EMPTY = {"", "na", "nan", "null", "."}  # as programs write a cell that has nothing
Reader = Callable[[dict[str, Column]], Cells]  # of the site's own columns


def source_of(data_set: DataSet, name: str) -> Source | None:
    """Where a study's column comes from, or None if the data set does not serve it."""
    if data_set.columns is None:
        return Source(name)
    found = (x for key, x in data_set.columns.items() if name_key(key) == name_key(name))
    return next(
        (Source(x) if isinstance(x, str) else replace(x, name=x.name or name) for x in found), None
    )


def mapped(data_set: DataSet, schema: Schema, read: Reader) -> Cells:
    """The study's columns."""
    return read(schema.columns) if data_set.columns is None else _translated(data_set, schema, read)


def chosen_rows(data_set: DataSet, where: str, read: Reader) -> NDArray[np.bool]:
    """The rows that an owner's filter chooses. It may be about consent, so a doubt chooses none."""
    condition, columns = filter_of(where)
    sources = filter(None, (source_of(data_set, name) for name in data_set.columns or ()))
    orders = {name_key(source.name): source.order for source in sources if source.order}
    for name, column in columns.items():
        if column.kind == "date":
            columns[name] = replace(column, order=orders.get(name_key(name)))
    cells, operators = read(columns), {getattr(x, "operator", "") for x in parts_of(condition)}
    for equality in values_sought(condition, columns) if operators & {"!=", "not"} else ():
        (name,) = columns_in(equality)
        found = cells.categories[name].texts
        if len(found) > 1 and not np.any(evaluated(equality, cells) == 1):
            raise CoveyError(
                f"no row has {written(equality)}, which `where` is to leave out, and `{name}` has "
                f"{first_of(list(map(repr, found)), 5)}. Say which rows to keep, with `==` or `in`."
            )
    rows = np.asarray(evaluated(condition, cells) == 1)
    if "missing" in operators:  # which must not take an answer that is not known for none
        unknown = sorted({*NUMBER_MARKS} - _EMPTY)
        for coded in read(dict.fromkeys(columns, Column("category", unknown))).categories.values():
            rows &= coded.among(unknown) < 0
    return rows


def _translated(data_set: DataSet, schema: Schema, read: Reader) -> Cells:
    sources = dict[str, Source]()
    for name in schema.columns:
        if (source := source_of(data_set, name)) is None:
            raise CoveyError(f"`{name}` is not among the data set's `columns`")
        sources[name] = source
    own = {name: _as_stored(schema.columns[name], name, x) for name, x in sources.items()}
    found = Cells(0, {}, {}, {})
    left = dict(sources)
    while True:  # once, unless two of the study's columns come from one of the site's
        turn = {name_key(source.name): name for name, source in left.items()}.values()
        cells = read({sources[name].name: own[name] for name in turn})
        found = dataclasses.replace(found, size=len(cells), ids=cells.ids)
        for name in turn:
            _put(found, name, schema, left.pop(name), cells, data_set.budget is not None)
        if not left:
            return found


def _as_stored(column: Column, name: str, source: Source) -> Column:
    """How to read the site's own column, for one of the study's."""
    marks = spec.texts(source.missing)
    if (source.is_scaled and column.kind != "number") or (source.values and column.kind == "date"):
        what = "`values`" if source.values else "a `factor` or an `offset`"
        raise CoveyError(f"`{name}` is a {column.kind} in the study, so it cannot have {what}")
    if source.values:
        return Column("category", spec.texts([*source.values]), missing=marks)
    if source.is_scaled:
        return Column("number", missing=marks)
    order = source.order if source.order and column.kind == "date" else column.order
    return replace(column, missing=[*column.missing, *marks], order=order)


def _put(
    found: Cells, name: str, schema: Schema, source: Source, cells: Cells, is_guarded: bool
) -> None:
    """Add a study's column to `found`. Under a budget, a value that does not fit counts as none."""
    column, own = schema.columns[name], source.name
    if source.is_scaled:
        values = np.asarray(cells.numbers[own]) * source.factor + source.offset
        found.numbers[name] = _checked(values, name, schema, is_guarded)
    elif not source.values:
        for kind in ("numbers", "categories", "digests", "unread", "clipped"):
            if own in getattr(cells, kind):
                getattr(found, kind)[name] = getattr(cells, kind)[own]
    else:
        coded, texts = cells.categories[own], spec.texts([*source.values.values()])
        places = coded.among(spec.texts([*source.values]))
        if (odd := np.unique(coded.codes[places < MISSING])).size and not is_guarded:
            listed = first_of([repr(coded.texts[code]) for code in odd], 5)
            raise CoveyError(f"`{own}` has {listed}. List that under its `values` or `missing`.")
        places = np.where(places < 0, len(texts), places)
        if column.kind == "category":
            cased = cased_among(column.categories)
            found.categories[name] = Coded.merging([*texts, ""], places, column.marks, cased)
        elif column.kind == "text":
            digests = [0 if text_key(x) in column.marks else hash_of(text_key(x)) for x in texts]
            found.digests[name] = np.array([*digests, 0], np.uint64)[places]
        elif words := [x for x in texts if not is_plain(x) and text_key(x) not in column.marks]:
            raise CoveyError(
                f"`{name}` is a number in the study, and its `values` have {words[0]!r}"
            )
        else:
            numbers = np.array([*(float(x) if is_plain(x) else np.nan for x in texts), np.nan])
            found.numbers[name] = _checked(numbers[places], name, schema, is_guarded)


def _checked(values: Any, name: str, schema: Schema, is_guarded: bool) -> Any:
    column = schema.columns[name]
    values[np.isin(values, [float(x) for x in column.missing if is_plain(x)])] = np.nan
    low, high = column.range or (-np.inf, np.inf)
    if (is_outside := (values < low) | (values > high)).any() and not (schema.clip or is_guarded):
        raise CoveyError(
            f"`{name}` would be {values[is_outside][0]:g}, and the study's range is {low:g} to "
            f"{high:g}. Check its `factor`, `values` and `missing`."
        )
    return values.clip(low, high)
