"""Encoding a value as a header and a body of arrays, and decoding those as untrusted input."""

import math
import sys
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from covey.errors import CoveyError, mistake
from covey.wire import layout, registry
from covey.wire.layout import Form
from covey.wire.registry import join_items, split_items

_MARKS = {form: Ext(form.value, b"") for form in Form}
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_OURS = "Use cv.open_run or cv.load_program."
_THEIRS = "If you trust the type, register it with covey.wire.register before reading."


class Encoded:
    """An encoded value: its MessagePack `header`, and its `arrays` with their body offsets."""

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


def decode(header: memoryview, body: memoryview, tags: Collection[str] | None) -> Any:
    """The value that `header` describes. Its arrays are views of `body`."""
    try:
        msgspec.msgpack.decode(
            header, type=msgspec.Raw
        )  # checks each claimed length without allocating it
        return _Decoder(body, tags).value(msgspec.msgpack.decode(header), 0)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise CoveyError(f"Its header is malformed: {error!s:.200}") from error


class _Decoder:
    def __init__(self, body: memoryview, tags: Collection[str] | None) -> None:
        self._body, self._tags = body, tags
        self._unspent = len(body)  # so that no part of it is copied or scanned again and again
        self._values = 0
        self._checked: set[tuple[int, int, str]] = set()

    def value(self, simple: Any, depth: int) -> Any:
        if type(simple) in _PLAIN:
            return simple
        if type(simple) is Ext:
            return _leaf(Form(simple.code), bytes(simple.data))
        if type(simple) is dict and all(type(key) is str for key in simple):
            return dict(zip(simple, self._each(list(simple.values()), depth), strict=True))
        if type(simple) is list and simple and type(simple[0]) is Ext and not simple[0].data:
            return self._marked(Form(simple[0].code), simple[1:], depth)
        return self._each(simple, depth)

    def _each(self, items: Any, depth: int) -> list[Any]:
        if type(items) is not list:
            raise TypeError(f"unexpected {type(items).__name__}")
        self._values += len(items)
        if depth >= layout.MAX_DEPTH or self._values > layout.MAX_VALUES:
            limits = f"{layout.MAX_DEPTH} levels or {layout.MAX_VALUES:,} values"
            raise CoveyError(f"It has more than {limits}.")
        return [self.value(item, depth + 1) for item in items]

    def _marked(self, form: Form, details: list[Any], depth: int) -> Any:
        match form, details:
            case Form.TAGGED, [str(tag), payload]:
                return self._tagged(tag, payload, depth)
            case Form.DICT, [keys, values]:
                return join_items(dict, [self._each(keys, depth), self._each(values, depth)])
            case Form.ARRAY, [int(code), int(itemsize), list(shape), int(offset)]:
                return self._array(_dtype(code, itemsize), _shape(shape), offset)
            case Form.BYTES | Form.TEXT, [int(offset), int(size)]:
                data = self._spend(self._slice(offset, size))
                return bytes(data) if form is Form.BYTES else str(data, "utf-8")
            case Form.STRINGS, [list(shape), strings]:
                texts = list(map(str.__str__, self._each(strings, depth)))
                return np.array(texts, np.dtypes.StringDType()).reshape(_shape(shape))
        raise ValueError(f"bad details for {form.name}")

    def _tagged(self, tag: str, payload: Any, depth: int) -> Any:
        if self._tags is not None and tag not in self._tags:
            raise CoveyError(f"It holds a value tagged {tag!r:.220}, which is not expected here.")
        if (entry := registry.by_tag.get(tag)) is None:
            raise CoveyError(
                f"It holds a value tagged {tag!r:.220}, and no type is registered under that tag.\n"
                + (_OURS if tag.startswith("covey.") else _THEIRS)
            )
        (parts,) = self._each([payload], depth)
        try:
            return entry.rebuild(parts)
        except Exception as error:
            raise CoveyError(f"Its {tag!r} cannot be rebuilt: {error!s:.2000}") from error

    def _array(self, dtype: np.dtype[Any], shape: list[int], offset: int) -> NDArray[Any]:
        data = self._slice(offset, math.prod(shape) * dtype.itemsize)
        if offset % layout.ALIGNMENT:
            raise ValueError("an array is not aligned")
        if dtype.kind == "U" and (offset, len(data), dtype.str) not in self._checked:
            self._checked.add((offset, len(data), dtype.str))
            points = np.frombuffer(self._spend(data), dtype.str[0] + "u4")
            if points.max(initial=0) > sys.maxunicode:
                raise ValueError("text that is not Unicode")
        return np.frombuffer(data, dtype).reshape(shape)

    def _slice(self, offset: int, size: int) -> memoryview:
        if not 0 <= offset <= offset + size <= len(self._body):
            raise CoveyError(f"It claims {size:,} bytes of data that it does not hold.")
        return self._body[offset : offset + size]

    def _spend(self, data: memoryview) -> memoryview:
        self._unspent -= len(data)
        if self._unspent < 0:
            raise ValueError("parts of the body overlap")
        return data


def _leaf(form: Form, data: bytes) -> Any:
    if form is Form.INTEGER:
        return int.from_bytes(data, signed=True)
    if form is not Form.SCALAR:
        raise ValueError(f"a stray {form.name}")
    if layout.dtype_at(data[0] & ~layout.BIG_ENDIAN).kind == "U":
        return np.str_(data[1:].decode())
    return np.frombuffer(data, _dtype(data[0], len(data) - 1), offset=1)[0]


def _dtype(code: int, itemsize: int) -> np.dtype[Any]:
    dtype = layout.dtype_at(range(256).index(code) & ~layout.BIG_ENDIAN)
    if dtype.kind == "U":
        dtype = np.dtype((np.str_, itemsize // 4))
    if dtype.itemsize != itemsize or not itemsize:
        raise ValueError(f"{dtype} with items of {itemsize} bytes")
    order = ">" if code & layout.BIG_ENDIAN else "<"
    return dtype if dtype.str[0] in (order, "|") else dtype.newbyteorder(order)  # type: ignore[arg-type]


def _shape(sizes: list[Any]) -> list[int]:
    if len(sizes) > 64 or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("a bad shape")
    return sizes
