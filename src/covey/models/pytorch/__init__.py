"""PyTorch modules as JAX functions. Only `from_torch` imports this, since it needs PyTorch."""
