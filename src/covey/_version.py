"""The release. A run folder records it, since another release may trace to other code."""

__version__ = "0.9.0"
