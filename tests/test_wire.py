import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import importlib
import io
import pathlib
import pickle
import sys
import tracemalloc
import uuid
import zoneinfo
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from covey import CoveyError, wire
from covey.wire import layout

DTYPES = [layout.dtype_at(position) for position in range(len(layout.DTYPES))]


class Colour(enum.IntEnum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: object
    right: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Doubled:
    value: int
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


wire.register(
    *(wire.Decomposer(cls, f"test.{cls.__name__}") for cls in (Colour, Access, Pair, Doubled))
)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        same_bytes = expected.dtype.kind == "T" or actual.tobytes() == expected.tobytes()
        assert same_bytes
        assert repr(actual.tolist()) == repr(expected.tolist())
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert (
            actual == expected
            if isinstance(expected, set | frozenset)
            else repr(actual) == repr(expected)
        )


def through_a_stream(value):
    stream = io.BytesIO()
    wire.dump(value, stream)
    assert stream.getvalue() == wire.dumps(value)
    stream.seek(0)
    return wire.load(stream)


keys = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers())
)
dtypes = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
dtypes |= arrays.floating_dtypes() | arrays.complex_number_dtypes() | arrays.unicode_string_dtypes()
some_arrays = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
values = st.recursive(
    keys | st.floats() | st.datetimes() | some_arrays | some_arrays.map(np.transpose),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.sets(keys)
        | st.dictionaries(keys, inner)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=8,
)


@given(values)
def test_any_value_comes_back_as_it_went_in(value):
    assert_identical(wire.loads(wire.dumps(value)), value)


@pytest.mark.parametrize(
    "value",
    [
        [2**64 - 1, 2**64, -(2**63) - 1, -(2**200), -0.0, 1 + 2j, "", b"", bytearray(b"x"), ()],
        ["é" * 5000, b"x" * 5000, {"__fobs_type__": 1}, frozenset({(1,)}), [[], {}]],
        collections.OrderedDict(z=1, a=2),
        [dt.date(2024, 2, 29), dt.time(1, 2, tzinfo=dt.UTC), dt.timedelta(-1, 2, 3)],
        dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2), "EET")),
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        [decimal.Decimal("1.10"), uuid.UUID(int=7), pathlib.Path("a/b")],
        argparse.Namespace(rate=0.1, **{"odd name": (1,)}),
        [Colour.RED, Access.READ | Access.WRITE, Access(0), Pair(Doubled(2))],
        [dtype.type(1) for dtype in DTYPES] + [np.str_("")],
        [np.ones((2, 0, 3), dtype) for dtype in DTYPES],
        [np.arange(6).astype(dtype)[::-2] for dtype in DTYPES],
        np.arange(2, dtype="q"),
        np.array([["a", "日本"]], np.dtypes.StringDType()),
        np.arange(600_000, dtype=">f4").reshape(2, 1, 300_000).T[::3],
        np.arange(600_000).reshape(1, 2, -1)[..., ::2],
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_value(value):
    assert_identical(wire.loads(bytes(wire.dumps(value))), value)
    assert_identical(through_a_stream(value), value)


def test_arrays_are_aligned_read_only_views_and_a_repeated_one_is_stored_once():
    shared = np.arange(1000.0)
    message = wire.dumps([np.int8([1]), shared, shared])
    assert len(message) < 8200
    for array in wire.loads(message):
        assert np.shares_memory(array, np.asarray(message))
        assert (array.ctypes.data % 64, array.flags.writeable) == (0, False)


def test_a_float32_scalar_costs_seven_or_eight_bytes():
    assert len(wire.dumps([np.float32(1)] * 2)) - len(wire.dumps([np.float32(1)])) <= 8


def test_the_layout_is_as_documented():
    prefix = b"\x89covey\x01\x00" + (4).to_bytes(8, "little") + bytes(8)
    assert bytes(wire.dumps({"a": 1}))[:-8] == prefix + b"\x81\xa1a\x01"


def test_a_stream_holds_message_after_message_and_may_move_a_byte_at_a_time():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 1))

        def write(self, data):
            return super().write(data[:1])

    stream = Trickle()
    wire.dump(np.arange(3), stream)
    wire.dump("next", stream)
    stream.seek(0)
    assert (wire.load(stream).tolist(), wire.load(stream)) == ([0, 1, 2], "next")
    with pytest.raises(EOFError):
        wire.load(stream)


def test_a_writer_that_returns_nothing_gets_the_message_once():
    blocks = []
    wire.dump(1, argparse.Namespace(write=blocks.append))
    assert b"".join(blocks) == wire.dumps(1)


def test_a_file_keeps_its_mode_and_its_links_and_loaded_arrays_keep_their_values(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    wire.dump(np.ones(3), link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    loaded = wire.load(target)
    target.write_bytes(b"")
    assert loaded.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "action",
    [
        lambda: wire.dump("path", {"swapped": 1}),
        lambda: wire.dump(1, io.StringIO()),
        lambda: wire.dump(1, "."),
        lambda: wire.load(bytes(wire.dumps(1))),
        lambda: wire.loads("text"),
    ],
)
def test_wrong_arguments(action):
    with pytest.raises(CoveyError):
        action()


def test_a_named_tuple_is_rebuilt_without_its_constructor():
    class Twice(Pair):
        def __new__(cls, left):
            return super().__new__(cls, 2 * left)

    wire.register(wire.Decomposer(Twice, "test.twice"))
    assert wire.loads(wire.dumps(Twice(1))) == (2, 0)


def test_decomposers_that_differ_only_in_what_they_close_over_clash():
    class Scaled(float):
        pass

    def scaled_by(factor):
        return wire.Decomposer(Scaled, "test.scaled", lambda x: x * factor, Scaled)

    wire.register(scaled_by(1), scaled_by(1))
    with pytest.raises(CoveyError, match="already registered"):
        wire.register(scaled_by(100))


@pytest.mark.slow
def test_a_file_beyond_2_gib_is_written_and_read_in_little_memory(tmp_path):
    rows = np.broadcast_to(np.arange(2**18, dtype="int32"), (2100, 2**18))
    tracemalloc.start()
    wire.dump({"rows": rows, "after": np.int8([7])}, tmp_path / "large")
    loaded = wire.load(tmp_path / "large")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (tmp_path / "large").unlink()
    assert (loaded["rows"].nbytes > 2**31, peak < 2**23, loaded["after"][0]) == (True, True, 7)
    assert (loaded["rows"][-1] == rows[-1]).all()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    wire.dump("old", tmp_path / "file")
    with pytest.raises(CoveyError):
        wire.dump(object(), tmp_path / "file")
    assert (wire.load(tmp_path / "file"), len(list(tmp_path.iterdir()))) == ("old", 1)


@dataclasses.dataclass
class Loose:
    kept: int = 0


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, object()]}, r"value\['a'\]\[1\]\n  It is a builtins.object, which is not regis"),
        (type("Name", (str,), {})("x"), "not registered"),
        (type("Ratio", (np.float32,), {})(1), "numpy.asarray"),
        (collections.defaultdict(int), "not registered"),
        (enum.Enum("Unknown", "A").A, "not registered"),
        (np.ma.array([1]), "would not come back as one"),
        (np.array([None]), "dtype, object"),
        (np.zeros(1, "datetime64[s]"), "is not one of covey's"),
        (np.zeros(1, [("a", "i4")]), "is not one of covey's"),
        (Pair(1, wire.Secret("token")), r"\['right'\]\n  It is a Secret"),
        ("\ud800", "surrogates"),
        (cycle(), "nest at most 100"),
        ([None] * (2**23 + 1), "at most 8,388,608 values"),
        (["x" * 4000] * 17_000, "64 MiB"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_is_refused(value, message):
    with pytest.raises(CoveyError, match=message):
        wire.dumps(value)


def test_the_deepest_value_that_is_written_can_be_read():
    value = 0
    for _ in range(layout.MAX_DEPTH):
        value = {1: value}
    assert wire.loads(wire.dumps(value)) == value
    with pytest.raises(CoveyError, match="nest"):
        wire.dumps([value])


def test_an_attribute_that_is_not_a_field_is_not_dropped_silently():
    wire.register(wire.Decomposer(Loose, "test.Loose"))
    value = Loose()
    value.extra = 1
    with pytest.raises(CoveyError, match="`extra` is not a field"):
        wire.dumps(value)


def test_a_secret_is_not_shown_pickled_or_registered():
    secret = wire.Secret("token")
    assert ("token" in f"{secret}{secret!r}", secret.reveal()) == (False, "token")
    with pytest.raises(CoveyError, match="pickled"):
        pickle.dumps(secret)
    with pytest.raises(CoveyError, match="cannot be given a decomposer"):
        wire.register(wire.Decomposer(wire.Secret, "secret", wire.Secret.reveal, wire.Secret))


def test_registering_twice_is_harmless_and_a_clash_registers_nothing():
    class Celsius(float):
        pass

    class Other(float):
        pass

    for _ in range(2):
        wire.register(wire.Decomposer(Celsius, "test.celsius", lambda c: float(c), Celsius))
    assert type(wire.loads(wire.dumps(Celsius(3)))) is Celsius
    fresh = wire.Decomposer(Other, "test.other", float, Other)
    for clash in (
        wire.Decomposer(Celsius, "test.kelvin", lambda c: float(c), Celsius),
        wire.Decomposer(Celsius, "test.celsius", lambda c: c + 273, Celsius),
        wire.Decomposer(Loose, "tuple"),
    ):
        with pytest.raises(CoveyError, match="already registered"):
            wire.register(fresh, clash)
    with pytest.raises(CoveyError, match="not registered"):
        wire.dumps(Other(1))
    with pytest.raises(CoveyError, match="needs both"):
        wire.register(wire.Decomposer(Other, "test.other"))


def test_a_whole_package_is_registered_at_once(tmp_path, monkeypatch):
    (tmp_path / "shapes/deep").mkdir(parents=True)
    (tmp_path / "shapes/__init__.py").touch()
    (tmp_path / "shapes/deep/__init__.py").touch()
    (tmp_path / "shapes/deep/kinds.py").write_text(
        "import enum, covey\nKind = enum.Enum('Kind', 'ROUND')\n"
        "KIND = covey.wire.Decomposer(Kind, 'shapes.kind')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    wire.register(importlib.import_module("shapes"))
    member = sys.modules["shapes.deep.kinds"].Kind.ROUND
    assert wire.loads(wire.dumps(member)) is member
