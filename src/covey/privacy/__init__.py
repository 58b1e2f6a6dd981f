"""Secure aggregation, noise and accounting. The public names relate noise to epsilon."""

from covey.privacy.accounting import epsilon, noise_multiplier

__all__ = ["epsilon", "noise_multiplier"]
