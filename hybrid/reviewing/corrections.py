"""The user's decision on each image, stored as a CSV file that `hybrid fit` reads."""

import codecs
import csv
import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from filelock import FileLock, Timeout

from hybrid.errors import HybridError
from hybrid.io.fingerprint import FINGERPRINT_COLUMNS
from hybrid.io.paths import write_atomically
from hybrid.io.tables import escape_cell, read_table, unescape_cell

type Cells = Mapping[str, str]
COLUMNS = ("file", "label", "decision", "predicted")
SOURCE_COLUMNS = tuple(f"source_{name}" for name in FINGERPRINT_COLUMNS)
"""The fingerprint of the image that `file` was cropped from, for a detector's box."""
UTF8_BOM = codecs.BOM_UTF8
"""Without it, Excel does not read a CSV file as UTF-8."""

_LOCK_TIMEOUT_SECONDS = 10


class Key(NamedTuple):
    """Identifies a row. One path has a row for each image that was decided on under it."""

    path: str
    """Absolute. For a detector's box, without the hash that `get_crop_path` adds."""
    sha256: str
    """Empty for a row of format 1, or one that was added in a spreadsheet."""


class Entry(NamedTuple):
    """A row's cells with their serialization."""

    cells: Cells
    line: bytes
    """The encoded CSV line, cached so that a save does not format every row again."""


class Corrections:
    """The rows of a corrections file. Each change is on disk before `update_rows` returns.

    The file is replaced atomically. Other programs may edit it: `open_transaction` reloads it first, and
    unknown columns are preserved.

    Args:
        path: The CSV file, which need not exist.
        traits: The trait names, which are matched to column names.

    Raises:
        HybridError: The existing file is not a valid corrections table.
    """

    def __init__(self, path: Path, traits: Collection[str]) -> None:
        self.path = Path(os.path.realpath(path))
        self._known_columns = (*traits, *COLUMNS, *FINGERPRINT_COLUMNS, *SOURCE_COLUMNS)
        self._columns = list(COLUMNS)
        self._entries: dict[str, dict[str, Entry]] = {}
        self._content = b""
        self._thread_lock = RLock()
        self._file_lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), _LOCK_TIMEOUT_SECONDS)
        self.reload_if_changed()

    def __len__(self) -> int:
        return sum(map(len, self._entries.values()))

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get_row(self, key: Key) -> Cells | None:
        """Returns the cells of the row with `key`, or None."""
        entry = self._entries.get(key.path, {}).get(key.sha256)
        return entry and entry.cells

    def get_rows(self, path: str) -> dict[Key, Cells]:
        """Returns every row whose `Key.path` is `path`."""
        return {Key(path, sha256): entry.cells for sha256, entry in self._entries.get(path, {}).items()}

    def get_labels(self) -> list[str]:
        """Returns the distinct non-empty labels, in file order."""
        labels = (entry.cells.get("label") for rows in self._entries.values() for entry in rows.values())
        return list(dict.fromkeys(filter(None, labels)))

    def list_unhashed_paths(self) -> list[str]:
        """Returns each `Key.path` that has a row without a hash."""
        return [path for path, rows in self._entries.items() if "" in rows]

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Locks the file against other threads and processes, and reloads it.

        Raises:
            HybridError: The lock timed out, or an `OSError` occurred in the block.
        """
        try:
            with self._thread_lock, self._file_lock:
                self.reload_if_changed()
                yield
        except Timeout as error:
            raise HybridError(
                f"Cannot save {self.path}: another review has locked it for {_LOCK_TIMEOUT_SECONDS} s."
            ) from error
        except OSError as error:
            raise HybridError(f"Cannot save {self.path}: {error.strerror}.") from error

    def reload_if_changed(self) -> None:
        """Reloads the file if its content differs. If it is missing, the rows in memory are kept."""
        with self._thread_lock, suppress(FileNotFoundError):
            # Comparing size and mtime could miss a change: FAT rounds timestamps to two seconds.
            if (content := self.path.read_bytes()) and content != self._content:
                self._read_entries()
                self._content = content

    def update_rows(self, rows: Mapping[Key, Cells | None]) -> None:
        """Updates rows and rewrites the file. Call it inside `open_transaction`.

        Args:
            rows: The new cells for each key, or None to delete the row.
        """
        used_columns = (name for cells in rows.values() for name, cell in (cells or {}).items() if cell)
        columns, entries = list(dict.fromkeys([*self._columns, *used_columns])), dict(self._entries)
        if columns != self._columns:
            entries = {
                path: {sha256: _make_entry(entry.cells, columns) for sha256, entry in versions.items()}
                for path, versions in entries.items()
            }
        for (path, sha256), cells in rows.items():
            versions = entries[path] = dict(entries.get(path, {}))
            if cells is None:
                versions.pop(sha256, None)
            else:
                versions[sha256] = _make_entry(cells, columns)
        entries = {path: versions for path, versions in entries.items() if versions}
        lines = [entry.line for versions in entries.values() for entry in versions.values()]
        write_atomically(self.path, content := b"".join([UTF8_BOM, format_csv_line(columns), *lines]))
        self._columns, self._entries, self._content = columns, entries, content

    def _read_entries(self) -> None:
        entries: dict[str, dict[str, Entry]] = {}
        with read_table(self.path, known_columns=self._known_columns) as table:
            table.require_column("file"), table.require_column("label")
            known_names = {index: name for name, index in table.find_columns(self._known_columns).items()}
            columns = [
                known_names.get(index, name or f"column {index + 1}")
                for index, name in enumerate(table.header)
            ]
            for line, row in table:
                cells = dict(zip(columns, map(unescape_cell, row), strict=True))
                if not cells["file"]:
                    raise table.make_error(line, "this row names no file")
                path = os.path.normpath(self.path.parent / cells["file"].replace("\\", "/"))
                sha256, _ = get_hashes(cells)
                if cells.get(SOURCE_COLUMNS[0]):
                    path = path.replace(_format_crop_suffix(sha256), ".jpg")
                if (
                    entries.setdefault(path, {}).setdefault(sha256, _make_entry(cells, columns)).cells
                    != cells
                ):
                    raise table.make_error(
                        line, f"{cells['file']} has an earlier row that differs; remove one of them"
                    )
        self._columns, self._entries = columns, entries

    def format_path(self, image_path: str) -> str:
        """Returns the absolute `image_path` as a value of the `file` column: relative to the CSV file."""
        with suppress(ValueError):  # on Windows, another drive has no relative path
            image_path = os.path.relpath(image_path, self.path.parent)
        return Path(image_path).as_posix()


def get_hashes(cells: Cells) -> tuple[str, str]:
    """Returns the file hash and thumbnail hash of the image in `cells`; empty strings if absent."""
    sha256, thumbnail_sha256 = SOURCE_COLUMNS if cells.get(SOURCE_COLUMNS[0]) else FINGERPRINT_COLUMNS
    return cells.get(sha256, ""), cells.get(thumbnail_sha256, "")


def get_crop_path(key: Key) -> str:
    """Returns the path of a detector box's crop. It includes `key.sha256`, so it is unique per image."""
    return key.path.removesuffix(".jpg") + _format_crop_suffix(key.sha256)


def _format_crop_suffix(sha256: str) -> str:
    return f"-{sha256[:10]}.jpg"


def _make_entry(cells: Cells, columns: Collection[str]) -> Entry:
    return Entry(cells, format_csv_line(cells.get(name, "") for name in columns))


def format_csv_line(cells: Iterable[str]) -> bytes:
    """Returns `cells` as one UTF-8 CSV line, escaped against spreadsheet formulas."""
    csv.writer(line := io.StringIO()).writerow(map(escape_cell, cells))
    return line.getvalue().encode()
