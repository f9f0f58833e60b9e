"""Builds `Rules` from the statements of a file and its includes."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from hybrid.io.text import normalize_name
from hybrid.language.diagnostics import SourceFile
from hybrid.language.formulas import Formula, Truth
from hybrid.language.given_clause import GivenClauseReader
from hybrid.language.identifiers import DECLARATION_KEYWORDS, STATEMENT_KEYWORDS, Token
from hybrid.language.parser import Node, StatementSpan, parse_statement
from hybrid.language.resolution import FormulaResolver
from hybrid.language.statements import Claim, Expectation, Guard, Origin, Prior, Rule, Rules
from hybrid.language.symbols import SymbolTable, format_location

_SIGNAL_HINT = "write `p({0}) > 0.5`, `seen({0}) > 0.5` for a trait, or `answer({0})` for a class"


def assemble_rules(main_file: SourceFile, spans: Sequence[StatementSpan], *, is_complete: bool) -> Rules:
    """Resolves statements into rules. Declarations are read first, since statements may be in any order.

    Args:
        main_file: The main file, whose `diagnostics` list covers all files.
        spans: The statements of all files.
        is_complete: Whether every include could be read.

    Returns:
        The rules, without `path` and `sources`.

    Raises:
        RuleError: If any file has diagnostics.
    """
    symbol_table = SymbolTable()
    if not is_complete:
        symbol_table.mark_incomplete()
    statement_spans = []
    for span in spans:
        if span.keyword in DECLARATION_KEYWORDS:
            symbol_table.read_declaration(span)
        elif span.keyword in STATEMENT_KEYWORDS:
            statement_spans.append(span)
        else:
            symbol_table.mark_unresolved(span)
    builder = _RulesBuilder(symbol_table, declarations_valid=is_complete and symbol_table.is_valid)
    for span in statement_spans:
        if tree := parse_statement(span):
            add_statement = getattr(builder, f"add_{tree.data}")
            add_statement(FormulaResolver(symbol_table, span), *tree.children)
    if main_file.diagnostics:
        raise main_file.make_error()
    return builder.build_rules()


class _RulesBuilder:
    """Collects statements. It has a method `add_KIND` for each statement rule KIND of the grammar."""

    def __init__(self, symbol_table: SymbolTable, *, declarations_valid: bool) -> None:
        self._declaration_origins = {symbol.name: symbol.origin for symbol in symbol_table.symbols.values()}
        self._declarations = Rules(
            symbol_table.taxonomy, symbol_table.variables["trait"], symbol_table.variables["context"]
        )
        self._given_reader = GivenClauseReader(
            symbol_table, self._declarations if declarations_valid else None
        )
        self._confidence = self._declarations.confidence
        self._labels: dict[str, Origin] = {}
        self._rules: list[Rule] = []
        self._priors: list[Prior] = []
        self._guards: list[Guard] = []
        self._claims: list[Claim] = []
        self._tests: list[Expectation] = []

    def build_rules(self) -> Rules:
        return replace(
            self._declarations,
            rules=tuple(self._rules),
            priors=tuple(self._priors),
            confidence=self._confidence,
            guards=tuple(self._guards),
            claims=tuple(self._claims),
            tests=tuple(self._tests),
            declaration_origins=self._declaration_origins,
        )

    def add_rule(self, resolver: FormulaResolver, label: Node, body: Node, number: Token | None) -> None:
        span = resolver.span
        formula = resolver.resolve_formula(body)
        if resolver.first_signal_token:
            hint = "signals belong in `guard`, `test`, `prove` and `possible`"
            span.report_diagnostic(
                resolver.first_signal_token, "misplaced", "a rule cannot use signals", hint
            )
        elif number and not (resolver.first_trait_token or resolver.has_errors):
            hint = "to make a class rarer or commoner, use `prior`: `prior zebra 0.1 when region = europe`"
            span.report_diagnostic(number, "soft-without-trait", "a soft rule must mention a trait", hint)
        weight = _parse_weight(resolver, number) if number else None
        self._rules.append(Rule(formula, weight, **self._register_label(span, label)))

    def add_prior(self, resolver: FormulaResolver, name: Token, number: Token, when: Node) -> None:
        subject = resolver.resolve_class_name(
            name, f"say how common a trait is with a soft rule: `rule {name} @ 0.2`"
        )
        weight = resolver.parse_number(number)
        if weight is not None and weight <= 0:
            hint = f"to rule a class out, write `rule not {name}`"
            resolver.span.report_diagnostic(number, "range", f"a prior must be above 0, not {number}", hint)
        condition = resolver.resolve_formula(when) if when else Truth(True)
        if (
            non_context_token := resolver.first_class_token
            or resolver.first_trait_token
            or resolver.first_signal_token
        ):
            message = f"`when` takes contexts only, and `{non_context_token}` is not one"
            resolver.span.report_diagnostic(
                non_context_token, "misplaced", message, "tie traits to classes with a `rule`"
            )
        self._priors.append(
            Prior(subject, weight or Fraction(1), condition, origin=_make_origin(resolver.span))
        )

    def add_confidence(self, resolver: FormulaResolver, number: Token) -> None:
        span = resolver.span
        if first_origin := self._declaration_origins.get("confidence"):
            hint = f"it is already set at {format_location(first_origin, span)}"
            span.report_diagnostic(number, "duplicate", "`confidence` is set twice", hint)
        self._declaration_origins.setdefault("confidence", _make_origin(span))
        threshold = resolver.parse_number(number)
        if threshold is not None and not (threshold > 0.5 and float(threshold) < 1):
            hint = (
                f"write `{float(threshold / 100):.12g}`"
                if 50 < threshold < 100
                else "for example `confidence 0.9`"
            )
            span.report_diagnostic(
                number, "range", f"confidence must lie between 0.5 and 1, not {number}", hint
            )
        self._confidence = threshold or self._confidence

    def add_guard(self, resolver: FormulaResolver, label: Node, body: Node) -> None:
        self._guards.append(
            Guard(_resolve_signal_formula(resolver, body), **self._register_label(resolver.span, label))
        )

    def add_claim(self, resolver: FormulaResolver, kind: Node, label: Node, body: Node) -> None:
        formula = resolver.resolve_formula(body)
        if resolver.first_signal_token and (
            bare_token := resolver.first_class_token or resolver.first_trait_token
        ):
            message = f"`{bare_token}` cannot stand bare in a claim that uses signals"
            resolver.span.report_diagnostic(bare_token, "misplaced", message, _SIGNAL_HINT.format(bare_token))
        self._claims.append(Claim(kind.lower(), formula, **self._register_label(resolver.span, label)))

    def add_test(self, resolver: FormulaResolver, label: Node, facts: Node, body: Node) -> None:
        given = self._given_reader.read_facts(resolver.span, facts.children if facts else [])
        formula = _resolve_signal_formula(resolver, body)
        self._tests.append(Expectation(given, formula, **self._register_label(resolver.span, label)))

    def _register_label(self, span: StatementSpan, label: Node) -> dict[str, Any]:
        """Checks that `label` is unique, and returns the `origin` and `label` arguments of a `Statement`."""
        if label is None:
            return {"origin": _make_origin(span)}
        name, colon = label.children
        origin = _make_origin(span, colon)
        first_origin = self._labels.setdefault(normalize_name(name), origin)
        if first_origin is not origin:
            hint = f"the first is at {format_location(first_origin, span)}"
            span.report_diagnostic(name, "duplicate", f"two statements are named `{name}`", hint)
        return {"origin": origin, "label": str(name)}


def _make_origin(span: StatementSpan, colon: Token | None = None) -> Origin:
    source = span.source
    return Origin(
        source.name, source.get_line_number(span.start), span.get_body_text(colon), source.is_included
    )


def _parse_weight(resolver: FormulaResolver, number: Token) -> Fraction | None:
    weight = resolver.parse_number(number)
    if weight is not None and not 0 < float(weight) < 1:
        if 1 < weight < 100:
            hint = f"write {number}% as `{float(weight / 100):.12g}`"
        elif weight <= 0:
            hint = "for what never happens, write a rule with `not` and no weight"
        else:
            hint = "for a rule with no exceptions, leave out the `@` and the weight"
        resolver.span.report_diagnostic(
            number, "range", f"a weight must lie between 0 and 1, not {number}", hint
        )
    return weight


def _resolve_signal_formula(resolver: FormulaResolver, body: Node) -> Formula:
    formula = resolver.resolve_formula(body)
    if bare_token := resolver.first_class_token or resolver.first_trait_token:
        message = (
            f"`{bare_token}` cannot stand bare in a {resolver.span.keyword}, which sees signals and contexts"
        )
        resolver.span.report_diagnostic(bare_token, "misplaced", message, _SIGNAL_HINT.format(bare_token))
    return formula
