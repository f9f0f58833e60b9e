"""A resumable output file that is written atomically and never replaces the user's data."""

import codecs
import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

from hybrid.batch.journal import Journal
from hybrid.errors import HybridError, UsageError
from hybrid.io.overwrite import check_overwrite
from hybrid.io.paths import compute_file_checksum, rename_to_backup, write_atomically

logger = logging.getLogger(__name__)

_RESUME_HINT = "Finished work is kept; run the same command to resume."


@contextmanager
def open_resumable_output(output: Path, backbone_identity: str) -> Iterator[tuple[TextIO, Journal | None]]:
    """Opens a temporary file that replaces `output` when the block ends without an exception.

    The directory `<output>.resume` holds that file, the journal and the checksums of finished outputs.

    Args:
        output: The destination. A pipe or a device is written directly.
        backbone_identity: `Backbone.identity`, which selects the journal's entries.

    Yields:
        The stream to write to, and the journal of earlier runs (None for a pipe or a device).

    Raises:
        UsageError: `output` is a directory, or a file that is not an unedited earlier output.
        HybridError: A write failed, or another run is writing `output`.
    """
    if output.is_dir():
        raise UsageError(f"{output} is a directory; --output takes the name of a file")
    if output.exists() and not output.is_file():  # a pipe or a device
        with _open_for_writing(output) as stream:
            yield stream, None
        return
    output = output.resolve() if output.is_symlink() else output
    resume_directory = output.with_name(f"{output.name}.resume")
    temporary_path = resume_directory / f"unfinished{output.suffix}"
    checksums_path = resume_directory / "finished.sha256"
    checksums = checksums_path.read_bytes().split() if checksums_path.exists() else []
    check_overwrite(
        output,
        lambda file: hashlib.file_digest(file, "sha256").hexdigest().encode() in checksums,
        "has been changed since it was written" if checksums else "was not written by hybrid classify",
        "--output",
    )
    resume_directory.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Journal(resume_directory / "journal.sqlite", backbone_identity)) as journal:
            with _open_for_writing(temporary_path) as stream:
                yield stream, journal
                stream.flush()
                os.fsync(stream.fileno())
            # The checksum is stored first, so that a kill before the rename leaves no unrecognised output.
            new_checksum = compute_file_checksum(temporary_path).encode()
            write_atomically(checksums_path, b"\n".join(sorted({*checksums, new_checksum})))
            if output.exists() and not _hash_lines(output) <= _hash_lines(temporary_path):
                rename_to_backup(output)
            temporary_path.replace(output)
    except KeyboardInterrupt:
        logger.info("Stopped. %s", _RESUME_HINT)
        raise
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HybridError(f"Cannot write {output}: {cause}. {_RESUME_HINT}") from error


def _open_for_writing(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", newline="")


def _hash_lines(path: Path) -> set[int]:
    with path.open("rb") as file:
        return {hash(line.removeprefix(codecs.BOM_UTF8)) for line in file}
