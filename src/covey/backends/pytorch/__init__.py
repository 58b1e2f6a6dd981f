"""PyTorch modules as JAX functions. Only `tensors` can be imported without PyTorch."""


class Unconvertible(Exception):
    """Names the part of a module that has no counterpart in JAX."""
