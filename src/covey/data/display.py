"""Clients' labels as a figure, and as a table in a notebook."""

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.federation.records import printable
from covey.plotting import WIDTH, shown_figure

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NAMED = 30  # clients or labels along an axis
_STACKED = 10  # labels, which colours can tell apart
_DRAWN = 100  # labels in a heat map
_TABLED = 12  # labels in a notebook's table
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # or a notebook typesets what dollar signs enclose
_SLANTED: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def figure_of(counts: "pd.DataFrame", title: str, population: int) -> "Figure":
    """Each client's number of rows, above its mix of labels."""
    from matplotlib import ticker

    sizes = counts.to_numpy().sum(1)
    shares = counts.div(sizes.clip(1), axis=0)
    what = "Client"
    if len(counts) > _NAMED:
        order = np.lexsort((-shares.max(axis=1), shares.to_numpy().argmax(1), sizes == 0))
        shares, sizes = shares.iloc[order], sizes[order]
        some = f" of the {population:,}" * (population > len(counts))
        what = f"{len(counts):,}{some} clients, in order of their commonest label"

    def draw(figure: "Figure") -> None:
        figure.set_size_inches(WIDTH, 4.2)
        above, axes = figure.subplots(2, sharex=True, height_ratios=[1, 3.5])
        edges = np.arange(len(sizes) + 1) - 0.5
        above.stairs(sizes, edges, fill=True, color="0.45", linewidth=0)
        above.set(title=printable(title, 80), ylabel="Rows")
        above.yaxis.set_major_locator(ticker.MaxNLocator(3, integer=True))
        above.tick_params(bottom=False)
        if shares.shape[1] <= _STACKED:
            _stack(axes, shares, edges)
        else:
            _heat_map(axes, shares, counts.sum().to_numpy())
        names = _texts(counts.index) if len(counts) <= _NAMED else []
        is_crowded = len(names) * max(map(len, names), default=0) > 60
        axes.set_xticks(range(len(names)), names, **(_SLANTED if is_crowded else {}))
        axes.set(xlabel=what, xlim=(edges[0], edges[-1]))
        for each in (above, axes) if names else ():
            for edge in edges[1:-1]:
                each.axvline(edge, color="white", linewidth=1)

    return shown_figure(draw)


def _stack(axes: "Axes", shares: "pd.DataFrame", edges: Any) -> None:
    from matplotlib import colormaps, ticker

    count = shares.shape[1]
    is_ordered = shares.columns.dtype.name.startswith("interval")
    places = np.linspace(0, 1, count) if is_ordered else np.arange(count)
    colours = colormaps["viridis" if is_ordered else "tab10"](places)
    tops = np.c_[np.zeros(len(shares)), shares.to_numpy().cumsum(1)].T
    areas = [
        axes.stairs(tops[i + 1], edges, baseline=tops[i], fill=True, color=colour, linewidth=0)
        for i, colour in enumerate(colours)
    ]
    axes.set(ylabel="Share of the client's rows", ylim=(0, 1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    legend = axes.legend(
        areas[::-1], [" "] * count, title="Label", loc="center left", bbox_to_anchor=(1, 0.5)
    )
    legend.set_frame_on(False)
    # Matplotlib would leave out a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), _texts(shares.columns)[::-1], strict=True):
        text.set_text(label)


def _heat_map(axes: "Axes", shares: "pd.DataFrame", totals: Any) -> None:
    from matplotlib import colors, ticker

    what = "Label"
    if len(totals) > _DRAWN:
        shares = shares.iloc[:, _commonest(totals, _DRAWN)]
        what = f"The {_DRAWN} commonest of {len(totals):,} labels"
    norm = colors.PowerNorm(0.5, vmin=0)  # so that small shares show
    image = axes.imshow(shares.T, "Blues", norm, aspect="auto", origin="lower")
    step = -(-shares.shape[1] // 20)
    axes.set_yticks(range(0, shares.shape[1], step), _texts(shares.columns[::step]))
    axes.set_ylabel(what)
    percent = ticker.PercentFormatter(1)
    axes.figure.colorbar(image, label="Share of the client's rows", format=percent)


def paragraph_of(text: str) -> str:
    return f'<p class="{_NO_MATH}">{html.escape(text)}</p>'


def table_of(
    names: Sequence[str], sizes: Any, row: str, partition: str, counts: "pd.DataFrame | None"
) -> str:
    """A paragraph on clients of these `sizes`, and a table of the first, which have `names`."""
    text = f"{len(sizes):,} client{'s' * (len(sizes) != 1)} with {sizes.sum():,} rows of {row}"
    text += f", partitioned by {partition}." if partition else "."
    if np.ptp(sizes):
        text += f" Their sizes range from {sizes.min():,} to {sizes.max():,},"
        text += f" with a median of {np.median(sizes):,.10g}."
    if empty := int((sizes == 0).sum()):
        text += f" {empty:,} of them {'has' if empty == 1 else 'have'} no rows."
    text += f" The table shows the first {len(names)}." * (len(names) < len(sizes))
    heading = ["client", "rows"]
    rows = [[printable(name, 60), f"{size:,}"] for name, size in zip(names, sizes, strict=False)]
    if counts is not None:
        if counts.shape[1] > _TABLED:
            text += f" The columns are the {_TABLED} commonest of their {counts.shape[1]:,} labels."
        counts = counts.iloc[:, _commonest(counts.sum().to_numpy(), _TABLED)]
        heading += (f"label {label}" for label in _texts(counts.columns))
        for cells, numbers in zip(rows, counts.to_numpy(), strict=True):
            cells += (f"{number:,}" for number in numbers)
    table = _row("th", heading) + "".join(_row("td", cells) for cells in rows)
    return f'{paragraph_of(text)}<table class="{_NO_MATH}">{table}</table>'


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _commonest(totals: Any, most: int) -> Any:
    return np.sort(np.argsort(-totals, kind="stable")[:most])


def _texts(values: Any) -> list[str]:
    return list(map(_text, values))


def _text(value: Any) -> str:
    if hasattr(value, "left"):
        return f"{value.left:.6g} to {value.right:.6g}"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value), 20)
