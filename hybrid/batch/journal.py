"""The features that a run has extracted, stored on disk so that the next run can resume.

The journal stores features, not verdicts. Verdicts are cheap and are always recomputed, so a resumed run
cannot contain one from another model, rule file or `--given`, and a rule edit needs no new extraction.
"""

import hashlib
import logging
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hybrid.errors import HybridError
from hybrid.io.cache import get_file_version
from hybrid.perception.encoders.backbone import SERIALIZATION_VERSION, ImageFeatures
from hybrid.pipeline.regions.jobs import ExtractionJob

logger = logging.getLogger(__name__)

_COMMIT_INTERVAL_SECONDS = 0.5
_TABLE_NAME = f"features_{SERIALIZATION_VERSION}"
_SETUP_SCRIPT = f"""
    PRAGMA locking_mode = EXCLUSIVE;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS {_TABLE_NAME} (key BLOB UNIQUE, entry BLOB, crc INTEGER);
    COMMIT;
"""


class Journal:
    """An SQLite database of features by file. A corrupt database is logged and recreated.

    Args:
        path: The database file, which is created if it is missing.
        backbone_identity: `Backbone.identity`. Entries of other backbones are ignored.

    Raises:
        HybridError: Another process has the journal open.
    """

    def __init__(self, path: Path, backbone_identity: str) -> None:
        self._path, self._backbone_identity = path, backbone_identity
        try:
            self._database = _open_database(path)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise HybridError(f"{path.parent}: another run is writing this output") from error
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            logger.warning("%s is corrupt; processing every image again", path)
            path.unlink()
            self._database = _open_database(path)

    def close(self) -> None:
        """Commits pending entries and releases the lock."""
        try:
            self._database.commit()
        finally:
            self._database.close()

    def get_cached_features(self, job: ExtractionJob) -> ImageFeatures | None:
        """Returns the stored result of `job`, or None if there is none or its file has changed."""
        return self._read_entry(job, self._compute_key(job))

    def extract_features(
        self,
        jobs: Sequence[ExtractionJob],
        extract: Callable[[Sequence[ExtractionJob]], Iterator[ImageFeatures]],
    ) -> Iterator[ImageFeatures]:
        """Returns stored results where the file is unchanged, and computes and stores the others.

        Args:
            jobs: The image regions to process.
            extract: Called once, with the jobs that have no stored result.

        Yields:
            One result for each job, in order.
        """
        keys = [self._compute_key(job) for job in jobs]
        hits = [self._read_entry(job, key) is not None for job, key in zip(jobs, keys, strict=True)]
        if any(hits):
            logger.info("Resuming: %s of %s are done already.", f"{sum(hits):,}", f"{len(jobs):,}")
        new_results = extract([job for job, is_hit in zip(jobs, hits, strict=True) if not is_hit])
        last_commit_time = time.monotonic()
        for job, key, is_hit in zip(jobs, keys, hits, strict=True):
            if is_hit:
                result = self._read_entry(job, key)
                assert result is not None  # this process holds the exclusive lock
                yield result
                continue
            result = next(new_results)
            if key and result.error is None:  # a read error may be transient, so it is not stored
                entry = f"{result.digest} ".encode() + result.to_bytes()
                row = key, entry, zlib.crc32(entry)
                self._database.execute(f"REPLACE INTO {_TABLE_NAME} VALUES (?, ?, ?)", row)
            if time.monotonic() > last_commit_time + _COMMIT_INTERVAL_SECONDS:
                self._database.commit()
                last_commit_time = time.monotonic()
            yield result

    def _compute_key(self, job: ExtractionJob) -> bytes:
        """Uses file metadata, since reading is slow on a memory card. Empty for an inaccessible file."""
        path = Path(job.path).absolute()
        if not (file_version := get_file_version(path)):
            return b""
        key_parts = self._backbone_identity, str(path), job.box, *file_version
        return hashlib.sha256(repr(key_parts).encode()).digest()[:16]

    def _read_entry(self, job: ExtractionJob, key: bytes) -> ImageFeatures | None:
        query = f"SELECT CAST(entry AS BLOB), crc FROM {_TABLE_NAME} WHERE key = ?"
        if not (row := self._database.execute(query, (key,)).fetchone()):
            return None
        entry, expected_crc = row
        if zlib.crc32(entry or b"") != expected_crc:
            logger.warning("%s is corrupt; processing %s again", self._path, job.path)
            return None
        digest, _, content = entry.partition(b" ")
        return ImageFeatures.from_bytes(job.path, digest.decode(), content)


def _open_database(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=1)
    try:
        database.executescript(_SETUP_SCRIPT)
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            corruption_error = sqlite3.DatabaseError()
            corruption_error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise corruption_error
    except sqlite3.Error:
        database.close()
        raise
    return database
