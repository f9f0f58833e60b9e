"""Matches the paths in a user's table to the images of a run."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from hybrid.errors import UsageError


class PathMatcher:
    """An index of a run's images and their parent directories, by canonical path.

    Args:
        paths: The files and directories that the user passed to the run.
        image_paths: The images found in them.
    """

    def __init__(self, paths: Sequence[str], image_paths: Sequence[str]) -> None:
        self.directories = [os.path.realpath(path) for path in paths if Path(path).is_dir()]
        self._resolve_directory = cache(os.path.realpath)
        self.images = {self.canonicalize_path(path): path for path in image_paths}
        self._known_paths = {parent for path in self.images for parent in iter_path_and_parents(path)}
        self._normalized_paths = {_normalize_path(path): path for path in sorted(self._known_paths)}

    def canonicalize_path(self, path: str) -> str:
        """Returns `path` as an absolute path in which no directory is a symbolic link."""
        directory, name = os.path.split(os.path.normpath(path))
        return os.path.normpath(f"{self._resolve_directory(directory)}{os.sep}{name}").replace("//", "/")

    def resolve_paths(self, names: Sequence[str], table_path: Path) -> list[str]:
        """Returns the canonical path of each of `names`, which were read from `table_path`.

        The base of relative names is a directory of the run, the table's directory or the working
        directory, whichever matches most of them. All names use one base, since cameras reuse file names.

        Raises:
            UsageError: No name matches an image, or two directories of the run match equally well.
        """
        bases = dict.fromkeys([*self.directories, os.path.realpath(table_path.parent), os.path.realpath(".")])
        resolved = {base: [self._resolve_path(base, name) for name in names] for base in bases}
        match_counts = {base: sum(path in self._known_paths for path in resolved[base]) for base in bases}
        best_base = max(bases, key=match_counts.__getitem__)
        if names and not match_counts[best_base]:
            raise UsageError(
                f"{table_path}: none of its files, such as {names[0]!r}, is among the input images. "
                f"Its paths must be absolute, or relative to one of: {', '.join(bases)}"
            )
        for base in self.directories:
            if match_counts[base] == match_counts[best_base] and resolved[base] != resolved[best_base]:
                raise UsageError(
                    f"{table_path}: its paths fit both {best_base} and {base}; run one directory at a time"
                )
        return resolved[best_base]

    def _resolve_path(self, base: str, name: str) -> str:
        path = self.canonicalize_path(str(Path(base, name.replace("\\", "/"))))
        return path if path in self._known_paths else self._normalized_paths.get(_normalize_path(path), path)


def iter_path_and_parents(path: str) -> Iterator[str]:
    """Yields `path`, then each of its parent directories up to the root."""
    yield path
    while (parent := os.path.dirname(path)) != path:  # noqa: PTH120 - much faster than Path
        yield (path := parent)


def _normalize_path(path: str) -> str:
    """Applies case folding, as Windows does, and composes the accents that macOS decomposes."""
    return unicodedata.normalize("NFC", path).casefold()
