"""A model's matrix, from the values of its variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers
from covey.tabular.formulas.terms import Coefficient, Spline, Variable


def matrix_of(
    variables: Sequence[Variable],
    values: Sequence[NDArray[Any]],
    coefficients: Sequence[Coefficient],
    rows: int,
) -> Numbers:
    """It has a line for each coefficient. A factor's `values` are places among its levels."""
    bases = [
        basis_of(v.spline, x) if v.spline else [x] for v, x in zip(variables, values, strict=True)
    ]
    matrix = np.ones((len(coefficients), rows))
    for line, coefficient in zip(matrix, coefficients, strict=True):
        for place, part in coefficient.parts:
            line *= bases[place][part] if variables[place].levels is None else values[place] == part
    return matrix


def basis_of(spline: Spline, x: Numbers) -> Numbers:
    """The functions of R's `bs` or `ns`. Beyond its ends, a natural spline is a straight line."""
    from scipy.interpolate import BSpline

    assert spline.ends
    (low, high), degree = spline.ends, spline.degree
    inner = (np.array(spline.knots) - low) / (high - low)
    knots, x = np.r_[[0] * (degree + 1), inner, [1] * (degree + 1)], (x - low) / (high - low)
    functions = BSpline(knots, np.eye(len(knots) - degree - 1)[:, 1:], degree)
    if not spline.natural:
        return np.asarray(functions(x).T)
    within, unbent = x.clip(0, 1), np.linalg.qr(functions([0, 1], 2).T, "complete").Q[:, 2:]
    return np.asarray(
        ((functions(within) + functions(within, 1) * (x - within)[:, None]) @ unbent).T
    )
