"""Serialization of values to bytes and back. Unlike a pickle, a message cannot run code."""

from covey.wire import flare
from covey.wire.messages import dump, dumps, load, loads
from covey.wire.registry import Decomposer, Secret, register

__all__ = ["Decomposer", "Secret", "dump", "dumps", "flare", "load", "loads", "register"]
