"""Rendering the page of a run, from templates that escape all text."""

import base64
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from covey.report import charts, scores
from covey.report.charts import Chart, Series, chart
from covey.report.runs import (
    ON_MISSING,
    RunReport,
    duration,
    epsilon,
    is_number,
    listed,
    number,
    size,
    titled,
)
from covey.report.sharing import contrasts_of
from covey.runs.folder import RunFolder
from covey.wire import files

REPORT = "report.html"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_SCRIPT = resources.files(__package__).joinpath("templates", "charts.js").read_text("utf-8")
_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_WITH_SCRIPT = f"{_POLICY}; script-src 'sha256-{_HASH}'"  # so that no other script can run
HEADERS = {  # for serving a page
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": f"{_WITH_SCRIPT}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_SCORES = "auc", "accuracy", "r2", "rmse", "loss"  # in the order in which they are shown
# A chart has a score's curves of these kinds, with a colour and perhaps dashes each.
_CURVES = {
    "test_{}": ("test rows", 0, False),
    "validation_{}": ("validation rows", 2, False),
    "train_{}": ("training rows", 1, False),
}
_OF_A_TABLE = {"test_alone_{}": ("each site alone", 2, True)}
_OF_CLIENTS = {
    "test_{}_mean": ("mean of clients", 3, True),
    "test_{}_worst_decile": ("worst tenth", 4, True),
}
_MOST_CHARTS = 24
_MOST_CLIENTS = 60


@dataclass(frozen=True)
class ClientTable:
    """The table of each client's scores. `omitted` rows are cut from its middle."""

    scores: list[str]
    rows: list[tuple[str, dict[str, Any]]]
    omitted: int


def write_report(folder: RunFolder) -> None:
    """Write the folder's report.html, unless no round has finished."""
    if folder.read():
        with files.replacing(folder.path / REPORT, sync=False) as file:
            file.write(page_of(RunReport.of(folder)))


def page_of(run: RunReport, **more: Any) -> bytes:
    heads = [m for m in in_order(run.metrics) if m in [f"test_{score}" for score in _SCORES]]
    more |= {"heads": (heads or in_order(run.metrics))[:2], "table": client_table(run)}
    more["contrasts"] = contrasts_of(run)
    ways = enumerate({"up": "from the clients", "down": "to the clients"}.items())
    sent = chart("Sent so far", [Series(s, so_far(run, way), i) for i, (way, s) in ways], size)
    return render("run.html", run=run, charts=some_charts(_curves(run), sent), **more)


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode(errors="replace")


def in_words(template: str, macro: str, *values: Any, **named: Any) -> str:
    """What a template's macro says, as plain text."""
    said = getattr(_environment().get_template(template).module, macro)(*values, **named)
    return Markup(said).striptags()


def with_code(message: str) -> Markup:
    """A message in which what stood between backticks is set as code. All of it stays text."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(message))))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("covey.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = number, epsilon, size, duration, titled, listed, with_code
    environment.filters |= {each.__name__: each for each in filters}
    environment.tests["number"] = is_number
    environment.globals |= {
        "policy": _POLICY,
        "policy_with_script": _WITH_SCRIPT,
        "script": Markup(_SCRIPT),
        "on_missing": ON_MISSING,
        "box": charts,
        "is_number": is_number,
        "scoring": scores,
    }
    return environment


def in_order(metrics: list[str]) -> list[str]:
    def rank(name: str) -> tuple[bool, bool, int]:
        known = [i for i, score in enumerate(_SCORES) if score in name.split("_")]
        is_beside = not name.startswith("test_") or name.startswith("test_alone_")
        return (
            is_beside,
            is_beside and not name.startswith("validation_"),
            min(known, default=len(_SCORES)),
        )

    return sorted(dict.fromkeys(metrics), key=rank)


def _curves(run: RunReport) -> Iterator[Chart | None]:
    """A chart for each metric. Variants of one score, such as train and test loss, share one."""
    left = dict.fromkeys(in_order(run.metrics))
    recorded = {name for record in run.history for name in record}
    for metric in sorted(left, key=lambda name: is_of_clients(name, recorded)):
        if metric not in left:
            continue
        kind, _, score = metric.partition("_")
        kinds = {metric: ("", 0, False)}
        if kind in ("test", "validation", "train") and score:
            forms = _CURVES | (_OF_A_TABLE if run.is_of_table else {})
            forms |= _OF_CLIENTS if is_of_clients(f"test_{score}_mean", recorded) else {}
            named = {form.format(score): curve for form, curve in forms.items()}
            kinds = {name: curve for name, curve in named.items() if name in left}
        else:
            score = metric
        for name in kinds:
            del left[name]
        is_final = run.scores and not any(name in x for x in run.history[-2:-1] for name in kinds)
        series = [Series(k[0], run.values(n), *k[1:]) for n, k in kinds.items()]
        yield None if is_final else chart(titled(score), series)


def is_of_clients(metric: str, recorded: set[str]) -> bool:
    """Whether `metric` is the mean or the worst decile of the clients' scores."""
    pooled = re.sub("_(mean|worst_decile)$", "", metric)
    return pooled != metric and {pooled, f"{pooled}_mean", f"{pooled}_worst_decile"} <= recorded


def so_far(run: RunReport, way: str) -> list[float]:
    return list(itertools.accumulate(run.values(f"bytes_{way}")))


def some_charts(drawn: Iterator[Chart | None], last: Chart | None) -> list[Chart]:
    return [*itertools.islice(filter(None, drawn), _MOST_CHARTS), *filter(None, [last])]


def _keys_of(dicts: Iterable[Mapping[str, Any]]) -> dict[str, None]:
    return {name: None for each in dicts for name in each}


def client_table(run: RunReport) -> ClientTable:
    names = _keys_of(run.by_client.values())
    scores = [s for s in _SCORES if s in names or is_number(run.tested(s))]
    others = (name for name in names if name not in (*_SCORES, "rows"))
    scores += [name for name in others if not (run.is_of_table and name.startswith("alone_"))]
    rows = list(run.by_client.items())
    if (omitted := len(rows) - _MOST_CLIENTS) > 0:
        rows.sort(key=lambda row: -loss if is_number(loss := row[1].get("loss")) else 0)  # type: ignore[operator]
        del rows[_MOST_CLIENTS // 2 : -_MOST_CLIENTS // 2]
    return ClientTable(scores, rows, max(omitted, 0))
