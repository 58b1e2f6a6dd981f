"""The `Codec` base class, sending vectors through codecs, and damping the error that they add.

A codec's error is proportional to the update, and the next update has to undo it. If one round goes
most of the way to the optimum, the error grows from round to round, and updates point against the
previous step. So the server scales the aggregate by s, which follows the cosine between the two (as
in Baydin et al. 2018). With u the update's direction, v the codecs' variance and b the server's
momentum:

    s = s exp(GAIN (1 - b)² (<u, m> √(1 + v) + SLACK));   m = b m + u

Momentum magnifies the error by 1 / (1 - b), and a quickly changing scale would make it oscillate,
so with momentum s starts low and moves slowly. It also moves slowly under error feedback, which
delays entries, and m then averages over that delay.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.steps import Layout
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value
from covey.types import CLIENTS, SERVER, Tensor
from covey.types.analysis import tensors

Message = dict[str, Array]
_HARMLESS = 0.01  # a variance that is too small to need damping
_GAIN = 1.5
_SLACK = 0.05  # keeps the scale at 1 when successive updates are merely uncorrelated
_FASTEST_RISE = 0.25


class Codec(abc.ABC):
    """The base class for compression: an encoder and a decoder, both in local code.

    Put a codec in a `chain` to compress uploads, or pass it as `download=`. Both halves travel in
    the plan that a site approves, so a site and the coordinator always use the same codec, and
    neither installs anything. A codec gives no privacy, and its keys are not secret.

    **Damping.** A codec's error is proportional to the update. If one round goes most of the way to
    the optimum, as with a linear model, that error would grow from round to round. So the server
    multiplies the aggregate by a scale of at most 1, which falls while updates point against the
    previous step and rises while they agree. Such a run converges more slowly than one without
    compression.

    Damping is on for `compress`, `sparsify`, `top_k` that keeps under half, and `quantize` of up to
    4 bits, also as a download. The server keeps the scale and one `float32` vector in
    `state["aggregator"]["Damping"]`, and clients keep nothing. It is off unless the round runs in a
    job whose state is a dict. With momentum in the `server_optimizer` of a `Training`, the scale
    starts low and moves slowly.

    Attributes:
        sparse: Set it to `True` if the codec drops entries. A chain may have one such codec, and a
            download none.
        error_feedback: If `True`, each client adds what the codec lost to its next update. The
            codec must then be the first in its chain.
        final: If `False`, another codec may follow, and encodes the message's `"values"`.

    Examples:
        >>> class Signs(cv.aggregators.Codec):
        ...     def encode(self, vector, shared, own):
        ...         return {"signs": vector > 0, "scale": abs(vector).mean()}
        ...
        ...     def decode(self, message, size, shared):
        ...         return (2 * message["signs"] - 1) * message["scale"]
        >>> aggregator = cv.aggregators.chain(Signs())
        >>> aggregate = cv.federated("{float32[2]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> aggregate([[1.0, -3.0]]).tolist()
        [2.0, -2.0]
    """

    sparse = False
    error_feedback = False
    final = True

    @abc.abstractmethod
    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        """Encode a vector at its sender.

        Args:
            vector: The floats to send.
            shared: A JAX random key that all parties have, new each round.
            own: A JAX random key that only the sender is given, new each round.

        Returns:
            The message: a dict of arrays, which is all that travels.
        """

    @abc.abstractmethod
    def decode(self, message: Message, size: int, shared: Array) -> Array:
        """Decode a message at its receiver.

        Args:
            message: What `encode` returned.
            size: The length of the original vector.
            shared: The same key that `encode` was given.

        Returns:
            A vector of `size` numbers.
        """

    def broadcast(self, values: Any) -> Value:
        """Send values to the clients as `cv.broadcast` does, but compressed by this codec.

        Args:
            values: Any nesting of float arrays at the server.
        """
        codec, values = self._for_downloads(), cv.zip(values)
        if not (layout := Layout(values)).size:
            return cv.broadcast(values)
        memory.note_download(codec._variance(layout.size, 1))
        codec, shared = codec._fitted(layout.sizes)
        message = cv.map(codec.encode, layout.joined(values), shared, cv.key(SERVER))
        received = _decoded(codec, cv.broadcast(message), layout.vector, cv.broadcast(shared))
        return layout.parted(received)

    def _variance(self, size: int, clients: int) -> float:
        """The relative squared error to expect in a mean of `clients` similar vectors."""
        return 0.0

    def _fitted(self, sizes: tuple[int, ...]) -> tuple["Codec", Value]:
        """Return the codec for concatenated arrays of these sizes, and its `shared` argument."""
        return self, cv.key(SERVER)

    def _for_downloads(self) -> "Codec":
        if self.sparse or self.error_feedback:
            raise mistake(
                f"{type(self).__name__} cannot compress a download, which must carry every weight",
                "Use cv.aggregators.quantize(8).",
            )
        return self


def for_downloads(codec: Any) -> Callable[[Any], Value]:
    """Return the broadcast function for `download=codec`."""
    if codec is None:
        return cv.broadcast
    if not isinstance(codec, Codec):
        what = "`download` must be one codec that keeps every weight, and no chain as compress() is"
        raise mistake(what, "Use cv.aggregators.quantize(8).")
    return codec._for_downloads().broadcast


def uploaded(codecs: Sequence[Codec], vector: Value, sizes: tuple[int, ...]) -> Value:
    """Upload each client's vector through the codecs, and return it as the server decodes it."""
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


def averaged(codec: Codec, vector: Value, sizes: tuple[int, ...], weight: Value) -> Value:
    """Decode the mean of the clients' messages, for a linear codec. Those can then be masked."""
    codec, shared = codec._fitted(sizes)
    message = cv.map(codec.encode, vector, cv.broadcast(shared), cv.key(CLIENTS))
    return _decoded(codec, cv.mean(message, weight), tensors(vector.type)[0], shared)


def _decoded(codec: Codec, message: Any, vector: Tensor, shared: Value) -> Value:
    (size,) = vector.fixed_shape or ()

    def decode(message: Message, shared: Array) -> Array:
        decoded = codec.decode(message, size, shared)
        if (shape := getattr(decoded, "shape", None)) != (size,):
            what = f"{type(codec).__name__}.decode must give a vector of {size:,} numbers"
            raise mistake(f"{what}, not one of shape {shape}")
        return decoded.astype(vector.numpy)

    return cv.map(decode, message, shared)


def damped(update: Value, codecs: Sequence[Codec], momentum: Callable[[], float]) -> Value:
    """Multiply the aggregate `update` by the damping scale, if these codecs need one."""
    down = memory.download_variance()
    if not (memory.has_room() and (codecs or down >= _HARMLESS)):
        return update
    layout = Layout(update)

    def variance(clients: int) -> float:
        return math.prod(1 + codec._variance(layout.size, clients) for codec in codecs) - 1 + down

    if not layout.size or (worst := variance(1)) < _HARMLESS:
        return update
    memory.mention(["damping"])
    b, v = momentum(), variance(memory.cohort() or 1)
    on_time = 1 / (1 + v) if codecs and codecs[0].error_feedback else 1  # share not delayed
    least = 1 / (1 + 100 * worst / (1 - b))
    first = {
        "scale": np.float32(1 / (1 + 2 * v * b / (1 - b))),
        "direction": np.zeros(layout.size, np.float32),
    }

    def scaled(update: Array, state: Any) -> Any:
        u = update / jnp.maximum(abs(update).max(), np.finfo(update.dtype).tiny)
        u = (u / jnp.maximum(jnp.linalg.norm(u), 1)).astype(np.float32)
        agreement = (u * state["direction"]).sum() * math.sqrt(1 + v) + _SLACK
        rise = on_time * (1 - b) * jnp.minimum(_GAIN * (1 - b) * agreement, _FASTEST_RISE)
        scale = jnp.clip(state["scale"] * jnp.exp(rise), least, 1)
        direction = max(b, 1 - on_time) * state["direction"] + u
        return update * scale, {"scale": scale, "direction": direction}

    state, keep = memory.recall("Damping", first, SERVER)
    vector, state = cv.map(scaled, layout.joined(update), state)
    keep(state)
    return layout.parted(vector)


def momentum_of(optimizer: Any, params: Any) -> float:
    """Measure an Optax optimizer's momentum, or return 0 if it has none.

    Adam and its relatives count as 0, since the size of their steps does not follow the update's.
    """

    def velocity(state: Any) -> list[Array]:
        kinds = optax.TraceState, optax.EmaState
        parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds))
        return jax.tree.leaves([part[-1] for part in parts if isinstance(part, kinds)])

    if optimizer is None or not velocity(jax.eval_shape(optimizer.init, params)):
        return 0.0
    zeros = jax.tree.map(lambda p: jnp.zeros((1,) * p.ndim), params)
    update = optax.with_extra_args_support(optimizer).update
    _, pushed = update(jax.tree.map(jnp.ones_like, zeros), optimizer.init(zeros), zeros, value=0.0)
    _, coasting = update(zeros, pushed, zeros, value=0.0)
    pairs = zip(velocity(pushed), velocity(coasting), strict=True)
    kept = max((float(after.sum() / before.sum()) for before, after in pairs if before), default=0)
    return round(min(max(kept, 0.0), 0.999), 4)
