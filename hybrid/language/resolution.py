"""Converts parse trees to formulas, with name resolution and kind checks."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from hybrid.language.evaluation import COMPARISONS
from hybrid.language.formulas import (
    And,
    Answer,
    Compare,
    Conflict,
    Count,
    Formula,
    Given,
    Has,
    Iff,
    Implies,
    Not,
    Novelty,
    Number,
    Or,
    Probability,
    Seen,
    Term,
    Truth,
    Value,
)
from hybrid.language.identifiers import INTEGER_PATTERN, Token
from hybrid.language.limits import MAX_DIGITS, MAX_EXPONENT, MAX_ORDERED_VALUES
from hybrid.language.parser import Node, StatementSpan
from hybrid.language.symbols import Symbol, SymbolTable, format_values


@dataclass(slots=True)
class FormulaResolver:
    """Resolves one formula, and records its first class, trait and signal tokens outside any signal."""

    symbol_table: SymbolTable
    span: StatementSpan
    first_class_token: Token | None = None
    first_trait_token: Token | None = None
    first_signal_token: Token | None = None
    has_errors: bool = False

    def resolve_formula(self, node: Node) -> Formula:
        """Returns the formula for the parse tree `node`. Errors are reported as diagnostics in `span`."""
        if isinstance(node, Token):
            return self._resolve_bare_name(node) if node.type == "NAME" else Truth(node.type == "TRUE")
        children = node.children
        match str(node.data):
            case "implies":
                return Implies(self.resolve_formula(children[0]), self.resolve_formula(children[1]))
            case "negation":
                return Not(self.resolve_formula(children[0]))
            case "conjunction":
                return And(tuple([self.resolve_formula(child) for child in children]))
            case "disjunction":
                return Or(tuple([self.resolve_formula(child) for child in children]))
            case "iff":
                return Iff(self.resolve_formula(children[0]), self.resolve_formula(children[1]))
            case "is_value":
                return self._resolve_relation(children[0], children[1], children[2:])
            case "is_in_values":
                return self._resolve_relation(children[0], "=", children[1].children)
            case "count":
                return Count(
                    children[0].lower(),
                    self._parse_count_bound(children[1]),
                    tuple(map(self.resolve_formula, children[2:])),
                )
            case "answer":
                self.first_signal_token = self.first_signal_token or children[0]
                return Answer(
                    self.resolve_class_name(children[1], "ask about a trait with `p(…)` or `seen(…)`")
                )
        return self._resolve_comparison(*children)

    def resolve_class_name(self, token: Token, hint: str) -> str:
        """Returns the declared spelling of `token`. Reports a diagnostic with `hint` if it is not a class."""
        symbol = self.symbol_table.find_symbol(self.span, token)
        if symbol and symbol.kind != "class":
            self.span.report_diagnostic(
                token, "wrong-kind", f"`{token}` is a {symbol.kind}, not a class", hint
            )
        return symbol.name if symbol else ""

    def parse_number(self, token: Token) -> Fraction | None:
        """Returns the exact value of `token`, or None after reporting that it exceeds a limit."""
        number = _parse_fraction(str(token))
        if number is None:
            hint = (
                f"numbers lie between 1e-{MAX_EXPONENT} and 1e{MAX_EXPONENT}, in {MAX_DIGITS} digits at most"
            )
            self.span.report_diagnostic(token, "limit", "this number exceeds the limit", hint)
        return number

    def _make_error_placeholder(self) -> Formula:
        """Returns the substitute for a subformula whose error has been reported."""
        self.has_errors = True
        return Truth(True)

    def _parse_count_bound(self, token: Token) -> int:
        number = self.parse_number(token) or Fraction(0)
        if number < 0 or number.denominator != 1:
            self.span.report_diagnostic(
                token, "range", f"`{token}` is not a count", "write a whole number, 0 or more"
            )
        return int(number)

    def _resolve_bare_name(self, name: Token) -> Formula:
        symbol = self.symbol_table.find_symbol(self.span, name)
        if symbol is None:
            return self._make_error_placeholder()
        if symbol.kind == "class":
            self.first_class_token = self.first_class_token or name
        else:
            self._require_boolean(name, symbol)
            if symbol.kind == "trait":
                self.first_trait_token = self.first_trait_token or name
        return symbol.atom

    def _require_boolean(self, name: Token, symbol: Symbol) -> None:
        if not symbol.is_boolean:
            hint = f"write `{name} = …` with one of {format_values(symbol)}"
            self.span.report_diagnostic(
                name, "needs-value", f"`{name}` has values, and is not true or false", hint
            )

    def _make_membership_atom(self, name: Token, symbol: Symbol, values: tuple[Value, ...]) -> Formula:
        if symbol.kind == "context":
            return Given(symbol.name, values)
        self.first_trait_token = self.first_trait_token or name
        return Has(symbol.name, values)

    def _resolve_relation(self, name: Token, relation: str, tokens: list[Token]) -> Formula:
        symbol = self.symbol_table.find_symbol(self.span, name)
        if symbol is None:
            return self._make_error_placeholder()
        if relation not in ("=", "!="):
            return self._resolve_inequality(name, symbol, relation, *tokens)
        if symbol.kind == "class":
            hint = f"write `{name}` or `not {name}`, or compare `p({name})`"
            self.span.report_diagnostic(name, "wrong-kind", f"`{name}` is a class and has no values", hint)
            return self._make_error_placeholder()
        values = dict.fromkeys(self.symbol_table.resolve_value(self.span, symbol, token) for token in tokens)
        atom = self._make_membership_atom(name, symbol, tuple(values))
        return atom if relation == "=" else Not(atom)

    def _resolve_inequality(self, name: Token, symbol: Symbol, relation: str, bound: Token) -> Formula:
        """Expands an inequality such as `legs >= 4` to the values of `legs` that satisfy it."""
        if len(symbol.values) > MAX_ORDERED_VALUES:
            message = f"`{relation}` takes a variable of at most {MAX_ORDERED_VALUES} values"
            self.span.report_diagnostic(name, "limit", message, f"write `{name} in {{…}}`")
            return self._make_error_placeholder()
        values = tuple(symbol.values.values())
        if bound.type != "NUMBER" or not (
            values and all(INTEGER_PATTERN.fullmatch(str(value)) for value in values)
        ):
            has_no_domain = symbol.kind == "class" or symbol.is_boolean
            hint = (
                f"compare `p({name})`"
                if has_no_domain
                else f"write `{name} in {{…}}` with some of {format_values(symbol)}"
            )
            self.span.report_diagnostic(
                name, "wrong-kind", f"`{relation}` compares numbers and signals", hint
            )
            return self._make_error_placeholder()
        bound_value = self.parse_number(bound) or 0
        if values := tuple(value for value in values if COMPARISONS[relation](int(value), bound_value)):
            return self._make_membership_atom(name, symbol, values)
        message = f"no value of `{name}` is {relation} {bound}"
        self.span.report_diagnostic(
            bound, "unknown-value", message, f"its values are {format_values(symbol)}"
        )
        return self._make_error_placeholder()

    def _resolve_comparison(self, left: Node, relation: Node, right: Node) -> Formula:
        operator: Any = str(relation)
        comparison = Compare(self._resolve_term(left), operator, self._resolve_term(right))
        if isinstance(comparison.left, Number) and isinstance(comparison.right, Number):
            hint = "put a signal on one side: `p(…)`, `seen(…)`, `novelty` or `conflict`"
            self.span.report_diagnostic(relation, "wrong-kind", "this compares two numbers", hint)
        return comparison

    def _resolve_term(self, node: Node) -> Term:
        token, *arguments = [node] if isinstance(node, Token) else node.children
        if token.type == "NUMBER":
            return Number(self.parse_number(token) or Fraction(0))
        self.first_signal_token = self.first_signal_token or token
        if token.type == "P":
            return self._resolve_probability(*arguments)
        if token.type == "SEEN":
            return self._resolve_seen(arguments[0], arguments[-1])
        return Novelty() if token.type == "NOVELTY" else Conflict()

    def _resolve_probability(self, node: Node) -> Probability:
        inner_resolver = FormulaResolver(self.symbol_table, self.span)
        probability = Probability(inner_resolver.resolve_formula(node))
        if inner_resolver.first_signal_token:
            hint = "`p(…)` takes a formula over classes, traits and contexts"
            self.span.report_diagnostic(
                inner_resolver.first_signal_token, "misplaced", "a signal cannot stand inside `p(…)`", hint
            )
        return probability

    def _resolve_seen(self, name: Token, value: Token | None) -> Seen:
        symbol = self.symbol_table.find_symbol(self.span, name)
        if symbol is None:
            return Seen("")
        if symbol.kind != "trait":
            hint = f"write `p({name})`" if symbol.kind == "class" else "a context stands by itself"
            message = f"`seen` reads a trait, and `{name}` is a {symbol.kind}"
            self.span.report_diagnostic(name, "wrong-kind", message, hint)
        elif value:
            return Seen(symbol.name, self.symbol_table.resolve_value(self.span, symbol, value))
        else:
            self._require_boolean(name, symbol)
        return Seen(symbol.name)


@lru_cache(1024)
def _parse_fraction(text: str) -> Fraction | None:
    """Returns None if `text` exceeds the limits: `1e999999999` would take minutes to build as a fraction."""
    if len(text) > MAX_DIGITS or len(text.lower().partition("e")[2].lstrip("+-0")) > 3:
        return None
    number = Decimal(text)
    return Fraction(number) if not number or abs(number.adjusted()) <= MAX_EXPONENT else None
