"""Reading files that NVIDIA FLARE saved in its FOBS format, through a fixed table of types.

FLARE's own classes come back as plain values: a record as a dict, an enum member as its name.
"""

import datetime
import io
import math
import os
import re
import struct
import uuid
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors

from covey.errors import CoveyError, mistake
from covey.types.kinds import DTYPES, Tensor
from covey.wire import files, layout

__all__ = ["load", "loads"]

_SECTION = struct.Struct(">BBQ")  # marker, handler, length
_MAIN, _TEXT, _BYTES, _FILE = 100, 101, 102, 103
_TYPE, _DATA = "__fobs_type__", "__fobs_data__"
_TENSOR_KINDS = {
    "BOOL": "bool",
    "I": "int",
    "U": "uint",
    "F": "float",
    "BF": "bfloat",
    "C": "complex",
}
_REFERENCE = "nvflare.fuel.utils.fobs.datum.DatumRef"


def load(path: str | os.PathLike[str]) -> Any:
    """Reads a file that NVIDIA FLARE wrote with `fobs.dumpf`. See `loads` for the details.

    Args:
        path: The file to read.

    Examples:
        >>> from pathlib import Path
        >>> message = bytes.fromhex("6400 0000000000000008 81a5726f756e6403")
        >>> _ = Path("result.fobs").write_bytes(message)
        >>> cv.wire.flare.load("result.fobs")
        {'round': 3}
    """
    with files.explaining(Path(path)):
        data = Path(path).read_bytes()
    return loads(data)


def loads(data: bytes) -> Any:
    """Reads a message that NVIDIA FLARE 2.9 wrote with `fobs.dumps`.

    FLARE need not be installed, and only a fixed table of types is read. A DXO, an `FLModel` and
    other records become dicts, enum members become their names, and PyTorch tensors become NumPy
    arrays. FOBS has no checksum, so damage inside an array goes unnoticed.

    Args:
        data: The bytes of the message.

    Raises:
        CoveyError: If the message is malformed, or holds a type that is not in the table.

    Examples:
        >>> cv.wire.flare.loads(bytes.fromhex("6400 0000000000000008 81a5726f756e6403"))
        {'round': 3}
    """
    try:
        main, large = _sections(memoryview(data))
        msgspec.msgpack.decode(main, type=msgspec.Raw)
        return _value(msgspec.msgpack.decode(main), large, 0)
    except Exception as error:  # three libraries parse parts of it, each with errors of its own
        cause = (
            str(error)
            if isinstance(error, CoveyError)
            else f"It is malformed, or has a tuple as a key: {error!r:.200}"
        )
        raise mistake("cannot read this as a FLARE (FOBS) message", cause) from error


def _sections(data: memoryview) -> tuple[memoryview, dict[str, str | bytes]]:
    """The main section, and by id the large values that follow it."""
    if data[:1] != bytes([_MAIN]):
        raise CoveyError("It does not start as one. PyTorch and NumPy open their own checkpoints.")
    sections: list[tuple[int, memoryview]] = []
    while data:
        marker, _, size = _SECTION.unpack_from(data)
        content, data = data[_SECTION.size :][:size], data[_SECTION.size + size :]
        if len(content) < size:
            raise CoveyError("It is cut short.")
        if sections and marker not in (_TEXT, _BYTES, _FILE):
            raise CoveyError(f"It has a section with the unknown marker {marker}.")
        sections.append((marker, content))
    large: dict[str, str | bytes] = {}
    for marker, content in sections[1:]:
        name = str(uuid.UUID(bytes=bytes(content[:16])))
        large[name] = str(content[16:], "utf-8") if marker == _TEXT else bytes(content[16:])
    return sections[0][1], large


def _value(simple: Any, large: dict[str, str | bytes], depth: int) -> Any:
    if depth > layout.MAX_DEPTH:
        raise CoveyError(f"It nests more than {layout.MAX_DEPTH} deep.")
    if isinstance(simple, list):
        return [_value(item, large, depth + 1) for item in simple]
    if not isinstance(simple, dict):
        return simple
    if _TYPE not in simple:
        return {key: _value(item, large, depth + 1) for key, item in simple.items()}
    name, payload = simple[_TYPE], _value(simple[_DATA], large, depth + 1)
    if name == _REFERENCE:
        return large[payload["data"]["datum_id"]]
    if name not in _TYPES:
        raise CoveyError(f"It holds a {name!r:.200}, which is not in the table of known types.")
    return _TYPES[name](payload)


def _content(payload: Any) -> bytes:
    if isinstance(payload, bytes):
        return payload
    if payload["type"] != "native":
        raise CoveyError("It holds only a reference to an array, which was to be downloaded.")
    return bytes(memoryview(payload["data"]))


def _array(payload: Any) -> Any:
    """The array in a .npy file. np.load would allocate whatever size the file claims."""
    content = _content(payload)
    stream = io.BytesIO(content)
    major, _ = np.lib.format.read_magic(stream)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, column_major, dtype = read(stream)
    flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())  # which refuses objects
    return flat.reshape(shape, order="F" if column_major else "C")


def _tensor(payload: Any) -> Any:
    ((_, tensor),) = safetensors.deserialize(_content(payload))
    kind, bits = re.fullmatch(r"([A-Z]*)(.*)", tensor["dtype"]).groups()  # type: ignore[union-attr]
    if (name := _TENSOR_KINDS.get(kind, "?") + bits) not in DTYPES:
        raise CoveyError(
            f"It holds a tensor of dtype {tensor['dtype']}, which covey does not have."
        )
    return np.frombuffer(tensor["data"], Tensor(name).numpy).reshape(tensor["shape"])


def _record(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda values: dict(zip(names, values, strict=True))


def _attributes(payload: Any) -> Any:
    return dict(payload["data"])


_MODEL = "nvflare.app_common.abstract.fl_model"
_TYPES: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "collections.OrderedDict": OrderedDict,
    "datetime.datetime": datetime.datetime.fromisoformat,
    "argparse.Namespace": _attributes,
    "numpy.ndarray": _array,
    "numpy.float32": lambda number: np.float32(float(number)),
    "numpy.float64": lambda number: np.float64(float(number)),
    "numpy.int32": lambda number: np.int32(int(number)),
    "numpy.int64": lambda number: np.int64(int(number)),
    "torch.Tensor": _tensor,
    "nvflare.apis.analytix.AnalyticsDataType": str,
    "nvflare.apis.client.Client": _attributes,
    "nvflare.apis.dxo.DXO": _record("kind", "meta", "data"),
    "nvflare.apis.dxo.DataKind": str,
    "nvflare.apis.fl_context.FLContext": _record("model", "props"),
    "nvflare.apis.fl_snapshot.RunSnapshot": _attributes,
    "nvflare.apis.shareable.Shareable": dict,
    "nvflare.apis.signal.Signal": _attributes,
    "nvflare.apis.workspace.Workspace": _record("root_dir", "site_name", "config_folder"),
    "nvflare.app_common.abstract.learnable.Learnable": dict,
    "nvflare.app_common.abstract.model.ModelLearnable": dict,
    f"{_MODEL}.ParamsType": str,
    f"{_MODEL}.FLModel": _record(
        *("params_type", "params", "optimizer_params", "metrics"),
        *("start_round", "current_round", "total_rounds", "meta"),
    ),
}
