import collections
import datetime
import io
import struct

import ml_dtypes
import msgspec
import numpy as np
import pytest
import safetensors.numpy
from test_wire import assert_identical

from covey import CoveyError
from covey.wire import flare


def expected(value):
    """What a vector's JSON notation stands for, with FLARE's classes as plain values."""
    if isinstance(value, list):
        return list(map(expected, value))
    if not isinstance(value, dict):
        return value
    fields = {name: expected(part) for name, part in value.items() if name != "$"}
    readers = {
        "bytes": lambda hex: bytes.fromhex(hex),
        "dict": lambda items: dict(items),
        "tuple": lambda items: tuple(items),
        "set": lambda items: set(items),
        "OrderedDict": lambda items: collections.OrderedDict(items),
        "datetime": lambda iso: datetime.datetime.fromisoformat(iso),
        "ndarray": lambda dtype, shape, flat: np.array(flat, dtype).reshape(shape),
        "scalar": lambda dtype, value: np.dtype(dtype).type(value),
        "enum": lambda type, name: name,
        "Shareable": lambda content: content,
        "Client": lambda attributes: attributes,
    }
    return readers.get(value.get("$"), dict)(**fields)


def test_everything_that_flare_wrote_is_read(vectors, tmp_path):
    cases = vectors("fobs.json")["cases"]
    assert len(cases) == 16
    for case in cases:
        (tmp_path / "saved").write_bytes(bytes.fromhex(case["hex"]))
        assert_identical(flare.load(tmp_path / "saved"), expected(case["value"]))


def test_a_cut_message_is_refused(vectors):
    for case in vectors("fobs.json")["cases"]:
        data = bytes.fromhex(case["hex"])
        for end in range(0, len(data), 7):
            with pytest.raises(CoveyError):
                flare.loads(data[:end])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "float32", "int64", "uint8", "bool"])
def test_a_pytorch_tensor_becomes_an_array(dtype):
    array = np.eye(2).astype(dtype)
    payload = {"type": "native", "data": safetensors.numpy.save({"t": array})}
    assert_identical(flare.loads(message_of("torch.Tensor", payload)), array)


def message_of(name, payload):
    main = msgspec.msgpack.encode({"__fobs_type__": name, "__fobs_data__": payload})
    return struct.pack(">BBQ", 100, 0, len(main)) + main


def npy(descr, shape):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return {"type": "native", "data": stream.getvalue() + bytes(8)}


@pytest.mark.parametrize(
    ("name", "payload", "message"),
    [
        ("marker.Marker", {}, "not in the table"),
        ("numpy.ndarray", npy("|O", (1,)), "OBJECT"),
        ("numpy.ndarray", npy("<f4", (10**12,)), "smaller than requested"),
        ("numpy.ndarray", {"type": "ref", "data": "id"}, "only a reference"),
    ],
)
def test_what_is_outside_the_table_or_the_file_is_refused(name, payload, message):
    with pytest.raises(CoveyError, match=message):
        flare.loads(message_of(name, payload))
