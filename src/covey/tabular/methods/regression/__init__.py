"""Regressions with standard errors, each of which equals the fit of the pooled rows."""
