"""The disk cache: files that can be recomputed, each prefixed with the SHA-256 checksum of its content."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from hybrid.io.paths import write_atomically

logger = logging.getLogger(__name__)

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_reported_errors: set[str | None] = set()


def load_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    """Returns the cache entry at `path`. If it is missing or corrupt, calls `build` and stores the result."""
    if (content := read_cache_entry(path)) is None:
        write_cache_entry(path, content := build())
    return content


def read_cache_entry(path: Path) -> bytes | None:
    """Returns the content of the entry at `path`, or None if it is missing or corrupt. Logs a corrupt one."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content := stored[_CHECKSUM_SIZE:]).digest() == stored[:_CHECKSUM_SIZE]:
        return content
    logger.warning("%s: this cache file is corrupt; rebuilding it", path)
    return None


def write_cache_entry(path: Path, content: bytes) -> None:
    """Stores `content` at `path` atomically. An `OSError` is logged once for each cause, and not raised."""
    try:
        write_atomically(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        if error.strerror not in _reported_errors:
            _reported_errors.add(error.strerror)
            logger.warning(
                "%s: %s; continuing without the cache (HYBRID_CACHE sets its directory)", path, error.strerror
            )


def get_file_version(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Returns a cache key that changes with a file's content, without reading the file.

    The change time is included since a program can restore the modification time.

    Returns:
        The size, modification time and change time; an empty tuple if `path` cannot be accessed.
    """
    try:
        status = Path(path).stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
