"""Each statistic equals an independent library's, computed on the pooled rows."""

import dataclasses
import itertools
from collections import Counter, defaultdict

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.metrics import roc_auc_score

import covey as cv
from covey import analytics
from covey.analytics.pools import UNMASKED
from covey.analytics.suppression import suppressed_cells

SHARES = [0, 0.1, 0.5, 0.9, 1]
TIMES = np.arange(1, 31)


def hospital(rows, seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(seed, 2, rows)
    columns = [a, 1e9 + a / 100 + rng.normal(0, 0.01, rows), rng.integers(18, 90, rows)]
    x = np.c_[*columns, rng.lognormal(0, 3, rows) * 1e-12, np.full(rows, 0.1)]
    x[rng.random(x.shape) < 0.1] = np.nan
    x[:, 2] = np.nan if seed == 1 else x[:, 2]
    ill = rng.random(rows) < 0.3
    return {
        "x": x,
        "ward": rng.integers(-1, 5, rows),
        "days": rng.integers(1, 40, rows),
        "ill": ill,
        "score": 1 / (1 + np.exp(-ill.astype(float) - rng.normal(size=rows))),
        "word": analytics.encode([f"wörd {n}" for n in rng.zipf(1.5, rows) % 90], 10),
        "patient": rng.integers(0, 3000, rows),
    }


SITES = [hospital(rows, seed) for seed, rows in enumerate([1300, 512, 3, 0])]
POOLED = {name: np.concatenate([site[name] for site in SITES]) for name in SITES[0]}
FRAME = pd.DataFrame(POOLED["x"])


def x_of(batch):
    return batch["x"]


def wide(batch):
    return jnp.tile(batch["x"], 500)


def cells(rows):
    return {
        "rows": analytics.count(rows),
        "histogram": analytics.histogram(rows, lambda b: b["x"][:, 2], range=(20, 80), bins=12),
        "wards": analytics.category_counts(rows, lambda b: b["ward"], categories=4),
        "curve": analytics.kaplan_meier(rows, lambda b: (b["days"], b["ill"]), times=TIMES),
        "auc": analytics.auc(rows, lambda b: (b["score"], b["ill"])),
    }


def everything(rows):
    return cells(rows) | {
        "moments": analytics.moments(rows, x_of),
        "extremes": analytics.extremes(rows, x_of),
        "quantiles": analytics.quantiles(rows, x_of, at=SHARES),
        "correlations": analytics.correlations(rows, x_of),
        "words": analytics.frequent_strings(rows, lambda b: b["word"], capacity=100),
        "patients": analytics.distinct(rows, lambda b: b["patient"]),
    }


def run(statistics, sites=SITES, unmasked=False, **options):
    algorithm = analytics.algorithm(statistics, **options)
    own = algorithm.client_state | {UNMASKED: np.bool(unmasked)}
    job = cv.Job(dataclasses.replace(algorithm, client_state=own), cv.data.from_clients(sites), 1)
    (record,) = cv.simulate(job).history
    assert record["left_out"] == 0
    return record | {"job": job}


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(np.array(actual, float), expected, rtol=tolerance)


@pytest.mark.parametrize("secure", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_statistic_equals_the_pooled_one(secure):
    found = run(everything, secure=secure)
    assert ("all that comes of the rows" in cv.explain(found["job"])) is secure
    assert found["rows"] == 1815

    moments = found["moments"]
    assert moments["count"] == FRAME.count().tolist()
    assert moments["missing"] == FRAME.isna().sum().tolist()
    close(moments["mean"], FRAME.mean(), 1e-14)
    close(moments["variance"], (FRAME - FRAME.median()).var())
    for name in ("min", "max"):
        expected = getattr(FRAME, name)()
        assert (abs(found["extremes"][name] - expected) <= 1e-7 * FRAME.std() * secure).all()
    errors = abs(np.array(found["quantiles"]) - FRAME.quantile(SHARES).T).max(axis=1)
    assert (errors <= 1e-7 * FRAME.std() + 1e-15 * FRAME.max()).all()
    assert found["quantiles"][2] == FRAME[2].quantile(SHARES).tolist()
    expected = (FRAME - FRAME.median()).corr()
    np.testing.assert_allclose(np.array(found["correlations"], float), expected, atol=1e-9)

    ages = FRAME[2].dropna()
    counts, edges = np.histogram(ages, 12, (20, 80))
    outside = {"below": (ages < 20).sum(), "above": (ages > 80).sum(), "hidden": 0}
    assert found["histogram"] == {"counts": counts.tolist(), "edges": edges.tolist()} | outside
    wards = Counter(POOLED["ward"].tolist())
    assert found["wards"]["counts"] == [wards[n] for n in range(4)]
    assert found["wards"]["other"] == wards[-1] + wards[4]

    words = Counter(bytes(word).rstrip(b"\0").decode() for word in POOLED["word"])
    assert analytics.decode(found["words"]) == words
    assert found["words"]["unlisted"] == 0
    close(found["patients"], pd.Series(POOLED["patient"]).nunique(), 0.02)
    close(found["auc"], roc_auc_score(POOLED["ill"], POOLED["score"]), 2e-4)

    days = scipy.stats.CensoredData.right_censored(POOLED["days"], ~POOLED["ill"])
    curve = scipy.stats.ecdf(days).sf
    close(found["curve"]["survival"], curve.evaluate(TIMES))
    upper = curve.confidence_interval(2 * scipy.stats.norm.cdf(1) - 1).high.evaluate(TIMES)
    close(found["curve"]["error"], upper - curve.evaluate(TIMES))


def test_min_cell_applies_to_pooled_rows_and_an_unmasked_client_keeps_its_own_in():
    def statistics(rows):
        return {
            "ones": analytics.count(rows, lambda b: b["n"] == 1),
            "cells": analytics.category_counts(rows, lambda b: b["n"], categories=3),
            "moments": analytics.moments(rows, lambda b: b["n"]),
            "extremes": analytics.extremes(rows, lambda b: b["n"]),
            "words": analytics.frequent_strings(rows, lambda b: b["word"], capacity=4),
            "curve": analytics.kaplan_meier(rows, lambda b: (b["n"], b["n"] >= 0), times=[0, 1, 2]),
            "auc": analytics.auc(rows, lambda b: (b["n"] / 2, b["n"] == 1)),
            "distinct": analytics.distinct(rows, lambda b: b["n"]),
            "ranks": analytics.quantiles(rows, lambda b: b["n"], at=[0.5, 0.95], passes=2),
        }

    numbers = [[0] * 5 + [1] * 2 + [2] * 3, [1, 1], [1] * 4]
    sites = [{"n": np.array(n), "word": analytics.encode(map(str, n), 4)} for n in numbers]
    found = run(statistics, sites, min_cell=3)
    assert found["cells"] == {"counts": [5, 8, 3], "other": 0, "hidden": 0}
    assert (found["ones"], found["moments"]["count"], found["moments"]["mean"]) == (8, 16, 14 / 16)
    assert (found["extremes"], found["distinct"]) == ({"min": None, "max": None}, None)
    assert analytics.decode(found["words"]) == {"0": 5, "1": 8, "2": 3}
    assert (found["curve"]["events"], found["ranks"], found["auc"]) == ([5, 8, 3], [1, None], 5 / 8)

    found = run(statistics, sites, unmasked=True, min_cell=3)
    assert found["cells"] == {"counts": [None] * 3, "other": None, "hidden": 16}
    assert (
        set(found["moments"].values()) == {found["ones"], found["auc"], *found["ranks"]} == {None}
    )
    assert (analytics.decode(found["words"]), found["curve"]["survival"]) == ({}, [None] * 3)


def test_one_rare_row_shows_in_no_statistic():
    """Cases 63 and 69."""

    def statistics(rows):
        return {
            "yes": analytics.count(rows, lambda b: b["x"][:, 0]),
            "cells": analytics.category_counts(rows, lambda b: b["x"][:, 0], categories=2),
            "means": analytics.moments(rows, x_of)["mean"],
            "pairs": analytics.correlations(rows, x_of),
            "words": analytics.frequent_strings(rows, lambda b: b["word"], capacity=4),
        }

    x = np.c_[np.arange(900) == 7, np.random.default_rng(0).normal(size=900)]
    words = analytics.encode(np.where(x[:, 0], "yes", "no"), 4)
    found = run(statistics, [{"x": x[i::3], "word": words[i::3]} for i in range(3)], min_cell=5)
    assert (found["yes"], found["cells"]["counts"]) == (None, [None, None])
    assert (found["cells"]["hidden"], found["words"]["unlisted"]) == (900, 900)
    assert found["means"] == [None, pytest.approx(x[:, 1].mean())]
    assert found["pairs"] == [[None, None], [None, pytest.approx(1)]]


def test_a_survival_curve_is_the_pooled_one_wherever_it_is_shown():
    """Case 61."""
    rng = np.random.default_rng(0)
    days, died = rng.integers(1, 32, 150), rng.random(150) < 0.7
    sites = [(days[i::4], died[i::4]) for i in range(4)]
    found = run(lambda rows: {"s": analytics.kaplan_meier(rows, times=TIMES)}, sites, min_cell=5)
    survival = np.array(found["s"]["survival"], float)
    shown = ~np.isnan(survival)
    curve = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(days, ~died)).sf
    close(survival[shown], curve.evaluate(TIMES)[shown])
    between = [np.histogram(days[x], [0, *TIMES[shown] + 0.5, 99])[0] for x in (died, ~died)]
    assert (shown.sum() >= 4, set(np.ravel(between)) & {1, 2, 3, 4}) == (True, set())


def test_no_small_cell_follows_from_the_cells_shown_and_their_total():
    tables = np.array([t for t in itertools.product(range(15), repeat=4) if 3 <= sum(t) <= 14])
    is_out = np.asarray(suppressed_cells(jnp.asarray(tables, "int32"), np.int32(3)))
    alike = defaultdict(list)
    for table, seen in zip(tables, np.where(is_out, -1, tables), strict=True):
        alike[*seen, table.sum()].append(table)
    for possible in map(np.array, alike.values()):
        is_known = (possible == possible[0]).all(0)
        assert not np.isin(possible[0][is_known], [1, 2]).any()
    assert not is_out[~np.isin(tables, [1, 2]).any(1)].any()


def test_noise_is_as_large_as_its_budget_demands():
    def statistics(rows):
        return {"cells": analytics.histogram(rows, range=(0, 1), bins=5000)}

    found = run(statistics, [np.full(50, 0.5)] * 4, epsilon=1.0)
    deviation = 2 * cv.privacy.noise_multiplier(epsilon=1.0, delta=1e-9) / np.sqrt(15 / 16)
    counts = np.array(found["cells"]["counts"])
    close(np.delete(counts, 2500).std(), deviation, 0.05)
    assert abs(counts[2500] - 200) < 4 * deviation
    assert 0.99 < found["epsilon"] <= 1


@pytest.mark.slow
def test_slight_noise_leaves_the_statistics_near():
    def statistics(rows):
        return cells(rows) | {"age": analytics.moments(rows, lambda b: b["x"][:, 2], range=(0, 99))}

    found, exact = run(statistics, epsilon=200, secure=True), run(cells)
    close(found["age"]["mean"], FRAME[2].mean(), 0.01)
    close(found["age"]["variance"], FRAME[2].var(), 0.03)
    close(found["auc"], exact["auc"], 0.05)
    close(found["curve"]["survival"], exact["curve"]["survival"], 0.03)
    close(found["wards"]["counts"], exact["wards"]["counts"], 0.02)
    assert found["rows"] != exact["rows"]


@pytest.mark.parametrize("count", [0, 1, 40, 200_000])
def test_distinct_counts_over_a_wide_range(count):
    values = np.tile(np.arange(count), 2)
    close(
        run(lambda rows: {"n": analytics.distinct(rows)}, np.array_split(values, 3))["n"],
        count,
        0.03,
    )


def test_strings_beyond_the_capacity_are_unlisted_and_never_wrong():
    sites = [analytics.encode([f"{site}.{n}" for n in range(300)] * 2, 8) for site in range(3)]
    for capacity, least in ((900, 900), (500, 0)):
        found = run(
            lambda r, c=capacity: {"w": analytics.frequent_strings(r, each=300, capacity=c)}, sites
        )["w"]
        strings = analytics.decode(found)
        assert len(strings) >= least
        assert set(strings.values()) <= {2}
        assert found["unlisted"] == 1800 - 2 * len(strings)


@pytest.mark.parametrize(
    "options", [{}, {"secure": True}, {"epsilon": 3}], ids=["plain", "secure", "noise"]
)
def test_an_event_other_than_0_and_1_gives_no_curve(options):
    sites = [(np.arange(300.0), np.full(300, status)) for status in (1, 2, 1)]
    with pytest.warns(cv.CoveyWarning, match="some events are neither 0 nor 1"):
        found = run(lambda rows: {"s": analytics.kaplan_meier(rows, times=[9])}, sites, **options)
    assert found["s"]["survival"] is None


def test_whole_numbers_that_a_float_would_round_give_no_statistic():
    def statistics(start):
        return lambda rows: {"m": analytics.moments(rows, lambda n: n - start)}

    sites = [np.array([2**53 + 1]), np.array([2**53 + 3])]
    with pytest.warns(cv.CoveyWarning, match="subtract a starting value"):
        assert run(statistics(0), sites)["m"]["mean"] is None
    assert run(statistics(2**53), sites)["m"]["variance"] == 2


def test_a_statistic_runs_in_any_program(program):
    mean = program("{float32*}@CLIENTS")(lambda rows: analytics.moments(rows))
    assert mean([[1.0, np.nan], [], [2.0, 6.0]]) == pytest.approx(
        {"count": 3, "missing": 1, "hidden": 0, "mean": 3, "variance": 7}
    )


@pytest.mark.parametrize(
    ("statistic", "options", "message"),
    [
        (analytics.moments, {}, "takes one array"),
        (lambda rows: analytics.moments(rows, lambda b: b["age"]), {}, "`of` failed"),
        (lambda rows: analytics.moments(rows, x_of), {"epsilon": 1}, "cannot be given noise"),
        (lambda rows: analytics.histogram(rows, x_of, range=(1, 1)), {}, "`range` must be"),
        (
            lambda rows: analytics.histogram(rows, x_of, range=(0, 1), bins=10**8),
            {},
            "`bins` may be",
        ),
        (lambda rows: analytics.histogram(rows, wide, range=(0, 1), bins=2**20), {}, "cells"),
        (lambda rows: analytics.correlations(rows, wide), {}, "cells"),
        (lambda rows: analytics.quantiles(rows, wide, at=[0.5] * 9), {}, "cells"),
        (lambda rows: analytics.quantiles(rows, x_of, at=np.zeros(10**6)), {}, "at most 1,024"),
        (lambda rows: analytics.kaplan_meier(rows, times=range(10**10)), {}, "`times` may be"),
        (lambda rows: analytics.category_counts(rows, categories=10**9), {}, "`categories` may"),
        (lambda rows: analytics.frequent_strings(rows, each=10**9), {}, "`each` may be"),
        (lambda rows: analytics.frequent_strings(rows, x_of, capacity=10**9), {}, "`capacity` may"),
        (lambda rows: analytics.encode(["a"], 10**10), {}, "`length` may be"),
        (analytics.count, {"min_cell": 2**40}, "`min_cell` may be"),
        (analytics.count, {"epsilon": 1, "delta": 0.9}, "`delta` may be at most 0.001"),
        (lambda rows: analytics.quantiles(rows, x_of, at=[50]), {}, "shares from 0 to 1"),
        (lambda rows: analytics.auc(rows, x_of), {}, "a tuple of 2"),
        (lambda rows: analytics.kaplan_meier(rows, times=[2, 1]), {}, "rising"),
        (lambda rows: analytics.frequent_strings(rows, x_of), {}, "encode"),
        (lambda rows: analytics.count([1]), {}, "takes the clients' rows"),
    ],
)
def test_mistakes_name_the_way_out(statistic, options, message):
    with pytest.raises(cv.CoveyError, match=message):
        run(lambda rows: {"found": statistic(rows)}, **options)
