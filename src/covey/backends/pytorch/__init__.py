"""PyTorch modules as JAX functions. Only `tensors` and `threads` import without PyTorch."""


class Unconvertible(Exception):
    """A PyTorch module cannot be converted to JAX. The message names the part at fault."""
