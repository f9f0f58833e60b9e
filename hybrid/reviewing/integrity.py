"""Checks whether the file at a record's path is still the image that was classified."""

import re
from collections.abc import Callable
from pathlib import Path

from hybrid.io.fingerprint import Fingerprint
from hybrid.io.images import ImageSource, UnreadableImageError, open_image, read_encoder_input
from hybrid.reviewing.results import ResultRow, ResultSet

_FULL_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


class IntegrityChecker:
    """Reads a file on first use, and again only after its size, times or inode change.

    `get_network_input` gives the region that a record's `pixel_digest` covers, and `input_size` the side
    length in pixels that it was resized to.
    """

    def __init__(
        self, results: ResultSet, get_network_input: Callable[[ResultRow], ImageSource], input_size: int
    ) -> None:
        self._results, self._get_network_input, self._input_size = results, get_network_input, input_size
        self._fingerprints: dict[str, tuple[tuple[int, ...], Fingerprint]] = {}
        self._first_digests: dict[str, str] = {}
        self._comparisons: dict[tuple[object, ...], bool] = {}

    def get_fingerprint(self, row: ResultRow) -> Fingerprint:
        """Returns the fingerprint of the file's current content. Raises `UnreadableImageError`."""
        path = self._results.get_image_path(row)
        try:
            status = Path(path).stat()
        except OSError as error:
            raise UnreadableImageError(f"{row.input}: {error.strerror}") from error
        signature = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        cached = self._fingerprints.get(path)
        if cached is None or cached[0] != signature:
            cached = self._fingerprints[path] = signature, Fingerprint(path)
        return cached[1]

    def is_replaced(self, row: ResultRow) -> bool:
        """Whether another image is now at the record's path. False if the file is missing or unreadable."""
        if row.status == "error":
            return False
        try:
            digest = self.get_fingerprint(row).sha256
            if digest == row.digest:
                return False
            # A record without hashes is tied to the file as this review first finds it.
            if not row.digest and self._first_digests.setdefault(row.input, digest) != digest:
                return True
            key = row.input, row.box, digest
            if key not in self._comparisons:
                self._comparisons[key] = self._has_other_content(row)
            return self._comparisons[key]
        except UnreadableImageError:
            return False

    def require_unchanged(self, row: ResultRow) -> None:
        """Raises `UnreadableImageError` if `is_replaced(row)`."""
        if self.is_replaced(row):
            raise UnreadableImageError(
                f"{row.input} has been replaced since it was classified. Classify it again."
            )

    def _has_other_content(self, row: ResultRow) -> bool:
        if row.digest:
            encoder_input = read_encoder_input(self._get_network_input(row), self._input_size)
            return encoder_input.pixel_digest != row.pixel_digest
        # The capture time is all that format 1 recorded of the content. A spreadsheet may have rounded it.
        if not (row.taken and _FULL_TIMESTAMP.fullmatch(row.taken)):
            return False
        with open_image(self._results.get_image_path(row), 1) as image:
            return image.capture_time is None or image.capture_time.isoformat(" ") != row.taken
