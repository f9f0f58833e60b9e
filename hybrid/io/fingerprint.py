"""Identifies an image file by its content, since cameras reuse file names."""

from functools import cached_property

from hybrid.io.images import compute_digest, read_image

FINGERPRINT_COLUMNS: tuple[str, ...] = ("sha256", "thumbnail_sha256")
"""The columns of a label table that tie a row to an image."""

_THUMBNAIL_SIZE = 64  # part of the stored format: another size changes every `thumbnail_sha256`


class Fingerprint:
    """The hashes of one image file. Raises `UnreadableImageError`.

    `sha256` covers the file's bytes and is computed at once. `thumbnail_sha256` survives a change of
    metadata, but needs a decode, so it is computed on first use.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.sha256 = compute_digest(path)

    @cached_property
    def thumbnail_sha256(self) -> str:
        return compute_digest(read_image(self._path, _THUMBNAIL_SIZE))

    def matches_hashes(self, sha256: str, thumbnail_sha256: str) -> bool:
        """Returns whether either stored hash matches this image."""
        return sha256 == self.sha256 or thumbnail_sha256 == self.thumbnail_sha256
