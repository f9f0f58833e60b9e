"""Decides whether an existing file may be replaced. Nothing replaces a file that hybrid did not write."""

from collections.abc import Callable
from io import BufferedReader
from pathlib import Path

from hybrid.errors import UsageError

type ContentPredicate = Callable[[BufferedReader], bool]
"""Reads from the start of a non-empty file, and returns whether hybrid wrote its content."""


def can_overwrite(path: Path, is_own_output: ContentPredicate) -> bool:
    """Tests whether replacing `path` would lose none of the user's data.

    Args:
        path: The destination. A symbolic link is followed.
        is_own_output: Recognises the content that the caller may replace.

    Returns:
        True if `path` is missing, is an empty file, or is a file that `is_own_output` accepts.
        False for a directory, a pipe or a device.
    """
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not file.peek(1) or is_own_output(file)


def check_overwrite(path: Path, is_own_output: ContentPredicate, reason: str, option: str = "path") -> None:
    """Raises unless `can_overwrite(path, is_own_output)`.

    Args:
        path: The destination.
        is_own_output: Recognises the content that the caller may replace.
        reason: Follows the path in the message, such as "was not written by hybrid explain".
        option: The name of the option that set `path`, such as "--output".

    Raises:
        UsageError: Replacing `path` could lose the user's data.
    """
    if not can_overwrite(path, is_own_output):
        reason = reason if path.is_file() else "is not a regular file"
        raise UsageError(f"{path} {reason}, so it is not overwritten. Choose another {option}, or move it.")
