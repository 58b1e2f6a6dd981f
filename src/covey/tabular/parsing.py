"""Parsing the text of a filter or a derived column. Only the analyst's own machine does this."""

import re
from collections.abc import Callable
from typing import NoReturn

from covey.errors import CoveyError
from covey.tabular.expressions import (
    COMPARISONS,
    KEYWORDS,
    MAX_DEPTH,
    MAX_PARTS,
    NAME,
    PRECEDENCE,
    Call,
    Expression,
    Number,
    Quoted,
    parts_of,
)

_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME})"""
    r"""|`(?P<column>[^`]+)`|(?P<text>'[^']*'|"[^"]*")|(?P<sign>\*\*|[<>=!]=|<>|%in%|\S)"""
)
_INSTEAD = {"=": "==", "&": "and", "|": "or", "!": "not", "~": "not", "^": "**", "<>": "!="}
_INSTEAD |= {"%in%": "in", "is": "missing(column)"}
_END = ("end", "")


def parse(text: str, column: Callable[[str], Expression]) -> Expression:
    """Parse `text`. `column` gives what a name stands for, or raises."""
    if not isinstance(text, str):
        raise CoveyError(f'it must be text, such as "age >= 40", and is a {type(text).__name__}')
    if len(text) > 50 * MAX_PARTS:
        raise CoveyError(f"it has over {50 * MAX_PARTS:,} characters")
    parser = _Parser(text, column)
    expression = parser.expression(0)
    parser.expect(_END[1])
    parts_of(expression)
    return expression


class _Parser:
    """Parses by precedence climbing. A token is its kind and its text."""

    def __init__(self, text: str, column: Callable[[str], Expression]) -> None:
        self._tokens, self._column, self._depth = [_END], column, 0
        for match in reversed(list(_TOKEN.finditer(text))):
            kind, token = str(match.lastgroup), match[str(match.lastgroup)]
            is_keyword = kind == "name" and token.lower() in KEYWORDS
            self._tokens.append(("sign", token.lower()) if is_keyword else (kind, token))

    def expression(self, least: int) -> Expression:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise CoveyError(f"it nests over {MAX_DEPTH} deep. Make it shorter.")
        left = self._operand()
        while (own := PRECEDENCE.get(operator := self._operator(), 0)) > least:
            is_negated = self._tokens.pop()[1] == "not"
            if operator in COMPARISONS:
                left = self._comparisons(left, operator)
            elif operator == "in":
                left = self._among(left, is_negated)
            else:
                right = self.expression(own - (operator == "**"))
                is_chain = operator in ("and", "or") and getattr(left, "operator", "") == operator
                left = Call(operator, (*(left.operands if is_chain else [left]), right))  # type: ignore[union-attr]
        self._depth -= 1
        return left

    def expect(self, sign: str) -> None:
        if not self._takes(sign):
            self._refuse(f"`{sign}`" if sign else "an operator")

    def _operator(self) -> str:
        kind, token = self._tokens[-1]
        return "" if kind != "sign" else "in" if token == "not" else token

    def _takes(self, sign: str) -> bool:
        if found := self._tokens[-1] == (("sign", sign) if sign else _END):
            self._tokens.pop()
        return found

    def _comparisons(self, left: Expression, operator: str) -> Expression:
        """One comparison, or a chain such as `40 <= age < 80`."""
        found = []
        while True:
            right = self.expression(PRECEDENCE[operator])
            found.append(Call(operator, (left, right)))
            if (operator := self._operator()) not in COMPARISONS:
                return found[0] if len(found) == 1 else Call("and", tuple(found))
            left, _ = right, self._tokens.pop()

    def _among(self, left: Expression, is_negated: bool) -> Expression:
        if is_negated:
            self.expect("in")
        opening = next((sign for sign in "[(" if self._takes(sign)), "")
        if not opening:
            self._refuse("a list, such as ['A', 'B']")
        found = Call("in", (left, *self._list("]" if opening == "[" else ")")))
        return Call("not", (found,)) if is_negated else found

    def _list(self, closing: str) -> list[Expression]:
        """The items up to `closing`. Those of a list inside it join them, as for `cut`."""
        items = list[Expression]()
        while not self._takes(closing):
            is_list = closing == ")" and self._takes("[")
            items += self._list("]") if is_list else [self.expression(0)]
            if not self._takes(","):
                self.expect(closing)
                break
        return items

    def _operand(self) -> Expression:
        kind, token = self._tokens[-1]
        if kind == "end" or (kind == "sign" and token not in "( - not inf true false".split()):  # noqa: SIM905
            self._refuse("a column, a number or a text in quotes")
        self._tokens.pop()
        match kind, token:
            case ("number", _) | ("sign", "inf"):
                return Number(token)
            case "text", _:
                return Quoted(token[1:-1])
            case "name", _ if self._takes("("):
                return Call(token.lower(), tuple(self._list(")")))
            case "name" | "column", _:
                return self._column(token)
            case _, "(":
                inner = self.expression(0)
                self.expect(")")
                return inner
            case _, "not":
                return Call("not", (self.expression(PRECEDENCE["not"]),))
            case _, "-":
                inner = self.expression(PRECEDENCE["negative"])
                if isinstance(inner, Number):
                    return Number(str(-float(inner.digits)))
                return Call("negative", (inner,))
        raise CoveyError(f"it has `{token}`. Write 1 or 0, or for a category its value in quotes.")

    def _refuse(self, wanted: str) -> NoReturn:
        kind, token = self._tokens[-1]
        if instead := kind != "text" and _INSTEAD.get(token.lower()):
            raise CoveyError(f"it has `{token}`. Write `{instead}`.")
        found = "ends" if kind == "end" else f"has {token!r:.60}"
        advice = " Put a name with spaces between backticks." * (kind == "name")
        raise CoveyError(f"it {found} where it needs {wanted}.{advice}")
