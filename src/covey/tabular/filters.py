"""A filter on columns whose kinds nobody has stated, as a site's owner writes one."""

import itertools

from covey.errors import CoveyError
from covey.tabular.expressions import Call, Expression, Name, columns_in
from covey.tabular.parsing import parse
from covey.tabular.schema import Column, Kind
from covey.tabular.selection import check_filter

_KINDS: tuple[Kind, ...] = "text", "number", "date", "category"  # in the order that they are tried
_MOST_COMPARED = 4  # columns


def filter_of(text: str) -> tuple[Expression, dict[str, Column]]:
    """The filter, and its columns. Each has the first kind that suits what it is compared with."""
    condition = parse(text, Name)
    columns = dict.fromkeys(columns_in(condition), Column("text"))
    for part in _comparisons(condition):
        columns = _suited(part, columns)
    return condition, columns


def _comparisons(condition: Expression) -> list[Expression]:
    if isinstance(condition, Call) and condition.operator in ("and", "or", "not"):
        return [part for each in condition.operands for part in _comparisons(each)]
    return [condition]


def _suited(comparison: Expression, columns: dict[str, Column]) -> dict[str, Column]:
    open = [name for name in columns_in(comparison) if columns[name].kind == "text"]
    if len(open) > _MOST_COMPARED:
        raise CoveyError(f"a comparison in it has over {_MOST_COMPARED} columns")
    for kinds in itertools.product(_KINDS, repeat=len(open)):
        tried = columns | dict(zip(open, map(Column, kinds), strict=True))
        try:
            check_filter(comparison, tried)
        except CoveyError as error:
            fault = error
        else:
            return tried
    raise fault
