"""What both frameworks are given."""

TINY, LARGE = 1000, 2**26  # float32 weights, so the large model has 256 MiB


def shapes(floats):
    count = 64 if floats >= 2**20 else 1
    return [floats // count] * count
