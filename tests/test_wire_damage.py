"""Corrupt, cut, oversized and foreign input gives a CoveyError, with no large allocation."""

import io
import pickle
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from msgspec.msgpack import Ext

import covey as cv
from covey import CoveyError, wire
from covey.wire import layout
from covey.wire.layout import Form

MESSAGE = bytes(
    wire.dumps({"w": np.arange(5.0), "more": (np.str_("a"), {1: {2}}, np.array(["b"]))})
)


def sealed(header, body=b""):
    """A message with any header and a right checksum, as a faulty writer would make it."""
    header = header if isinstance(header, bytes) else msgspec.msgpack.encode(header)
    head = layout.PREFIX.pack(layout.MAGIC, 1, len(header), len(body)) + header
    content = head.ljust(layout.aligned(len(head)) if body else 0, b"\0") + body
    return content + xxhash.xxh3_64_digest(content)


def marked(form, *details):
    return [Ext(form.value, b""), *details]


@pytest.fixture(params=["bytes", "stream", "file", "checkpoint", "program"])
def read(request, tmp_path):
    def read(data):
        (tmp_path / "checkpoint.covey").write_bytes(data)
        (tmp_path / "run.json").write_text(
            '{"format":1,"rounds":1,"patience":1,"job":{},"versions":{}}'
        )
        return readers[request.param](data)

    readers = {
        "bytes": wire.loads,
        "stream": lambda data: wire.load(io.BytesIO(data)),
        "file": lambda data: wire.load(tmp_path / "checkpoint.covey"),
        "checkpoint": lambda data, load=cv.open_run: load(tmp_path),
        "program": lambda data, load=cv.load_program: load(tmp_path / "checkpoint.covey"),
    }
    return read


def test_every_cut_and_every_flipped_byte_is_found(read):
    for position in range(len(MESSAGE)):
        flipped = bytearray(MESSAGE)
        flipped[position] ^= 1 << position % 8
        for damaged in (MESSAGE[:position], bytes(flipped)):
            with pytest.raises(CoveyError, match="cannot read"):
                read(damaged)


BAD = {
    "pickle": (pickle.dumps([1]), "not in covey's format"),
    "newer": (MESSAGE[:6] + b"\2" + MESSAGE[7:], "version 2"),
    "1 TB body": (layout.PREFIX.pack(layout.MAGIC, 1, 8, 10**12) + bytes(16), "cut short"),
    "1 TB header": (layout.PREFIX.pack(layout.MAGIC, 1, 10**12, 0) + bytes(16), "header claims"),
    "1 TB tensor": (sealed(marked(Form.ARRAY, 1, 1, [10**12], 0)), "does not hold"),
    "endless list": (sealed(b"\xdd\xff\xff\xff\xff"), "malformed"),
    "deep": (sealed(b"\x91" * 200 + b"\0"), "100 levels"),
    "very deep": (sealed(b"\x91" * 100_000 + b"\0"), "malformed"),
    "negative offset": (sealed(marked(Form.BYTES, -4, 2), b"abcd"), "does not hold"),
    "repeated bytes": (sealed([marked(Form.BYTES, 0, 10**5)] * 10**3, bytes(10**5)), "overlap"),
    "no character": (sealed(marked(Form.ARRAY, 15, 4, [1], 0), b"\xff" * 4), "not Unicode"),
    "sized bytearray": (sealed(marked(Form.TAGGED, "bytearray", 10**12)), "cannot be rebuilt"),
    "zone as a path": (sealed(marked(Form.TAGGED, "zone", "../x")), "not a time zone"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_refused_in_little_memory(read, name):
    data, message = BAD[name]
    tracemalloc.start()
    with pytest.raises(CoveyError, match=message):
        read(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**22


def test_a_tag_is_never_imported(read, tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text("class Marker: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CoveyError, match="no type is registered"):
        read(sealed(marked(Form.TAGGED, "marker.Marker", {})))
    assert "marker" not in sys.modules


def test_a_limit_is_enforced_before_anything_more_is_read():
    stream = io.BytesIO(MESSAGE)
    with pytest.raises(CoveyError, match="over the limit of 100"):
        wire.load(stream, max_bytes=100)
    assert stream.tell() == layout.PREFIX.size


def test_trailing_bytes_are_refused():
    with pytest.raises(CoveyError, match="Other data follows"):
        wire.loads(MESSAGE + b"\0")


atoms = (
    st.none() | st.integers(-2, 130) | st.sampled_from(["tuple", "set", "datetime", "path", "a"])
)
atoms |= st.builds(Ext, st.integers(0, 8), st.binary(max_size=5))
headers = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.builds(
            lambda form, rest: marked(form, *rest),
            st.sampled_from(Form),
            st.lists(inner, max_size=4),
        )
    ),
)


@given(headers)
def test_a_header_of_any_shape_gives_a_value_that_can_be_written_or_an_error(header):
    try:
        value = wire.loads(sealed(header, bytes(128)))
    except CoveyError:
        return
    assert type(wire.loads(wire.dumps(value))) is type(value)
