"""The symbol table: declared names and their lookup."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from hybrid.errors import find_closest_name
from hybrid.io.text import normalize_name
from hybrid.language.formulas import Formula, Given, Has, IsA, Value
from hybrid.language.identifiers import INTEGER_PATTERN, Token
from hybrid.language.limits import MAX_DIGITS
from hybrid.language.parser import Node, StatementSpan, parse_statement
from hybrid.language.statements import BOOLEAN, Origin
from hybrid.language.taxonomy import Taxonomy

type SymbolKind = Literal["class", "trait", "context"]

_BOOLEAN_VALUES: Mapping[str, Value] = {"false": False, "true": True}
_ATOM_TYPES: Mapping[SymbolKind, Callable[[str], Formula]] = {"class": IsA, "trait": Has, "context": Given}
_SUGGESTION_BUDGET = 200_000  # name comparisons, so that a large file with many typos still fails fast


@dataclass(frozen=True, slots=True)
class Symbol:
    """A declared class, trait or context."""

    kind: SymbolKind
    name: str
    origin: Origin
    values: Mapping[str, Value]
    """The variable's domain, keyed by `normalize_value`."""
    atom: Formula
    """The formula that the bare name denotes. Every reference uses this one instance."""

    @property
    def is_boolean(self) -> bool:
        return self.values is _BOOLEAN_VALUES


def normalize_value(text: str) -> str:
    """Returns the lookup key of a value: case-insensitive like a name, with `07` equal to `7`."""
    return (
        str(int(text))
        if len(text) <= MAX_DIGITS and INTEGER_PATTERN.fullmatch(text)
        else normalize_name(text)
    )


def format_location(origin: Origin, current_span: StatementSpan) -> str:
    """Returns the line of `origin`, with its file if that is not the file of `current_span`."""
    return f"line {origin.line}" + ("" if origin.file == current_span.source.name else f" of {origin.file}")


class SymbolTable:
    """The single namespace of classes, traits and contexts."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.taxonomy = Taxonomy()
        self.variables: dict[str, dict[str, tuple[Value, ...]]] = {"trait": {}, "context": {}}
        self._unresolved_words: set[str] = set()  # from invalid declarations; not reported as unknown
        self._is_incomplete = False
        self.is_valid = True
        self._suggestion_budget = _SUGGESTION_BUDGET

    def read_declaration(self, span: StatementSpan) -> None:
        """Adds the symbols of a `classes`, `trait` or `context` statement."""
        diagnostic_count = len(span.source.diagnostics)
        self._declare_symbols(span, parse_statement(span))
        self.is_valid &= len(span.source.diagnostics) == diagnostic_count

    def _declare_symbols(self, span: StatementSpan, tree: Node) -> None:
        if tree is None:
            self.mark_unresolved(span)
        elif tree.data == "classes":
            self._read_taxonomy(span, *tree.children)
        else:
            kind: SymbolKind = "trait" if tree.data == "trait" else "context"
            names, domain_node = tree.children
            values = self._read_domain(span, domain_node.children) if domain_node else _BOOLEAN_VALUES
            domain = tuple(values.values()) if domain_node else BOOLEAN
            for name in names.children:
                if self._declare_symbol(span, name, kind, str(name), values):
                    self.variables[kind][str(name)] = domain

    def mark_unresolved(self, span: StatementSpan) -> None:
        """Suppresses unknown-name diagnostics for the words that an invalid statement may declare."""
        self.is_valid &= span.is_balanced
        words = re.split(r"[\s,{}]+", normalize_name(span.get_body_text()))
        # Also split at punctuation, so that `round;` covers `round`.
        self._unresolved_words.update(words, *(re.split(r"[!-/:-@]+", word) for word in words))

    def mark_incomplete(self) -> None:
        """Suppresses all unknown-name diagnostics, since a missing include may declare any name."""
        self._is_incomplete = True

    def find_symbol(self, span: StatementSpan, name: Token) -> Symbol | None:
        """Returns the symbol for `name`, or reports a diagnostic in `span` and returns None."""
        key = normalize_name(name)
        symbol = self.symbols.get(key)
        if not (symbol or self._is_incomplete or key in self._unresolved_words):
            span.report_diagnostic(name, "unknown-name", f"`{name}` is not declared", self._suggest_name(key))
        return symbol

    def resolve_value(self, span: StatementSpan, symbol: Symbol, token: Token) -> Value:
        """Returns the value of `symbol` that `token` denotes, or reports a diagnostic and returns False."""
        value = symbol.values.get(normalize_value(token))
        if value is not None:
            return value
        match = self._find_closest_name(token, symbol.values)
        hint = (
            f"did you mean `{symbol.values[match]}`?" if match else f"its values are {format_values(symbol)}"
        )
        span.report_diagnostic(token, "unknown-value", f"`{token}` is not a value of `{symbol.name}`", hint)
        return False

    def _suggest_name(self, key: str) -> str:
        if self._suggestion_budget > 0:
            self._suggestion_budget -= len(self.symbols)
            for symbol in self.symbols.values():
                if key in symbol.values:
                    return f"it is a value: write `{symbol.name} = {symbol.values[key]}`"
        if (
            key.startswith("other_")
            and (taxon_group := self.symbols.get(key[6:]))
            and taxon_group.kind == "class"
        ):
            return f"add `...` to the members of `{taxon_group.name}`"
        if match := self._find_closest_name(key, self.symbols):
            return f"did you mean `{self.symbols[match].name}`?"
        return "declare it with `trait` or `context`, or as a member in `classes`"

    def _find_closest_name(self, word: str, candidates: Collection[str]) -> str | None:
        if self._suggestion_budget <= 0 or len(word) > 100:
            return None
        self._suggestion_budget -= len(candidates)
        return find_closest_name(word, candidates)

    def _declare_symbol(
        self, span: StatementSpan, token: Token, kind: SymbolKind, name: str, values: Mapping[str, Value]
    ) -> bool:
        if existing := self.symbols.get(normalize_name(name)):
            location = format_location(existing.origin, span)
            hint = f"`{existing.name}` is already a {existing.kind}, from {location}"
            span.report_diagnostic(token, "duplicate", f"`{name}` is declared twice", hint)
            return False
        source = span.source
        origin = Origin(source.name, source.get_line_number(token.start), name, source.is_included)
        self.symbols[normalize_name(name)] = Symbol(kind, name, origin, values, _ATOM_TYPES[kind](name))
        return True

    def _read_domain(self, span: StatementSpan, tokens: list[Token]) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for token in tokens:
            if token.type == "NUMBER" and (len(token) > MAX_DIGITS or not INTEGER_PATTERN.fullmatch(token)):
                hint = "a value is a name or a whole number"
                span.report_diagnostic(token, "bad-value", f"`{token}` cannot be a value", hint)
            elif normalize_value(token) in values:
                span.report_diagnostic(
                    token, "duplicate", f"the value `{token}` is listed twice", "remove one"
                )
            else:
                values[normalize_value(token)] = str(token)
        return values

    def _read_taxonomy(self, span: StatementSpan, root: Node) -> None:
        name = root.children[0]
        if self.taxonomy.members:
            first_location = format_location(self.symbols[normalize_name(self.taxonomy.root)].origin, span)
            hint = f"move these classes into the one at {first_location}"
            span.report_diagnostic(name, "duplicate", "there can be only one `classes` statement", hint)
            self.mark_unresolved(span)
            return
        members: dict[str, tuple[str, ...]] = {}
        other_leaves: set[str] = set()

        def declare_member(node: Node, parent: str) -> str:
            token, *children = [node] if isinstance(node, Token) else node.children
            name = f"other_{parent}" if token.type == "OTHERS" else str(token)
            self._declare_symbol(span, token, "class", name, {})
            if token.type == "OTHERS":
                other_leaves.add(name)
            elif children:
                members[name] = ()  # inserts the key before those of its subgroups
                members[name] = tuple(declare_member(member, name) for member in children)
            elif token is not node:
                hint = "list its members, or write `...` for members that you have no images of"
                span.report_diagnostic(token, "empty-group", f"the group `{name}` has no members", hint)
            return name

        self.taxonomy = Taxonomy(declare_member(root, ""), members, frozenset(other_leaves))


def format_values(symbol: Symbol) -> str:
    """Returns the first values of `symbol` as a comma-separated list, for a hint."""
    values = ["true", "false"] if symbol.is_boolean else list(map(str, islice(symbol.values.values(), 13)))
    return ", ".join(values[:12]) + (", …" if len(values) > 12 else "")
