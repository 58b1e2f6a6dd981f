"""A value from a header and a body, neither of which is trusted."""

import math
import sys
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.wire import layout, registry
from covey.wire.layout import Form
from covey.wire.registry import join_items

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_OURS = "Use cv.open_run or cv.load_program."
_THEIRS = "If you trust the type, register it with covey.wire.register before reading."


def decode(header: memoryview, body: memoryview, tags: Collection[str] | None) -> Any:
    """The value. Its arrays are views of `body`."""
    try:
        msgspec.msgpack.decode(
            header, type=msgspec.Raw
        )  # proves each claimed length, with no memory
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
