"""Matches the rows of the corrections to the records of a run, by image content."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from hybrid.datasets.labels import make_label_key
from hybrid.errors import UsageError
from hybrid.io.fingerprint import FINGERPRINT_COLUMNS
from hybrid.io.images import UnreadableImageError, read_image
from hybrid.io.paths import write_atomically
from hybrid.reporting.heatmaps import encode_image
from hybrid.reviewing.corrections import SOURCE_COLUMNS, Cells, Corrections, Key, get_crop_path, get_hashes
from hybrid.reviewing.integrity import IntegrityChecker
from hybrid.reviewing.results import ResultRow, ResultSet

_CROP_SIZE = 672


class DecisionIndex:
    """Finds the row that applies to a record, and builds the rows that a new decision changes."""

    def __init__(self, results: ResultSet, corrections: Corrections, integrity: IntegrityChecker) -> None:
        self._results, self._corrections, self._integrity = results, corrections, integrity

    def find_key(self, row: ResultRow) -> Key | None:
        """Returns the key of the decision on the image of `row`, or None.

        The image file is read only if no stored digest equals `row.digest`.
        """
        candidates = self._corrections.get_rows(self._get_key_path(row)) if self._corrections else {}
        hashed_rows = {key: cells for key, cells in candidates.items() if key.sha256}
        if exact_key := next((key for key in hashed_rows if key.sha256 == row.digest), None):
            return exact_key
        if hashed_rows and not self._integrity.is_replaced(row):
            with suppress(UnreadableImageError):
                fingerprint = self._integrity.get_fingerprint(row)
                for key, cells in reversed(hashed_rows.items()):
                    if fingerprint.matches_hashes(*get_hashes(cells)):
                        return key
        return next(
            (key for key, cells in candidates.items() if not key.sha256 and _is_trusted(cells, row)), None
        )

    def has_rows(self, row: ResultRow) -> bool:
        """Returns whether any image at the path of `row` has a decision."""
        return bool(self._corrections and self._corrections.get_rows(self._get_key_path(row)))

    def find_unconfirmed(self, row: ResultRow) -> Cells | None:
        """Returns the cells of a decision without hashes at the path of `row`, if no decision applies."""
        cells = self._corrections.get_row(Key(self._get_key_path(row), ""))
        return cells if cells and row.status != "error" and self.find_key(row) is None else None

    def list_unconfirmed(self) -> list[int]:
        """Returns the indices of the records for which `find_unconfirmed` finds a decision."""
        indices = (self._indices_by_path.get(path) for path in self._corrections.list_unhashed_paths())
        return [
            index
            for index in indices
            if index is not None and self.find_unconfirmed(self._results.rows[index])
        ]

    def build_changes(
        self, row: ResultRow, cells: Cells, old_key: Key | None = None
    ) -> dict[Key, Cells | None]:
        """Builds the changes that record a decision, and writes the crop of a detector's box.

        Args:
            row: The record that was decided on.
            cells: The cells to set. Other cells of the existing decision are preserved.
            old_key: The existing decision; by default the result of `find_key`.

        Returns:
            The new cells for each key, or None for a row to delete.

        Raises:
            UsageError: `row.status` is `error`.
            UnreadableImageError: The image is missing or has been replaced.
        """
        if row.status == "error":
            raise UsageError(f"{row.input} could not be read, so it cannot be labelled")
        self._integrity.require_unchanged(row)
        old_key = old_key or self.find_key(row)
        old_cells = (old_key and self._corrections.get_row(old_key)) or {}
        if old_key and old_key.sha256:
            return {old_key: {**old_cells, **cells}}
        fingerprint = self._integrity.get_fingerprint(row)
        key = Key(self._get_key_path(row), fingerprint.sha256)
        path, columns = key.path, FINGERPRINT_COLUMNS
        if self._results.get_crop_box(row):
            path, columns = get_crop_path(key), SOURCE_COLUMNS
            write_atomically(
                Path(path),
                encode_image(read_image(self._results.get_source(row), _CROP_SIZE), "JPEG", quality=95),
            )
        hashes = dict(zip(columns, (fingerprint.sha256, fingerprint.thumbnail_sha256), strict=True))
        removed = {old_key: None} if old_key else {}
        return {**removed, key: {**old_cells, "file": self._corrections.format_path(path), **cells, **hashes}}

    def build_confirmation(self, row: ResultRow) -> Mapping[Key, Cells | None]:
        """Returns the changes that add the current file's hashes to the unconfirmed decision of `row`."""
        if self.find_unconfirmed(row):
            with suppress(UnreadableImageError):  # missing or replaced
                return self.build_changes(row, {}, Key(self._get_key_path(row), ""))
        return {}

    @cached_property
    def _indices_by_path(self) -> dict[str, int]:
        return {self._get_key_path(row): index for index, row in enumerate(self._results.rows)}

    def _get_key_path(self, row: ResultRow) -> str:
        """Returns the `Key.path` of `row`. For a detector's box, it names the crop that `fit` reads."""
        image_path = self._results.get_image_path(row)
        if self._results.get_crop_box(row) is None:
            return image_path
        box_hash = hashlib.sha256(repr((row.input, row.box)).encode()).hexdigest()[:10]
        path = self._corrections.path
        return str(path.with_name(f"{path.stem}-boxes") / f"{Path(image_path).stem[:80]}-{box_hash}.jpg")


def _is_trusted(cells: Cells, row: ResultRow) -> bool:
    """Returns whether a row without hashes applies to the record with the same path.

    A row that a user typed always applies, as in any label table. A format-1 decision applies only to a
    format-1 record whose answer equals its `predicted` or `label`: a later run may be of another memory card.
    """
    if not cells.get("decision"):
        return True
    answers = make_label_key(cells.get("predicted", "")), make_label_key(cells["label"])
    return not row.digest and make_label_key(row.answer or "") in answers
