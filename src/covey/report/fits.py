"""A regression's result, with the names that statsmodels gives its parts."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from covey.errors import CoveyError
from covey.plotting import Drawing, shown_figure
from covey.report.coefficients import comparisons_in, is_per_unit, label_of, on_units
from covey.report.figures import Effect, draw_forest
from covey.report.results import (
    ON_CAUSES,
    Result,
    TestResult,
    condition_in_words,
    interval,
    p_value,
    require_alpha,
    table_of,
)
from covey.report.runs import listed
from covey.report.statistics import Table
from covey.tabular import findings
from covey.tabular.arguments import PropensityWeights, chosen
from covey.tabular.expressions import Call
from covey.tabular.formulas.terms import (
    INTERCEPT,
    Coefficient,
    Formula,
    Propensity,
    Variable,
    plain_name,
)
from covey.tabular.methods.regression.cox import Cox
from covey.tabular.methods.regression.glm import Glm
from covey.tabular.methods.regression.mixed import Mixed
from covey.tabular.methods.regression.model import Regression
from covey.tabular.question import Question

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RATIOS = {"binomial": "risk ratio", "poisson": "rate ratio"}
_MOST_TOLD = 6  # associations that an opening spells out
_ESTIMANDS = {
    "ate": "inverse probability weights for the average effect",
    "att": "weights for the effect in the treated",
    "overlap": "overlap weights",
}


class Estimates(Result):
    """Coefficients with their standard errors. Tests and intervals use the normal distribution.

    Attributes:
        params: The estimates, as a Series by the terms' names.
        bse: Their standard errors.
    """

    params: "pd.Series[float]"
    bse: "pd.Series[float]"
    _question: Question
    _model: Regression
    _formula: Formula
    _event: str

    @property
    def tvalues(self) -> "pd.Series[float]":
        """Each estimate over its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> "pd.Series[float]":
        """The two-sided p-values of Wald's test."""
        return pd.Series(2 * special.ndtr(-abs(self.tvalues)))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Returns the confidence limits, in the columns 0 and 1.

        Args:
            alpha: The share that the interval leaves out.
        """
        require_alpha(alpha)
        reach = special.ndtri(1 - alpha / 2) * self.bse
        return pd.DataFrame({0: self.params - reach, 1: self.params + reach})

    @property
    def table(self) -> pd.DataFrame:
        """Each estimate with its error, test and 95% limits, and any odds, rate or hazard ratio."""
        limits = self.conf_int()
        columns = {
            "estimate": self.params,
            "error": self.bse,
            "z": self.tvalues,
            "pvalue": self.pvalues,
        }
        columns |= {"lower": limits[0], "upper": limits[1]}
        if self._ratio:
            names = self._ratio.replace(" ", "_"), "ratio_lower", "ratio_upper"
            columns |= zip(
                names, map(self._scaled, (self.params, limits[0], limits[1])), strict=True
            )
        return pd.DataFrame(columns).rename_axis("term")

    @property
    def _ratio(self) -> str:
        """What the exponential of a coefficient is, if anything."""
        if isinstance(model := self._model, Glm):
            by_link = {"logit": "odds ratio", "log": _RATIOS.get(model.family, "mean ratio")}
            return by_link.get(model.link, "")
        return "hazard ratio" * isinstance(model, Cox)

    @property
    def _axis(self) -> str:
        return f"{(self._ratio or 'estimate').capitalize()} (95% CI)"

    @np.errstate(over="ignore")
    def _scaled(self, values: Any) -> Any:
        return np.exp(values) if self._ratio else values

    def _effect(self, label: str, estimate: float, error: float) -> Effect:
        reach = special.ndtri(0.975) * error
        middle, low, high = self._scaled(estimate + np.array([0, -reach, reach])).tolist()
        return Effect(label, middle, low, high, interval(middle, low, high))

    @functools.cached_property
    def _labels(self) -> dict[str, str]:
        """Each coefficient as a paper would name it. A ratio has no intercept."""
        found = {each.name: label_of(self._formula, each) for each in self._formula.coefficients()}
        shown = [name for name in self.params.index if name != INTERCEPT or not self._ratio]
        return {name: found[name] for name in shown or self.params.index}

    def _figure_label(self, name: str) -> str:
        (coefficient,) = (each for each in self._coefficients if each.name == name)
        per_unit = ", per unit" * is_per_unit(self._formula, coefficient)
        return self._labels.get(name, INTERCEPT) + per_unit

    @functools.cached_property
    def _coefficients(self) -> list[Coefficient]:
        return self._formula.coefficients()

    @property
    def _on_units(self) -> str:
        return " ".join(on_units(self._formula, self._ratio or "estimate"))

    @property
    def _outcome(self) -> str:
        formula, event = self._formula, condition_in_words(self._event)
        if formula.time:
            return f"{formula.time} until {event}"
        return f"whether {event}" if event else formula.outcome

    def _opening(self) -> Iterator[str]:
        columns = dict.fromkeys(each.plain_name for each in self._formula.variables)
        if not columns:
            yield f"This estimates the overall level of {self._outcome}."
            return
        each = ", each with the others held the same" * (len(columns) > 1)
        verb = "go" if len(columns) > 1 else "goes"
        yield f"This asks how {listed(columns)} {verb} with {self._outcome}{each}."
        compared = comparisons_in(self._formula, self._question.selection)
        compared = {name: words for name, words in compared.items() if name in self.params}
        clear = [name for name in compared if self.pvalues[name] < 0.05]
        for name in clear[:_MOST_TOLD]:
            effect = self._effect("", self.params[name], self.bse[name]).text
            yield (
                f"With {compared[name]}, {self._direction(self.params[name])}: "
                f"{self._ratio or 'estimate'} {effect.replace('(', '(95% CI ')}."
            )
        if clear[_MOST_TOLD:]:
            yield f"The table has {len(clear) - _MOST_TOLD:,} more that are as clear."
        if unclear := [words for name, words in compared.items() if name not in clear]:
            yield (
                f"The 95% intervals show no clear association with {listed(unclear, _MOST_TOLD)}, "
                "which does not rule one out."
            )
        if self._labels.keys() - compared.keys() - {INTERCEPT}:
            yield "Some terms in the table have a meaning only together with others."
        yield ON_CAUSES

    def _direction(self, estimate: float) -> str:
        """Such as "the odds are higher"."""
        is_falling = getattr(self._model, "link", "") == "inverse"
        way = "higher" if (estimate > 0) != is_falling else "lower"
        if self._formula.time:
            return f"the event comes at a {way} rate"
        if self._event:
            return f"the odds are {way}" if self._ratio == "odds ratio" else f"the risk is {way}"
        return f"the {'rate' if self._formula.offsets else 'mean'} is {way}"

    def _model_in_words(self) -> str:
        return f"{'weighted ' * bool(self._model.weights)}{self._model.title} of {self._outcome}"

    def _model_for_paper(self, strata: list[str]) -> str:
        formula, model = self._formula, self._model
        terms = [
            " by ".join(formula.variables[i].label for i in term) for term in formula.terms if term
        ]
        parts = [f"{self._model_in_words()}{' on ' * bool(terms)}{', '.join(terms)}"]
        parts += [f"with the offset {' + '.join(formula.offsets)}"] * bool(formula.offsets)
        if isinstance(model, Cox):
            strata = [*strata, *map(plain_name, formula.strata)]
            parts += [f"stratified by {' and '.join(strata)}"] * bool(strata)
            parts.append(f"with {model.ties.title()}'s method for ties")
        elif isinstance(model, Mixed):
            parts.append("with a random intercept for each site, by restricted maximum likelihood")
        parts += [f"with {weights_for_paper(model.weights)}"] if model.weights else []
        parts += ["with sandwich (HC0) standard errors"] * (model.cov_type == "HC0")
        selection = self._question.selection
        parts += [f"on {condition_in_words(selection.rows_in_words)}"] * bool(selection.where)
        return ", ".join(parts)


class Fit(Estimates):
    """A regression of the pooled rows.

    Attributes:
        llf: The log-likelihood, which is partial for `cox` and restricted for `mixed`.
        df_model: The number of coefficients, without an intercept.
        events: How many rows had the event, for a binomial model or `cox`.
    """

    def __init__(self, question: Question, found: findings.Fit, notes: list[str]) -> None:
        self._question, self._event = question, found.event
        super().__init__(found.flow, notes)
        assert isinstance(question.method, Regression)
        self._found, self._model, self._formula = found, question.method, found.formula
        names = [each.name for each in found.formula.coefficients()]
        self.params, self.bse = (pd.Series(x, names) for x in (found.params, found.errors))
        self.llf, self.events = found.measures["llf"], found.events
        self.df_model = len(names) - (not found.formula.time)

    def cov_params(self) -> pd.DataFrame:
        """Returns the covariance of the estimates."""
        if self._found.covariance is None:
            raise CoveyError(
                "the covariance is suppressed, since it would give a small count in the cross "
                "table of two of the model's columns. Merge rare levels with `derive`."
            )
        return pd.DataFrame(self._found.covariance, self.params.index, self.params.index)

    def plot(self) -> "Figure":
        """Returns a forest plot of the estimates, without the intercept and any spline."""
        if not self._drawings():
            raise CoveyError("the model has no term to plot")
        return shown_figure(self._drawings()["estimates"])

    def _headline(self) -> str:
        events = "" if self.events is None else f", with {self.events:,} events"
        return f"A {self._model_in_words()}, on {self._rows_in_words}{events}"

    def _measures(self) -> dict[str, float | None]:
        return {"log-likelihood": self.llf}

    def _tables(self) -> Iterator[Table]:
        rows = [
            [
                label,
                self._effect(label, self.params[name], self.bse[name]).text,
                p_value(self.pvalues[name]),
            ]
            for name, label in self._labels.items()
        ]
        yield Table("table", ["Term", self._axis, "p"], rows, "Estimates", self._on_units)
        if not isinstance(self._model.weights, Propensity):  # which make these no likelihood
            yield Table("model", ["measure", "value"], [*self._measures().items()], "The model")

    def _data(self) -> Iterator[Table]:
        yield table_of("estimates", self.table)

    def _summary_tables(self) -> Iterator[Table]:
        yield table_of("coefficients", self.table.iloc[:, :6])
        yield from itertools.islice(self._tables(), not self._ratio, None)

    def _drawings(self) -> dict[str, Drawing]:
        variables = self._formula.variables
        effects = [
            self._effect(self._figure_label(name), self.params[name], self.bse[name])
            for name, parts in self._formula.coefficients()
            if parts and not any(variables[place].spline for place, _ in parts)
        ]
        effects = [
            each for each in effects if math.isfinite(each.high) and (each.low or not self._ratio)
        ]
        draw = functools.partial(
            draw_forest, effects=effects, axis=self._axis, is_ratio=bool(self._ratio)
        )
        return {"estimates": draw} if effects else {}

    def _methods(self) -> Iterator[str]:
        yield f"We fitted a {self._model_for_paper(['site'])}."
        yield "Regressions equal those of the pooled rows, and have Wald tests and 95% intervals."


class LikelihoodFit(Fit):
    """A fit by maximum likelihood."""

    @property
    def aic(self) -> float:
        """Akaike's information criterion, which counts the coefficients and no scale."""
        return 2 * len(self.params) - 2 * self.llf

    def compare_lr_test(self, restricted: "LikelihoodFit") -> TestResult:
        """Returns the likelihood-ratio test against a smaller model.

        Args:
            restricted: A fit of the same kind and rows, which is a special case of this one.
        """
        if not isinstance(restricted, LikelihoodFit) or self._setting() != restricted._setting():
            raise CoveyError(
                "a likelihood-ratio test needs two fits that differ only in their terms"
            )
        if isinstance(self._model.weights, Propensity):
            raise CoveyError("a fit with propensity weights has no likelihood. Use its Wald tests.")
        df = len(self.params) - len(restricted.params)
        if df <= 0 or not all(map(self._spans, restricted._terms())):
            raise CoveyError(
                "call this on the larger model, which must have each term of the other. A "
                "spline or a factor of a number may stand for that number."
            )
        if self.nobs != restricted.nobs:
            raise CoveyError(
                f"the fits have {self.nobs:,} and {restricted.nobs:,} rows. Leave out the "
                "incomplete ones from both, with `complete` or `where`."
            )
        if (statistic := self._gain_over(restricted)) < -1e-6:
            raise CoveyError("the smaller model fits better, so it is no special case of this one")
        return TestResult(statistic, float(special.chdtrc(df, max(statistic, 0))), df)

    def _gain_over(self, restricted: Any) -> float:
        return float(2 * (self.llf - restricted.llf))

    def _terms(self) -> list[set[tuple[Any, str]]]:
        """Each term's variables, as what they are made from and how they are coded."""

        def known_by(variable: Variable) -> tuple[Any, str]:
            source = variable.column and self._question.selection.expression(variable.column)
            if variable.levels is None:
                return source, repr(variable.spline) if variable.spline else "number"
            is_number = isinstance(source, Call) and source.operator == "category"
            return source.operands[0] if is_number else source, "factor"  # type: ignore[union-attr]

        return [
            {known_by(self._formula.variables[i]) for i in term} for term in self._formula.terms
        ]

    def _spans(self, other: set[tuple[Any, str]]) -> bool:
        """Whether some term has these variables, coded as richly, and otherwise only factors."""
        for term in self._terms():
            mine, theirs = dict(term), dict(other)
            is_covered = all(
                x in mine and (coding in ("number", mine[x]) or mine[x] == "factor")
                for x, coding in other
            )
            if is_covered and all(coding == "factor" for x, coding in term if x not in theirs):
                return True
        return False

    def _setting(self) -> list[Any]:
        """All that two fits must share for their likelihoods to be compared."""
        formula, selection, model = self._formula, self._question.selection, self._model
        columns = filter(None, [formula.outcome, formula.time, *formula.strata, *formula.offsets])
        settings = [getattr(model, name, None) for name in ("family", "link", "weights", "ties")]
        return [selection.where, [*map(selection.expression, columns)], *settings]


class GlmFit(LikelihoodFit):
    """A generalised linear model.

    Attributes:
        deviance: The residual deviance.
        null_deviance: That of a model with only an intercept, or None if it is suppressed.
        pearson_chi2: The sum of the squared Pearson residuals.
        scale: The dispersion, which is 1 for the binomial and Poisson families.
        df_resid: The rows less the coefficients.
    """

    _model: Glm

    def __init__(self, question: Question, found: findings.Fit, notes: list[str]) -> None:
        super().__init__(question, found, notes)
        self.deviance, self.null_deviance = (
            found.measures["deviance"],
            found.measures.get("null_deviance"),
        )
        self.pearson_chi2, self.scale = found.measures["pearson_chi2"], found.measures["scale"]
        self.df_resid = self.nobs - len(self.params)

    def propensity_weights(self, estimand: str = "ate") -> PropensityWeights:
        """Returns weights for `glm` and `describe`, from this binomial model of who is treated.

        Args:
            estimand: Whom the weighted groups resemble: all rows for `"ate"`, the treated for
                `"att"`, and those who could have had either treatment for `"overlap"`.
        """
        if self._model.family != "binomial":
            raise CoveyError(
                'propensity weights need a model of the treatment, with family="binomial"'
            )
        aim = chosen("estimand", estimand, _ESTIMANDS)
        model = Propensity(self._formula, self._model.link, self._found.params, aim)
        columns = {
            name: self._question.selection.expression(name) for name in self._formula.columns
        }
        return PropensityWeights(model, columns)

    def _gain_over(self, restricted: Any) -> float:
        if self._model.family == "gaussian":
            return self.nobs * math.log(restricted.deviance / self.deviance)
        return float(restricted.deviance - self.deviance) / self.scale

    def _measures(self) -> dict[str, float | None]:
        return super()._measures() | {
            "AIC": self.aic,
            "deviance": self.deviance,
            "null deviance": self.null_deviance,
            "residual degrees of freedom": self.df_resid,
            "dispersion": self.scale,
        }


class CoxFit(LikelihoodFit):
    """A Cox regression.

    Attributes:
        llnull: The partial log-likelihood with all coefficients at 0.
    """

    def __init__(self, question: Question, found: findings.Fit, notes: list[str]) -> None:
        super().__init__(question, found, notes)
        self.llnull = found.measures["llnull"]

    def _measures(self) -> dict[str, float | None]:
        return {
            "partial log-likelihood": self.llf,
            "that with no terms": self.llnull,
            "AIC": self.aic,
        }


class MixedFit(Fit):
    """A linear model with a random intercept for each site. `params` has the fixed effects.

    Attributes:
        fe_params: The same as `params`.
        bse_fe: The same as `bse`.
        cov_re: The variance of the sites' intercepts, as a table of one cell.
        scale: The variance of the residuals.
        icc: The share of the two that lies between sites.
    """

    def __init__(self, question: Question, found: findings.Fit, notes: list[str]) -> None:
        super().__init__(question, found, notes)
        self.scale, variance = found.measures["scale"], found.measures["variance"]
        self.fe_params, self.bse_fe = self.params, self.bse
        self.cov_re, self.icc = (
            pd.DataFrame([[variance]], ["Group"], ["Group"]),
            variance / (variance + self.scale),
        )

    def _measures(self) -> dict[str, float | None]:
        return {
            "restricted log-likelihood": self.llf,
            "variance between sites": self._found.measures["variance"],
            "residual variance": self.scale,
            "intraclass correlation": self.icc,
        }


def weights_for_paper(weights: str | Propensity) -> str:
    if not isinstance(weights, Propensity):
        return f"the weights {weights}"
    return f"{_ESTIMANDS[weights.estimand]} from a model of {weights.formula.in_words}"
