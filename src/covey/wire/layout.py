"""The constants of the wire format, and helpers for its dtypes and alignment."""

import enum
import functools
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.types import Tensor

MAGIC = b"\x89covey"
VERSION = 1
PREFIX = struct.Struct("<6sHQQ")  # magic, version, bytes of the header, bytes of the body
CHECKSUM_SIZE = 8
ALIGNMENT = 64  # at which XLA's CPU runtime reads a NumPy array in place

MAX_HEADER = 2**26
MAX_VALUES = 2**23
MAX_DEPTH = 100
MAX_BYTES = 2**40  # the default for a whole message that is read
INLINE = 2**12  # longer text and bytes lie in the body


class Form(enum.IntEnum):
    """MessagePack extension codes. All but SCALAR and INTEGER head a list of their details."""

    SCALAR = 0
    INTEGER = 1
    TAGGED = 2
    DICT = 3
    ARRAY = 4
    BYTES = 5
    TEXT = 6
    STRINGS = 7


# A dtype's code is its position here, plus BIG_ENDIAN if it is.
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "str"),
)
BIG_ENDIAN = 0x80


@functools.cache
def dtype_at(position: int) -> np.dtype[Any]:
    return Tensor(DTYPES[position]).numpy


@functools.lru_cache(256)
def position_of(dtype: np.dtype[Any]) -> int | None:
    name = "str" if dtype.kind == "U" else dtype.name
    return DTYPES.index(name) if name in DTYPES else None


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised memory that starts at a multiple of the alignment."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
