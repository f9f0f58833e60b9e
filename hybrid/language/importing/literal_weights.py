"""Converts the literal weights of a DIMACS file for weighted model counting to rules."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Context
from fractions import Fraction

from hybrid.errors import HybridError
from hybrid.language.formulas import Has, Not
from hybrid.language.limits import MAX_EXPONENT
from hybrid.language.statements import Rule

_RATIO = r"[0-9]{1,400}/[1-9][0-9]{0,400}"
_DECIMAL = r"(?:[0-9]{1,400}(?:\.[0-9]{0,400})?|\.[0-9]{1,400})(?:e[-+]?[0-9]{1,3})?"
_NUMBER = rf"[-+]?(?:{_RATIO}|{_DECIMAL})"
_WEIGHT_PREFIX = re.compile(r"c\s+p\s+weight", re.IGNORECASE)
_WEIGHT_LINE = re.compile(rf"c\s+p\s+weight\s+(-?[0-9]{{1,18}})\s+({_NUMBER})(?:\s+0)?", re.IGNORECASE)
_WEIGHT_LIST = re.compile(r"c\s+weights\s+([-+.0-9][-+./0-9e\s]*)", re.IGNORECASE)
_FLOAT64_PRECISION = Context(prec=17)


def read_literal_weights(path: str, lines: Sequence[str], variable_count: int) -> dict[int, Fraction]:
    """Reads `c p weight LITERAL WEIGHT 0` and `c weights …` lines.

    Args:
        path: The file's path, for error messages.
        lines: The file's stripped lines.
        variable_count: The number of variables in the header.

    Returns:
        The weight of each weighted literal.

    Raises:
        HybridError: If a line is malformed, a weight is negative or contradicts an earlier one, or only one
            literal of a variable has a weight.
    """
    weights: dict[int, Fraction] = {}
    locations: dict[int, str] = {}
    for line_number, line in enumerate(lines, 1):
        location = f"{path}:{line_number}"
        for literal, text in _parse_weight_line(location, line, variable_count):
            if not 1 <= abs(literal) <= variable_count:
                raise HybridError(
                    f"{location}: {literal} is not a literal of variables 1 to {variable_count}"
                )
            if (weight := Fraction(text)) < 0:
                raise HybridError(f"{location}: literal {literal} has the negative weight {text}")
            if weights.setdefault(literal, weight) != weight:
                raise HybridError(f"{location}: literal {literal} has another weight at {locations[literal]}")
            locations.setdefault(literal, location)
    for literal, location in locations.items():
        if -literal not in weights:
            raise HybridError(
                f"{location}: literal {literal} has a weight w and {-literal} has none, which could mean "
                f"1 or 1 - w; add `c p weight {-literal} WEIGHT 0`"
            )
    return weights


def _parse_weight_line(location: str, line: str, variable_count: int) -> list[tuple[int, str]]:
    """The literals that `line` weights, each with the text of its weight. Empty for any other line."""
    if match := _WEIGHT_LINE.fullmatch(line):
        return [(int(match[1]), match[2])]
    if _WEIGHT_PREFIX.match(line):
        raise HybridError(f"{location}: expected `c p weight LITERAL WEIGHT 0`, found {line[:60]!r}")
    if not (match := _WEIGHT_LIST.fullmatch(line)):
        return []
    texts = match[1].lower().split()
    if len(texts) != 2 * variable_count or not all(re.fullmatch(_NUMBER, text) for text in texts):
        raise HybridError(
            f"{location}: `c weights` needs {2 * variable_count} numbers, two for each variable"
        )
    literals = (sign * variable for variable in range(1, variable_count + 1) for sign in (1, -1))
    return list(zip(literals, texts, strict=True))


def build_weight_rules(
    path: str, weights: Mapping[int, Fraction], traits: Sequence[Has], hard_rule_weight: Fraction | None
) -> Iterator[Rule]:
    """Rules that give each world a probability proportional to the product of its literals' `weights`.

    A variable x gets `rule x @ w(x) / (w(x) + w(not x))`, or no rule if both are equal. A literal of
    weight 0 is excluded by a rule with `hard_rule_weight`.
    """
    for variable in sorted(literal for literal in weights if literal > 0):
        trait, positive, negative = traits[variable - 1], weights[variable], weights[-variable]
        if not positive:
            yield Rule(Not(trait), hard_rule_weight)
        if not negative:
            yield Rule(trait, hard_rule_weight)
        if not positive or not negative or positive == negative:
            continue
        # Rounding the smaller probability keeps the odds accurate, however extreme they are.
        ratio = min(positive, negative) / (positive + negative)
        smaller = Fraction(_FLOAT64_PRECISION.divide(ratio.numerator, ratio.denominator))
        if smaller < Fraction(1, 10**MAX_EXPONENT):
            raise HybridError(
                f"{path}: the weights of variable {variable} differ by more than 1e{MAX_EXPONENT}"
            )
        if positive < negative:
            yield Rule(trait, smaller)
        else:  # the parser rejects a weight that is 1 as a float
            yield Rule(trait, 1 - smaller) if float(1 - smaller) < 1 else Rule(Not(trait), smaller)
