"""A run as a notebook shows it: each score in the last and the best round, beside its curve."""

import html

import numpy as np

from covey.runs.checkpoint import RoundRecord
from covey.runs.history import metrics_in, rounded

_WIDTH, _HEIGHT = 120, 24
_MOST_SCORES = 40


def in_html(history: list[RoundRecord], best_round: int | None) -> str:
    shown = {f"round {len(history):,}": history[-1]}
    if best_round and best_round < len(history):
        shown[f"best round, {best_round:,}"] = history[best_round - 1]
    names = [*{name: None for record in shown.values() for name in metrics_in(record)}]
    rows = [
        f'<tr><th scope="row">{html.escape(name)}</th>'
        + "".join(f"<td>{rounded(name, record.get(name))}</td>" for record in shown.values())
        + f"<td>{_curve(history, name)}</td></tr>"
        for name in names[:_MOST_SCORES]
    ]
    heading = "".join(f'<th scope="col">{name}</th>' for name in ("", *shown, "by round"))
    table = f"<table><thead><tr>{heading}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f"<p>{html.escape(_in_words(history, len(names)))}</p>{table}"


def _in_words(history: list[RoundRecord], scores: int) -> str:
    seconds, sent, left_out = (
        sum(record.get(name) or 0 for record in history)
        for name in ("seconds", "bytes_up", "left_out")
    )
    skipped, why = sum("skipped" in record for record in history), history[-1].get("privacy")
    sentences = [
        f"A run of {len(history):,} round{'s' * (len(history) != 1)} in {seconds:,.1f} s.",
        f"The clients sent {sent:,} bytes.",
        f"Updates left out: {left_out:,}." * bool(left_out),
        f"Rounds that changed nothing: {skipped:,}." * bool(skipped),
        f"Epsilon is no guarantee here: {why}." * isinstance(why, str),
        f"These are {_MOST_SCORES} of its {scores:,} scores." * (scores > _MOST_SCORES),
    ]
    return " ".join(filter(None, sentences))


def _curve(history: list[RoundRecord], name: str) -> str:
    """A line that is scaled from the score's lowest value to its highest, with its two ends."""
    known = [(x["round"], x[name]) for x in history if type(x.get(name)) in (int, float)]
    if len(known) < 2:
        return ""
    rounds, values = np.array(known, float).T
    low, high = values.min(), values.max()
    across = 1 + (_WIDTH - 2) * (rounds - 1) / (len(history) - 1)
    down = 1 + (_HEIGHT - 2) * (np.interp(values, [low, high], [1, 0]) if low < high else 0.5)
    pixels = np.stack(np.broadcast_arrays(across, down), 1).round().astype(int).tolist()
    points = " ".join(dict.fromkeys(f"{x},{y}" for x, y in pixels))
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" aria-hidden="true">'
        f'<polyline points="{points}" fill="none" stroke="currentColor"/></svg>'
        f" <small>{rounded(name, values[0])} to {rounded(name, values[-1])}</small>"
    )
