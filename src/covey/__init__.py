"""Federated learning and analytics from short typed programs."""

import importlib
from typing import TYPE_CHECKING, Any

from covey._version import __version__ as __version__
from covey.errors import CoveyError, CoveyWarning

if TYPE_CHECKING:
    from covey import (
        aggregators,
        algorithms,
        analytics,
        compression,
        data,
        models,
        privacy,
        types,
        wire,
    )
    from covey.algorithms.algorithm import Algorithm
    from covey.deploy.connection import Connection, SubmittedJob, connect
    from covey.deploy.rehearsal import rehearse
    from covey.deploy.study import Study
    from covey.job.job import Job
    from covey.language import (
        CLIENTS,
        SERVER,
        Value,
        aggregate,
        batches,
        broadcast,
        collect,
        eval,
        key,
        map,
        max,
        mean,
        min,
        python,
        reduce,
        require,
        secure_sum,
        select,
        sequence_map,
        sequence_sum,
        sum,
        upload,
        value,
        zip,
    )
    from covey.report.comparisons import Comparison, compare
    from covey.runs.run import Run, open_run
    from covey.simulator.functions import explain, federated, load_program
    from covey.simulator.simulation import evaluate, simulate

__all__ = [
    "CLIENTS",
    "SERVER",
    "Algorithm",
    "Comparison",
    "Connection",
    "CoveyError",
    "CoveyWarning",
    "Job",
    "Run",
    "Study",
    "SubmittedJob",
    "Value",
    "aggregate",
    "aggregators",
    "algorithms",
    "analytics",
    "batches",
    "broadcast",
    "collect",
    "compare",
    "compression",
    "connect",
    "data",
    "eval",
    "evaluate",
    "explain",
    "federated",
    "key",
    "load_program",
    "map",
    "max",
    "mean",
    "min",
    "models",
    "open_run",
    "privacy",
    "python",
    "reduce",
    "rehearse",
    "require",
    "secure_sum",
    "select",
    "sequence_map",
    "sequence_sum",
    "simulate",
    "sum",
    "types",
    "upload",
    "value",
    "wire",
    "zip",
]

# Names are imported on first use, so that `covey --help` and `covey.types` do not wait for JAX.
_SUBPACKAGES = (
    "aggregators",
    "algorithms",
    "analytics",
    "compression",
    "data",
    "models",
    "privacy",
    "types",
    "wire",
)
_HOMES = {
    "Algorithm": "algorithms.algorithm",
    "Comparison": "report.comparisons",
    "Connection": "deploy.connection",
    "Job": "job.job",
    "Run": "runs.run",
    "Study": "deploy.study",
    "SubmittedJob": "deploy.connection",
    "compare": "report.comparisons",
    "connect": "deploy.connection",
    "evaluate": "simulator.simulation",
    "explain": "simulator.functions",
    "federated": "simulator.functions",
    "load_program": "simulator.functions",
    "open_run": "runs.run",
    "rehearse": "deploy.rehearsal",
    "simulate": "simulator.simulation",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'covey' has no attribute {name!r}", name=name)
        if name in _SUBPACKAGES:
            return importlib.import_module(f"covey.{name}")
        return getattr(importlib.import_module(f"covey.{_HOMES.get(name, 'language')}"), name)

    def __dir__() -> list[str]:
        return __all__
