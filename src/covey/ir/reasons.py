"""Why an aggregation leaves a client out, or has no result."""

from covey.ir.intrinsics import Intrinsic

BAD_WEIGHT = "its weight in cv.mean is negative or not finite"
OUT_OF_BOUNDS = "it gave cv.secure_sum a value that is negative or above the bound"
NO_WEIGHT = "cv.mean has no result, because no client with a weight above zero counted"


def not_finite(intrinsic: Intrinsic) -> str:
    return f"it gave cv.{intrinsic} a value that is not finite (NaN or infinity)"


def not_a_number(intrinsic: Intrinsic) -> str:
    return f"it gave cv.{intrinsic} a NaN"


def no_clients(intrinsic: Intrinsic) -> str:
    return f"cv.{intrinsic} has no result, because no client counted"


def overflow(intrinsic: Intrinsic | str) -> str:
    return f"the total in cv.{intrinsic} overflows its dtype; convert the values to a wider one"
