"""A value as a header, and the arrays that follow it."""

from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from covey.errors import CoveyError, mistake
from covey.wire import layout, registry
from covey.wire.layout import Form
from covey.wire.registry import split_items

_MARKS = {form: Ext(form.value, b"") for form in Form}


class Encoded:
    """`header` describes the value, and `arrays` gives each array with its offset in the body."""

    def __init__(self, value: Any) -> None:
        self.arrays: list[tuple[int, NDArray[Any]]] = []
        self.body_size = 0
        self._offsets: dict[int, int] = {}
        self._path: list[Any] = []
        self._values = 0
        try:
            self.header = msgspec.msgpack.encode(self._simple(value))
            if len(self.header) > layout.MAX_HEADER:
                raise CoveyError(_TOO_MANY)
        except (CoveyError, UnicodeError) as error:
            where = "".join(f"[{step!r:.40}]" for step in self._path[:12] if step is not None)
            raise mistake(f"cannot write value{where}", str(error)) from error

    def _simple(self, value: Any) -> Any:
        """`value` in the types that MessagePack has."""
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            return Ext(Form.INTEGER.value, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
        if kind is str or kind is bytes:
            if len(value) < layout.INLINE:
                return value
            data = np.frombuffer(value.encode() if kind is str else value, np.uint8)
            return [_MARKS[Form.TEXT if kind is str else Form.BYTES], self._place(data), len(data)]
        if kind is list:
            return self._each(range(len(value)), value)
        if kind is dict and all(type(key) is str for key in value):
            return dict(zip(value, self._each(value, value.values()), strict=True))
        if kind is dict:
            keys, values = split_items(value)
            return [
                _MARKS[Form.DICT],
                self._each([None] * len(keys), keys),
                self._each(keys, values),
            ]
        if kind is np.ndarray:
            return self._array(value)
        if _is_scalar(value):
            content = value.encode() if isinstance(value, str) else value.tobytes()
            return Ext(Form.SCALAR.value, bytes([_code(value.dtype)]) + content)
        if (entry := registry.by_type.get(kind)) is None:
            raise CoveyError(_refusal(value))
        try:
            parts = entry.decompose(value)
        except CoveyError:
            raise
        except Exception as error:
            raise CoveyError(f"Its decomposer raised {error!r}.") from error
        (payload,) = self._each([None], [parts])
        return [_MARKS[Form.TAGGED], entry.declared.tag, payload]

    def _each(self, steps: Any, values: Any) -> list[Any]:
        """The simple forms of `values`. The path is left at the culprit if one is refused."""
        self._values += len(steps)
        if self._values > layout.MAX_VALUES:
            raise CoveyError(_TOO_MANY)
        if len(self._path) >= layout.MAX_DEPTH:
            raise CoveyError(f"Values nest at most {layout.MAX_DEPTH} deep. Does it hold itself?")
        simple = []
        self._path.append(None)
        for self._path[-1], value in zip(steps, values, strict=True):
            simple.append(self._simple(value))
        self._path.pop()
        return simple

    def _array(self, array: NDArray[Any]) -> list[Any]:
        if array.dtype == np.dtypes.StringDType():
            strings = array.ravel().tolist()
            return [_MARKS[Form.STRINGS], array.shape, self._each(range(array.size), strings)]
        code = _code(array.dtype)
        return [_MARKS[Form.ARRAY], code, array.itemsize, array.shape, self._place(array)]

    def _place(self, array: NDArray[Any]) -> int:
        """The offset of `array` in the body. One that appears twice is stored once."""
        if id(array) not in self._offsets:
            self._offsets[id(array)] = offset = layout.aligned(self.body_size)
            self.arrays.append((offset, array))  # which also keeps its id from being reused
            self.body_size = offset + array.nbytes
        return self._offsets[id(array)]


_TOO_MANY = (
    f"A message has at most {layout.MAX_VALUES:,} values and {layout.MAX_HEADER // 2**20} MiB "
    "outside its arrays. Put long lists of numbers in NumPy arrays."
)


def _is_scalar(value: Any) -> bool:
    """Whether it is a NumPy scalar, of exactly a type that comes back."""
    position = layout.position_of(value.dtype) if isinstance(value, np.generic) else None
    return position is not None and type(value) is layout.dtype_at(position).type


def _code(dtype: np.dtype[Any]) -> int:
    if (position := layout.position_of(dtype)) is not None and dtype.metadata is None:
        return position | layout.BIG_ENDIAN * (dtype.str[0] == ">")
    raise CoveyError(f"Its dtype, {dtype}, is not one of covey's. Convert it with .astype.")


def _refusal(value: Any) -> str:
    if isinstance(value, registry.Secret):
        return "It is a Secret. Leave it out, or call .reveal() if it is really meant to go."
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    if hasattr(value, "__array__"):
        return (
            f"It is a {name}, and would not come back as one. Write plain arrays (numpy.asarray)."
        )
    return (
        f"It is a {name}, which is not registered. Convert it to plain values, or call "
        f'wire.register(wire.Decomposer({type(value).__name__}, "a.stable.tag", ...)).'
    )
