"""The codes, messages and hints of syntax errors."""

import unicodedata
from collections.abc import Collection, Sequence

from hybrid.errors import find_closest_name
from hybrid.language.identifiers import RESERVED_WORDS, STATEMENT_KEYWORDS, Token
from hybrid.language.limits import MAX_NESTING

type DiagnosticText = tuple[str, str, str]
"""(code, message, hint)"""

OPERATOR_ALIASES = {
    alias: operator
    for operator, aliases in {
        "->": "=> --> ==> → ⇒",
        "<->": "<=> <--> ↔ ⇔",
        "and": "&& & ∧",
        "or": "|| | ∨",
        "not": "! ~ ¬",
        "=": "==",
        "!=": "<> ≠",
        "<=": "=< ≤",
        ">=": "≥",
        "...": "…",
    }.items()
    for alias in aliases.split()
}
"""Maps the operators of other languages and word processors to those of the rule language."""

NESTING_LIMIT_DIAGNOSTIC: DiagnosticText = (
    "limit",
    f"this is nested more than {MAX_NESTING} deep, which is the limit",
    "split it into several statements; each bracket, `not` and `->` adds a level",
)

_STATEMENT_EXAMPLES = {
    "classes": "classes animal { bird { owl, wren }, cat, ... }",
    "trait": "trait hooves, stripes` or `trait size in {small, large}",
    "context": "context night` or `context region in {africa, europe}",
    "rule": "rule hooves -> ungulate` or `rule barcode: zebra -> stripes @ 0.9",
    "prior": "prior horse 20` or `prior zebra 0.1 when region = europe",
    "confidence": "confidence 0.9",
    "guard": "guard answer(cat) -> seen(hooves) < 0.3",
    "prove": "prove no_hoofed_cats: not (cat and hooves)",
    "possible": "possible foal: horse and size = small",
    "test": "test given hooves, size = small expect p(horse) > 0.5",
    "include": 'include "other.rules"',
}
_TERMINAL_DESCRIPTIONS = {  # in priority order: a message names the first terminal that is expected
    "AT_MOST": "a formula",
    "NOVELTY": "a number or a signal",
    "TRUE": "a value",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a file name in double quotes",
    "AND": "an operator",
    "AT": "the end of the line",
    "RELATION": "a comparison",
    "COMMA": "a comma",
    "LBRACE": "`{`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "$END": "the end of the line",
}
_OPERATOR_WORDS = {"implies": "->", "then": "->", "iff": "<->", "is": "=", "xor": "exactly(1, a, b)"}


def describe_unclosed_bracket(bracket: str) -> DiagnosticText:
    """Returns the diagnostic for an opening `bracket` that has no closing one."""
    return "unclosed", f"this `{bracket}` is never closed", f"add a `{')' if bracket == '(' else '}'}`"


def describe_reserved_word(word: str) -> DiagnosticText:
    """Returns the diagnostic for a reserved `word` used as a name."""
    return (
        "reserved",
        f"`{word}` is a reserved word and cannot be a name",
        f"choose another, such as `{word}_`",
    )


def describe_operator_alias(alias: str) -> DiagnosticText:
    """Returns the diagnostic for `alias`, a key of `OPERATOR_ALIASES`."""
    return "operator", f"`{alias}` is not part of this language", f"write `{OPERATOR_ALIASES[alias]}`"


def describe_unexpected_token(
    token: Token, consumed: Sequence[Token], expected: Collection[str]
) -> tuple[Token, str, str, str]:
    """Describes a token that the parser rejected.

    Args:
        token: The rejected token.
        consumed: The preceding tokens of the statement.
        expected: The terminals that the parser would have accepted.

    Returns:
        The token to underline, then the code, message and hint.
    """
    if token == "%" and consumed and consumed[-1].type == "NUMBER":
        number = Token.from_text(
            "NUMBER", consumed[-1].ljust(token.end - consumed[-1].start), consumed[-1].start
        )
        hint = f"write `{float(number) / 100:.12g}`"
        return number, "percent", f"`{consumed[-1]}%`: numbers are not written in per cent", hint
    if token.type == "STRAY":
        index = next(
            (index for index, character in enumerate(token) if not f"_{character}".isidentifier()), 0
        )
        return Token.from_text("STRAY", token[index], token.start + index), *_describe_invalid_character(
            token[index]
        )
    return token, *_describe_misplaced_token(token, consumed, expected)


def _describe_misplaced_token(
    token: Token, consumed: Sequence[Token], expected: Collection[str]
) -> DiagnosticText:
    if not consumed:
        keyword = find_closest_name(token[:20], STATEMENT_KEYWORDS) if token.type == "NAME" else None
        hint = (
            f"did you mean `{keyword}`?"
            if keyword
            else f"start it with one of {', '.join(STATEMENT_KEYWORDS)}"
        )
        return "statement", f"a statement cannot start with `{token}`", hint
    if token.type == "RESERVED" and "NAME" in expected:
        hint = (
            "name the class alone: `horse`" if token.lower() == "class" else describe_reserved_word(token)[2]
        )
        return *describe_reserved_word(token)[:2], hint
    expected_text = next(
        (description for kind, description in _TERMINAL_DESCRIPTIONS.items() if kind in expected),
        "something else",
    )
    found_text = f"`{token}`" if token else "the end of the line"
    if token.type == "$END" and consumed[0].lower() == "test" and "EXPECT" in expected:
        expected_text = "`expect`"
    return (
        "syntax",
        f"expected {expected_text} after `{consumed[-1]}`, found {found_text}",
        _choose_hint(token, consumed, expected),
    )


def _describe_invalid_character(character: str) -> DiagnosticText:
    displayed = f"`{character}`"
    if not (character.isascii() and character.isprintable()):
        displayed = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    if character in OPERATOR_ALIASES:
        hint = f"write `{OPERATOR_ALIASES[character]}`"
    elif character in "\"'“”‘’":
        hint = 'only a file name takes quotes, and they are straight and double: `include "other.rules"`'
    elif character in "/%":
        hint = "a comment starts with `#`"
    elif character in ";.":
        hint = "a statement ends with its line and needs no mark"
    elif character in "[]":
        hint = "lists go in `{ }`, and formulas in `( )`"
    elif character == "\0":
        hint = "save the file as UTF-8 text"
    else:
        hint = "a name is made of letters, digits and `_`"
    return "character", f"unexpected character {displayed}", hint


def _choose_hint(token: Token, consumed: Sequence[Token], expected: Collection[str]) -> str:
    previous, keyword = consumed[-1], consumed[0].lower()
    is_adjacent = token.start == previous.end
    if token == "<->" and "<->" in consumed:
        return "`<->` does not chain: add brackets"
    if token in (")", "}") and consumed.count(token) >= consumed.count("(" if token == ")" else "{"):
        return f"this `{token}` closes nothing"
    if token == "," and previous.type == "NUMBER" and is_adjacent:
        return "write decimals with a point: `0.9`"
    if token == "@" and keyword != "rule":
        return "only a `rule` takes a weight after `@`"
    if token.type == "NAME" and previous.type == "NUMBER" and is_adjacent:
        return "a name cannot start with a digit"
    if token.type == "NUMBER" and "NAME" in expected:
        return "a name cannot start with a digit"
    if token.type == "DOTTED" and keyword != "include":
        return "write `size = small`, or a class's name alone; the form with a dot is for evidence"
    if token.lower() in _OPERATOR_WORDS:
        return f"write `{_OPERATOR_WORDS[token.lower()]}`"
    if token.type == "NAME" and previous.type == "NAME" and keyword != "prior":
        return f"a name has no spaces: write `{previous}_{token}`, or separate the two"
    if token.type == "$END" and ("AT_MOST" in expected or "LBRACE" in expected) and len(consumed) > 1:
        return "a statement goes on to the next line only inside `( )` or `{ }`"
    if token.lower() in STATEMENT_KEYWORDS:
        return f"`{token}` is a reserved word, and each statement needs a line of its own"
    if token.lower() in RESERVED_WORDS and "NAME" in expected and "AT_MOST" not in expected:
        return f"`{token}` is a reserved word and cannot be a name"
    return f"for example `{_STATEMENT_EXAMPLES[keyword]}`"
