"""Unicode normalization of the names in rule files and tables."""

import unicodedata


def normalize_name(name: str) -> str:
    """Returns the comparison key of `name`: case-folded and in Unicode normal form C.

    >>> normalize_name("Élan") == normalize_name("e\\u0301LAN")
    True
    """
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
