"""The families and the links of generalised linear models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import special

from covey.tabular.formulas.terms import LinkName

Function = Callable[[Any], Any]
FamilyName = Literal["gaussian", "binomial", "poisson", "gamma"]


@dataclass(frozen=True)
class Link:
    """`of` takes a mean to the linear predictor, and the others are functions of the predictor.

    `slope` is the mean's derivative, and `bend` that of the slope's logarithm. `rest` is 1 less
    the mean, with all its digits.
    """

    of: Function
    mean: Function
    slope: Function
    bend: Function
    rest: Function = np.zeros_like


LINKS: dict[LinkName, Link] = {
    "identity": Link(np.positive, np.positive, np.ones_like, np.zeros_like, lambda x: 1 - x),
    "log": Link(np.log, np.exp, np.exp, np.ones_like, lambda x: -np.expm1(x)),
    "inverse": Link(np.reciprocal, np.reciprocal, lambda x: -1 / x**2, lambda x: -2 / x),
    "logit": Link(
        special.logit,
        special.expit,
        lambda x: special.expit(x) * special.expit(-x),
        lambda x: -np.tanh(x / 2),
        lambda x: special.expit(-x),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        np.negative,
        lambda x: special.ndtr(-x),
    ),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda x: -np.expm1(-np.exp(x)),
        lambda x: np.exp(x - np.exp(x)),
        lambda x: -np.expm1(x),
        lambda x: np.exp(-np.exp(x)),
    ),
}


@dataclass(frozen=True)
class Family:
    """Its functions take the outcome `y`, the `mean`, its `rest`, and a row's `precision`.

    The first of `links` is canonical. `spread` gives the variance and its derivative. `deviance`
    is NaN for a mean that cannot be. `is_outside` finds the outcomes that are not in its `support`.
    """

    links: tuple[LinkName, ...]
    has_scale: bool
    spread: Callable[[Any, Any], tuple[Any, Any]]
    deviance: Callable[[Any, Any, Any], Any]
    likelihood: Callable[[Any, Any, Any, Any], Any]
    support: str = ""
    is_outside: Function = np.isnan


def _binomial_deviance(y: Any, mean: Any, rest: Any) -> Any:
    return np.where((mean < 0) | (rest < 0), np.nan, -2 * np.log(np.where(y, mean, rest)))


def _poisson_deviance(y: Any, mean: Any, rest: Any) -> Any:
    return np.where(mean < 0, np.nan, 2 * special.kl_div(y, mean))


def _gamma_likelihood(y: Any, mean: Any, rest: Any, precision: Any) -> Any:
    ratio = precision * y / mean
    return precision * np.log(ratio) - ratio - special.gammaln(precision) - np.log(y)


FAMILIES: dict[FamilyName, Family] = {
    "gaussian": Family(
        ("identity", "log"),
        True,
        lambda mean, rest: (np.ones_like(mean), 0),
        lambda y, mean, rest: (y - mean) ** 2,
        lambda y, mean, rest, precision: (
            (np.log(precision / (2 * math.pi)) - precision * (y - mean) ** 2) / 2
        ),
    ),
    "binomial": Family(
        ("logit", "probit", "cloglog", "log", "identity"),
        False,
        lambda mean, rest: (mean * rest, rest - mean),
        _binomial_deviance,
        lambda y, mean, rest, precision: precision * _binomial_deviance(y, mean, rest) / -2,
    ),
    "poisson": Family(
        ("log", "identity"),
        False,
        lambda mean, rest: (mean, 1),
        _poisson_deviance,
        lambda y, mean, rest, precision: (
            precision * (special.xlogy(y, mean) - mean - special.gammaln(y + 1))
        ),
        "values of 0 or more",
        lambda y: y < 0,
    ),
    "gamma": Family(
        ("inverse", "log", "identity"),
        True,
        lambda mean, rest: (mean**2, 2 * mean),
        lambda y, mean, rest: 2 * (y / mean - 1 - np.log(y / mean)),
        _gamma_likelihood,
        "values above 0",
        lambda y: y <= 0,
    ),
}
