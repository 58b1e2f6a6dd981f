"""A model's matrix at one site, in a basis that is orthonormal over the rows of all sites.

Sums in that basis are of like size, whatever the columns' units, so they keep their digits through
masking. It also leaves the fit as exact as one by QR, where sums of the raw columns' products would
lose twice as many digits to columns that are nearly dependent.
"""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError, first_of
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.formulas.terms import Formula
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.columns import power_sums
from covey.tabular.methods.correlations import LEVERAGE
from covey.tabular.methods.influence import are_decided, few_decide, is_large, large_shares
from covey.tabular.methods.train import ROWS_A_PARAMETER
from covey.tabular.spool import Kept, Spool
from covey.tabular.sums import Steps, alone, summed, summed_exactly

_DEPENDENT = 1e-11  # of a column's length, left once the earlier ones are taken out, as in R's glm
_LEAST_PIVOT = 1e-13  # of a sum of squares, below which it is rounding
_SOUND_PIVOT = 1e-5


class Design:
    """Iterating gives blocks of the matrix, with a line for each coefficient, and their rows.

    `to_params` takes a vector in its basis to the formula's coefficients. `weights` average 1 over
    all sites, once they are divided by `mean_weight`. `moments` has the mean and the deviation of
    each further column that `of` was given.
    """

    def __init__(self, cases: Cases, formula: Formula, weights: Numbers) -> None:
        self.cases, self.pool, self.weights = cases, cases.pool, weights
        coefficients = formula.coefficients()
        self.names, self.size = [each.name for each in coefficients], len(coefficients)
        self.has_intercept = not coefficients[0].parts
        # Blocks are made anew for each pass, until their basis is known.
        self._blocks: Callable[[], Iterable[Kept]] = lambda: cases.matrices(formula, coefficients)
        self._transforms: list[Callable[[Numbers, slice], Numbers]] = []

    def __iter__(self) -> Iterator[tuple[Numbers, slice]]:
        start = 0
        for block in map(np.asarray, self._blocks()):
            rows = slice(start, start := start + block.shape[1])
            for transform in self._transforms:
                block = transform(block, rows)
            yield block, rows

    @classmethod
    def of(
        cls,
        cases: Cases,
        formula: Formula,
        weights: Numbers,
        *others: Numbers,
        strata: NDArray[np.int64] | None = None,
    ) -> Steps["Design"]:
        """Refuses a matrix that is not of full rank, or in which a few rows decide a coefficient.

        With `strata`, columns are taken about their means in each, and rows in stratum 0 are 0.
        """
        self = cls(cases, formula, weights)
        if self.pool.has_rules and not self.pool.is_pooled:  # a site's sums leave only once checked
            own = cls(cases, formula, weights)
            alone(own._standardise((), strata, max(len(cases.rows), 1)))
            yield from own.refuse_influence(own.weights)
        lengths = yield from self._standardise(others, strata, cases.count)
        for i in np.flatnonzero(lengths * _DEPENDENT >= 1):
            raise CoveyError(f"`{self.names[i]}` is the same in all of these rows. Leave it out.")
        yield from self._orthonormalise(
            lengths, "within each site and stratum" * (strata is not None)
        )
        spool = Spool()
        kept = [spool.keep(block) for block, _ in self]
        self._blocks, self._transforms = lambda: kept, []
        if self.pool.is_pooled:
            yield from self.refuse_influence(self.weights, cases.count * np.eye(self.size))
        return self

    def products(self, weights: Numbers) -> Numbers:
        """This site's sum of each row's outer product, times its weight."""
        return sum((products_of(z, weights[rows]) for z, rows in self), np.zeros((self.size,) * 2))

    def refuse_influence(self, weights: Numbers, products: Numbers | None = None) -> Steps[None]:
        """Refuse if a row has a leverage near 1, or a few have most of an estimate's variance.

        `weights` are the rows' working weights, and `products` the pooled ones under those. A row's
        prior weight counts twice in the variance, since the analyst may have chosen it.
        """
        if not (pool := self.pool).has_rules:
            return
        products = products if pool.is_pooled and products is not None else self.products(weights)
        inverse = np.linalg.pinv(products, 1e-12, hermitian=True)
        units = self.to_params / abs(self.to_params).max(1, keepdims=True)
        pulls, spreads = units @ inverse, weights * self.weights
        if self._is_weighted or not pool.is_pooled:
            products = self.products(spreads)
            products = (yield from summed(products))[0] if pool.is_pooled else products
        variances = ((pulls @ products) * pulls).sum(1, keepdims=True).clip(1e-300)
        own = np.zeros((3, self.size), np.int64)
        # A row's squared length bounds its shares and its leverage, and clears most rows at once.
        reach = (pulls**2).sum(1, keepdims=True) / variances, np.linalg.eigvalsh(inverse)[-1]
        bounds = np.maximum(spreads * reach[0].max(), weights * reach[1])
        for z, rows in self:
            lengths = np.einsum("ij,ij->j", z, z)
            at = np.flatnonzero(is_large(lengths * bounds[rows], pool.least))
            shares = (pulls @ (z := z[:, at])) ** 2 * spreads[rows][at] / variances
            own[:2] += large_shares(shares, pool.least)
            is_lever = ((inverse @ z) * z).sum(0) * weights[rows][at] > LEVERAGE
            own[2] += np.bincount(shares[:, is_lever].argmax(0), minlength=self.size)
        refused = yield from pool.judged(own, lambda x: few_decide(x[:2], pool.least) | (x[2] > 0))
        if refused.any():
            raise CoveyError(
                f"the model is refused, since {pool.few} would decide the estimate of "
                f"`{self.names[np.flatnonzero(refused)[-1]]}`. Leave that term out, take the "
                f"logarithm of a skewed number, or choose more rows{pool.or_mask}."
            )

    def refuse_outliers(self, squares: Numbers) -> Steps[None]:
        """Refuse if a few rows have nearly all of the squared residuals, whose sum is shown."""
        pool, rows = self.pool, self.cases.count if self.pool.is_pooled else len(squares)
        squares = squares * (rows >= 4 * pool.least)  # below which a few always have most of it
        if pool.has_rules and (
            yield from are_decided(pool, squares, np.zeros(len(squares), int), 1)
        ):
            raise CoveyError(
                f"the model is refused, since it misses only {pool.few}, or misses those by far. "
                "Look for an error in the outcome, take its logarithm, or leave a term out."
            )

    def leading(self, step: Numbers) -> str:
        """The coefficients that a step moves most, in words."""
        moves = abs(self.to_params @ step) * self._scales
        moves[: self.has_intercept and self.size > 1] = 0
        order = np.argsort(-moves, kind="stable")
        return first_of([f"`{self.names[i]}`" for i in order if not moves[i] < moves.max() / 3], 3)

    def _standardise(
        self, others: tuple[Numbers, ...], strata: NDArray[np.int64] | None, count: int
    ) -> Steps[Numbers]:
        """Over `count` rows. Returns each column's length before, in units of its length now."""
        own, is_centred = np.full((self.size, 2), Fraction(0)), strata is not None
        for x, _ in self:
            own += [power_sums(line, name) for line, name in zip(x, self.names, strict=True)]
        more = [total for x in (self.weights, *others) for total in power_sums(x, "a column")]
        totals = iter((yield from summed_exactly([*own.ravel(), *more])))
        moments = [
            (a / count, max(b - a**2 / count, Fraction(0)) / count)
            for a, b in zip(totals, totals, strict=True)
        ]
        means, variances = np.array(moments, float).T
        self.mean_weight, self._is_weighted = means[self.size] or 1.0, bool(variances[self.size])
        self.weights = self.weights / self.mean_weight
        self.moments = list(
            zip(means[self.size + 1 :], variances[self.size + 1 :] ** 0.5, strict=True)
        )
        means, deviations = means[: self.size], variances[: self.size] ** 0.5
        centres, lengths = means * (self.has_intercept or is_centred), np.hypot(means, deviations)
        centres[: self.has_intercept] = 0
        scales = np.hypot(means - centres, deviations)
        is_flat = scales <= _DEPENDENT * lengths
        self._scales = np.where(is_flat, np.maximum(lengths, 1), scales)
        self._transforms.append(lambda x, _: (x - centres[:, None]) / self._scales[:, None])
        self.to_params = np.diag(1 / self._scales)
        self.to_params[0] -= centres / self._scales * self.has_intercept
        if strata is not None:
            self._centre_within(strata)
        return np.where(is_flat, np.inf, lengths / self._scales)

    def _centre_within(self, strata: NDArray[np.int64]) -> None:
        sums = np.zeros((self.size, strata.max(initial=0) + 1))
        for z, rows in self:
            sums += [np.bincount(strata[rows], line, sums.shape[1]) for line in z]
        means = sums / np.bincount(strata, minlength=sums.shape[1]).clip(1)
        self._transforms.append(lambda z, rows: (z - means[:, strata[rows]]) * (strata[rows] > 0))

    def _orthonormalise(self, lengths: Numbers, where: str) -> Steps[None]:
        """By Cholesky's method, and once more if the first pass may have lost digits."""
        whole = np.eye(self.size)

        def whitening(upper: Numbers) -> Numbers:
            return np.linalg.inv(_cholesky(symmetric(upper) / self.cases.count))

        for _ in range(2):
            step = yield from summed(upper_of(self.products(self.weights)), then=whitening)
            whole = whole @ step
            self._transforms.append(lambda z, _, step=step: step.T @ z)  # type: ignore[misc]
            if step.diagonal().max() ** -2 > _SOUND_PIVOT:
                break
        for i in np.flatnonzero(1 / whole.diagonal() < _DEPENDENT * lengths):
            parts = np.flatnonzero(abs(whole[:i, i]) > 1e-4 * whole[i, i])
            others = first_of([f"`{self.names[j]}`" for j in parts], 6)
            what = f"follows from {others}" if others else "does not vary"
            raise CoveyError(
                f"the model is not of full rank, since `{self.names[i]}` {what} "
                f"{where or 'in these rows'}. Leave a term out."
            )
        self.to_params = self.to_params @ whole


def refuse_if_large(cases: Cases, size: int, own: int) -> Steps[None]:
    """A model may have one coefficient for three of the rows that a reader sees sums of."""
    pool, least = cases.pool, ROWS_A_PARAMETER * size
    if cases.count <= size:
        raise CoveyError(
            f"the model has {size} coefficients and {cases.count} rows. Use fewer terms."
        )
    least = max(least, pool.least)
    if (
        pool.has_rules
        and (yield from pool.judged(np.array([own]), lambda n: is_small(n, least)))[0]
    ):
        raise CoveyError(
            f"the model is refused, since its {size} coefficients need {least:,} rows"
            f"{' at each site' * (not pool.is_pooled)}. Use fewer terms{pool.or_mask}."
        )


def products_of(z: Numbers, weights: Numbers) -> Numbers:
    """The weighted sum of the outer products of `z`'s columns."""
    if weights.min(initial=0) < 0:
        return np.asarray((z * weights) @ z.T)
    return np.asarray((scaled := z * np.sqrt(weights)) @ scaled.T)  # of which BLAS does only half


def upper_of(matrix: Numbers) -> Numbers:
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper: Numbers) -> Numbers:
    matrix = np.zeros((size := int((2 * len(upper)) ** 0.5), size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T


def _cholesky(products: Numbers) -> Any:
    """The upper factor, with a tiny pivot where a column follows from the earlier ones."""
    factor = np.zeros_like(products)
    for i in range(len(products)):
        left = products[i, i:] - factor[:i, i] @ factor[:i, i:]
        left[0] = max(left[0], _LEAST_PIVOT)
        factor[i, i:] = left / left[0] ** 0.5
    return factor
