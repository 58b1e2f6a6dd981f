"""Vectors of integers modulo a number: masking them, and packing them to their bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.federation.records import Count, Record
from covey.privacy.noise import BLOCK, Stream

Vector = NDArray[Any]
Mask = tuple[bytes, bool]  # a key, and whether its stream is added or taken away


class Summand(Record, frozen=True):
    """An array in a secure sum, with entries from 0 to `bound`."""

    size: Count
    bound: Annotated[int, msgspec.Meta(ge=0)]
    modular: bool


@dataclass(frozen=True)
class Ring:
    """Vectors of `size` integers modulo `modulus`.

    If the modulus is a power of two, machine words may overflow freely, and are reduced when read.
    """

    size: int
    modulus: int

    @classmethod
    def of(cls, summand: Summand, members: int) -> "Ring":
        """Make the ring for a summand. Unless the sum is modular, no total can wrap around."""
        wide_enough = 2 ** max(members * summand.bound, 1).bit_length()
        return cls(summand.size, summand.bound + 1 if summand.modular else wide_enough)

    @property
    def bits(self) -> int:
        return (self.modulus - 1).bit_length()

    @property
    def nbytes(self) -> int:
        return self.bits // 8 * self.size + self.bits % 8 * -(-self.size // 8)

    @property
    def word(self) -> Any:
        return np.uint32 if self._wraps and self.bits <= 32 else np.uint64

    @property
    def _wraps(self) -> bool:
        return self.modulus.bit_count() == 1

    def reduced(self, vector: Vector) -> Vector:
        vector = np.asarray(vector).ravel().astype(self.word)
        return np.asarray(vector & (self.modulus - 1) if self._wraps else vector % self.modulus)

    def add(self, total: Vector, vector: Vector) -> None:
        total += vector
        if not self._wraps:
            total %= self.modulus

    def mask(self, total: Vector, masks: Sequence[Mask], number: int) -> None:
        """Add or subtract the masks in place. `number` is this array's index in the secure sum."""
        streams = [(Stream(key, number), adds) for key, adds in masks]
        for block in np.split(total, range(BLOCK, self.size, BLOCK)):
            for stream, adds in streams:
                if self._wraps:
                    words = stream.words(len(block), self.word)
                    (np.add if adds else np.subtract)(block, words, out=block)
                else:
                    words = stream.below(self.modulus, len(block))
                    self.add(block, words if adds else self.modulus - words)

    def packed(self, vector: Vector) -> Vector:
        """Pack to bytes, low bits first: planes of whole bytes, then one per remaining bit."""
        vector, parts = self.reduced(vector), []
        for start, width in self._fields():
            field = (vector >> start).astype(f"<u{max(width // 8, 1)}")
            parts.append(field.view(np.uint8) if width > 1 else np.packbits(field & 1))
        return np.concatenate(parts)

    def unpacked(self, data: Vector) -> Vector:
        vector, rest = np.zeros(self.size, self.word), np.zeros(self.size, np.uint8)
        whole = self.bits // 8 * 8
        for start, width in self._fields():
            part, data = np.split(data, [-(-self.size * width // 8)])
            if width > 1:
                vector |= np.left_shift(part.view(f"<u{width // 8}"), start, dtype=self.word)
            else:
                rest |= np.unpackbits(part, count=self.size) * np.uint8(1 << start - whole)
        if self.bits > whole:
            vector |= np.left_shift(rest, whole, dtype=self.word)
        return vector

    def _fields(self) -> list[tuple[int, int]]:
        widths = [width for width in (64, 32, 16, 8) if self.bits & width] + [1] * (self.bits % 8)
        return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


def masked_bytes(summands: Sequence[Summand], members: int) -> int:
    """The size of one member's masked input."""
    return sum(Ring.of(summand, members).nbytes for summand in summands)
