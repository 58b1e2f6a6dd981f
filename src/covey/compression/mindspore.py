"""MindSpore Federated's compression (v0.1.0), bit for bit.

It matches 34 cases produced by that project's Java client and C++ server. Weights are ordered dicts
of float arrays, and arithmetic is in `float32`, rounded at each operation. Input that the original
would silently corrupt is refused: NaN, infinity, a range beyond `float32`, blocks out of order or
of the wrong length, and a kept count above the length.
"""

import enum
import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from covey.compression.bits import Array, checked_bits
from covey.errors import mistake, share_of, whole_number

EPSILON = np.float32(1e-10)
_MODULUS, _MULTIPLIER = 2**31 - 1, 48271

__all__ = [
    "Block",
    "Mode",
    "decode_download",
    "decode_upload",
    "download_mode",
    "encode_download",
    "encode_upload",
    "mask",
    "upload_mode",
]
Weights = dict[str, NDArray[np.float32]]
_UPLOAD_BOUND, _DOWNLOAD_BOUND = np.finfo(np.float32).max, np.float32(1e10)
_overflow_is_checked = np.errstate(over="ignore", invalid="ignore")


def count_kept(rate: float, n: int) -> int:
    if whole_number("n", n, least=0) > _MODULUS:
        raise mistake(f"MindSpore's mask covers at most {_MODULUS:,} values, not {n:,}")
    if (count := int(np.float32(n) * np.float32(share_of("rate", rate)))) > n:
        raise mistake(
            f"at rate {rate}, MindSpore's float32 count would keep {count:,} of {n:,} values",
            "Use a lower rate.",
        )
    return count


@functools.partial(jax.jit, static_argnums=(1, 2))
def shuffled(seed: Array, count: int, n: int) -> Array:
    """Draw a mask with `count` of `n` entries set from an int32 seed. Needs JAX's 64-bit mode."""

    def advance(state: Array) -> Array:
        return lax.rem(state * np.int32(_MULTIPLIER), np.int32(_MODULUS))

    # Given a constant, XLA would multiply by its reciprocal, which rounds differently.
    divisor = lax.optimization_barrier(jnp.asarray(2 * _MODULUS, "float64"))

    def prepared(i: Array, state: Array, mask: Array) -> tuple[Array, ...]:
        """Read the next swap's entries early, so that XLA updates the mask without copying it."""
        state = advance(state)
        j = i + ((state.astype("float64") / divisor + 0.5) * (n - i)).astype(i.dtype)
        return state, j, mask[i], mask[j], mask

    def swap(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        state, j, at_i, at_j, mask = carry
        mask = lax.dynamic_update_index_in_dim(mask, at_j, i, 0)
        return prepared(i + 1, state, lax.dynamic_update_index_in_dim(mask, at_i, j, 0))

    mask = jnp.arange(n) < count
    if n < 2:
        return mask
    first = prepared(jnp.zeros((), "int64"), seed + np.int32(_MODULUS), mask)
    return lax.fori_loop(0, n - 1, swap, first)[-1]  # the last would swap with itself


def step_of(low: Array, high: Array, bits: int, epsilon: Any = EPSILON) -> Array:
    return ((high - low) / np.float32(2**bits - 1) + epsilon).astype(np.float32)


def codes_of(values: Array, low: Array, step: Array, bits: int, ties_up: bool = True) -> Array:
    """Quantize NumPy or JAX arrays to signed codes. Ties round up, or else away from zero."""
    exact = (values - low) / step - np.float32(2 ** (bits - 1))
    below = exact.__array_namespace__().floor(exact)
    half = below + np.float32(0.5)
    return (below + ((exact > half) | ((exact == half) & (ties_up | (half > 0))))).astype(np.int8)


def values_of(codes: Array, low: Array, step: Array, bits: int) -> Array:
    return (codes.astype(np.float32) + np.float32(2 ** (bits - 1))) * step + low


class Mode(enum.IntEnum):
    """A compression mode, numbered as in MindSpore Federated.

    Attributes:
        NO_COMPRESS: Weights travel as they are.
        DIFF_SPARSE_QUANT: For uploads: the change in the weights, masked and quantized.
        QUANT: For downloads: whole arrays, quantized.

    Examples:
        >>> cv.compression.mindspore.Mode(2).name
        'QUANT'
    """

    NO_COMPRESS = 0
    DIFF_SPARSE_QUANT = 1
    QUANT = 2


@dataclass(frozen=True, eq=False)
class Block:
    """One quantized array, as it travels.

    Each argument is also an attribute.

    Args:
        name: The array's name.
        codes: A vector of `int8`, with one code for each value that is sent.
        min: The value of the lowest code.
        max: The value of the highest code.

    Examples:
        >>> from covey.compression.mindspore import Block, decode_download
        >>> block = Block("w", np.array([-128, 0, 127], "int8"), np.float32(0), np.float32(255))
        >>> decode_download([block])["w"].tolist()
        [0.0, 128.0, 255.0]
    """

    name: str
    codes: NDArray[np.int8]
    min: np.float32
    max: np.float32


def upload_mode(declared: int) -> Mode:
    """Return the mode in which the server reads an upload.

    Args:
        declared: The number of the mode that the upload declares.

    Returns:
        `Mode.DIFF_SPARSE_QUANT` if that was declared, and `Mode.NO_COMPRESS` for anything else.

    Examples:
        >>> [cv.compression.mindspore.upload_mode(number).name for number in (1, 2)]
        ['DIFF_SPARSE_QUANT', 'NO_COMPRESS']
    """
    return Mode.DIFF_SPARSE_QUANT if declared == Mode.DIFF_SPARSE_QUANT else Mode.NO_COMPRESS


def download_mode(server: int, offered: Iterable[int] | None) -> Mode:
    """Return the mode of a download: the server's if the client offers it, or else no compression.

    Args:
        server: The server's mode: 0, 1 or 2.
        offered: The modes that the client supports, or `None`.

    Examples:
        >>> from covey.compression.mindspore import Mode, download_mode
        >>> download_mode(Mode.QUANT, [0, 2]).name, download_mode(Mode.QUANT, None).name
        ('QUANT', 'NO_COMPRESS')
    """
    if server not in list(Mode):
        raise mistake(f"the server's mode must be 0, 1 or 2, not {server!r}")
    return Mode(server) if offered is not None and server in offered else Mode.NO_COMPRESS


def mask(seed: int, rate: float, n: int) -> NDArray[np.bool_]:
    """Return a boolean vector that says which of `n` values an upload keeps.

    The mask is not uniform: at rate 0.4, the first entry is kept for every seed from 2 to 35,591.

    Args:
        seed: An integer that fits an `int32`. MindSpore uses the round's number.
        rate: The share of values to keep, above 0 and at most 1. The count is rounded down, and may
            be 0.
        n: The number of values, at most 2^31 - 1.

    Examples:
        >>> cv.compression.mindspore.mask(seed=1, rate=0.5, n=4).tolist()
        [True, False, False, True]
    """
    if not isinstance(seed, numbers.Integral) or not -(2**31) <= seed < 2**31:
        raise mistake(f"`seed` must be a whole number that fits an int32, not {seed!r}")
    count = count_kept(rate, n)
    with jax.enable_x64(True):
        return np.array(shuffled(np.int32(seed), count, int(n)))


@_overflow_is_checked
def encode_upload(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    *,
    seed: int,
    rate: float,
    data_size: int,
    bits: int = 8,
) -> list[Block]:
    """Encode the change that training made to the weights, as a MindSpore client does.

    The change is multiplied by `data_size`. One mask covers all the arrays in order, and the values
    that it keeps of each array are quantized between their minimum and maximum.

    Args:
        before: The weights before training, as an ordered dict of arrays.
        after: The weights after training, with the same names and shapes.
        seed: The seed of the mask. MindSpore uses the round's number.
        rate: The share of values to keep.
        data_size: The client's number of rows.
        bits: The bits for each code, from 1 to 8.

    Returns:
        A `Block` for each array, in the order of `before`.

    Examples:
        >>> from covey.compression.mindspore import encode_upload
        >>> before, after = {"w": np.zeros(3)}, {"w": np.array([0.0, 1.0, 5.0])}
        >>> (block,) = encode_upload(before, after, seed=1, rate=1.0, data_size=10)
        >>> block.codes.tolist(), float(block.min), float(block.max)
        ([-128, -77, 127], 0.0, 50.0)
    """
    old, new, rows = _read(before, "before"), _read(after, "after"), _rows(data_size)
    for name in (*old, *new):
        if name not in old or name not in new or old[name].shape != new[name].shape:
            raise mistake(f"`before` and `after` must both have {name!r}, in one shape")
    blocks = []
    for name, kept in _masks(old, seed, rate).items():
        change = new[name] * rows - old[name] * rows
        change = _finite(change, f"the change in {name!r}, times `data_size`,")
        blocks.append(_encoded(name, change[kept], bits, _UPLOAD_BOUND, ties_up=True))
    return blocks


@_overflow_is_checked
def decode_upload(
    blocks: Sequence[Block],
    before: Mapping[str, Any],
    *,
    seed: int,
    rate: float,
    data_size: int,
    bits: int = 8,
) -> Weights:
    """Decode an upload, as a MindSpore server does.

    Args:
        blocks: The result of `encode_upload`, in the order of `before`.
        before: The weights that the client started from.
        seed: The seed that the upload was encoded with.
        rate: The rate that it was encoded with.
        data_size: The client's number of rows.
        bits: The bits that it was encoded with.

    Returns:
        The client's weights times `data_size`, ready to be summed. An entry that the mask dropped
        is taken from `before`.

    Examples:
        >>> from covey.compression.mindspore import decode_upload, encode_upload
        >>> before, after = {"w": np.zeros(3)}, {"w": np.array([0.0, 1.0, 5.0])}
        >>> settings = {"seed": 1, "rate": 1.0, "data_size": 10}
        >>> blocks = encode_upload(before, after, **settings)
        >>> decode_upload(blocks, before, **settings)["w"].round(3).tolist()
        [0.0, 10.0, 50.0]
    """
    old, rows = _read(before, "before"), _rows(data_size)
    if (names := [block.name for block in blocks]) != list(old):
        raise mistake(f"the blocks are {names}, but the weights are {list(old)}, in that order")
    decoded = {}
    for block, (name, kept) in zip(blocks, _masks(old, seed, rate).items(), strict=True):
        values, change = _decoded(block, bits, EPSILON), np.zeros_like(old[name])
        if len(values) != (count := np.count_nonzero(kept)):
            what = f"block {name!r} has {len(values)} codes, where the mask keeps {count}"
            raise mistake(what, "Give the seed and the rate that it was encoded with.")
        change[kept] = values
        decoded[name] = _finite(change + rows * old[name], f"the decoded {name!r}")
    return decoded


@_overflow_is_checked
def encode_download(weights: Mapping[str, Any], *, bits: int = 8) -> list[Block]:
    """Quantize each whole array between its minimum and maximum, as a MindSpore server does.

    Args:
        weights: An ordered dict of arrays, none of them empty.
        bits: The bits for each code, from 1 to 8.

    Returns:
        A `Block` for each array.

    Examples:
        >>> (block,) = cv.compression.mindspore.encode_download({"w": np.array([0.0, 1.0, 5.0])})
        >>> block.codes.tolist(), float(block.min), float(block.max)
        ([-128, -77, 127], 0.0, 5.0)
    """
    arrays = _read(weights, "weights")
    if empty := [name for name, array in arrays.items() if not array.size]:
        raise mistake(
            f"{empty[0]!r} is empty, and MindSpore sends no empty tensor", "Leave it out."
        )
    return [
        _encoded(name, array.ravel(), bits, _DOWNLOAD_BOUND, ties_up=False)
        for name, array in arrays.items()
    ]


@_overflow_is_checked
def decode_download(blocks: Sequence[Block], *, bits: int = 8) -> Weights:
    """Decode a download, as a MindSpore client does.

    Args:
        blocks: The result of `encode_download`.
        bits: The bits that it was encoded with.

    Returns:
        A dict of flat `float32` arrays, since blocks carry no shapes.

    Examples:
        >>> from covey.compression.mindspore import decode_download, encode_download
        >>> blocks = encode_download({"w": np.array([[0.0, 0.9], [2.2, 3.0]])}, bits=2)
        >>> decode_download(blocks, bits=2)["w"].tolist()
        [0.0, 1.0, 2.0, 3.0]
    """
    decoded = {block.name: _decoded(block, bits, np.float64(1e-10)) for block in blocks}
    if len(decoded) < len(blocks):
        raise mistake(f"the blocks {[block.name for block in blocks]} repeat a name")
    return decoded


def _encoded(name: str, values: Any, bits: int, bound: np.float32, ties_up: bool) -> Block:
    low, high = values.min(initial=bound), values.max(initial=-bound)
    step = step_of(low, high, checked_bits(bits))
    if values.size:
        _finite(step, f"the range of {name!r}")
    return Block(name, codes_of(values, low, step, bits, ties_up), low, high)


def _decoded(block: Block, bits: int, epsilon: Any) -> NDArray[np.float32]:
    codes, half = np.asarray(block.codes), 2 ** (checked_bits(bits) - 1)
    low, high = np.float32(block.min), np.float32(block.max)
    if codes.ndim != 1 or (
        codes.size and not (codes.dtype.kind in "iu" and -half <= codes.min() <= codes.max() < half)
    ):
        raise mistake(f"the codes of {block.name!r} must be a row of integers that fit {bits} bits")
    if codes.size and not low <= high:
        raise mistake(f"block {block.name!r} has no range: its min is {low}, and its max {high}")
    values = values_of(codes, low, step_of(low, high, bits, epsilon), bits)
    return _finite(values, f"the decoded {block.name!r}")


def _masks(weights: Weights, seed: int, rate: float) -> dict[str, NDArray[np.bool_]]:
    """One mask over all the tensors, laid end to end."""
    ends = np.cumsum([0, *(array.size for array in weights.values())])
    whole = mask(seed, rate, ends[-1])
    return {
        name: whole[end - array.size : end].reshape(array.shape)
        for (name, array), end in zip(weights.items(), ends[1:], strict=True)
    }


def _read(weights: Mapping[str, Any], argument: str) -> Weights:
    if not isinstance(weights, Mapping):
        raise mistake(f"`{argument}` must be a dict of arrays, not a {type(weights).__name__}")
    arrays = {name: np.asarray(array) for name, array in weights.items()}
    for name, array in arrays.items():
        if not np.can_cast(array.dtype, np.float32, "same_kind"):
            raise mistake(f"{name!r} in `{argument}` must hold real numbers, not {array.dtype}")
    return {n: _finite(x.astype(np.float32), f"{n!r} in `{argument}`") for n, x in arrays.items()}


def _rows(data_size: int) -> np.float32:
    return np.float32(whole_number("data_size", data_size))


def _finite(array: Any, what: str) -> NDArray[np.float32]:
    if not np.isfinite(array).all():
        raise mistake(f"{what} is not finite in float32, so this codec cannot carry it")
    return np.asarray(array)
