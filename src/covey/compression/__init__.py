"""Codecs as functions of arrays. To use one in training, see `covey.aggregators`."""

from covey.compression import mindspore

__all__ = ["mindspore"]
