"""Splits text into statements and parses each separately, so that one syntax error hides no other."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lark import Lark, Tree, UnexpectedToken

from hybrid.io.text import normalize_name
from hybrid.language import syntax_diagnostics
from hybrid.language.diagnostics import SourceFile
from hybrid.language.identifiers import DECLARATION_KEYWORDS, RESERVED_WORDS, STATEMENT_KEYWORDS, Token
from hybrid.language.limits import MAX_NESTING

type Node = Any
"""A lark `Tree`, a `Token`, or None for an omitted optional part, as `grammar.lark` specifies."""

_BLANK = r"\s*+(?:#[^\n]*+\s*+)*+"
_FIRST_WORD = re.compile(rf"{_BLANK}(\w*)")
_STRUCTURE = re.compile(r'#[^\n]*|"[^"\n]*"|[(){}]|\n\s*')
_NEXT_STATEMENT = re.compile(rf"(?:{'|'.join(STATEMENT_KEYWORDS)})[ \t]+[^\s,{{}}#]", re.IGNORECASE)
_CALL = re.compile(r"\s*\(")
_LABEL = re.compile(r"[ \t]*:")
_COMMENT = re.compile(r"#[^\n]*")
_MEMBER_ENDS = frozenset(("NAME", "NUMBER", "OTHERS", "RBRACE"))
_MEMBER_STARTS = frozenset(("NAME", "NUMBER", "OTHERS"))
_MAX_CACHED_SHAPE_TOKENS = 64  # too few tokens to exceed MAX_NESTING
_MAX_STACK_DEPTH = 10 * MAX_NESTING  # each nesting level uses fewer than ten parser stack entries


@dataclass(slots=True)
class StatementSpan:
    """The range `source.text[start:end]` of one statement."""

    source: SourceFile
    start: int
    end: int
    keyword: str
    is_balanced: bool

    def report_diagnostic(self, token: Token, code: str, message: str, hint: str = "") -> None:
        """Records a diagnostic located at `token`."""
        self.source.report_diagnostic(token.start, token.end, code, message, hint)

    def get_body_text(self, after: Token | None = None) -> str:
        """Returns the text following `after` (by default the keyword), on one line and without comments."""
        start = after.end if after else self.start + len(self.keyword)
        return " ".join(_COMMENT.sub("", self.source.text[start : self.end]).split())


def split_statements(source: SourceFile) -> Iterator[StatementSpan]:
    """Splits a file at each newline outside brackets, and at a statement keyword inside an unclosed bracket.

    Args:
        source: The file. Unclosed brackets are added to its diagnostics.

    Yields:
        The span of each statement.

    Raises:
        RuleError: If brackets are nested deeper than `MAX_NESTING`.
    """
    text, end = source.text, 0
    while (word := _FIRST_WORD.match(text, end)) and (start := word.start(1)) < len(text):
        open_offsets: list[int] = []
        end = len(text)
        for match in _STRUCTURE.finditer(text, start):
            delimiter = text[match.start()]
            if delimiter == "\n" and (not open_offsets or _NEXT_STATEMENT.match(text, match.end())):
                end = match.start()
                break
            if delimiter in "({":
                open_offsets.append(match.start())
                if len(open_offsets) > MAX_NESTING:
                    source.report_diagnostic(*match.span(), *syntax_diagnostics.NESTING_LIMIT_DIAGNOSTIC)
                    raise source.make_error()
            elif open_offsets and text[open_offsets[-1]] + delimiter in ("()", "{}"):
                open_offsets.pop()
        if open_offsets:
            source.report_diagnostic(
                open_offsets[-1],
                open_offsets[-1] + 1,
                *syntax_diagnostics.describe_unclosed_bracket(text[open_offsets[-1]]),
            )
        yield StatementSpan(source, start, end, word[1].lower(), is_balanced=not open_offsets)


def parse_statement(span: StatementSpan) -> Node:
    """Returns the parse tree of `span`, or None after reporting its syntax errors."""
    if not span.is_balanced:
        return None
    tokens = _tokenize_statement(span)
    prefix = list(islice(tokens, _MAX_CACHED_SHAPE_TOKENS))
    if len(prefix) < _MAX_CACHED_SHAPE_TOKENS and (
        shape := _parse_shape(tuple([token.type for token in prefix]))
    ):
        return _fill_shape(shape, prefix)
    try:
        return _parse_tokens(chain(prefix, tokens))
    except _StatementSyntaxError as error:
        span.report_diagnostic(*error.args)
        return None


class _StatementSyntaxError(Exception):
    """A syntax error. `args` is (token, code, message, hint)."""


@lru_cache(4096)
def _parse_shape(kinds: tuple[str, ...]) -> Node:
    """Returns the template tree for a sequence of terminals, or None if the grammar rejects it.

    Even a large file has few distinct sequences. The `start` of each leaf is its token's index.
    """
    with suppress(UnexpectedToken):
        parser = _create_parser()
        for index, kind in enumerate(kinds):
            parser.feed_token(Token.from_text(kind, "", index))
        return parser.feed_token(Token.from_text("$END", "", 0), is_end=True)
    return None


def _fill_shape(shape: Node, tokens: list[Token]) -> Node:
    """Returns a copy of the template tree `shape` with `tokens` as its leaves."""
    children = []
    for child in shape.children:
        children.append(
            tokens[child.start] if isinstance(child, Token) else child and _fill_shape(child, tokens)
        )
    return Tree(shape.data, children)


def _parse_tokens(tokens: Iterable[Token]) -> Node:
    parser = _create_parser()
    consumed: list[Token] = []
    try:
        for token in tokens:
            parser.feed_token(token)
            consumed.append(token)
            if len(parser.state_stack) > _MAX_STACK_DEPTH:  # rejects a long chain before its end
                raise _StatementSyntaxError(token, *syntax_diagnostics.NESTING_LIMIT_DIAGNOSTIC)
        token = Token.from_text("$END", "", consumed[-1].end)
        tree = parser.feed_token(token, is_end=True)
    except UnexpectedToken as error:
        raise _StatementSyntaxError(
            *syntax_diagnostics.describe_unexpected_token(token, consumed, error.expected)
        ) from None
    if _compute_depth(tree) > MAX_NESTING + 1:
        raise _StatementSyntaxError(consumed[0], *syntax_diagnostics.NESTING_LIMIT_DIAGNOSTIC)
    return tree


def _create_parser() -> Any:
    return _load_grammar().parse_interactive().parser_state


def _compute_depth(tree: Tree[Token]) -> int:
    depth, level = 0, [tree]
    while level:
        depth += 1
        level = [child for parent in level for child in parent.children if isinstance(child, Tree)]
    return depth


def _tokenize_statement(span: StatementSpan) -> Iterator[Token]:
    """Yields a statement's tokens. An operator alias is reported and replaced, so that parsing continues."""
    text = span.source.text
    pattern, literals = _build_lexer()
    is_declaration = span.keyword in DECLARATION_KEYWORDS
    previous_kind, brace_depth = "", 0
    for match in pattern.finditer(text, span.start, span.end):
        kind = match.lastgroup
        if kind is None:
            return
        word, start = match[kind], match.start(kind)
        if kind == "NAME":
            key = word.lower()
            if key in RESERVED_WORDS:
                is_name = previous_kind and (
                    (is_declaration and key != "in") or _LABEL.match(text, match.end())
                )
                if is_name:
                    span.source.report_diagnostic(
                        start, match.end(), *syntax_diagnostics.describe_reserved_word(word)
                    )
                else:
                    kind = literals.get(key, "RESERVED")
            elif key in literals and _CALL.match(text, match.end()):
                kind = literals[key]
            elif not word.isidentifier() or (not word.isascii() and normalize_name(word) in RESERVED_WORDS):
                kind = "STRAY"
        elif kind == "LITERAL":
            kind = literals[word]
            if word in "{}":
                brace_depth += 1 if word == "{" else -1
        elif kind == "ALIAS":
            span.source.report_diagnostic(
                start, match.end(), *syntax_diagnostics.describe_operator_alias(word)
            )
            word = syntax_diagnostics.OPERATOR_ALIASES[word]
            kind = literals.get(word, "RELATION")
        if brace_depth and previous_kind in _MEMBER_ENDS and kind in _MEMBER_STARTS and "\n" in match[0]:
            yield Token.from_text("COMMA", ",", start)
        token = Token(word)
        token.type = previous_kind = kind
        token.start = start
        yield token


@cache
def _load_grammar() -> Lark:
    return Lark(Path(__file__).with_name("grammar.lark").read_text("utf-8"), parser="lalr", lexer="basic")


@cache
def _build_lexer() -> tuple[re.Pattern[str], dict[str, str]]:
    """Returns one pattern that matches every terminal, and the terminal name of each literal."""
    terminals = {terminal.name: terminal.pattern for terminal in _load_grammar().terminals}
    literals = {pattern.value: name for name, pattern in terminals.items() if pattern.type == "str"}
    symbols = [symbol for symbol in literals if not symbol.isidentifier()]
    aliases = "|".join(map(re.escape, sorted(syntax_diagnostics.OPERATOR_ALIASES, key=len, reverse=True)))
    kinds = {
        "ALIAS": f"(?![a-z(),]|!=|<->)(?:{aliases})",
        "LITERAL": "|".join(map(re.escape, symbols)),
        **{name: terminals[name].to_regexp() for name in ("NAME", "DOTTED", "NUMBER", "RELATION", "STRING")},
        "STRAY": ".",
    }
    alternatives = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items())
    return re.compile(rf"{_BLANK}(?:{alternatives}|\Z)"), literals
