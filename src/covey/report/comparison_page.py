"""The page that compares runs."""

import functools
from collections.abc import Sequence

from covey.report.charts import Chart, chart
from covey.report.comparisons import RunGroup, cautions
from covey.report.pages import client_table, in_order, render, so_far, some_charts
from covey.report.runs import RunReport, size, titled


def comparison_of(entries: Sequence[RunGroup]) -> bytes:
    def drawn(metric: str) -> Chart | None:
        values_of = functools.partial(RunReport.curve, metric=metric)
        return chart(titled(metric), [entry.series(values_of) for entry in entries])

    metrics = metrics_of(entries)
    lines = [entry.series(functools.partial(so_far, way="up")) for entry in entries]
    sent = chart("Sent by the clients so far", lines, size)
    runs, facts = [run for entry in entries for run in entry.runs], [e.facts for e in entries]
    return render(
        "comparison.html",
        entries=entries,
        runs=runs,
        metrics=metrics,
        cautions=cautions(entries),
        charts=some_charts(map(drawn, metrics), sent),
        tables=list(map(client_table, runs)) if len(runs) == len(entries) else [],
        facts={name: [each.get(name, "") for each in facts] for one in facts for name in one},
    )


def metrics_of(entries: Sequence[RunGroup]) -> list[str]:
    return in_order([name for entry in entries for run in entry.runs for name in run.metrics])
