"""The expressions of filters and derived columns: their types, their values and their text.

An expression is plain data, which only NumPy evaluates. A condition is 1, 0 or missing, and follows
SQL's logic, so a comparison with a missing value is missing.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular import dates
from covey.tabular.cells import MISSING, Cells, Coded
from covey.tabular.schema import MAX_CATEGORIES, Column, Frozen, Text, spelled, text_key

MAX_PARTS, MAX_DEPTH = 2000, 100  # of one expression
Type = Literal["number", "condition", "category", "date", "text"]
Numbers = NDArray[np.float64]

ARITHMETIC: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "negative": np.negative,
    "log": np.log,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
COMPARISONS: dict[str, Any] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
FUNCTIONS = ("missing", "log", "exp", "sqrt", "abs", "cut", "category")
KEYWORDS = {"and", "or", "not", "in", "inf", "true", "false"}
# How tightly each operator binds. Any other is written as a function.
PRECEDENCE = {"or": 1, "and": 2, "not": 3, **dict.fromkeys([*COMPARISONS, "in"], 4)}
PRECEDENCE |= {"+": 5, "-": 5, "*": 6, "/": 6, "negative": 7, "**": 8}
NAME = r"[^\W\d][\w.]*"


class Name(Frozen, frozen=True, tag="column"):
    name: Text


class Number(Frozen, frozen=True, tag="number"):
    """`digits` is text, since JSON has no infinity."""

    digits: Text

    def __post_init__(self) -> None:
        if math.isnan(float(self.digits)):
            raise ValueError("NaN is no number")


class Quoted(Frozen, frozen=True, tag="text"):
    text: Text


class Call(Frozen, frozen=True, tag="call"):
    operator: Text
    operands: tuple["Name | Number | Quoted | Call", ...]


Expression = Name | Number | Quoted | Call


def parts_of(expression: Expression) -> list[Expression]:
    """The expression and all those inside it. Raises if there are too many, or too deep."""
    parts, level = [], [expression]
    for _ in range(MAX_DEPTH):
        parts += level
        if len(parts) > MAX_PARTS:
            raise CoveyError(f"it has over {MAX_PARTS:,} parts. Make it shorter.")
        if not (level := [x for part in level if isinstance(part, Call) for x in part.operands]):
            return parts
    raise CoveyError(f"it nests over {MAX_DEPTH} deep. Make it shorter.")


def columns_in(expression: Expression) -> list[str]:
    return list({part.name: None for part in parts_of(expression) if isinstance(part, Name)})


def type_of(expression: Expression, columns: Mapping[str, Column]) -> Type:
    """Check an expression against the stored `columns`. Quoted text has the type `text`."""
    match expression:
        case Name(name):
            if name not in columns:
                raise CoveyError(f"there is no column `{name}`")
            return columns[name].kind
        case Number():
            return "number"
        case Quoted():
            return "text"
    operator, operands = expression.operator, expression.operands
    types = [type_of(operand, columns) for operand in operands]

    def require(is_right: bool, need: str) -> None:
        if not is_right:
            has = (f"{written(x):.60} is a {kind}" for x, kind in zip(operands, types, strict=True))
            raise CoveyError(f"`{operator}` needs {need}, and {' and '.join(has):.300}")

    are_numbers = set(types) <= {"number", "condition"}
    if operator in ("and", "or", "not"):
        require(len(types) == 1 if operator == "not" else len(types) > 1, "more or fewer operands")
        require(set(types) == {"condition"}, "conditions, such as `age > 40`")
        return "condition"
    if operator == "missing":
        require(len(types) == 1 and bool(columns_in(expression)), "one column")
        return "condition"
    if operator in COMPARISONS or operator == "in":
        require(len(types) > 1 if operator == "in" else len(types) == 2, "two operands")
        for other in operands[1:]:
            require(operator != "in" or isinstance(other, Number | Quoted), "a list of constants")
            _check_comparison(operator, operands[0], other, columns)
        return "condition"
    if operator == "cut":
        edges = [float(x.digits) for x in operands[1:] if isinstance(x, Number)]
        is_rising = 2 <= len(edges) == len(operands) - 1 and edges == sorted(set(edges))
        require(are_numbers and is_rising, "rising edges, as in cut(age, [0, 40, 60, inf])")
        require(len(edges) <= MAX_CATEGORIES, f"at most {MAX_CATEGORIES:,} edges")
        return "category"
    if operator == "category":
        require(len(types) == 1 and are_numbers, "one number or condition")
        return "category"
    if operator not in ARITHMETIC:
        raise CoveyError(f"there is no function `{operator}`. They are {', '.join(FUNCTIONS)}.")
    require(len(types) == ARITHMETIC[operator].nin, "more or fewer operands")
    if "date" in types and operator in ("+", "-"):
        if operator == "-" and all(_is_date(x, columns) for x in operands):
            return "number"
        require(types == ["date", "number"], "a date and a number of days, or for `-` two dates")
        return "date"
    require(are_numbers, "numbers")
    return "number"


def _is_date(expression: Expression, columns: Mapping[str, Column]) -> bool:
    if isinstance(expression, Quoted):
        return math.isfinite(dates.days_of(expression.text, None))
    return type_of(expression, columns) == "date"


def _check_comparison(
    operator: str, first: Expression, second: Expression, columns: Mapping[str, Column]
) -> None:
    what = f"cannot compare {written(first):.60} with {written(second):.60}"
    types = {type_of(x, columns): (x, other) for x, other in ((second, first), (first, second))}
    if "date" in types:
        if not _is_date(types["date"][1], columns):
            raise CoveyError(f"{what}. Write a date in quotes, as '2024-01-31'.")
    elif "category" in types:
        category, other = types["category"]
        is_constant = isinstance(other, Number | Quoted)
        if operator not in ("==", "!=", "in") or not (is_constant or len(types) == 1):
            raise CoveyError(f"{what}. A category takes only `==`, `!=` and `in`, with its values.")
        listed = categories_of(category, columns)
        if is_constant and listed and text_key(_text_of(other)) not in map(text_key, listed):
            raise CoveyError(f"{what}, which is none of its categories, {listed!s:.300}")
    elif not types.keys() <= {"number", "condition"}:
        if any(isinstance(x, Name) and columns[x.name].kind == "text" for x in (first, second)):
            raise CoveyError(f'{what}. Make that column a "category" or a "date", under `columns`.')
        raise CoveyError(f"{what}. Compare a number with a number, without quotes.")


def categories_of(expression: Expression, columns: Mapping[str, Column]) -> list[str] | None:
    """The categories of a stored or a derived column, if they are known without the rows."""
    if isinstance(expression, Name):
        return columns[expression.name].categories
    assert isinstance(expression, Call)
    if expression.operator == "category":
        return ["0", "1"] if type_of(expression.operands[0], columns) == "condition" else None
    edges = map(written, expression.operands[1:])
    return [f"({low}, {high}]" for low, high in itertools.pairwise(edges)]


def values_sought(expression: Expression, columns: Mapping[str, Column]) -> Iterator[Call]:
    """Each constant that is compared with a category whose values are unlisted, as an equality."""
    for part in parts_of(expression):
        if isinstance(part, Call) and part.operator in ("==", "!=", "in"):
            first, *rest = sorted(part.operands, key=lambda x: isinstance(x, Number | Quoted))
            if type_of(first, columns) == "category" and not categories_of(first, columns):
                yield from (Call("==", (first, x)) for x in rest if isinstance(x, Number | Quoted))


def arithmetic_in(expression: Expression) -> Iterator[Expression]:
    """The results of arithmetic within a number, and the conditions that enter it as 0 and 1."""
    if isinstance(expression, Call) and columns_in(expression):
        yield expression
        if expression.operator in ARITHMETIC:
            for operand in expression.operands:
                yield from arithmetic_in(operand)


@np.errstate(all="ignore")
def evaluated(expression: Expression, cells: Cells) -> Numbers | Coded:
    """The value in each row, for an expression that `type_of` has passed. NaN is missing."""
    match expression:
        case Name(name) if name in cells.categories:
            return cells.categories[name]
        case Name(name) if name in cells.digests:
            return np.where(cells.digests[name] == 0, np.nan, 1.0)
        case Name(name):
            return np.asarray(cells.numbers[name])
        case Number(digits):
            return np.broadcast_to(float(digits), len(cells))
        case Quoted(text):
            return np.broadcast_to(dates.days_of(text, None), len(cells))
    operator, operands = expression.operator, expression.operands
    value: Callable[[Expression], Any] = functools.partial(evaluated, cells=cells)
    first = value(operands[0])
    if operator == "missing":
        return np.asarray(
            first.codes == MISSING if isinstance(first, Coded) else np.isnan(first), float
        )
    if operator == "not":
        return np.asarray(1 - first)
    if operator in ("and", "or"):
        decisive, others = float(operator == "or"), map(value, operands[1:])
        for other in others:
            is_decided = (first == decisive) | (other == decisive)
            first = np.where(is_decided, decisive, np.minimum(first, other))
        return np.asarray(first)
    if operator == "cut":
        edges = [value(edge)[:1] for edge in operands[1:]]
        codes = np.searchsorted(np.concatenate(edges), first).astype(np.int32) - 1
        codes[codes == len(edges) - 1] = MISSING  # where NaN sorts too
        return Coded(categories_of(expression, {}) or [], codes)
    if operator == "category":
        different, codes = np.unique(first + 0.0, return_inverse=True)
        texts = [spelled(repr(x)) for x in different.tolist() if not math.isnan(x)]
        return Coded(texts, np.where(np.isnan(first), MISSING, codes).astype(np.int32))
    if operator in ARITHMETIC:
        inputs = [first, *map(value, operands[1:])]
        result = ARITHMETIC[operator](*inputs)
        return np.where(np.isfinite(result) & ~np.isnan(inputs).any(0), result, np.nan)
    second = value(operands[1])
    if isinstance(first, Coded) or isinstance(second, Coded):
        equal = _are_equal(first, second, operands)
        return 1 - equal if operator == "!=" else equal
    if operator == "in":
        found = np.isin(first, np.concatenate([value(x)[:1] for x in operands[1:]]))
    else:
        found = COMPARISONS[operator](first, second)
    return np.where(np.isnan(first) | np.isnan(second), np.nan, found)


def _are_equal(first: Any, second: Any, operands: tuple[Expression, ...]) -> Numbers:
    if isinstance(first, Coded) and isinstance(second, Coded):
        is_missing = (first.codes == MISSING) | (second.codes == MISSING)
        return np.where(is_missing, np.nan, first.among(second.texts) == second.codes)
    coded, constants = (first, operands[1:]) if isinstance(first, Coded) else (second, operands[:1])
    codes = coded.among(list(map(_text_of, constants)))
    return np.where(codes == MISSING, np.nan, codes >= 0)


def _text_of(constant: Any) -> str:
    return spelled(constant.text if isinstance(constant, Quoted) else written(constant))


def written(expression: Expression, inside: int = 0) -> str:
    """The expression as a person would type it, in brackets if it binds less than `inside`."""
    match expression:
        case Name(name):
            is_plain = re.fullmatch(NAME, name) and name.lower() not in KEYWORDS
            return name if is_plain else f"`{name}`"
        case Number(digits):
            return repr(float(digits)).removesuffix(".0")
        case Quoted(text):
            return repr(text)
    operator, (first, *rest) = expression.operator, expression.operands or [Quoted("")]
    listed, own = ", ".join(map(written, rest)), PRECEDENCE.get(operator)
    if own is None:
        return f"{operator}({written(first)}{f', [{listed}]' * bool(rest)})"
    if operator in ("not", "negative"):
        text = ("not " if operator == "not" else "-") + written(first, own)
    elif operator == "in":
        text = f"{written(first, own + 1)} in [{listed}]"
    else:
        left = written(first, own + (operator in COMPARISONS or operator == "**"))
        text = f" {operator} ".join([left, *(written(x, own + 1) for x in rest)])
    return f"({text})" if own < inside else text
