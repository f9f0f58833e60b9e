"""Finds the image files below directories."""

import logging
import os
from collections.abc import Iterable, Iterator

logger = logging.getLogger(__name__)

type PathLike = str | os.PathLike[str]

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".hif", ".avif", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"),
)
_VIDEO_AND_RAW_EXTENSIONS = (
    *(".avi", ".mp4", ".mov", ".m4v", ".mkv", ".mts", ".mpg", ".asf", ".wmv", ".tlv"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef"),
)
# Operating systems keep deleted files and thumbnails in these.
_SYSTEM_DIRECTORIES = ("$recycle.bin", "system volume information", "__macosx", "@eadir")
_SYSTEM_DIRECTORY_PREFIXES = (
    ".trash",
    ".thumbnails",
    ".spotlight-",
    ".fseventsd",
    ".appledouble",
    ".ipynb_check",
)


def find_images(paths: PathLike | Iterable[PathLike]) -> Iterator[str]:
    """Expands the directories in `paths` to the image files below them, sorted by name.

    A directory is visited once, however many links point to it. Videos and raw files are counted in a
    warning, since an animal that appears only in them would otherwise be missed silently.

    Yields:
        The image files, and, unchanged, each of `paths` that is not a directory. A missing path or an
        unlistable directory is yielded too, so that it gets an error record.
    """
    visited: set[str] = set()
    skipped_files: list[str] = []
    for path in to_path_list(paths):
        if not os.path.isdir(path):  # noqa: PTH112 - Path would rewrite the name as the user gave it
            yield path
            continue
        roots = [path]
        for root in roots:  # `roots` grows: links come last, so that an image gets its real path if possible
            for file in _walk_directory(root, visited, roots):
                if file.lower().endswith(_VIDEO_AND_RAW_EXTENSIONS):
                    skipped_files.append(file)
                else:
                    yield file
    if skipped_files:
        logger.warning(
            "Videos and raw files are not read: %s, such as %r.", f"{len(skipped_files):,}", skipped_files[0]
        )


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[str]:
    """Converts one path, or an iterable of paths, to a list of strings."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _walk_directory(root: str, visited: set[str], links: list[str]) -> Iterator[str]:
    stack = [(root, True)]
    while stack:
        path, is_directory = stack.pop()
        if not is_directory:
            yield path
        elif (real_path := os.path.realpath(path)) not in visited:
            visited.add(real_path)
            try:
                stack += reversed(list(_list_entries(path, links)))
            except OSError:
                yield path


def _list_entries(directory: str, links: list[str]) -> Iterator[tuple[str, bool]]:
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        name = entry.name.lower()
        if entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
            links.append(entry.path)
        elif entry.is_dir(follow_symlinks=False):
            if name not in _SYSTEM_DIRECTORIES and not name.startswith(_SYSTEM_DIRECTORY_PREFIXES):
                yield entry.path, True
        elif name.endswith(IMAGE_EXTENSIONS + _VIDEO_AND_RAW_EXTENSIONS) and not name.startswith("._"):
            yield entry.path, False
