"""A coordinator's figures for Prometheus."""

from collections.abc import Callable

import prometheus_client as prometheus

from covey.runs.checkpoint import RoundRecord
from covey.runs.history import bytes_to_score


class Monitor:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "covey", registry=registry)

        self._rounds = counter("rounds", "Rounds committed")
        self._seconds = counter("round_seconds", "Time in committed rounds")
        self._clients = counter("contributions", "Sites asked in committed rounds", "counted")
        self._bytes = counter("array_bytes", "Bytes of arrays in committed rounds", "way")
        self.failures = counter(
            "task_failures", "Tasks that sites reported", "phase", "status", "cause"
        )
        self.refusals = counter("refusals", "Requests refused", "code")

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(name, meaning, (), "covey", registry=self._registry).set_function(read)

    def count_round(self, record: RoundRecord) -> None:
        self._rounds.inc()
        self._seconds.inc(record["seconds"])
        self._clients.labels("yes").inc(record["clients"])
        self._clients.labels("no").inc(record["left_out"])
        for way in ("up", "down"):
            self._bytes.labels(way).inc(record[f"bytes_{way}"] + bytes_to_score(record, way))

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
