"""From the arguments of a study's statistical calls to their methods, which are plain data."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular import spec
from covey.tabular.expressions import Expression
from covey.tabular.formulas.families import FAMILIES
from covey.tabular.formulas.reading import Reader
from covey.tabular.formulas.terms import Propensity, Weights
from covey.tabular.methods.describe import Describe
from covey.tabular.methods.kaplan_meier import KaplanMeier
from covey.tabular.methods.regression.cox import Cox
from covey.tabular.methods.regression.glm import Glm
from covey.tabular.methods.regression.meta import MetaAnalysis
from covey.tabular.methods.regression.mixed import Mixed


@dataclass(frozen=True)
class PropensityWeights:
    """What a site needs to compute its rows' weights, none of which leaves it."""

    model: Propensity
    columns: dict[str, Expression] = field(repr=False)


def chosen(what: str, given: object, choices: Collection[str]) -> Any:
    """One of `choices`, in whatever letter case it is `given`."""
    for choice in choices:
        if isinstance(given, str) and given.strip().lower() == choice.lower():
            return choice
    raise CoveyError(
        f"`{what}` must be one of the texts {', '.join(choices)}, and is {given!r:.60}"
    )


def describe(reader: Reader, columns: Iterable[str], by: str | None, weights: Any) -> Describe:
    group = None if by is None else reader.group(str(by))
    names = dict.fromkeys(map(reader.column, columns))
    if not (others := [name for name in names if not group or name != group.plain_name]):
        raise CoveyError("name a number or a category to describe, other than `by`")
    return Describe(others, group, _weights(reader, weights))


def glm(
    reader: Reader,
    formula: str,
    family: Any = "gaussian",
    link: Any = None,
    weights: Any = None,
    cov_type: Any = None,
) -> Glm:
    links = FAMILIES[family := chosen("family", family, FAMILIES)].links
    terms, link = reader.formula(formula, "glm"), chosen("link", link or links[0], links)
    return Glm(terms, *_weights_and_errors(reader, weights, cov_type), family, link)


def cox(
    reader: Reader, formula: str, ties: Any = "efron", weights: Any = None, cov_type: Any = None
) -> Cox:
    terms, ties = reader.formula(formula, "cox"), chosen("ties", ties, ["efron", "breslow"])
    return Cox(terms, *_weights_and_errors(reader, weights, cov_type), ties)


def mixed(reader: Reader, formula: str) -> Mixed:
    return Mixed(reader.formula(formula, "mixed"))


def kaplan_meier(reader: Reader, formula: str, times: Any, until: Any) -> KaplanMeier:
    keys = {"formula": reader.formula(formula, "kaplan_meier"), "times": np.ravel(times)}
    return spec.converted(keys | {"until": until}, KaplanMeier)


def meta_analysis(reader: Reader, formula: str, settings: Mapping[str, Any]) -> MetaAnalysis:
    is_cox = str(formula).lstrip().startswith("Surv")
    known = [*(["ties"] if is_cox else ["family", "link"]), "weights", "cov_type"]
    if unknown := settings.keys() - known:
        raise CoveyError(f"this model has no `{min(unknown)}`. It has {', '.join(known)}.")
    model = cox(reader, formula, **settings) if is_cox else glm(reader, formula, **settings)
    return spec.converted({"model": model}, MetaAnalysis)


def _weights_and_errors(reader: Reader, weights: Any, cov_type: Any) -> tuple[Weights, Any]:
    usual = "HC0" if isinstance(weights, PropensityWeights) else "nonrobust"
    return _weights(reader, weights), chosen("cov_type", cov_type or usual, ["nonrobust", "HC0"])


def _weights(reader: Reader, weights: Any) -> Weights:
    if isinstance(weights, PropensityWeights):
        reader.adopt(weights.columns)
        return weights.model
    if weights is None or isinstance(weights, str):
        return weights and reader.number(weights)
    raise CoveyError("`weights` must be a column's name, or a fit's `propensity_weights()`")
