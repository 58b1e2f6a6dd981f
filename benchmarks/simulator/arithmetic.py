"""How long a round's products would take at the machine's best rate for large matrices."""

import timeit

import jax
import numpy as np
from workloads import WORKLOADS, arguments, report

SIDE = 2048
# For one row, each layer's multiplications on the way forward.
PRODUCTS = {
    "linear": [784 * 10],
    "mlp": [784 * 200, 200 * 200, 200 * 10],
    "cnn": [24 * 24 * 25 * 6, 8 * 8 * 150 * 16, 256 * 120, 120 * 84, 84 * 10],
}


def products_a_second():
    """In NumPy or in XLA, whichever is faster, on all cores."""
    matrix = np.ones((SIDE, SIDE), "float32")
    squarings = (lambda m=m: jax.block_until_ready(m @ m) for m in (matrix, jax.device_put(matrix)))
    return SIDE**3 / min(min(timeit.repeat(square, number=1, repeat=8)) for square in squarings)


def main():
    """A layer also needs its weights' gradient and, unless it is the first, its input's."""
    workload = WORKLOADS[arguments().workload]
    first, *others = PRODUCTS[workload.model]
    report(0, [0, workload.sizes().sum() * (2 * first + 3 * sum(others)) / products_a_second()])


if __name__ == "__main__":
    main()
