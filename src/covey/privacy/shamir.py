"""Shamir's secret sharing, modulo a prime that makes secrets and shares 32 bytes long."""

import math
import secrets
from collections.abc import Mapping

SIZE = 32
_PRIME = 2**255 - 19


def new_secret() -> bytes:
    return secrets.randbelow(_PRIME).to_bytes(SIZE)


def split(secret: bytes, holders: int, threshold: int) -> list[bytes]:
    """A share for each holder. Fewer than `threshold` of them tell nothing of the secret."""
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = value * x + coefficient
        shares.append((value % _PRIME).to_bytes(SIZE))
    return shares


def join(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from enough shares by their holders' positions, with one inversion in all."""
    xs, above, below = [position + 1 for position in shares], 0, 1
    for x, share in zip(xs, shares.values(), strict=True):
        divisor = x * math.prod([other - x for other in xs if other != x])
        above = (above * divisor + int.from_bytes(share) * below) % _PRIME
        below = below * divisor % _PRIME
    return (above * math.prod(xs) * pow(below, -1, _PRIME) % _PRIME).to_bytes(SIZE)
