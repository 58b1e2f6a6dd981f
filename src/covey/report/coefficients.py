"""A regression's coefficients in words: what each is called, and which can be read alone."""

from collections import Counter
from collections.abc import Iterator

from covey.tabular.formulas.terms import INTERCEPT, Coefficient, Formula
from covey.tabular.selection import Selection


def label_of(formula: Formula, coefficient: Coefficient) -> str:
    parts = []
    for place, part in coefficient.parts:
        variable = formula.variables[place]
        name, levels = variable.plain_name, variable.shown_levels
        if not variable.levels:
            parts.append(f"{name}, spline {part + 1}" if variable.spline else name)
        elif f"{variable.label}[T." not in coefficient.name:
            parts.append(f"{name}: {levels[part]}")
        else:
            reference = levels[variable.levels.index(variable.reference or "")]
            parts.append(f"{name}: {levels[part]} vs {reference}")
    return " \N{MULTIPLICATION SIGN} ".join(parts) or INTERCEPT


def is_per_unit(formula: Formula, coefficient: Coefficient) -> bool:
    """Whether it is the slope of one number."""
    variables = [formula.variables[place] for place, _ in coefficient.parts]
    return len(variables) == 1 and not (variables[0].levels or variables[0].spline)


def comparisons_in(formula: Formula, selection: Selection) -> dict[str, str]:
    """What each coefficient compares, by its name, if it means something alone.

    One does not if its column is also in another term, such as a square or an interaction.
    """

    def sources(place: int) -> set[str]:
        column = formula.variables[place].column
        return selection.sources([column]) if column else {""}

    uses = Counter(x for term in formula.terms for x in set[str]().union(*map(sources, term)))
    found = {}
    for coefficient in formula.coefficients():
        if len(coefficient.parts) != 1:
            continue
        ((place, part),) = coefficient.parts
        variable = formula.variables[place]
        if any(uses[x] > 1 for x in sources(place)):
            continue
        name, levels = variable.plain_name, variable.shown_levels
        if is_per_unit(formula, coefficient):
            found[coefficient.name] = f"one unit more of {name}"
        elif variable.levels and f"{variable.label}[T." in coefficient.name:
            reference = levels[variable.levels.index(variable.reference or "")]
            found[coefficient.name] = f"{name} being {levels[part]} rather than {reference}"
    return found


def on_units(formula: Formula, measure: str) -> Iterator[str]:
    """Sentences for under a table, whose `measure` is such as "odds ratio"."""
    coefficients = formula.coefficients()
    if any(is_per_unit(formula, each) for each in coefficients):
        yield f"A number's {measure} is for one unit more of it."
    if any("[T." in each.name for each in coefficients):
        yield f"A category's {measure} is against the level after \u201cvs\u201d."
    if any(len(term) > 1 for term in formula.terms):
        yield (
            "A term that is also in an interaction holds where the others in that are 0, or at "
            "their reference level."
        )
