"""Keywords, tokens and the generation of valid identifiers."""

import re

from hybrid.io.text import normalize_name

DECLARATION_KEYWORDS = ("classes", "trait", "context")
STATEMENT_KEYWORDS = (
    *DECLARATION_KEYWORDS,
    "rule",
    "prior",
    "confidence",
    "guard",
    "prove",
    "possible",
    "test",
    "include",
)
RESERVED_WORDS = frozenset(
    (
        *STATEMENT_KEYWORDS,
        *("in", "not", "and", "or", "true", "false", "at_most", "at_least", "exactly"),
        *("when", "given", "expect", "class", "id", "novelty", "conflict"),
    )
)
INTEGER_PATTERN = re.compile(r"-?[0-9]+")


class Token(str):
    """A lexical token and its offset. Lark's `Token` takes several times as long to create and compare."""

    __slots__ = ("start", "type")
    start: int
    type: str
    """The terminal in `grammar.lark`."""

    @classmethod
    def from_text(cls, kind: str, text: str, start: int) -> Token:
        """Returns a token of terminal `kind` at character offset `start`."""
        token = cls(text)
        token.type, token.start = kind, start
        return token

    @property
    def end(self) -> int:
        return self.start + len(self)


class UniqueNameGenerator:
    """Converts texts to valid identifiers that are distinct after `normalize_name`.

    >>> list(map(UniqueNameGenerator(), ("C+", "c++", "C")))
    ['C', 'c_2', 'C_3']
    """

    def __init__(self) -> None:
        self._name_counts: dict[str, int] = {}

    def __call__(self, text: str) -> str:
        name = stem = to_identifier(text)
        while normalize_name(name) in self._name_counts:
            self._name_counts[normalize_name(stem)] += 1
            name = f"{stem}_{self._name_counts[normalize_name(stem)]}"
        self._name_counts[normalize_name(name)] = 1
        return name


def to_identifier(text: str) -> str:
    """Returns the valid identifier closest to `text`.

    >>> [to_identifier(text) for text in ("killer+whale", " 4 legs ", "class", "Größe (cm)")]
    ['killer_whale', '_4_legs', 'class_', 'Größe_cm']
    """
    name = "_".join(
        "".join(character if f"_{character}".isidentifier() else " " for character in text).split()
    )
    if normalize_name(name) in RESERVED_WORDS:
        return f"{name}_"
    return name if name.isidentifier() else f"_{name}"
