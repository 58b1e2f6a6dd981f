"""The kind of step that makes a vector smaller to send, and sending through such steps."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.vectors import Layout
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value
from covey.types import CLIENTS, SERVER, Tensor
from covey.types.analysis import tensors

Message = dict[str, Array]


class Codec(abc.ABC):
    """A pair of functions in local code. Only the message's arrays travel.

    `sparse` says that it drops entries. `error_feedback` has each client add what it lost in one
    round to its next update. Unless it is `final`, another codec may encode its message's "values".
    """

    sparse = False
    error_feedback = False
    final = True

    @abc.abstractmethod
    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        """Both keys are new each round. All parties have `shared`, and only the sender `own`."""

    @abc.abstractmethod
    def decode(self, message: Message, size: int, shared: Array) -> Array:
        """A vector of `size` numbers."""

    def broadcast(self, values: Any) -> Value:
        """`cv.broadcast`, through this codec."""
        codec, values = self._for_downloads(), cv.zip(values)
        if not (layout := Layout(values)).size:
            return cv.broadcast(values)
        memory.note_download(codec._variance(layout.size, 1))
        codec, shared = codec._fitted(layout.sizes)
        message = cv.map(codec.encode, layout.joined(values), shared, cv.key(SERVER))
        received = _decoded(codec, cv.broadcast(message), layout.vector, cv.broadcast(shared))
        return layout.parted(received)

    def _variance(self, size: int, clients: int) -> float:
        """The usual squared error in a mean of so many like vectors, over their squared norm."""
        return 0.0

    def _fitted(self, sizes: tuple[int, ...]) -> tuple["Codec", Value]:
        """The codec for arrays of these sizes, laid end to end, and what all parties share."""
        return self, cv.key(SERVER)

    def _for_downloads(self) -> "Codec":
        if self.sparse or self.error_feedback:
            raise mistake(
                f"{type(self).__name__} cannot compress a download, which must carry every weight",
                "Use cv.aggregators.quantize(8).",
            )
        return self


def for_downloads(codec: Any) -> Callable[[Any], Value]:
    """The broadcast that `download=codec` asks for."""
    if codec is None:
        return cv.broadcast
    if not isinstance(codec, Codec):
        what = "`download` must be one codec that keeps every weight, and no chain as compress() is"
        raise mistake(what, "Use cv.aggregators.quantize(8).")
    return codec._for_downloads().broadcast


def uploaded(codecs: Sequence[Codec], vector: Value, sizes: tuple[int, ...]) -> Value:
    """Each client's vector as the server decodes it."""
    if not codecs:
        return cv.upload(vector)
    codec, shared = codecs[0]._fitted(sizes)
    shared, (type,) = cv.broadcast(shared), tensors(vector.type)
    if codec.error_feedback:
        first = np.zeros(sum(sizes), type.numpy)
        error, keep = memory.recall(codec.__class__.__name__, first, CLIENTS)
        vector = vector + error
    message = cv.map(codec.encode, vector, shared, cv.key(CLIENTS))
    if codec.error_feedback:
        keep(vector - _decoded(codec, message, type, shared))
    arrived: Any = cv.upload(message)
    if codecs[1:]:
        values = tensors(message["values"].type)[0]
        if len(values.shape or ()) != 1:
            what = f'{codec.__class__.__name__} gives the next codec "values" of {values}'
            raise mistake(what, "Make them a vector, with .ravel().")
        arrived |= {"values": uploaded(codecs[1:], message["values"], values.fixed_shape or ())}
    return _decoded(codec, arrived, type, shared)


def _decoded(codec: Codec, message: Any, vector: Tensor, shared: Value) -> Value:
    (size,) = vector.fixed_shape or ()

    def decode(message: Message, shared: Array) -> Array:
        decoded = codec.decode(message, size, shared)
        if (shape := getattr(decoded, "shape", None)) != (size,):
            what = f"{type(codec).__name__}.decode must give a vector of {size:,} numbers"
            raise mistake(f"{what}, not one of shape {shape}")
        return decoded.astype(vector.numpy)

    return cv.map(decode, message, shared)
