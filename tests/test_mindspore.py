"""MindSpore Federated's codec against the output of its own programs."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_bits

import covey as cv
from covey.compression import mindspore

SETTINGS = {"seed": 3, "rate": 0.5, "data_size": 2}
BEFORE = {"a": np.zeros((2, 5), "float32"), "b": np.ones(10, "float32")}
AFTER = {"a": np.arange(10, dtype="float32").reshape(2, 5), "b": np.arange(10, dtype="float32")}


@pytest.fixture(scope="module")
def cases(vectors):
    return vectors("compression.json")


def column(case, field):
    return {tensor["name"]: np.float32(tensor[field]) for tensor in case["tensors"]}


def assert_blocks(blocks, case):
    found = [(b.name, b.codes.tolist(), b.min, b.max) for b in blocks]
    expected = [
        (t["name"], t["codes"], np.float32(t["min"]), np.float32(t["max"])) for t in case["tensors"]
    ]
    assert found == expected
    assert {block.codes.dtype.name for block in blocks} == {"int8"}


def test_masks(cases):
    assert len(cases["masks"]) == 15
    for case in cases["masks"]:
        mask = mindspore.mask(case["seed"], case["rate"], case["n"])
        found = mask.sum(), hashlib.sha256(mask.tobytes()).hexdigest()
        assert found == (case["count"], case["sha256"]), case["name"]


def test_uploads(cases):
    assert len(cases["uploads"]) == 7
    for case in cases["uploads"]:
        settings, before = {name: case[name] for name in SETTINGS}, column(case, "before")
        blocks = mindspore.encode_upload(before, column(case, "after"), **settings)
        assert_blocks(blocks, case)
        assert_same_bits(
            mindspore.decode_upload(blocks, before, **settings), column(case, "decoded")
        )


def test_downloads(cases):
    assert len(cases["downloads"]) == 4
    for case in cases["downloads"]:
        assert_blocks(blocks := mindspore.encode_download(column(case, "values")), case)
        assert_same_bits(mindspore.decode_download(blocks), column(case, "decoded"))


def test_the_choice_of_mode(cases):
    for case in cases["upload_type"]:
        assert mindspore.upload_mode(case["declared"]) == case["result"]
    for case in cases["download_type"]:
        assert mindspore.download_mode(case["server"], case["offered"]) == case["result"]


def test_fewer_bits():
    (block,) = mindspore.encode_download({"w": [0.0, 0.9, 2.1, 3.0]}, bits=2)
    assert block.codes.tolist() == [-2, -1, 0, 1]
    assert mindspore.decode_download([block], bits=2)["w"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: [b, a], "in that order"),
        (lambda a, b: [a], "in that order"),
        (lambda a, b: [replace(a, codes=a.codes[1:]), b], "where the mask keeps"),
        (lambda a, b: [a, replace(b, codes=np.append(b.codes, 0))], "where the mask keeps"),
        (lambda a, b: [replace(a, codes=a.codes.astype(int) + 200), b], "fit 8 bits"),
        (lambda a, b: [replace(a, min=np.nan), b], "has no range"),
        (lambda a, b: [replace(a, min=a.max, max=a.min), b], "has no range"),
        (lambda a, b: [replace(a, max=np.inf), b], "not finite"),
    ],
)
def test_damaged_blocks_are_refused(change, message):
    blocks = change(*mindspore.encode_upload(BEFORE, AFTER, **SETTINGS))
    with pytest.raises(cv.CoveyError, match=message):
        mindspore.decode_upload(blocks, BEFORE, **SETTINGS)


@pytest.mark.parametrize("bad", [[1, np.nan], [1, np.inf], [-3e38, 3e38], [1, 1e39]])
def test_what_float32_cannot_carry_is_refused(bad):
    with pytest.raises(cv.CoveyError, match=r"'w'.* not finite"):
        mindspore.encode_upload({"w": np.zeros(2)}, {"w": bad}, seed=1, rate=1, data_size=1)
    with pytest.raises(cv.CoveyError, match=r"'w'.* not finite"):
        mindspore.encode_download({"w": bad})


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mindspore.mask(1, 1.0, 2**24 + 3), "would keep 16,777,220 of 16,777,219"),
        (lambda: mindspore.mask(1, 0, 5), "`rate` must be a share"),
        (lambda: mindspore.mask(2**31, 0.5, 5), "fits an int32"),
        (lambda: mindspore.encode_download({"w": []}), "'w' is empty"),
        (lambda: mindspore.encode_upload(BEFORE, {"a": AFTER["a"]}, **SETTINGS), "both have 'b'"),
    ],
)
def test_bad_arguments_are_refused(attempt, message):
    with pytest.raises(cv.CoveyError, match=message):
        attempt()


ONE_CLIENT = cv.data.from_clients([{name: array[None] for name, array in AFTER.items()}])


def stepping(step):
    def one_round(state, rows):
        return {"sent": step(cv.sequence_sum(rows))}, {}

    return cv.Algorithm(one_round, {"sent": BEFORE})


@pytest.mark.parametrize("bits", [8, 3])
def test_the_step_gives_what_the_functions_give_for_the_round(bits):
    algorithm = stepping(cv.aggregators.chain(cv.aggregators.mindspore(0.5, bits=bits)))
    run = cv.simulate(cv.Job(algorithm, ONE_CLIENT, rounds=3))
    zeros, settings = (
        {n: 0 * x for n, x in AFTER.items()},
        SETTINGS | {"data_size": 1, "bits": bits},
    )
    blocks = mindspore.encode_upload(zeros, AFTER, **settings)
    for name, expected in mindspore.decode_upload(blocks, zeros, **settings).items():
        np.testing.assert_allclose(run.state["sent"][name], expected, rtol=1e-6)
    assert run.history[0]["bytes_up"] == 2 * bits + 2 * 8  # ten codes, filled up to sixteen


def test_the_step_refuses_a_rate_that_keeps_nothing():
    algorithm = stepping(cv.aggregators.chain(cv.aggregators.mindspore(0.01)))
    with pytest.raises(cv.CoveyError, match="keeps none of these 20 numbers"):
        cv.Job(algorithm, ONE_CLIENT, rounds=1)
