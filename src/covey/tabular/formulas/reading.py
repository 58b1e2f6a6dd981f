"""Reading the text of an R formula. Only the analyst's own machine does this, and nothing is run.

formulaic's parser expands the terms. What stands inside a call is taken apart as Python's syntax,
and its arithmetic goes to the parser of filters. Quoted texts are kept from both by stand-ins, so
that a term's name has them as they were typed.
"""

import ast
import copy
import keyword
import math
import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.tabular import spec
from covey.tabular.expressions import FUNCTIONS, KEYWORDS, NAME, Call, Expression, Type, written
from covey.tabular.formulas.terms import (
    MAX_COEFFICIENTS,
    MAX_KNOTS,
    MAX_ORDER,
    Formula,
    Spline,
    Variable,
)

MAX_FORMULA, MAX_LABEL = 20_000, 500  # characters
_MOST_EXPANDED = 100_000  # terms, before equal ones are merged
_QUOTED = re.compile(r"""`[^`]+`|'[^']*'|"[^"]*"|(?<![\w.])\d*\.?\d+[eE][-+]?\d+""")
_NAME = re.compile(rf"(?<![\w.]){NAME}(?![\w.(])")
_STAND_IN = re.compile(r"_quoted(\d+)_")
# R's spellings that Python's syntax lacks: anywhere, and only in a call or an outcome.
_SPELLINGS = {
    r"\^": "**",
    r"\b\w+::(?=\w+\()": "",
    r"\bas\.factor\(": "factor(",
    r"\bas\.(numeric|integer)\(": "numeric(",
    r"\bis\.na\(": "missing(",
    r"\bBoundary\.knots\b": "bounds",
}
_OPERATORS = {"&": " and ", "|": " or ", "!": " not ", "%in%": " in "}
_OPERATOR = re.compile(r"[\w.]\(|[()]|&&?|\|\|?|!(?!=)|%in%")
_GROUP = "_group_"  # stands for a random intercept
_ARITHMETIC = "Put arithmetic or a condition inside I(), as in I(age / 10) or I(age > 65)."
# Functions that are written with those of a filter.
_DEFINED = {
    ("log", 2): "log({0}) / log({1})",
    ("log2", 1): "log({0}) / log(2)",
    ("log10", 1): "log({0}) / log(10)",
    ("log1p", 1): "log(1 + ({0}))",
    ("ifelse", 3): "({0}) * ({1}) + (not ({0})) * ({2})",
}
_RANDOM_INTERCEPT = re.compile(r"\(\s*1\s*\|([^()]*)\)")
_CALLS = "C, factor, relevel, bs, ns, offset or strata"
_INSTEAD = {
    "poly": "x + I(x^2), or ns(x, df=3)",
    "rcs": "ns(x, df=3)",
    "cr": "ns(x, df=3)",
    "s": "ns(x, df=3)",
    "scale": "I((x - 60) / 10), with your own centre and unit",
    "numeric": "a condition such as I(arm == 'B'), or make the column a number in [columns]",
    "pmin": "ifelse(x < 10, x, 10)",
    "pmax": "ifelse(x > 10, x, 10)",
    "cbind": "an outcome of 0 or 1, with one row for each patient",
    "Q": "the column's name between backticks",
}

Kind = Literal["glm", "cox", "mixed", "kaplan_meier"]
# Gives what a text stands for: a column's name if it has one, its expression, and its type.
Parser = Callable[[str], tuple[str | None, Expression, Type]]


class Reader:
    """Reads formulas and columns for one question, and gathers the `columns` that they need."""

    def __init__(self, parse: Parser, is_site: Callable[[str], bool]) -> None:
        self._parse, self._is_site = parse, is_site
        self.columns, self._quoted = dict[str, Expression](), list[str]()

    def formula(self, text: str, kind: Kind) -> Formula:
        if not isinstance(text, str) or len(text) > MAX_FORMULA:
            raise CoveyError(
                f'a formula is a text such as "y ~ x", of up to {MAX_FORMULA:,} characters'
            )
        try:
            return self._formula(self._hiding(text), kind)
        except RecursionError:
            cause = "it is too long, or nests too deep"
        except SyntaxError as error:
            at = self._shown(error.text or "").strip()
            cause = f"it cannot be read at {at!r:.100}. Put an odd column name between backticks."
        except CoveyError as error:
            cause = str(error)
        raise CoveyError(f"cannot use the formula {text!r:.200}: {cause}")

    def column(self, name: str) -> str:
        """The question's name for a column of the table, which must be a number or a category."""
        return self._column(f"`{name}`", name)[0]

    def number(self, name: str) -> str:
        return self._number(f"`{name}`", name)

    def group(self, name: str) -> Variable:
        """A column of the table, or the site, as a factor."""
        return self._factor(f"`{name}`", name)

    def adopt(self, columns: dict[str, Expression]) -> None:
        """Read these columns too, which are those of an earlier question."""
        for name, expression in columns.items():
            self._parse(written(expression))
            if self.columns.setdefault(name, expression) != expression:
                raise CoveyError(f"`{name}` was derived in another way for the propensity model")

    def _hiding(self, text: str) -> str:
        def stand_in(match: re.Match[str]) -> str:
            self._quoted += [match[0]] * (match[0] not in self._quoted)
            return f"_quoted{self._quoted.index(match[0])}_"

        def unless_valid(match: re.Match[str]) -> str:
            parts = match[0].split(".")
            is_odd = not all(x.isidentifier() and not keyword.iskeyword(x) for x in parts)
            return stand_in(match) if is_odd and match[0] not in KEYWORDS else match[0]

        if _STAND_IN.search(text) or _GROUP in text:
            raise CoveyError("a name in it is one that covey keeps for itself. Derive another.")
        text = " ".join(_QUOTED.sub(stand_in, text).split())
        for pattern, instead in _SPELLINGS.items():
            text = re.sub(pattern, instead, text)
        return _NAME.sub(unless_valid, text)

    def _shown(self, code: ast.expr | str) -> str:
        text = code if isinstance(code, str) else ast.unparse(code)
        return _STAND_IN.sub(lambda match: self._quoted[int(match[1])], text)

    def _formula(self, text: str, kind: Kind) -> Formula:
        left, _, right = text.partition("~")
        if not (left.strip() and right.strip()) or "~" in right:
            raise CoveyError("it needs an outcome, one `~`, and then terms, as in y ~ x or y ~ 1")
        for group in _RANDOM_INTERCEPT.findall(right):
            if kind != "mixed" or not self._is_site(self._shown(group).strip(" `")):
                raise CoveyError("only `mixed` has a random effect, which is (1 | site)")
        if "|" in (right := _in_words(_RANDOM_INTERCEPT.sub(_GROUP, right))):
            raise CoveyError(f"the only random effect is (1 | site). {_ARITHMETIC}")
        if re.search(r"- ?offset\(", right):
            raise CoveyError("an offset is added. To subtract it, write + offset(-x).")
        time, outcome = self._outcome(_syntax(_in_words(f"I({left})")[2:-1]), kind)
        variables, terms = dict[str, Variable](), list[list[int]]()
        special: dict[str, list[str]] = {"offset": [], "strata": []}
        for codes in (each for each in _expanded(right) if each != [_GROUP]):
            nodes = list(map(_syntax, codes))
            if calls := [node for node in nodes if _function(node) in special]:
                special[_function(calls[0])] += self._special(calls[0], kind, len(nodes))
                continue
            for code, node in zip(codes, nodes, strict=True):
                if code not in variables:
                    variables[code] = self._variable(node, kind)
            terms.append([list(variables).index(code) for code in codes])
        if len(terms) > MAX_COEFFICIENTS or max(map(len, terms), default=0) > MAX_ORDER:
            raise CoveyError(
                f"it may have {MAX_COEFFICIENTS} terms, and {MAX_ORDER} variables in an interaction"
            )
        terms = [[]] * bool(time and [] not in terms) + terms
        if len(terms) < 1 + (kind == "cox"):
            raise CoveyError("it has no term to estimate")
        found = Formula(outcome, [*variables.values()], terms, time, *special.values())
        if found.has_site and kind in ("cox", "mixed"):
            own = "baseline hazard" if kind == "cox" else "random intercept"
            raise CoveyError(f"each site has its own {own} already, so leave the site out")
        return found

    def _outcome(self, node: ast.expr, kind: Kind) -> tuple[str | None, str]:
        has_time = kind in ("cox", "kaplan_meier")
        if has_time != (_function(node) == "Surv"):
            advice = "must be Surv(time, event)" if has_time else "is for `cox` or `kaplan_meier`"
            raise CoveyError(f"its outcome, {self._shown(node)}, {advice}")
        if not has_time:
            node = self._arguments(node, "x")["x"] if _function(node) == "factor" else node
            return None, self._column(*self._texts(node))[0]
        given = self._arguments(node, "time", "event", required=2)
        return self._number(*self._texts(given["time"])), self._column(
            *self._texts(given["event"])
        )[0]

    def _special(self, call: ast.expr, kind: Kind, order: int) -> list[str]:
        assert isinstance(call, ast.Call)
        home = "glm" if _function(call) == "offset" else "cox"
        if kind != home or order > 1:
            where = "can be in no interaction" if kind == home else f"is only for `{home}`"
            raise CoveyError(f"{self._shown(call)} {where}")
        if home == "glm":
            return [self._number(*self._texts(self._arguments(call, "x")["x"]))]
        factors = [self._factor(*self._texts(each)) for each in call.args]
        return [each.column for each in factors if each.column]  # the site is a stratum anyway

    def _variable(self, node: ast.expr, kind: Kind) -> Variable:
        if (function := _function(node)) in ("C", "factor", "relevel"):
            return replace(self._with_levels(node), label=self._shown(node))
        if function in ("bs", "ns") and kind != "kaplan_meier":
            return self._spline(node, self._shown(node))
        text, label = self._texts(node)
        if kind == "kaplan_meier" or self._is_site(text.strip("`")):
            return self._factor(text, label)
        if function == "I" and self._typed(text)[2] == "condition":
            return replace(self._factor(text, label), is_condition=True)
        return Variable(label, self._column(text, label)[0])

    def _with_levels(self, node: ast.expr) -> Variable:
        second = {"C": "contrast", "factor": "levels", "relevel": "ref"}[_function(node)]
        given = self._arguments(node, "x", *dict.fromkeys([second, "levels", "ref"]))
        if _function(given["x"]) in ("C", "factor"):
            variable = self._with_levels(given["x"])
        else:
            variable = self._factor(*self._texts(given["x"]))
        if contrast := given.get("contrast"):
            if _function(contrast) != "Treatment":
                raise CoveyError(
                    "the only contrast is Treatment('level'), which sets the reference"
                )
            given["ref"] = self._arguments(contrast, "reference")["reference"]
        if "levels" in given:
            variable = replace(variable, levels=spec.texts(self._constant(given["levels"])))
        if "ref" in given:
            variable = replace(variable, reference=spec.texts(self._constant(given["ref"]))[0])
        return variable

    def _spline(self, node: ast.expr, label: str) -> Variable:
        is_natural = _function(node) == "ns"
        keys = (
            "x",
            "df",
            "knots",
            *["degree"] * (not is_natural),
            "bounds",
            "lower_bound",
            "upper_bound",
        )
        given = self._arguments(node, *keys)
        column = self._number(*self._texts(given.pop("x")))
        values = {name: self._constant(each) for name, each in given.items()}
        degree, knots = values.get("degree", 3), values.get("knots")
        ends = [values[name] for name in keys[-2:] if name in values] or values.get("bounds")
        try:
            knots = knots if knots is None else sorted(knots if type(knots) is list else [knots])
            least = 1 if is_natural else degree
            inner = values.get("df", least + len(knots or ())) - least
            fields = {"natural": is_natural, "degree": degree, "inner": inner}
            spline = spec.converted(fields | {"knots": knots, "ends": ends}, Spline)
        except (CoveyError, TypeError):
            raise CoveyError(
                f"{label} needs either a `df` of at least its degree or up to {MAX_KNOTS} "
                "`knots`, and both `lower_bound` and `upper_bound` or neither"
            ) from None
        return Variable(label, column, spline=spline)

    def _factor(self, text: str, label: str) -> Variable:
        if self._is_site(text.strip("`")):
            return Variable(label, None)
        name, expression, type = self._typed(text)
        if type != "category":
            name, expression = f"category({name or text})", Call("category", (expression,))
        return Variable(label, self._added(name or label, expression))

    def _number(self, text: str, label: str) -> str:
        column, type = self._column(text, label)
        if type == "category":
            raise CoveyError(f"`{label}` is a category, where a number is needed. See [columns].")
        return column

    def _column(self, text: str, label: str) -> tuple[str, Type]:
        name, expression, type = self._typed(text)
        return self._added(name or label, expression), type

    def _typed(self, text: str) -> tuple[str | None, Expression, Type]:
        name, expression, type = self._parse(text)
        if type == "date":
            raise CoveyError(f"{text} is a date. Derive a number of days from it.")
        if type == "text":
            raise CoveyError(f'{text} is read as text. Under [columns], make it a "category".')
        return name, expression, type

    def _added(self, name: str, expression: Expression) -> str:
        if len(name) > MAX_LABEL:
            raise CoveyError(f"a term has over {MAX_LABEL} characters. Name it with `derive`.")
        same = (n for n, x in self.columns.items() if x == expression and n.lower() == name.lower())
        self.columns[name := next(same, name)] = expression
        return name

    def _texts(self, node: ast.expr) -> tuple[str, str]:
        """A term as the parser of filters reads it, and as it is named."""
        label = self._shown(node)
        return self._shown(_Plain().visit(copy.deepcopy(node))), re.sub(
            r"^`([^`]*)`$", r"\1", label
        )

    def _arguments(self, call: ast.expr, *names: str, required: int = 1) -> dict[str, ast.expr]:
        assert isinstance(call, ast.Call)
        given = dict(zip(names, call.args, strict=False))
        given |= {str(each.arg): each.value for each in call.keywords}
        is_whole = len(given) == len(call.args) + len(call.keywords)
        if not (is_whole and {*names[:required]} <= given.keys() <= {*names}):
            raise CoveyError(f"{self._shown(call)} must be {_function(call)}({', '.join(names)})")
        return given

    def _constant(self, node: ast.expr) -> Any:
        try:
            value = ast.literal_eval(self._texts(node)[0])
        except (ValueError, TypeError):
            value = None
        value = list(value) if isinstance(value, tuple) else value
        if not isinstance(value, list | str | int | float) or value == []:
            raise CoveyError(f"{self._shown(node)} must be a number, a text in quotes, or a list")
        return value


class _Plain(ast.NodeTransformer):
    """Leaves only what a filter may have."""

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        function = _function(node).removeprefix("np.")
        if function == "c":
            return ast.List(node.args)
        if function == "I" and len(node.args) == 1:
            return node.args[0]
        if function in _INSTEAD:
            raise CoveyError(f"there is no `{function}`. Write {_INSTEAD[function]}.")
        if function == "cut" and any(each.arg != "breaks" for each in node.keywords):
            raise CoveyError("`cut` takes only its breaks, and each group has its upper edge")
        node.args += [each.value for each in node.keywords if function == "cut"]
        if node.keywords and function != "cut":
            raise CoveyError(f"`{function}` takes no `{node.keywords[0].arg}` there")
        if form := _DEFINED.get((function, len(node.args))):
            return _syntax(form.format(*map(ast.unparse, node.args)))
        if function.lower() not in FUNCTIONS:
            raise CoveyError(
                f"it cannot call `{function}` there. A term may be {_CALLS}, and arithmetic may "
                f"have {', '.join(FUNCTIONS)}."
            )
        return ast.Call(ast.Name(function), node.args, [])


def _in_words(text: str) -> str:
    """With R's logical operators as words, where they stand inside a call."""
    are_calls = list[bool]()

    def instead(match: re.Match[str]) -> str:
        if (token := match[0]).endswith("("):
            are_calls.append(len(token) > 1)
        elif token == ")":
            del are_calls[-1:]
        elif any(are_calls):
            return _OPERATORS.get(token) or _OPERATORS[token[0]]
        return token

    return _OPERATOR.sub(instead, text)


def _syntax(code: str) -> ast.expr:
    return ast.parse(code.strip(), mode="eval").body


def _function(node: ast.expr) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _expanded(text: str) -> list[list[str]]:
    """Each term's variables, once `*`, `/`, `^` and `-` are worked out."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    parser: Any = DefaultFormulaParser()
    try:
        if _size(parser.get_ast(text)) > _MOST_EXPANDED:
            raise CoveyError("it has far too many interactions")
        terms = parser.get_terms(text).root
    except FormulaicError:
        raise CoveyError(f"its terms cannot be read. {_ARITHMETIC}") from None
    found = [[each.expr for each in term.factors] if str(term) != "1" else [] for term in terms]
    # statsmodels lists the terms of (a + b + c)^2 by their degree, and others as they are written.
    return (
        sorted(found, key=len)
        if re.search(r"(?<!\w)\([^()]*\) ?\*\* ?\d ?($|[-+])", text)
        else found
    )


def _size(node: Any) -> float:
    """A bound on the work of expanding a part of a formula."""
    if not hasattr(node, "operator"):
        if re.fullmatch(r"[\d.]+", str(node)) and str(node) not in ("0", "1"):
            raise CoveyError(f"{node} is no term. {_ARITHMETIC}")
        return 1
    symbol = node.operator.symbol
    sizes = list(map(_size, node.args[:1] if symbol == "**" else node.args))
    if symbol == ".":
        raise CoveyError("it has `.`. List the columns, since sites may have others.")
    if symbol == "**":
        if not hasattr(node.args[0], "operator"):
            raise CoveyError("in a formula, x^2 is only x. For its square, write I(x^2).")
        return sizes[0] ** min(int(power) if (power := str(node.args[1])).isdecimal() else 1, 20)
    return sum(sizes) if symbol in "+-" else min(sum(sizes) + math.prod(sizes), 1e9)
