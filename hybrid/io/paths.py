"""The locations of bundled and cached files, and basic file operations."""

import hashlib
import logging
import os
from itertools import count
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

logger = logging.getLogger(__name__)


def get_bundled_path(*parts: str) -> Path:
    """Returns a path below the `rules/` or `models/` directory that ships with the package."""
    package_directory = Path(__file__).parents[1]
    wheel_bundle = package_directory / "bundle"
    return (wheel_bundle if wheel_bundle.is_dir() else package_directory.parent).joinpath(*parts)


def get_cache_directory(name: str) -> Path:
    """Returns the subdirectory `name` of `HYBRID_CACHE`, or of the user's cache directory if it is unset."""
    return Path(os.environ.get("HYBRID_CACHE") or user_cache_path("hybrid")) / name


def compute_file_checksum(path: Path) -> str:
    """Returns the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces `path` so that a crash leaves the old content or the new. Creates parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def rename_to_backup(output: Path) -> None:
    """Renames `output` to the first unused `STEM.N.SUFFIX`, since its input images may no longer exist."""
    candidates = (output.with_suffix(f".{number}{output.suffix}") for number in count(1))
    backup_path = output.rename(next(path for path in candidates if not os.path.lexists(path)))
    logger.info("The earlier results differ, and are kept as %s.", backup_path)
