"""Local code that JAX has traced. It travels as StableHLO, and XLA runs it."""
