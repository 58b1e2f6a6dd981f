"""Training algorithms, each written in the public language."""

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedavg import fedavg

__all__ = ["Algorithm", "fedavg"]
