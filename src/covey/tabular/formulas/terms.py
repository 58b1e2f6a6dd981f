"""A formula's terms as the plain data that sites receive, and the coefficients that they have."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from covey.errors import CoveyError
from covey.tabular.schema import Frozen, Text, TextList

MAX_COEFFICIENTS = 512
MAX_KNOTS = 32
MAX_ORDER = 6  # variables in one interaction
INTERCEPT = "Intercept"

Term = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_ORDER)]


class Spline(Frozen, frozen=True):
    """A B-spline, or a `natural` cubic one, with `inner` knots between its two `ends`.

    Unless they are given, the `knots` are evenly spaced quantiles, and the ends are the extremes.
    """

    natural: bool
    degree: Annotated[int, Meta(ge=1, le=5)]
    inner: Annotated[int, Meta(ge=0, le=MAX_KNOTS)]
    knots: Annotated[list[float], Meta(max_length=MAX_KNOTS)] | None = None
    ends: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if (self.natural and self.degree != 3) or len(self.knots or [0] * self.inner) != self.inner:
            raise ValueError("a spline has `inner` knots, and a natural one is cubic")

    @property
    def size(self) -> int:
        return self.inner + (1 if self.natural else self.degree)


class Variable(Frozen, frozen=True):
    """A column of the question as a formula uses it, or with no `column` the rows' site.

    `label` is how the analyst wrote it. A category is a factor, and once its rows have been counted
    it has `levels` and a `reference`. The levels of a condition are shown as False and True.
    """

    label: Text
    column: Text | None
    levels: TextList | None = None
    reference: Text | None = None
    spline: Spline | None = None
    is_condition: bool = False

    @property
    def shown_levels(self) -> list[str]:
        names = {"0": "False", "1": "True"} if self.is_condition else {}
        return [names.get(level, level) for level in self.levels or ()]

    @property
    def name(self) -> str:
        """What it is called in a review."""
        return self.column or "the site"

    @property
    def plain_name(self) -> str:
        return plain_name(self.column or "site")


def plain_name(column: str) -> str:
    """What a column is called in a paper: without a call that only says how it is coded."""
    return re.sub(r"^(?:I|category)\((.*)\)$", r"\1", column)


class Coefficient(NamedTuple):
    """A column of the model's matrix. It multiplies, for each of its `parts`, a variable's level,
    basis function or value, given by the variable's place and by that one's.
    """

    name: str
    parts: tuple[tuple[int, int], ...]


class Formula(Frozen, frozen=True):
    """A term lists places in `variables`, and the intercept none. Other texts are columns.

    With a `time`, the `outcome` says whether the row's event happened at that time.
    """

    outcome: Text
    variables: Annotated[list[Variable], Meta(max_length=MAX_COEFFICIENTS)]
    terms: Annotated[list[Term], Meta(max_length=MAX_COEFFICIENTS)]
    time: Text | None = None
    offsets: TextList = []
    strata: TextList = []

    def __post_init__(self) -> None:
        if {i for term in self.terms for i in term} != set(range(len(self.variables))):
            raise ValueError("a formula's terms must use all of its variables, and no others")
        if not self.terms or (self.time and [] not in self.terms):
            raise ValueError("a formula needs a term, and with a time the intercept")
        if (self.offsets and self.time) or (self.strata and not self.time):
            raise ValueError("only a formula with a time has strata, and it has no offset")

    @property
    def columns(self) -> list[str]:
        used = [self.time, self.outcome, *(each.column for each in self.variables)]
        return list(dict.fromkeys(filter(None, [*used, *self.offsets, *self.strata])))

    @property
    def has_site(self) -> bool:
        return any(each.column is None for each in self.variables)

    @property
    def in_words(self) -> str:
        """For a site's owner, so it has the columns that are really read, and no label."""
        terms = [" by ".join(self.variables[i].name for i in term) for term in self.terms if term]
        outcome = f"{self.time} until {self.outcome}" if self.time else self.outcome
        more = {"with the offset": self.offsets, "within each": self.strata}
        rest = "".join(f", {words} {' and '.join(names)}" for words, names in more.items() if names)
        return f"{outcome}{' on ' * bool(terms)}{', '.join(terms)}{rest}"

    def coefficients(self) -> list[Coefficient]:
        """In statsmodels' order and with its names. The levels and the knots must be known."""
        found = list(itertools.islice(self._coefficients(), MAX_COEFFICIENTS + 1))
        if len(found) > MAX_COEFFICIENTS:
            raise CoveyError(
                f"the model has over {MAX_COEFFICIENTS} coefficients. Use fewer terms or levels."
            )
        return found[1:] if self.time else found  # since a baseline hazard is an intercept

    def _coefficients(self) -> Iterator[Coefficient]:
        factors = {i for i, each in enumerate(self.variables) if each.levels is not None}
        by_numbers: dict[frozenset[int], list[list[int]]] = {frozenset(): []}
        for term in self.terms:
            by_numbers.setdefault(frozenset(term) - factors, []).append(term)
        for terms in by_numbers.values():
            spanned = set[frozenset[int]]()
            for term in sorted(terms, key=len):
                for is_full in _codings([i for i in term if i in factors], spanned):
                    used = [i for i in term if i in is_full or i not in factors]
                    choices = [self._parts(i, is_full.get(i, False)) for i in reversed(used)]
                    for chosen in itertools.product(*choices):
                        name = ":".join(name for name, _ in reversed(chosen)) or INTERCEPT
                        yield Coefficient(name, tuple(part for _, part in reversed(chosen)))

    def _parts(self, place: int, is_full: bool) -> list[tuple[str, tuple[int, int]]]:
        variable = self.variables[place]
        if variable.levels is None:
            ends = [f"[{i}]" for i in range(variable.spline.size)] if variable.spline else [""]
            return [(variable.label + end, (place, i)) for i, end in enumerate(ends)]
        return [
            (f"{variable.label}[{'T.' * (not is_full)}{shown}]", (place, i))
            for i, shown in enumerate(variable.shown_levels)
            if is_full or variable.levels[i] != variable.reference
        ]


def _codings(factors: list[int], spanned: set[frozenset[int]]) -> list[dict[int, bool]]:
    """The products that a term adds to those `spanned`, and whether each factor has all its levels.

    The term spans a product of contrasts for each subset of its factors. Two that differ by one
    factor join into a product in which that factor keeps its reference level too.
    """
    sizes = range(len(factors) + 1)
    subsets = [x for size in sizes for x in itertools.combinations(factors, size)]
    parts = [dict.fromkeys(x, False) for x in subsets if frozenset(x) not in spanned]
    spanned.update(map(frozenset, subsets))
    while True:
        for short, long in itertools.combinations(parts, 2):
            if len(long) == len(short) + 1 and short.items() <= long.items():
                long |= dict.fromkeys(long.keys() - short.keys(), True)
                parts.remove(short)
                break
        else:
            return parts


LinkName = Literal["identity", "log", "inverse", "logit", "probit", "cloglog"]
Estimand = Literal["ate", "att", "overlap"]


class Propensity(Frozen, frozen=True):
    """A fitted model of who is treated, from which each site computes its own rows' weights."""

    formula: Formula
    link: LinkName
    params: Annotated[list[float], Meta(max_length=MAX_COEFFICIENTS)]
    estimand: Estimand

    def __post_init__(self) -> None:
        is_placed = all(
            x.spline.ends and x.spline.knots is not None for x in self.formula.variables if x.spline
        )
        is_whole = is_placed and len(self.params) == len(self.formula.coefficients())
        if self.formula.time or not (is_whole and all(map(math.isfinite, self.params))):
            raise ValueError(
                "a propensity model needs its knots, and a number for each coefficient"
            )


Weights = Text | Propensity | None


def weights_in_words(weights: Weights) -> str:
    if isinstance(weights, Propensity):
        return f", weighted by a propensity model of {weights.formula.in_words}"
    return f", weighted by {weights}" * bool(weights)


def weights_have_site(weights: Weights) -> bool:
    return isinstance(weights, Propensity) and weights.formula.has_site
