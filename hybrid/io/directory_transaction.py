"""Atomic replacement of several files in a directory that also holds the user's files.

A writer stages the new files under a lock, and commits by renaming the staging directory. It then moves
them to their targets. If it is killed after the commit, the next reader or writer completes the moves.
Readers take no lock otherwise, so a read-only directory can be read.
"""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from hybrid.errors import HybridError
from hybrid.io.paths import compute_file_checksum, write_atomically

logger = logging.getLogger(__name__)

RESERVED_PREFIX = ".hybrid-"
"""Starts the name of every entry that this module creates for its own use."""

_LOCK_NAME = f"{RESERVED_PREFIX}lock"
_STAGING_NAME = f"{RESERVED_PREFIX}staging"
_COMMITTED_NAME = f"{RESERVED_PREFIX}committed"
_MANIFEST_NAME = f"{RESERVED_PREFIX}manifest.json"
_RECOVERY_TIMEOUT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.05


def replace_files(directory: Path, files: Mapping[str, bytes], validate: Callable[[], None]) -> None:
    """Writes all of `files`, by relative path and in order, or none. `validate` runs under the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / _STAGING_NAME
    with FileLock(directory / _LOCK_NAME):
        _apply_commit(directory)
        manifest = {name: _hash_file(directory / name) for name in files}
        validate()
        shutil.rmtree(staging, ignore_errors=True)  # left by a writer that was killed before its commit
        try:
            # Not a TemporaryDirectory: on Windows, files keep its owner-only ACL after they are moved.
            staging.mkdir()
            for name, content in {**files, _MANIFEST_NAME: json.dumps(manifest).encode()}.items():
                write_atomically(staging / name, content)
            _sync_directories(*{(staging / name).parent for name in files})
            staging.rename(directory / _COMMITTED_NAME)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _sync_directories(directory)
        _apply_commit(directory)


def read_consistently[T](directory: Path, last_name: str, read: Callable[[], T]) -> T:
    """Returns the result of a call of `read` that overlapped no replacement.

    `last_name` is the file that every call of `replace_files` on this directory writes last.
    """

    def is_unchanged() -> bool:
        return not (directory / _COMMITTED_NAME).exists() and _get_version(directory / last_name) == version

    while True:
        _recover_commit(directory)
        version = _get_version(directory / last_name)
        try:
            result = read()
        except HybridError, OSError:
            if is_unchanged():
                raise
        else:
            if is_unchanged():
                return result


def check_writable(path: Path) -> None:
    """Raises `OSError` unless a file can be written in `path`, or in its nearest existing ancestor."""
    try:
        path.lstat()
    except FileNotFoundError:
        if path.parent == path:
            raise
        return check_writable(path.parent)
    probe = path / f"{RESERVED_PREFIX}{uuid4().hex}"
    try:
        probe.write_bytes(b"\0")
    finally:
        probe.unlink(missing_ok=True)


def _recover_commit(directory: Path) -> None:
    deadline = time.monotonic() + _RECOVERY_TIMEOUT_SECONDS
    while (directory / _COMMITTED_NAME).exists():
        try:
            with FileLock(directory / _LOCK_NAME):
                _apply_commit(directory)
        except OSError as error:  # a reader without write access can only wait for a running writer
            if time.monotonic() > deadline:
                raise HybridError(
                    f"{directory}: an interrupted save cannot be completed ({error}). "
                    "Load the model once with write access to this directory."
                ) from error
            time.sleep(_POLL_INTERVAL_SECONDS)


def _apply_commit(directory: Path) -> None:
    """Moves committed files to their targets. It is idempotent, and the caller holds the lock."""
    committed = directory / _COMMITTED_NAME
    if not committed.exists():
        return
    manifest = json.loads((committed / _MANIFEST_NAME).read_bytes())
    for name, expected_hash in manifest.items():
        source, target = committed / name, directory / name
        if not source.exists():
            continue
        if (actual_hash := _hash_file(target)) and actual_hash != expected_hash:
            backup = target.replace(target.with_stem(f"{target.stem}.edited-{actual_hash[:8]}"))
            logger.warning("%s was edited during a save; the edited file is now %s", target, backup.name)
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
    _sync_directories(*{(directory / name).parent for name in manifest})
    # Renamed first, so that a committed directory always has its manifest.
    shutil.rmtree(committed.rename(directory / _STAGING_NAME), ignore_errors=True)


def _hash_file(path: Path) -> str | None:
    return compute_file_checksum(path) if path.exists() else None


def _get_version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _sync_directories(*directories: Path) -> None:
    for directory in directories:
        with suppress(OSError):  # Windows and some network file systems cannot sync a directory
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
