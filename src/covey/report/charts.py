"""Where a chart's lines and ticks go. The template draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.report import runs

WIDTH, HEIGHT = 460, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 446, 12, 214
_MOST_POINTS = 800
_FARTHEST = 1e150  # beyond which the span of a chart could overflow


@dataclass(frozen=True)
class Series:
    """One curve: a value for each round from 1, or NaN. A mean of runs also has `spreads`."""

    label: str
    values: Sequence[float]
    color: int
    dashed: bool = False
    spreads: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    """A chart, laid out for the template.

    `paths` and `bands` have SVG path data for each series. `across` and `up` have the ticks of the
    two axes, each as its position and its label.
    """

    title: str
    series: list[Series]
    paths: list[str]
    bands: list[str]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


def chart(
    title: str, series: list[Series], label: Callable[[float], str] | None = None
) -> Chart | None:
    """Lay out a line chart, or return None if there is nothing to draw."""
    series = [each for each in series if np.isfinite(each.values).any()]
    if not series:
        return None
    values = [np.clip(each.values, -_FARTHEST, _FARTHEST) for each in series]
    edges = list(map(_edges, series))
    rounds, everything = max(map(len, values)), np.concatenate([*values, *(e[1] for e in edges)])
    ticks = _ticks(float(np.nanmin(everything)), float(np.nanmax(everything)))
    digits = min(
        max(math.ceil(math.log10(max(map(abs, ticks)) / (ticks[1] - ticks[0]))) + 1, 4), 12
    )

    def x(round: float) -> float:
        return LEFT + (RIGHT - LEFT) * ((round - 1) / (rounds - 1) if rounds > 1 else 0.5)

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0])

    def path(values: Sequence[float]) -> str:
        steps, is_open = [], False
        for i in _thinned(np.asarray(values)):
            if is_known := math.isfinite(values[i]):  # a point by itself is a dot
                point = f"{x(i + 1):.1f} {y(values[i]):.1f}"
                steps.append(f"L{point}" if is_open else f"M{point}h0")
            is_open = is_known
        return "".join(steps)

    def band(places: np.ndarray, heights: np.ndarray) -> str:
        points = (f"{x(i + 1):.1f} {y(at):.1f}" for i, at in zip(places, heights, strict=True))
        return f"M{'L'.join(points)}Z" if len(places) else ""

    marks = {
        1,
        *(tick for tick in _ticks(0, rounds) if tick % 1 == 0 and rounds / 10 < tick <= rounds),
    }
    across = [(x(mark), runs.number(int(mark))) for mark in sorted(marks)]
    up = [(y(tick), label(tick) if label else f"{tick:,.{digits}g}") for tick in ticks]
    paths, bands = [path(each.tolist()) for each in values], [band(*each) for each in edges]
    return Chart(title, series, paths, bands, across, up)


def _edges(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The outline of the band of one spread around a series, as positions and values."""
    means, spreads = np.array(series.values), np.array(series.spreads)
    places = np.array([i for i in _thinned(spreads) if np.isfinite(spreads[i])], int)
    heights = np.r_[means[places] + spreads[places], (means[places] - spreads[places])[::-1]]
    return np.r_[places, places[::-1]], heights.clip(-_FARTHEST, _FARTHEST)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers at equal steps, from at most `low` to at least `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-100):
        margin = abs(high) / 10 or 1
        low, high = low - margin * (low != 0), high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5.001)
    return [
        n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]


def _thinned(values: np.ndarray) -> list[int]:
    """The indices to draw. A long run keeps each stretch's lowest and highest, so spikes show."""
    if len(values) <= _MOST_POINTS:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), _MOST_POINTS // 2):
        kept |= {stretch[np.argmin(values[stretch])], stretch[np.argmax(values[stretch])]}
    return sorted(map(int, kept))
