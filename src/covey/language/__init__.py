"""The federated language: the operations that a program is written in."""

from covey.language.aggregation import aggregate, collect, max, mean, min, secure_sum, sum, upload
from covey.language.body_tracing import python
from covey.language.local import eval, key, map, require, value, zip
from covey.language.sending import broadcast, select
from covey.language.sequences import batches, reduce, sequence_map, sequence_sum
from covey.language.values import Value
from covey.types import CLIENTS, SERVER

__all__ = [
    "CLIENTS",
    "SERVER",
    "Value",
    "aggregate",
    "batches",
    "broadcast",
    "collect",
    "eval",
    "key",
    "map",
    "max",
    "mean",
    "min",
    "python",
    "reduce",
    "require",
    "secure_sum",
    "select",
    "sequence_map",
    "sequence_sum",
    "sum",
    "upload",
    "value",
    "zip",
]
