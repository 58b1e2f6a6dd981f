"""Precision, overflow, and clients whose values cannot be used."""

import jax.numpy as jnp
import numpy as np
import pytest

import covey as cv

BIG = 2**40 + 1


def test_64_bit_values_keep_every_bit(program):
    @program("{int64}@CLIENTS", "int64@SERVER", "{float64*}@CLIENTS")
    def wide(x, offset, rows):
        return cv.sum(x + cv.broadcast(offset)), cv.mean(cv.sequence_sum(rows))

    total, mean = wide([BIG, 2**60], BIG, [[1, 1e-12], [1 + 3e-12]])
    assert (total, total.dtype, mean.dtype) == (2**60 + 3 * BIG, "int64", "float64")
    assert mean == pytest.approx(1 + 2e-12, abs=1e-15)


LARGE = {"ids": np.array([BIG])}


@pytest.mark.parametrize(
    "widen",
    [
        lambda x: x.astype("int64") * BIG,
        lambda x: (x * LARGE["ids"])[0],
        lambda x: jnp.int64(x) + BIG - 1,
        lambda x: BIG,
        lambda x: np.int64(BIG),
    ],
)
def test_32_bit_code_that_reaches_for_64_bits_gets_them(program, widen):
    assert program("{int32}@CLIENTS")(lambda x: cv.sum(cv.map(widen, x)))([1]) == BIG


def test_operators_do_not_wrap_a_large_python_integer(program):
    assert program("{int32}@CLIENTS")(lambda x: (x * BIG, x > 2**32))([1]) == ([BIG], [False])


def test_32_bit_code_keeps_the_defaults_of_jax():
    noisy = cv.federated("{float32}@CLIENTS")(lambda x: cv.map(lambda v: v + jnp.ones(2), x))
    assert str(noisy.type.result) == "{float32[2]}@CLIENTS"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_added_up_in_float32(program, dtype):
    @program(f"{{{dtype}}}@CLIENTS", f"{dtype}*@SERVER")
    def totals(x, rows):
        return cv.sum(x), cv.mean(x * 4096), cv.sequence_sum(rows)

    values = [2048.0] + [0.5] * 32  # in half precision, 2048 + 0.5 is 2048
    small = [8.0] * 33  # and these, times 4096, add up past the largest float16
    assert (*totals(small, values)[1:], totals([1.0] * 300, [])[0]) == (32768, 2064, 300)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("int8", [100, 100]), ("uint8", [255, 1]), ("int64", [2**62] * 2), ("float16", [6e4] * 2)],
)
def test_a_sum_that_overflows_is_an_error(program, dtype, values):
    with pytest.raises(cv.CoveyError, match="overflows its dtype"):
        program(f"{{{dtype}}}@CLIENTS")(cv.sum)(values)


def test_a_sum_may_pass_through_a_large_value(program):
    assert program("{int8}@CLIENTS")(cv.sum)([100, 100, -100]) == 100
    assert (
        program("{float32[2]}@CLIENTS")(cv.sum)([[3e38, 3e38]]).tolist() == [np.float32(3e38)] * 2
    )


@pytest.mark.parametrize(
    ("value", "weight", "reason"),
    [
        ([np.nan, 0], 1, "not finite"),
        ([np.inf, 0], 1, "not finite"),
        ([np.inf, 0], 0, "not finite"),
        ([9, 9], -1, "negative"),
        ([9, 9], np.nan, "weight"),
    ],
)
def test_a_bad_client_is_left_out_of_the_whole_exchange(program, value, weight, reason):
    @program("{float32[2]}@CLIENTS", "{float32}@CLIENTS")
    def average(x, w):
        return cv.sum(cv.value(1, cv.CLIENTS)), cv.mean(x, w)

    with pytest.warns(cv.CoveyWarning, match=f"1 of 3 clients.*\n  client 2: .*{reason}"):
        count, mean = average([[1, 1], [3, 3], value], [1, 1, weight])
    assert (count, mean.tolist()) == (2, [2, 2])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (dict, "lacks `w`"),
        (lambda: {"w": [9.0]}, r"Field `result.w` is float64\[1\], where float32\[2\]"),
        (lambda: {}["age"], r"test_numbers.py:\d+: its code raised KeyError\('age'\)"),
    ],
)
def test_a_python_body_that_fails_is_left_out(program, bad, reason):
    @cv.python("float32", returns="<w=float32[2]>")
    def update(x):
        return {"w": [x, x]} if x else bad()

    average = program("{float32}@CLIENTS")(lambda x: cv.mean(cv.map(update, x)))
    with pytest.warns(cv.CoveyWarning, match=reason):
        assert average([1, 3, 0])["w"].tolist() == [2, 2]
    with pytest.raises(cv.CoveyError, match=f"every client failed(.|\n)*{reason}"):
        average([0, 0])


def test_a_client_left_out_later_still_counted_earlier(program):
    @program("{float32}@CLIENTS")
    def inverse_distances(x):
        mean = cv.mean(x)
        return mean, cv.sum(1 / abs(x - cv.broadcast(mean))), x

    with pytest.warns(cv.CoveyWarning, match="client 1"):
        assert inverse_distances([0, 2, 4]) == (2, 1, [0, None, 4])


@pytest.mark.parametrize(("late", "early"), [(0, 1), (1, 0)])
def test_a_mean_checks_a_client_in_its_own_exchange(program, late, early):
    @program("{<float32,float32>}@CLIENTS")
    def twice(pair):
        count = cv.sum(cv.value(1.0, cv.CLIENTS))
        given = {early: pair[early], late: pair[late] * cv.broadcast(count / count)}
        return count, cv.mean(given[0], given[1])

    with pytest.warns(cv.CoveyWarning, match="2 of 3"):
        assert twice([(5, 1), (np.nan, 1), (7, -1)]) == (3, 5)


def test_weights_of_zero(program):
    average = program("{float32}@CLIENTS", "{int32}@CLIENTS")(cv.mean)
    assert average([9, 1, 5], [0, 1, 3]) == 4
    with pytest.raises(cv.CoveyError, match="no client with a weight above zero"):
        average([1, 3], [0, 0])


def test_extremes_of_infinities_and_of_nobody(program):
    least = program("{float32}@CLIENTS")(cv.min)
    assert least([np.inf, np.inf]) == np.inf
    with pytest.warns(cv.CoveyWarning, match="NaN"):
        assert least([np.nan, 2]) == 2
    with pytest.raises(cv.CoveyError, match="no client counted"):
        least([])


def test_complex_means(program):
    assert program("{complex64}@CLIENTS")(cv.mean)([1 + 2j, 3]) == 2 + 1j


@pytest.mark.parametrize(
    ("type", "given", "message"),
    [
        ("int32", BIG, f"holds {BIG}, which int32 cannot"),
        ("int32", 1.5, "holds 1.5, which int32 cannot"),
        ("uint8", -1, "holds -1"),
        ("float32", 1e300, "which float32 cannot"),
        ("float32", "1.5", "is str, where float32"),
        ("float32", None, "is None, where float32"),
        ("float32[2]", [1, 2, 3], r"where float32\[2\] is expected"),
        ("float32[?,?]", [[1], [2, 3]], "ragged"),
        ("<a=int32>", {"a": 1, "b": 2}, "has `b`"),
        ("<int32,int32>", (1,), "has 1 fields"),
        ("<int32,int32>*", ([1, 2], [3]), "differ in length"),
        ("<int32[?],int32[?]>*", [([1, 2], [3])], "differ in length"),
    ],
)
def test_arguments_are_checked_on_the_way_in(type, given, message):
    with pytest.raises(cv.CoveyError, match=f"as `x`\n  At client 0: .*{message}"):
        cv.federated(f"{{{type}}}@CLIENTS")(lambda x: x)([given])


def test_rounding_a_float64_array_is_not_silent():
    total = cv.federated("{float32}@CLIENTS")(cv.sum)
    assert total(np.array([0.5, 0.25])) == 0.75
    with pytest.warns(cv.CoveyWarning, match="float64 and was rounded to float32"):
        total(np.array([0.1]))
