"""PyTorch as a back end, and the conversion of small modules to JAX.

Only `aten`, `bodies`, `optimizers`, `requests`, `tensors` and `threads` import without PyTorch, so
that a coordinator can read and check a job without it.
"""


class Unconvertible(Exception):
    """A module cannot be converted to JAX, or exported. The message names the part at fault."""
