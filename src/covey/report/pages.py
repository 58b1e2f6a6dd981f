"""Putting runs into the templates, which escape all text."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from covey.report import charts, words
from covey.report.charts import Chart, Series, chart
from covey.report.comparisons import Entry, cautions
from covey.report.runs import Shown
from covey.runtime.folder import RunFolder
from covey.wire import files

REPORT = "report.html"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
HEADERS = {  # for serving a page
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_SCORES = "auc", "accuracy", "r2", "rmse", "loss"  # in the order in which they are shown
# A chart has a score's curves of these kinds, with a colour and perhaps dashes each.
_CURVES = {
    "test_{}": ("test rows", 0, False),
    "train_{}": ("training rows", 1, False),
    "test_alone_{}": ("each site alone", 2, True),
    "test_{}_mean": ("mean of clients", 3, True),
    "test_{}_worst_decile": ("worst tenth", 4, True),
}
_MOST_CHARTS = 24
_MOST_CLIENTS = 60


@dataclass(frozen=True)
class ClientTable:
    """Each row is a name and its scores. `omitted` rows lie between the two halves."""

    scores: list[str]
    rows: list[tuple[str, dict[str, Any]]]
    omitted: int


def write_report(folder: RunFolder) -> None:
    """Unless no round has finished."""
    if folder.read():
        with files.replacing(folder.path / REPORT, sync=False) as file:
            file.write(page_of(Shown.of(folder)))


def page_of(run: Shown, **more: Any) -> bytes:
    heads = [m for m in _in_order(run.metrics) if m in [f"test_{score}" for score in _SCORES]]
    more |= {"heads": (heads or _in_order(run.metrics))[:2], "table": _clients(run)}
    ways = enumerate({"up": "from the clients", "down": "to the clients"}.items())
    sent = chart(
        "Sent so far", [Series(s, _so_far(run, way), i) for i, (way, s) in ways], words.size
    )
    return render("run.html", run=run, charts=_some(itertools.chain(_curves(run), [sent])), **more)


def comparison_of(entries: Sequence[Entry]) -> bytes:
    def drawn(metric: str) -> Chart | None:
        values_of = functools.partial(Shown.values, metric=metric)
        return chart(words.titled(metric), [entry.series(values_of) for entry in entries])

    metrics = metrics_of(entries)
    lines = [entry.series(functools.partial(_so_far, way="up")) for entry in entries]
    sent = chart("Sent by the clients so far", lines, words.size)
    runs = [run for entry in entries for run in entry.runs]
    return render(
        "comparison.html",
        entries=entries,
        runs=runs,
        metrics=metrics,
        cautions=cautions(entries),
        charts=_some(itertools.chain(map(drawn, metrics), [sent])),
        tables=list(map(_clients, runs)) if len(runs) == len(entries) else [],
        facts=list({name: None for entry in entries for name in entry.facts}),
    )


def metrics_of(entries: Sequence[Entry]) -> list[str]:
    return _in_order([name for entry in entries for run in entry.runs for name in run.metrics])


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode(errors="replace")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("covey.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        f.__name__: f for f in (words.number, words.size, words.duration, words.titled)
    }
    environment.globals |= {"policy": _POLICY, "box": charts, "is_number": words.is_number}
    return environment


def _in_order(metrics: list[str]) -> list[str]:
    def rank(name: str) -> tuple[bool, int]:
        known = [i for i, score in enumerate(_SCORES) if score in name.split("_")]
        return not name.startswith("test_") or "alone" in name, min(known, default=len(_SCORES))

    return sorted(dict.fromkeys(metrics), key=rank)


def _curves(run: Shown) -> Iterator[Chart | None]:
    left = _in_order(run.metrics)
    while left:
        score = left[0].removeprefix("test_").removeprefix("train_")
        kinds = {
            form.format(score): kind for form, kind in _CURVES.items() if form.format(score) in left
        }
        kinds = kinds or {score: ("", 0, False)}
        yield chart(
            words.titled(score), [Series(k[0], run.values(n), *k[1:]) for n, k in kinds.items()]
        )
        left = [name for name in left if name not in kinds]


def _so_far(run: Shown, way: str) -> list[float]:
    return list(itertools.accumulate(run.values(f"bytes_{way}")))


def _some(drawn: Iterator[Chart | None]) -> list[Chart]:
    return list(itertools.islice(filter(None, drawn), _MOST_CHARTS))


def _clients(run: Shown) -> ClientTable:
    names = {name: None for scores in run.by_client.values() for name in scores}
    scores = [s for s in _SCORES if s in names or words.is_number(run.tested(s))]
    scores += [n for n in names if n not in (*_SCORES, "rows") and not n.startswith("alone_")]
    rows = list(run.by_client.items())
    if (omitted := len(rows) - _MOST_CLIENTS) > 0:
        rows.sort(key=lambda row: -loss if words.is_number(loss := row[1].get("loss")) else 0)  # type: ignore[operator]
        del rows[_MOST_CLIENTS // 2 : -_MOST_CLIENTS // 2]
    return ClientTable(scores, rows, max(omitted, 0))
