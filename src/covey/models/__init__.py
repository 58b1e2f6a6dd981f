"""Models: weights, and the functions that turn them and a batch into a loss."""

from covey.models.from_flower import from_flower
from covey.models.from_jax import from_jax
from covey.models.from_python import from_python
from covey.models.from_torch import from_torch
from covey.models.model import Model

__all__ = ["Model", "from_flower", "from_jax", "from_python", "from_torch"]
