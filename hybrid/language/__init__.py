"""The rule language: grammar, syntax tree, checks and a plain evaluator. No torch and no z3."""

from hybrid.language.diagnostics import Diagnostic, RuleError
from hybrid.language.loading import ensure_rules, parse_rules, parse_sources, portable_sources, read_rules
from hybrid.language.printing import show, unparse
from hybrid.language.statements import Rules

__all__ = [
    "Diagnostic",
    "RuleError",
    "Rules",
    "ensure_rules",
    "parse_rules",
    "parse_sources",
    "portable_sources",
    "read_rules",
    "show",
    "unparse",
]
