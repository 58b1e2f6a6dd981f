"""Where a chart's lines and ticks go, and its values. The template draws them."""

import base64
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.job.best import direction_of
from covey.report.runs import number
from covey.tabular.expressions import Numbers
from covey.tabular.numbers import in_csv

WIDTH, HEIGHT = 460, 254
LEFT, RIGHT, TOP, BOTTOM = 66, 446, 12, 214
_MOST_POINTS = 800  # of a line
_MOST_VALUES = 12_000  # of a chart, that can be pointed at and saved
_FARTHEST = 1e150  # beyond which the span of a chart could overflow
_LEAST_SPAN = 0.1  # of an axis, as a share of its largest value
_LOG_FROM = 20  # the ratio of the highest loss to the lowest
_NEAR, _WIDER, _WIDEST = 1.5, 4.0, 14.0  # in the picture's units, for lines that coincide


@dataclass(frozen=True)
class Series:
    """One curve: a value for each round from 1, or NaN. A mean of runs also has `spreads`."""

    label: str
    values: Sequence[float]
    color: int
    dashed: bool = False
    spreads: Sequence[float] = ()


class Stop(NamedTuple):
    """A place that a reader can point at, and its values in words. With no `y` it is a round."""

    x: float
    y: float | None
    heading: str
    texts: list[str]


@dataclass(frozen=True)
class Chart:
    """A chart, laid out for the template.

    `paths` and `bands` have SVG path data for each series, and `widths` how much wider than usual
    its line is. `across` and `up` have the ticks of the two axes, each as its position and its
    label. `link` holds the values of the `stops` as a CSV file.
    """

    title: str
    series: list[Series]
    paths: list[str]
    bands: list[str]
    widths: list[float]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    is_log: bool
    is_thinned: bool
    stops: list[Stop]
    link: str


def chart(
    title: str, series: list[Series], label: Callable[[float], str] | None = None
) -> Chart | None:
    """Lay out a line chart, or return None if there is nothing to draw.

    If the title names a loss, and its values lie far apart, the scale is logarithmic.
    """
    series = [each for each in series if np.isfinite(np.array(each.values, float)).any()]
    if not series:
        return None
    rounds = max(len(each.values) for each in series)
    exact, spreads = (
        _padded([getattr(s, n) for s in series], rounds) for n in ("values", "spreads")
    )
    values, reach = exact.clip(-_FARTHEST, _FARTHEST), spreads.clip(0, _FARTHEST)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    is_log = has_log_scale(title, low, high)
    top = float(np.nanmax([values, values + reach]))
    if is_log:
        ticks = _log_ticks(low, top)
    else:
        ticks = _ticks(*_widened(float(np.nanmin([values, values - reach])), top))

    def x(round: Any) -> Any:
        return LEFT + (RIGHT - LEFT) * ((round - 1) / (rounds - 1) if rounds > 1 else 0.5)

    def y(value: Any) -> Any:
        scale: Any = np.log if is_log else np.asarray
        at, first, last = map(scale, (np.maximum(value, ticks[0]), ticks[0], ticks[-1]))
        return BOTTOM - (BOTTOM - TOP) * (at - first) / (last - first)

    def path(heights: Numbers) -> str:
        pieces = ("L".join(_points(x, heights, piece)) for piece in _pieces(heights))
        return "".join(f"M{piece}" + "h0" * ("L" not in piece) for piece in pieces)  # h0 is a dot

    def band(upper: Numbers, lower: Numbers) -> str:
        places = _thinned(upper)
        points = [*_points(x, upper, places), *_points(x, lower, places[::-1])]
        return f"M{'L'.join(points)}Z" if points else ""

    marks = (tick for tick in _ticks(0, rounds) if tick % 1 == 0 and rounds / 10 < tick <= rounds)
    listed, text = _listed(exact), label or number
    stops = [
        Stop(
            round(x(i + 1), 1),
            None,
            f"Round {i + 1:,}",
            [_in_words(float(a), float(b), text) for a, b in np.c_[exact[:, i], spreads[:, i]]],
        )
        for i in listed
    ]
    return Chart(
        title,
        series,
        list(map(path, y(values))),
        list(map(band, y(values + reach), y(values - reach))),
        _widths(y(values)[:, listed]),
        [(x(mark), number(int(mark))) for mark in sorted({1, *marks})],
        [(float(y(tick)), label(tick) if label else _tick_label(tick)) for tick in ticks],
        is_log,
        len(listed) < int((~np.isnan(exact)).any(0).sum()),
        stops,
        _data(title, series, exact, spreads, listed),
    )


def csv_link(rows: Iterable[Sequence[Any]]) -> str:
    """A link that holds a CSV file, so that a page is one file and saving needs no script."""
    return f"data:text/csv;base64,{base64.b64encode(in_csv(rows)).decode()}"


def _data(
    title: str, series: list[Series], values: Numbers, spreads: Numbers, listed: list[int]
) -> str:
    heading, columns = ["round"], []
    for each, own, spread in zip(series, values[:, listed], spreads[:, listed], strict=True):
        name, count = each.label or title, 1 + bool(len(each.spreads))
        heading += [name, f"{name}, standard deviation"][:count]
        columns += [own.tolist(), spread.tolist()][:count]
    cells = ([None if math.isnan(x) else x for x in column] for column in columns)
    return csv_link([heading, *zip((i + 1 for i in listed), *cells, strict=True)])


def _in_words(value: float, spread: float, text: Callable[[float], str]) -> str:
    if math.isnan(value):
        return number(None)
    return text(value) + ("" if math.isnan(spread) else f" ± {text(spread)}")


def _tick_label(tick: float) -> str:
    return f"{tick:,.0f}" if 1000 <= abs(tick) < 1e6 else f"{tick:.4g}"


def _padded(rows: Sequence[Sequence[float]], length: int) -> Numbers:
    """With NaN for all that is absent or not finite."""
    table = np.full((len(rows), length), np.nan)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)] = row
    return np.where(np.isfinite(table), table, np.nan)


def _points(x: Callable[[int], float], heights: Numbers, places: list[int]) -> list[str]:
    return [f"{x(i + 1):.1f} {heights[i]:.1f}" for i in places]


def _widened(low: float, high: float) -> tuple[float, float]:
    """An axis's ends, so far apart that a small move looks small. A share stays within 1."""
    size = max(abs(low), abs(high))
    if size < 1 / _FARTHEST:
        return 0, 1
    span = max(high - low, _LEAST_SPAN * size)
    last = min((low + high + span) / 2, 1 if high <= 1 else math.inf)
    return last - span, last


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers at equal steps, from at most `low` to at least `high`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 5.001)
    return [
        n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]


def has_log_scale(title: str, low: float, high: float) -> bool:
    return direction_of(title) == "min:" and 1 / _FARTHEST < low <= high / _LOG_FROM


def _log_ticks(low: float, high: float) -> list[float]:
    """The same for a log scale: powers of ten, and three times each if there are few."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / 6)
    powers = [10.0**power for power in range(first, last + step, step)]
    ticks = sorted(powers + [3 * power for power in powers[:-1] if last - first <= 3])
    return ticks[int(ticks[1] <= low) : len(ticks) - (ticks[-2] >= high)]


def _pieces(values: Numbers) -> list[list[int]]:
    """The indices to draw, line by line. Lines break where a value was due and is lacking.

    A score that comes only in every fifth round is due only then.
    """
    (known,) = np.nonzero(~np.isnan(values))
    gaps, drawn = np.diff(known), np.array(_thinned(values))
    starts = known[1:][gaps > np.median(gaps)] if len(gaps) else known[1:]
    pieces = np.split(drawn, np.unique(np.searchsorted(drawn, starts)))
    return [piece.tolist() for piece in pieces if len(piece)]


def _thinned(values: Numbers, most: int = _MOST_POINTS) -> list[int]:
    """The indices of values. A long run keeps each stretch's lowest and highest, so spikes show."""
    (known,) = np.nonzero(~np.isnan(values))
    if len(known) <= most:
        return list(map(int, known))
    kept = {known[0], known[-1]}
    for stretch in np.array_split(known, max(most // 2, 1)):
        kept |= {stretch[np.argmin(values[stretch])], stretch[np.argmax(values[stretch])]}
    return sorted(map(int, kept))


def _listed(values: Numbers) -> list[int]:
    """The indices of the rounds whose values the page holds. They are all, unless too many."""
    count = len(values)
    is_short = (~np.isnan(values)).any(0).sum() * count <= _MOST_VALUES
    most = _MOST_VALUES // (1 if is_short else count**2)
    return sorted({i for each in values for i in _thinned(each, most)})


def _widths(heights: Numbers) -> list[float]:
    """A line is wider than each later one that covers much of it, so that all of them show."""
    levels = [0] * len(heights)
    for upper, lower in itertools.combinations(reversed(range(len(heights))), 2):
        gaps = abs(heights[upper] - heights[lower])
        if (gaps < _NEAR).sum() > np.isfinite(gaps).sum() / 2:
            levels[lower] = max(levels[lower], levels[upper] + 1)
    step = min(_WIDER, _WIDEST / max(*levels, 1))
    return [round(level * step, 1) for level in levels]
