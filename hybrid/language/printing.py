"""Formats rules as text that parses back to equal rules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Context, Decimal
from fractions import Fraction
from itertools import groupby
from typing import assert_never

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
    IsA,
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
from hybrid.language.limits import MAX_DIGITS
from hybrid.language.statements import BOOLEAN, Claim, Expectation, Guard, Prior, Rule, Rules
from hybrid.language.taxonomy import Taxonomy

_PRECEDENCE: Mapping[type, int] = {Iff: 1, Implies: 2, Or: 3, And: 4}
_MAX_PRECEDENCE = 5
_LINE_WIDTH = 100


def show(node: Formula | Term) -> str:
    """Returns `node`, a formula or signal, as rule-language text with minimal brackets.

    >>> show(Implies(Has("whiskers"), Not(Or((IsA("equid"), Has("size", ("large",)))))))
    'whiskers -> not (equid or size = large)'
    """
    match node:
        case Truth(value):
            return _format_value(value)
        case IsA(name):
            return name
        case Has(name, values) | Given(name, values):
            if len(values) == 1:
                return _format_equality(name, values[0])
            return f"{name} in {{{', '.join(map(_format_value, values))}}}"
        case Not(Has(name, (str(entry),)) | Given(name, (str(entry),))):
            return f"{name} != {entry}"
        case Not(operand):
            return f"not {_format_operand(operand, _MAX_PRECEDENCE)}"
        case And(operands):
            return (
                " and ".join([_format_operand(operand, _PRECEDENCE[And] + 1) for operand in operands])
                or "true"
            )
        case Or(operands):
            return (
                " or ".join([_format_operand(operand, _PRECEDENCE[Or] + 1) for operand in operands])
                or "false"
            )
        case Implies(premise, conclusion):
            premise_text = _format_operand(premise, _PRECEDENCE[Or])
            return f"{premise_text} -> {_format_operand(conclusion, _PRECEDENCE[Implies])}"
        case Iff(left, right):
            return " <-> ".join([_format_operand(side, _PRECEDENCE[Implies]) for side in (left, right)])
        case Count(kind, bound, operands):
            return f"{kind}({', '.join([str(bound), *map(show, operands)])})"
        case Answer(name):
            return f"answer({name})"
        case Compare():
            return f"{show(node.left)} {node.operator} {show(node.right)}"
        case Number(number):
            return _format_number(number)
        case Probability(formula):
            return f"p({show(formula)})"
        case Seen(trait, trait_value):
            return f"seen({_format_equality(trait, trait_value)})"
        case Novelty(taxon_group):
            return f"novelty({taxon_group})" if taxon_group else "novelty"
        case Conflict():
            return "conflict"
    assert_never(node)


def unparse(rules: Rules) -> str:
    """Returns `rules` as the text of one file, with includes inlined. Comments and layout are not kept."""
    sections: list[Iterable[str]] = [
        [f"classes {_format_taxon_group(rules.taxonomy, rules.taxonomy.root, '')}"]
        if rules.taxonomy.members
        else [],
        [*_format_declarations("trait", rules.traits), *_format_declarations("context", rules.contexts)],
        map(_format_statement, rules.rules),
        map(_format_statement, rules.priors),
        [f"confidence {_format_number(rules.confidence)}"] if rules.confidence != Rules.confidence else [],
        map(_format_statement, rules.guards),
        map(_format_statement, rules.claims),
        map(_format_statement, rules.tests),
    ]
    return "\n".join(filter(None, ("".join(f"{line}\n" for line in section) for section in sections)))


def _format_statement(statement: Rule | Prior | Guard | Claim | Expectation) -> str:
    label = f"{statement.label}: " if statement.label else ""
    match statement:
        case Rule(formula, weight):
            return f"rule {label}{_wrap_formula(show(formula))}" + (
                f" @ {_format_number(weight)}" if weight else ""
            )
        case Prior(subject, factor, when):
            return f"prior {subject} {_format_number(factor)}" + (
                "" if when == Truth(True) else f" when {show(when)}"
            )
        case Guard(formula):
            return f"guard {label}{show(formula)}"
        case Claim(kind, formula):
            return f"{kind} {label}{show(formula)}"
    facts = ", ".join(name if value == "true" else f"{name} = {value}" for name, value in statement.given)
    return f"test {label}{f'given {facts} ' if facts else ''}expect {show(statement.formula)}"


def _wrap_formula(formula: str) -> str:
    """Wraps a long, flat formula over several lines, in brackets so that the statement continues."""
    if len(formula) <= _LINE_WIDTH or formula.count("(") > 1:
        return formula
    return "(" + "\n      ".join(_wrap_items(re.split(r" (?=and |or |<?-> )", formula), " ")) + ")"


def _format_taxon_group(taxonomy: Taxonomy, taxon_group: str, indent: str) -> str:
    lines: list[str] = []
    for are_taxon_groups, members in groupby(taxonomy.members[taxon_group], taxonomy.members.__contains__):
        if are_taxon_groups:
            lines += [_format_taxon_group(taxonomy, member, f"{indent}  ") for member in members]
        else:
            lines += _wrap_items("..." if member in taxonomy.other_leaves else member for member in members)
    if len(lines) == 1 and "{" not in lines[0]:
        return f"{taxon_group} {{ {lines[0]} }}"
    return "".join([f"{taxon_group} {{\n", *(f"{indent}  {line}\n" for line in lines), f"{indent}}}"])


def _format_declarations(keyword: str, variables: Mapping[str, tuple[Value, ...]]) -> Iterator[str]:
    for values, names in groupby(variables, variables.__getitem__):
        domain_text = "" if values == BOOLEAN else f" in {{{', '.join(map(_format_value, values))}}}"
        for line in _wrap_items(names):
            yield f"{keyword} {line}{domain_text}"


def _wrap_items(items: Iterable[str], separator: str = ", ") -> Iterator[str]:
    line = ""
    for item in items:
        if line and len(line) + len(item) > _LINE_WIDTH:
            yield line
            line = ""
        line = f"{line}{separator}{item}" if line else item
    yield line


def _format_operand(formula: Formula, min_precedence: int) -> str:
    """Formats `formula`, in brackets if its precedence is below `min_precedence`."""
    return (
        show(formula)
        if _PRECEDENCE.get(type(formula), _MAX_PRECEDENCE) >= min_precedence
        else f"({show(formula)})"
    )


def _format_equality(name: str, value: Value) -> str:
    return name if value is True else f"{name} = {_format_value(value)}"


def _format_value(value: Value) -> str:
    return value if isinstance(value, str) else str(value).lower()


def _format_number(number: Fraction) -> str:
    """Formats `number` exactly, provided that it has at most `MAX_DIGITS` digits."""
    decimal_context = Context(prec=MAX_DIGITS)
    decimal = decimal_context.divide(Decimal(number.numerator), Decimal(number.denominator)).normalize(
        decimal_context
    )
    return format(decimal, "f" if -7 < decimal.adjusted() < 16 else "e")
