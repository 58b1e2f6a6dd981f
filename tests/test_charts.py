"""Where a chart puts its lines, and which values it holds."""

import base64
import csv
import io
import re

import numpy as np
import pytest

from covey.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, chart


def points_of(path):
    return np.array(re.findall(r"([-\d.]+) ([-\d.]+)", path), float)


def saved(drawn):
    text = base64.b64decode(drawn.link.partition(",")[2]).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize("title", ["", "Loss"])
@pytest.mark.parametrize(
    "values",
    [
        [0],
        [5, 5],
        [-3, -3],
        [1, np.nan, 2],
        [1e-300, 2e-300],
        [-1e308, 1e308],
        [1e9, 1e9 + 0.01],
        [5e-324],
        [1e-140, 1e308],
        [0, 1e-3, 50],
        [np.inf, 0.999, 1],
        [2**64 - 1, -1],
    ],
    ids=str,
)
def test_any_curve_stays_within_its_axes(values, title):
    drawn = chart(title, [Series("", values, 0)])
    points = points_of(drawn.paths[0])
    assert len(points) == np.isfinite(values).sum()
    assert ((points >= (LEFT, TOP)) & (points <= (RIGHT, BOTTOM))).all()
    assert 2 <= len({label for _, label in drawn.up}) == len(drawn.up) <= 7


def test_a_long_run_is_thinned_and_keeps_its_spike():
    values = np.zeros(100_000)
    values[54_321] = 1
    drawn = chart("", [Series("", values.tolist(), 0)])
    (path,), rows = drawn.paths, saved(drawn)
    assert (drawn.is_thinned, ["54322", "1.0"] in rows, len(rows) < 13_000) == (True,) * 3
    assert path.count("L") < 1000
    assert f" {TOP}.0" in path


@pytest.mark.parametrize("values", [[0.884, 0.889], [0.995, 1], [2000, 2011], [-3.01, -3]], ids=str)
def test_a_small_move_looks_small(values):
    drawn = chart("AUC", [Series("", values, 0)])
    assert np.ptp(points_of(drawn.paths[0])[:, 1]) < (BOTTOM - TOP) / 15
    assert max(values) > 1 or float(drawn.up[-1][1]) <= 1


def test_only_losses_that_lie_far_apart_have_a_log_scale():
    falling = [Series("", [100, 10, 1, 0.1], 0, spreads=[1, 1, 5, 1])]
    drawn = chart("Test loss", falling)
    assert np.ptp(np.diff(points_of(drawn.paths[0])[:, 1])) < 0.2
    assert dict(map(reversed, drawn.up))["10"] == pytest.approx(
        points_of(drawn.paths[0])[1, 1], 0.01
    )
    assert points_of(drawn.bands[0])[:, 1].max() == BOTTOM
    assert not chart("Accuracy", falling).is_log
    assert not chart("Loss", [Series("", [0.7, 0.3], 0)]).is_log


def test_a_line_joins_the_scored_rounds_and_no_value_is_made_up():
    values = np.full(26, np.nan)
    values[[4, 9, 14, 24, 25]] = 1, 2, 3, 5, 6
    drawn = chart("", [Series("a", values.tolist(), 0)])
    assert re.sub("[^ML]", "", drawn.paths[0]) == "MLLML"
    assert [row[0] for row in saved(drawn)] == ["round", "5", "10", "15", "25", "26"]


def test_saved_values_are_exact_and_no_name_is_a_formula():
    series = [Series("=1+1", [1 / 3, -2], 0, spreads=[0.5, 0.25]), Series('@é,"x"', [7], 1)]
    drawn = chart("", series)
    assert saved(drawn) == [
        ["round", "'=1+1", "'=1+1, standard deviation", '\'@é,"x"'],
        ["1", repr(1 / 3), "0.5", "7.0"],
        ["2", "-2.0", "0.25", ""],
    ]
    assert drawn.stops[0].texts == ["0.333 ± 0.500", "7"]


def test_a_curve_is_wider_than_those_that_cover_it():
    curves = [[1, 2, 3], [3, 2, 1], [1, 2, 3.001], [1, 2]]
    first, other, second, third = chart("", [Series("", each, 0) for each in curves]).widths
    assert first > second > third == other == 0
