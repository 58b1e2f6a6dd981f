"""A client's weight in a mean, which is its own claim."""

import jax.numpy as jnp

from covey import language as cv
from covey.language import Value


def or_one(weight: Value | None) -> Value:
    return cv.value(1, cv.CLIENTS) if weight is None else weight


def checked(weight: Value | None) -> Value:
    """Leaves out a client whose weight could spoil the mean."""
    if weight is not None:
        is_sound = cv.map(jnp.isfinite, weight) & (weight >= 0)
        cv.require(is_sound, "its weight is negative or not finite")
    return or_one(weight)


def claimed(weight: Value | None) -> Value:
    """The weight as it reaches the server. Where there is none, no client can claim more than 1."""
    arrived = checked(cv.upload(or_one(weight)))
    return cv.map(jnp.minimum, arrived, 1) if weight is None else arrived
