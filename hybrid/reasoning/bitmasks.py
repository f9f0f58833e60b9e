"""Integer bit masks that represent sets of leaves, trait values or counts."""

from collections.abc import Iterable

import numpy as np

from hybrid.arrays import Mask


def make_full_mask(size: int) -> int:
    """Return the mask with the lowest `size` bits set."""
    return (1 << size) - 1


def pack_mask(bits: Iterable[bool]) -> int:
    """Return the mask whose bit i equals `bits[i]`."""
    return sum(1 << index for index, bit in enumerate(bits) if bit)


def get_set_bits(mask: int) -> list[int]:
    """Return the indices of the set bits, in descending order.

    >>> get_set_bits(0b1010)
    [3, 1]
    """
    indices = []
    while mask:
        indices.append(mask.bit_length() - 1)
        mask ^= 1 << indices[-1]
    return indices


def make_range_mask(index_range: range) -> int:
    """Return the mask of the bits in `index_range`, whose step must be 1."""
    return make_full_mask(index_range.stop) - make_full_mask(index_range.start)


def unpack_mask(mask: int, size: int) -> Mask:
    """Return the lowest `size` bits of `mask` as a Boolean array."""
    packed = np.frombuffer(mask.to_bytes(size // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=size, bitorder="little").astype(bool)
