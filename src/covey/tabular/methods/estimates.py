"""The scores of predictions with their 95% intervals, from counts and sums.

`counts` has the rows of each of two classes, in cells of rising predictions.
"""

from typing import Any

import numpy as np
from scipy import special

from covey.tabular.expressions import Numbers
from covey.tabular.findings import Estimate

Z = float(special.ndtri(0.975))
NONE = Estimate(None)
_STEPS = 40


def around(value: float, variance: float, low: float = -np.inf, high: float = np.inf) -> Estimate:
    """With a normal interval, which stays from `low` to `high`."""
    if not np.isfinite(value):
        return NONE
    if not np.isfinite(variance):
        return Estimate(float(value))
    reach = Z * max(variance, 0) ** 0.5
    return Estimate(float(value), float(max(value - reach, low)), float(min(value + reach, high)))


@np.errstate(all="ignore")
def mean(rows: float, total: float, squares: float, high: float = np.inf) -> Estimate:
    """Of values that are never negative."""
    value = np.divide(total, rows)
    return around(value, (squares - total * value) / np.float64(rows * (rows - 1)), 0, high)


def share(count: float, rows: float) -> Estimate:
    """With Wilson's interval."""
    if not rows:
        return NONE
    middle = (count + Z**2 / 2) / (rows + Z**2)
    reach = Z * (count * (rows - count) / rows + Z**2 / 4) ** 0.5 / (rows + Z**2)
    return Estimate(
        float(count / rows), float(max(middle - reach, 0)), float(min(middle + reach, 1))
    )


@np.errstate(all="ignore")
def auc(counts: Any) -> Estimate:
    """With DeLong's interval. A cell's rows count as tied, and `error` is the most that costs."""
    sizes, (negatives, positives) = counts.sum(1), (shares := counts / counts.sum(1, keepdims=True))
    below = shares.cumsum(1) - shares / 2
    value = positives @ below[0]
    spreads = negatives @ (1 - below[1] - value) ** 2, positives @ (below[0] - value) ** 2
    found = around(value, np.sum(spreads / (sizes - 1.0)), 0, 1)
    return found if found is NONE else found.within(negatives @ positives / 2)


def average_precision(counts: Any) -> Estimate:
    """The area under the precision-recall curve, in steps as scikit-learn takes it."""
    negatives, positives = counts[:, counts[1] + counts[0] > 0][:, ::-1].astype(float)
    if not positives.any():
        return NONE
    false, true, weights = negatives.cumsum(), positives.cumsum(), positives / positives.sum()
    earliest = true - (positives - 1).clip(0)
    value, best, worst = (
        weights @ (hits / (hits + misses).clip(1))
        for hits, misses in ((true, false), (true, false - negatives), (earliest, false))
    )
    return Estimate(float(value)).within(max(best - value, value - worst))


def at_threshold(below: Any, above: Any) -> dict[str, Estimate]:
    """From each class's rows on the two sides of a threshold."""
    return {
        "sensitivity": share(above[1], above[1] + below[1]),
        "specificity": share(below[0], above[0] + below[0]),
        "ppv": share(above[1], above.sum()),
        "npv": share(below[0], below.sum()),
    }


def recalibration_sums(z: Numbers, rows: Any, events: Any, line: Numbers) -> Numbers:
    """The gradients and Hessians of two logistic regressions of the class on the log-odds `z`.

    `line` has the intercept of one whose slope is 1, and then the other's intercept and slope.
    """
    shifted, free = special.expit(line[0] + z), special.expit(line[1] + line[2] * z)
    residuals, bends = events - rows * free, rows * free * (1 - free)
    first = [np.sum(events - rows * shifted), np.sum(rows * shifted * (1 - shifted))]
    return np.array([*first, residuals.sum(), residuals @ z, bends.sum(), bends @ z, bends @ z**2])


@np.errstate(all="ignore")
def _newton(sums: Numbers) -> tuple[Numbers, Numbers]:
    """The step from a line with these sums, and the variances of its three numbers."""
    g, h, g0, g1, h00, h01, h11 = sums
    size = h00 * h11 - h01**2 if h00 * h11 - h01**2 > 1e-10 * h00 * h11 else np.nan
    step = [g / h, (h11 * g0 - h01 * g1) / size, (h00 * g1 - h01 * g0) / size]
    return np.array(step), np.array([1 / h, h11 / size, h00 / size])


def recalibration_line(z: Numbers, counts: Any) -> Numbers:
    line, rows = np.zeros(3), counts.sum(0)
    for _ in range(_STEPS):
        step = np.nan_to_num(
            _newton(recalibration_sums(z, rows, counts[1], line))[0], posinf=0, neginf=0
        )
        line += np.r_[step[0].clip(-2, 2), step[1:]]
        if abs(step).max() < 1e-9:
            break
    return line


def calibration(line: Numbers, sums: Numbers) -> dict[str, Estimate]:
    """After one more step from `line`. A fit that has not converged gives nothing."""
    step, variances = _newton(sums)
    has_converged = abs(step) < 0.05 * (1 + abs(line))
    values = np.where(has_converged & (variances > 0) & (variances < 1e6), line + step, np.nan)
    return {
        "calibration_slope": around(values[2], variances[2]),
        "calibration_intercept": around(values[0], variances[0]),
    }


def error_sums(predicted: Numbers, y: Numbers) -> Numbers:
    errors, z = y - predicted, predicted
    powers = [abs(errors).sum(), errors @ errors, np.sum(errors**4)]
    return np.array([len(y), *powers, y.sum(), y @ y, z.sum(), z @ z, y @ z])


@np.errstate(all="ignore")
def of_errors(sums: Numbers, unit: float) -> dict[str, Estimate]:
    """The scores of a regression. Its label is `unit` times the one in the `error_sums`."""
    n, absolute, squares, fourths, y, yy, z, zz, yz = sums
    of_y, of_z, of_both = yy - y * y / n, zz - z * z / n, yz - y * z / n
    slope = of_both / of_z if of_z > 1e-10 * zz else np.nan
    squared, bias = mean(n, squares, fourths), (y - z) / n
    return {
        "rmse": squared.mapped(lambda x: unit * x**0.5),
        "mae": mean(n, absolute, squares).mapped(lambda x: unit * x),
        "r2": around(1 - squares / of_y if of_y > 1e-12 * yy else np.nan, np.nan),
        "calibration_slope": around(slope, (of_y - slope * of_both) / (n - 2) / of_z),
        "calibration_intercept": around(unit * bias, unit**2 * (squares / n - bias**2) / (n - 1)),
    }
