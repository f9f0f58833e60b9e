"""Validates the `given` clause of a `test` with the `EvidenceReader` that later evaluates it."""

from functools import cached_property
from typing import TYPE_CHECKING

from hybrid.io.text import normalize_name
from hybrid.language.identifiers import Token
from hybrid.language.parser import Node, StatementSpan
from hybrid.language.statements import Rules
from hybrid.language.symbols import SymbolTable

if TYPE_CHECKING:
    from hybrid.language.evidence import EvidenceReader

_MAX_DIAGNOSTICS_PER_TEST = 10  # finding each one parses all facts again
_EVIDENCE_HINT = "evidence reads `hooves`, `not hooves`, `hooves = 0.9`, `size = small` or `size.small = 0.7`"


class GivenClauseReader:
    """Reads `given` clauses."""

    def __init__(self, symbol_table: SymbolTable, declarations: Rules | None) -> None:
        """`declarations` is None if they have errors; the values of facts are then not validated."""
        self._symbol_table = symbol_table
        self._declarations = declarations

    def read_facts(self, span: StatementSpan, nodes: list[Node]) -> tuple[tuple[str, str], ...]:
        """Returns the (name, value) pair of each fact in `nodes`, and reports invalid facts in `span`."""
        facts: dict[Token, str] = {}
        stated_names: set[str] = set()
        for node in nodes:
            name = node.children[0]
            if normalize_name(name) in stated_names:
                span.report_diagnostic(name, "duplicate", f"`{name}` is given twice", "remove one")
            elif self._is_declared(span, name):
                facts[name] = "false" if node.data == "negated_fact" else str(node.children[-1] or "true")
            stated_names.add(normalize_name(name))
        given = tuple((str(name), value) for name, value in facts.items())
        for _ in range(_MAX_DIAGNOSTICS_PER_TEST):
            if not (facts and self._declarations and (invalid_name := self._report_first_error(span, facts))):
                break
            del facts[invalid_name]
        return given

    def _is_declared(self, span: StatementSpan, name: Token) -> bool:
        """Resolves `name` through the symbol table, so that the hints match those for formulas."""
        prefix, dot, suffix = name.partition(".")
        variable, value = (
            Token.from_text("NAME", prefix, name.start),
            Token.from_text("NAME", suffix, name.end - len(suffix)),
        )
        diagnostic_count = len(span.source.diagnostics)
        symbol = self._symbol_table.find_symbol(
            span, value if prefix.lower() == "class" and dot else variable
        )
        if symbol and symbol.kind == "trait" and dot:
            self._symbol_table.resolve_value(span, symbol, value)
        return bool(symbol) and len(span.source.diagnostics) == diagnostic_count

    def _report_first_error(self, span: StatementSpan, facts: dict[Token, str]) -> Token | None:
        from hybrid.language.evidence import EvidenceError

        try:
            self._reader.read_columns({str(name): [value] for name, value in facts.items()}, 1)
        except EvidenceError as error:
            invalid_name = next(
                (name for name in facts if normalize_name(name) == normalize_name(error.name)),
                next(iter(facts)),
            )
            span.report_diagnostic(invalid_name, "evidence", str(error), _EVIDENCE_HINT)
            return invalid_name
        return None

    @cached_property
    def _reader(self) -> EvidenceReader:
        from hybrid.language.evidence import EvidenceReader  # imports numpy; only `test` needs it

        assert self._declarations
        return EvidenceReader(self._declarations)
