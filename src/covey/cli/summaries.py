"""A table's statistics, as text for a terminal."""

from typing import Any

from covey.cli.common import print_table
from covey.privacy.accounting import rounded_up
from covey.tables.summary import Categories, Numbers, Summary, Texts

_BARS = " ▁▂▃▄▅▆▇█"
_MOST_CATEGORIES = 8


def print_summary(found: Summary) -> None:
    noise = f", with noise at epsilon {rounded_up(found.epsilon, 3):g}" if found.epsilon else ""
    noise += f", but {found.privacy}" * bool(found.privacy)
    print(f"{found.rows:,} rows at {found.clients:,} site{'s' * (found.clients != 1)}{noise}")
    columns = found.columns.items()
    _print("number", {name: _of_numbers(c) for name, c in columns if isinstance(c, Numbers)})
    _print(
        "category", {name: _of_categories(c) for name, c in columns if isinstance(c, Categories)}
    )
    _print(
        "text",
        {n: _counts(c) | {"distinct": c.distinct} for n, c in columns if isinstance(c, Texts)},
    )
    pairs = found.correlations.items()
    _print("correlation", {a: {b: r and round(r, 2) for b, r in row.items()} for a, row in pairs})
    if curve := found.survival:
        fields = "survival", "error", "at_risk", "events", "censored"
        steps = (i for i, events in enumerate(curve.events) if events)
        _print(
            "time",
            {_shown(curve.times[i]): {f: getattr(curve, f)[i] for f in fields} for i in steps},
        )


def _print(kind: str, rows: dict[str, dict[str, Any]]) -> None:
    """Leaves out any field that no row has."""
    fields = [
        f for f in next(iter(rows.values()), ()) if any(r[f] is not None for r in rows.values())
    ]
    if rows:
        print()
        print_table(
            [kind, *fields], ([n, *(_shown(r[f]) for f in fields)] for n, r in rows.items())
        )


def _counts(column: Numbers | Categories | Texts) -> dict[str, Any]:
    return {"count": column.count, "missing": column.missing, "hidden": column.hidden or None}


def _of_numbers(column: Numbers) -> dict[str, Any]:
    fields = {"mean": column.mean, "std": column.std, "min": column.min}
    fields |= {f"{100 * float(share):g}%": value for share, value in column.quantiles.items()}
    if histogram := column.histogram:
        edges, most = histogram.edges, max(histogram.counts) or 1
        bars = "".join(_BARS[-(-8 * count // most)] for count in histogram.counts)
    drawn = histogram and f"|{bars}| {edges[0]:.4g} to {edges[-1]:.4g}"
    return _counts(column) | fields | {"max": column.max, "histogram": drawn}


def _of_categories(column: Categories) -> dict[str, Any]:
    counts = [f"{text}: {count:,}" for text, count in column.categories.items()]
    more = f", and {len(counts) - _MOST_CATEGORIES} more" * (len(counts) > _MOST_CATEGORIES)
    listed = ", ".join(counts[:_MOST_CATEGORIES]) + more
    return _counts(column) | {"other": column.other or None, "rows of each": listed}


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
