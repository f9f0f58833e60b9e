"""Distinguishes a JPEG file that lacks only its end-of-image (EOI) marker from one that lacks image data."""

import hashlib
import io
import re

from PIL import Image

_EOI = b"\xff\xd9"
_SOS = 0xDA
_COEFFICIENTS_PER_BLOCK = 64
# Any marker that has a length field, or EOI: not a stuffed zero, a fill byte, a restart marker or SOI.
_MARKER = re.compile(rb"\xff([^\x00\xff\xd0-\xd8])")
# Arbitrary entropy-coded data, repeated after each restart marker that a decoder could expect.
_FILLER = b"\xaa" + bytes(range(254, 0, -7))
_PADDING = _FILLER + b"".join(bytes([0xFF, marker]) + _FILLER for marker in range(0xD0, 0xD8))


def restore_end_marker(content: bytes) -> bytes | None:
    """Returns `content` with an EOI marker appended, or None if image data is missing too.

    libjpeg accepts an EOI anywhere, and substitutes zeros for missing data. The last scan is therefore
    complete only if padding before the EOI has no effect on the pixels.
    """
    content = content.rstrip(b"\xff")  # the first byte of the marker may be present
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        if _count_final_coefficients(content) < _COEFFICIENTS_PER_BLOCK * len(image.getbands()):
            return None
    restored = content + _EOI
    return restored if _hash_pixels(restored) == _hash_pixels(content + _PADDING + _EOI) else None


def _count_final_coefficients(content: bytes) -> int:
    """Counts the DCT coefficients, over all components, whose last bit is in a scan of `content`."""
    count = offset = 0
    while (marker := _MARKER.search(content, offset)) and marker[0] != _EOI:
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if marker[1][0] == _SOS and marker.end() + 6 <= offset <= len(content):
            component_count = content[marker.end() + 2]
            first_index, last_index, approximation = content[offset - 3 : offset]
            if approximation & 0x0F == 0:
                count += component_count * (last_index - first_index + 1)
    return count


def _hash_pixels(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        return hashlib.sha256(image.tobytes()).digest()
