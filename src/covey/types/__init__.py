"""Types, their notation, and questions about them."""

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
