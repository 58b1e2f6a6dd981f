"""Fuzz a reader with atheris: `python tests/fuzz.py TARGET [libFuzzer options]`.

Any exception but CoveyError is a finding. Keep each as a case in the reader's tests.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["covey"]):
    from covey import CoveyError, wire
    from covey.types import parse
    from covey.wire import encoding

import datetime
import decimal
import io
import uuid
import zoneinfo

import numpy as np
from test_flare import message_of
from test_wire_damage import sealed

VALUES = [
    {"w": np.arange(4, dtype=">i2").reshape(2, 2), 3: (np.float32(1), np.str_("a"), 2**70, 1j)},
    [np.array(["ab"]), np.array(["c"], np.dtypes.StringDType()), {1}, bytearray(b"x"), Path("p")],
    [datetime.datetime(2024, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")), datetime.UTC],
    [decimal.Decimal(1), uuid.UUID(int=1), datetime.timedelta(1), b"x" * 4096, "y" * 4096],
]


def npy():
    np.save(stream := io.BytesIO(), np.eye(2))
    return {"type": "native", "data": stream.getvalue()}


def read_header(data):
    wire.dumps(wire.loads(sealed(data, bytes(8256))))


def read_type(data):
    type = parse(data.decode(errors="replace"))
    assert parse(str(type)) == type


TARGETS = {
    "message": (lambda data: wire.load(io.BytesIO(data)), [wire.dumps(value) for value in VALUES]),
    "header": (read_header, [encoding.Encoded(value).header for value in VALUES]),
    "flare": (
        wire.flare.loads,
        [message_of("numpy.ndarray", npy()), message_of("tuple", [1, {"a": 2.0}])],
    ),
    "type": (read_type, [b'({<a=int32[?,2],"b c"=str[...]>*}@CLIENTS -> <T@SERVER,placement>)']),
}


def main():
    read, seeds = TARGETS[sys.argv.pop(1)]

    def one_input(data):
        with contextlib.suppress(CoveyError):
            read(data)

    warnings.simplefilter("ignore")
    corpus = tempfile.mkdtemp(prefix="covey-fuzz-")
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    limits = ["-timeout=5", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}/"]
    atheris.Setup([*sys.argv, *limits, corpus], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
