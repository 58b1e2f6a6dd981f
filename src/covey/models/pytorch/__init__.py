"""PyTorch modules as JAX functions. Its modules need PyTorch, so they are imported on first use."""


class Unconvertible(Exception):
    """Names the part of a module that has no counterpart in JAX."""
