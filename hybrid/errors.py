"""User-facing exceptions. The command line prints each as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HybridError(Exception):
    """A check failed, an input could not be read, or a job exceeded a resource limit."""

    exit_status = 1


class UsageError(HybridError, ValueError):
    """An invalid argument or an invalid rule file."""

    exit_status = 2


def find_closest_name(word: str, known: Iterable[str]) -> str | None:
    """Returns the name in `known` that `word` most likely misspells, or None.

    >>> find_closest_name("Hoofs", ["hooves", "horns"])
    'hooves'
    """
    spellings = {name.casefold(): name for name in known}
    matches = get_close_matches(word.casefold(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a suffix for an error message that suggests the closest name, or an empty string."""
    match = find_closest_name(word, known)
    return f"; did you mean {match}?" if match else ""
