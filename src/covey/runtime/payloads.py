"""The arrays of an exchange in a file, checked against the plan's types on the way in and out."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey import types, wire
from covey.compiler.plan import Plan
from covey.errors import CoveyError
from covey.ir import trees
from covey.ir.program import Group
from covey.types import Tensor, Type
from covey.types.analysis import bytes_of, tensors
from covey.wire import files, layout
from covey.wire.messages import TAGS, Payload, PayloadKind, load_whole

MAX_UNSIZED = 2**28  # bytes that a payload may have for its arrays of unknown size


@dataclass(frozen=True)
class PayloadSpec:
    """What a payload must be: its kind, the task that it is `about` and its arrays' variables."""

    kind: PayloadKind
    about: str
    vars: Group

    @property
    def max_bytes(self) -> int:
        sizes = [bytes_of(var.type.member) for var in self.vars]
        arrays = sum(layout.aligned(size or 0) for size in sizes) + MAX_UNSIZED * (None in sizes)
        return self._max_header + 2 * layout.ALIGNMENT + arrays

    def write(self, values: Sequence[Any], path: Path, sync: bool = False) -> int:
        """Check `values` and write them to `path`. Returns the size of the arrays in bytes."""
        payload = self.payload(values)
        with files.replacing(path, sync) as file:
            wire.dump(payload, file)
        return bytes_in(payload)

    def payload(self, values: Sequence[Any]) -> Payload:
        plain = [
            [list(map(np.asarray, element)) for element in value]
            if isinstance(var.type.member, types.Sequence)
            else np.asarray(value)
            for var, value in zip(self.vars, values, strict=True)
        ]
        check_values(plain, self.vars)
        return Payload(self.kind, self.about, plain)

    def read(self, source: Path | bytes) -> list[Any]:
        found = load_whole(source, TAGS, self._max_header)
        if not isinstance(found, Payload) or (found.kind, found.about) != (self.kind, self.about):
            raise CoveyError(f"It is not the {self.kind.name.lower()} of this task.")
        check_values(found.values, self.vars)
        return found.values

    @property
    def _max_header(self) -> int:
        members = [var.type.member for var in self.vars]
        if not all(isinstance(t, Tensor) and t.shape is not None for t in members):
            return layout.MAX_HEADER
        return 512 + sum(32 + 9 * len(tensors(t)[0].shape or ()) for t in members)


def release_payloads() -> None:
    """Let go of the files and arrays that compiled code has read in place.

    JAX otherwise holds them until its next call. It drops them in any run of the garbage collector.
    """
    gc.collect(0)


def bytes_in(payload: Payload) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(payload.values))


def uploaded(plan: Plan, number: int, is_test: bool) -> Group:
    """The variables that a site sends in the clear in an exchange, including a test's results."""
    is_last = number == len(plan.exchanges) - 1
    own = plan.program.outputs if is_test and is_last else ()
    return tuple(dict.fromkeys(plan.exchanges[number].up + own))


def check_values(values: Any, vars: Group) -> None:
    """Raise unless `values` is a list with a value of each variable's type."""
    _check_each(values, [var.type.member for var in vars])


def _is_exactly(value: Any, kind: Type) -> bool:
    if type(value) is not np.ndarray or not isinstance(kind, Tensor):
        return False
    return bool(value.shape == kind.shape and value.dtype == kind.numpy)


def _check_each(values: Any, wanted: Sequence[Type]) -> None:
    if type(values) is not list or len(values) != len(wanted):
        count = len(values) if type(values) is list else "no"
        raise CoveyError(f"It has {count} arrays, where the plan has {len(wanted)}.")
    for number, (value, kind) in enumerate(zip(values, wanted, strict=True)):
        if isinstance(kind, types.Sequence) and type(value) is list:
            for element in value:
                _check_each(element, tensors(kind))
        elif _is_exactly(value, kind):
            continue
        elif type(value) is not np.ndarray or not value.dtype.isnative:
            raise CoveyError(f"Array {number} is no plain array, where the plan has {kind}.")
        elif not kind.accepts(found := trees.tensor_type(value)):
            raise CoveyError(f"Array {number} is {found}, where the plan has {kind}.")
