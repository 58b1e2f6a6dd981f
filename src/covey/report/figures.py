"""Figures for a journal: forest plots, survival curves, the balance of groups, scores, runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from covey.federation.records import printable
from covey.plotting import WIDTH
from covey.report.charts import Series, has_log_scale
from covey.report.scores import ON_COARSE, Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", "--", "-.", ":"
_MARKERS = "os^Dv<>PX"


class Effect(NamedTuple):
    """A line of a forest plot. A pooled one has no `weight`, and is drawn as a diamond."""

    label: str
    estimate: float
    low: float
    high: float
    text: str
    weight: float | None = 0.2


def draw_forest(
    figure: "Figure", effects: Sequence[Effect], axis: str, is_ratio: bool, title: str = ""
) -> None:
    from matplotlib import ticker

    figure.set_size_inches(WIDTH, min(1.0 + 0.22 * len(effects), 100))
    axes, places = figure.subplots(), range(len(effects))
    for place, (_, estimate, low, high, _, weight) in enumerate(effects):
        if weight is None:
            axes.fill(
                [low, estimate, high, estimate],
                place + np.array([0, -0.3, 0, 0.3]),
                color=_COLOURS[1],
            )
        else:
            axes.plot([low, high], [place, place], color="black", linewidth=0.9)
            axes.plot(estimate, place, "s", color=_COLOURS[0], markersize=2 + 7 * weight**0.5)
    axes.axvline(float(is_ratio), color="grey", linewidth=0.7, linestyle="--", zorder=0)
    if is_ratio:
        axes.set_xscale("log")
        span = np.ptp(np.log10(axes.get_xlim()))
        low, high = axes.get_xlim()
        steps: ticker.Locator = ticker.LogLocator(subs=(1, 2, 5) if span < 2.5 else (1,))
        if span < 0.7:  # in even steps from 1
            steps = ticker.FixedLocator(
                [
                    1 + x
                    for x in ticker.MaxNLocator(5, steps=[1, 2, 5]).tick_values(low - 1, high - 1)
                    if x > -1
                ]
            )
        axes.xaxis.set(major_locator=steps, minor_locator=ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=axis, ylim=(len(effects) - 0.4, -0.6))
    axes.set_title(_plain(title, 90), loc="left", fontsize=9)
    axes.set_yticks(places, [_plain(each.label) for each in effects])
    texts = axes.secondary_yaxis("right")
    texts.set_yticks(places, [each.text for each in effects])
    for each, side in ((axes, "left"), (texts, "right")):
        each.spines[side].set_visible(False)
        each.tick_params("y", length=0)


@dataclass(frozen=True)
class Line:
    """A survival curve with its band, and its numbers at risk as texts."""

    times: Sequence[float]
    survival: Any
    low: Any
    high: Any
    at_risk: Sequence[str]


def draw_curves(
    figure: "Figure",
    lines: Mapping[str, Line],
    ticks: Sequence[float],
    axis: str,
    note: str,
    has_steps: bool,
) -> None:
    """Points that are not all of a curve's steps are joined by straight lines."""
    figure.set_size_inches(WIDTH, 4.2 + (below := 0.2 * len(lines)))
    axes, table = figure.subplots(2, sharex=True, height_ratios=[3.6, below])
    drawn, names = [], list(map(_plain, lines))
    for place, line in enumerate(lines.values()):
        colour, dashes = _COLOURS[place % len(_COLOURS)], _DASHES[place % len(_DASHES)]
        style = "steps-post" if has_steps else "default"
        drawn += axes.plot(
            line.times, line.survival, dashes, color=colour, linewidth=1.3, drawstyle=style
        )
        axes.fill_between(
            line.times,
            line.low,
            line.high,
            step="post" if has_steps else None,
            color=colour,
            alpha=0.15,
            linewidth=0,
        )
        for time, text in zip(ticks, line.at_risk, strict=True):
            table.text(time, place, text, ha="center", va="center")
    axes.set(xlabel=_plain(axis), ylabel="Probability of no event", ylim=(0, 1.02))
    axes.set_xticks(ticks, [f"{time:g}" for time in ticks])
    axes.tick_params(labelbottom=True)
    if len(lines) > 1:
        axes.legend(drawn, names, title=note, frameon=False, alignment="left")
    table.set_title("Number at risk", loc="left", fontsize=9)
    table.set_yticks(range(len(lines)), names)
    table.set(ylim=(len(lines) - 0.5, -0.5), frame_on=False)
    table.tick_params(length=0, labelbottom=False, pad=8)


def draw_balance(figure: "Figure", differences: Mapping[str, Sequence[float | None]]) -> None:
    """Each column's standardised difference, before weighting and after."""
    figure.set_size_inches(WIDTH, min(1.3 + 0.22 * len(differences), 100))
    axes, places = figure.subplots(), range(len(differences))
    before, after = np.array([*differences.values()], float).T
    axes.plot(
        before, places, "o", color=_COLOURS[1], fillstyle="none", label="Unweighted", clip_on=False
    )
    axes.plot(after, places, "o", color=_COLOURS[0], label="Weighted", clip_on=False)
    axes.axvline(0.1, color="grey", linewidth=0.7, linestyle="--", zorder=0)
    axes.set(
        xlabel="Absolute standardised difference", xlim=(0, None), ylim=(len(places) - 0.4, -0.6)
    )
    axes.set_yticks(places, list(map(_plain, differences)))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)


def draw_scores(figure: "Figure", curves: Sequence[Curve]) -> None:
    figure.set_size_inches(WIDTH, WIDTH / len(curves) + 0.2)
    for axes, curve in zip(figure.subplots(1, len(curves)), curves, strict=True):
        axes.plot(*np.transpose(curve.reference), "--", color="grey", linewidth=0.7)
        style = {"color": _COLOURS[0], "linewidth": 1.2, "markersize": 3, "clip_on": False}
        axes.plot(*np.transpose(curve.points), "o-" if curve.bars else "-", **style)
        if curve.bars:
            axes.vlines(*np.transpose(curve.bars), color=_COLOURS[0], linewidth=0.8)
        ends = 0, curve.limit
        axes.set(xlabel=curve.across, ylabel=curve.up, xlim=ends, ylim=ends, aspect="equal")
        axes.set_title(curve.title, loc="left", fontsize=9)
    if any(curve.is_coarse for curve in curves):
        figure.supxlabel(ON_COARSE, fontsize=8)


def draw_runs(
    figure: "Figure", curves: Sequence[Series], score: str, sent: Sequence[Sequence[float]] | None
) -> None:
    """A score by round, or by the bytes `sent`. Markers are staggered, so that twin curves show."""
    from matplotlib import ticker

    names = [_plain(curve.label, 100) for curve in curves]
    across = max(min(100 // (max(map(len, names)) + 10), len(names), 4), 1)
    figure.set_size_inches(WIDTH, min(3.6 + 0.18 * -(-len(names) // across), 100))
    axes, drawn = figure.subplots(), []
    for place, curve in enumerate(curves):
        y, colour = np.array(curve.values), _COLOURS[curve.color % len(_COLOURS)]
        x = np.array(sent[place]) if sent else np.arange(1, len(y) + 1)
        is_scored = np.isfinite(y)
        x, y = x[is_scored], y[is_scored]
        marked = place * (every := max(len(y) // 6, 1)) // len(curves), every
        style: Any = {"marker": _MARKERS[curve.color % len(_MARKERS)], "markevery": marked}
        style |= {"color": colour, "linewidth": 1.3, "markersize": 4.5, "fillstyle": "none"}
        drawn += axes.plot(x, y, linestyle=_DASHES[curve.dashed], **style)
        if len(curve.spreads):
            spread = np.array(curve.spreads)[is_scored]
            axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Sent in both directions" if sent else "Round", ylabel=_plain(score, 60))
    if sent:
        totals = [each[-1] for each in sent]
        axes.set_xscale("log" if 0 < 10 * min(totals) < max(totals) else "linear")
        axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    values = [x for curve in curves for x in curve.values if np.isfinite(x)]
    if values and has_log_scale(score, min(values), max(values)):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # since the default is set as mathematics
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    figure.legend(drawn, names, loc="outside lower center", ncols=across, frameon=False)


def _plain(text: str, limit: int = 40) -> str:
    return printable(text, limit)
