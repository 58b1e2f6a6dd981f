"""The types of the federated language, their notation, and predicates on them.

This package does not import JAX.
"""

from covey.types.analysis import (
    bind,
    contains_only,
    is_average_compatible,
    is_structure_of_floats,
    is_structure_of_integers,
    is_sum_compatible,
    same_placement,
    transform,
)
from covey.types.kinds import (
    CLIENTS,
    SERVER,
    Abstract,
    Federated,
    Function,
    Placement,
    PlacementType,
    Sequence,
    Struct,
    Tensor,
    Type,
)
from covey.types.notation import parse

__all__ = [
    "CLIENTS",
    "SERVER",
    "Abstract",
    "Federated",
    "Function",
    "Placement",
    "PlacementType",
    "Sequence",
    "Struct",
    "Tensor",
    "Type",
    "bind",
    "contains_only",
    "is_average_compatible",
    "is_structure_of_floats",
    "is_structure_of_integers",
    "is_sum_compatible",
    "parse",
    "same_placement",
    "transform",
]
