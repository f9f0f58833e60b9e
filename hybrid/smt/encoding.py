"""Encodes formulas as SMT-LIB text, which z3 parses many times faster than Python builds its terms."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import assert_never
from urllib.parse import quote

from hybrid.language.formulas import (
    And,
    Answer,
    Compare,
    Count,
    Formula,
    Given,
    Has,
    Iff,
    Implies,
    IsA,
    Not,
    Number,
    Or,
    Seen,
    Signal,
    Term,
    Truth,
    Value,
)
from hybrid.language.statements import Rules

type World = dict[str, Value]
"""An assignment to `class`, to each trait, and to the contexts that are set."""


class OrderEncoding:
    """Encodes a variable with n values as n − 1 Booleans, such as `size>=medium`.

    Each Boolean implies its predecessor. Any range of values, and so any taxon group, takes two literals.

    Args:
        name: The name of the variable.
        values: Its domain, in order. None stands for an unset context.
        suffix: Appended to `name` in each symbol.
    """

    def __init__(self, name: str, values: Sequence[Value | None], suffix: str = "") -> None:
        self.values = values
        self.order_literals = [f"{quote(name)}{suffix}>={quote(str(value))}" for value in values[1:]]
        self._value_indices = {value: index for index, value in enumerate(values)}

    def get_order_constraints(self) -> list[str]:
        """Returns the implications between consecutive order literals."""
        return [f"(=> {higher} {lower})" for lower, higher in pairwise(self.order_literals)]

    def encode_range(self, index_range: range) -> str:
        """Returns a term that is true if the index of the variable's value is in `index_range`."""
        lower = self.order_literals[index_range.start - 1 : index_range.start]
        return format_application(
            "and",
            lower
            + [
                f"(not {literal})" for literal in self.order_literals[index_range.stop - 1 : index_range.stop]
            ],
        )

    def encode_membership(self, values: Iterable[Value]) -> str:
        """Returns a term that is true if the variable has one of `values`."""
        indices = {self._value_indices[value] for value in values}
        starts = sorted(index for index in indices if index - 1 not in indices)
        stops = sorted(index + 1 for index in indices if index + 1 not in indices)
        return format_application("or", list(map(self.encode_range, map(range, starts, stops, strict=True))))

    def decode_value(self, is_true: Callable[[str], bool]) -> Value | None:
        """Returns the variable's value in the model `is_true`, which maps each symbol to its truth value."""
        return self.values[bisect_left(self.order_literals, True, key=lambda literal: not is_true(literal))]


class FormulaEncoder:
    """Assigns symbols to the variables of one world and to signals, and encodes formulas over them.

    Args:
        rules: The rule file that declares the variables.
        suffix: Appended to class and trait symbols. Encoders with different suffixes have only the context
            symbols in common.
        portable: Whether to emit only standard SMT-LIB, which has no cardinality constraints.
    """

    def __init__(self, rules: Rules, *, suffix: str = "", portable: bool = False) -> None:
        self.rules, self._portable = rules, portable
        self.contexts = {
            name: OrderEncoding(name, (None, *values)) for name, values in rules.contexts.items()
        }
        self.world = {name: OrderEncoding(name, values, suffix) for name, values in rules.traits.items()}
        if rules.taxonomy.members:
            self.world = {"class": OrderEncoding("class", rules.taxonomy.leaves, suffix), **self.world}
        self.signals: dict[Signal, str] = {}
        """The symbol of each signal encoded since the last call of `encode_goal`."""

    def encode_goal(self, formula: Formula) -> str:
        """Returns a script that declares the signals in `formula` and asserts it."""
        self.signals = {}
        text = self(formula)
        sum_constraints = []
        for trait in dict.fromkeys(signal.trait for signal in self.signals if isinstance(signal, Seen)):
            symbols = [self._encode_term(Seen(trait, value)) for value in self.rules.traits[trait]]
            sum_constraints.append(f"(= {format_application('+', symbols)} 1.0)")
        return format_probability_declarations(self.signals.values()) + format_assertions(
            [*sum_constraints, text]
        )

    def __call__(self, formula: Formula) -> str:
        """Returns the SMT-LIB term for `formula`.

        Raises:
            TypeError: If `formula` contains an `Answer` atom.
        """
        match formula:
            case Has(trait, values):
                return self.world[trait].encode_membership(values)
            case IsA(name):
                return self.world["class"].encode_range(self.rules.taxonomy.leaf_ranges[name])
            case Given(context, values):
                return self.contexts[context].encode_membership(values)
            case Not(operand):
                return f"(not {self(operand)})"
            case Implies(premise, conclusion):
                return f"(=> {self(premise)} {self(conclusion)})"
            case And(operands):
                return format_application("and", list(map(self, operands)))
            case Or(operands):
                return format_application("or", list(map(self, operands)))
            case Iff(left, right):
                return f"(= {self(left)} {self(right)})"
            case Truth(value):
                return "true" if value else "false"
            case Count():
                return self._encode_count(formula)
            case Compare():
                operator = "distinct" if formula.operator == "!=" else formula.operator
                return f"({operator} {self._encode_term(formula.left)} {self._encode_term(formula.right)})"
            case Answer():
                raise TypeError(f"{formula} must be substituted before it is encoded")
        assert_never(formula)

    def _encode_count(self, count: Count) -> str:
        operands, operand_count = list(map(self, count.operands)), len(count.operands)
        minimum = 0 if count.kind == "at_most" else count.bound
        maximum = operand_count if count.kind == "at_least" else min(count.bound, operand_count)
        if minimum > maximum or not operands:
            return self(Truth(minimum <= maximum))
        if self._portable:
            total = format_application("+", [f"(ite {operand} 1.0 0.0)" for operand in operands])
            return f"(<= {minimum}.0 {total} {maximum}.0)"
        bounds = [f"(_ at-least {minimum})"] * (minimum > 0) + [f"(_ at-most {maximum})"] * (
            maximum < operand_count
        )
        # Operands are bound with `let`, so that nested counts do not double in length at each level.
        names = " ".join(f"x{index}" for index in range(operand_count))
        bindings = " ".join(f"(x{index} {operand})" for index, operand in enumerate(operands))
        return f"(let ({bindings}) {format_application('and', [f'({bound} {names})' for bound in bounds])})"

    def _encode_term(self, term: Term) -> str:
        if isinstance(term, Number):
            return _format_real(term.value)
        return self.signals.setdefault(term, f"signal{len(self.signals)}")


def read_values(encodings: dict[str, OrderEncoding], is_true: Callable[[str], bool]) -> World:
    """Decodes a solver model.

    Args:
        encodings: The encoding of each variable, by name.
        is_true: Maps each Boolean symbol to its value in the model.

    Returns:
        The value of each variable, without the unset contexts.
    """
    values = ((name, encoding.decode_value(is_true)) for name, encoding in encodings.items())
    return {name: value for name, value in values if value is not None}


def format_application(operator: str, operands: Sequence[str]) -> str:
    """Returns `operator` (`and`, `or` or `+`) applied to any number of `operands`, including zero."""
    if len(operands) > 1:
        return f"({operator} {' '.join(operands)})"
    return operands[0] if operands else {"and": "true", "or": "false", "+": "0.0"}[operator]


def format_assertions(terms: Iterable[str]) -> str:
    """Returns a script that asserts each of `terms`."""
    return "".join(f"(assert {term})\n" for term in terms)


def format_declarations(encodings: dict[str, OrderEncoding]) -> str:
    """Returns a script that declares the literals of `encodings` and asserts their order constraints."""

    def iter_lines() -> Iterator[str]:
        for encoding in encodings.values():
            yield from (f"(declare-const {literal} Bool)\n" for literal in encoding.order_literals)
            yield format_assertions(encoding.get_order_constraints())

    return "".join(iter_lines())


def format_probability_declarations(symbols: Iterable[str], upper_bound: str = "1.0") -> str:
    """Returns a script that declares each of `symbols` as a real between 0 and `upper_bound`."""
    return "".join(
        f"(declare-const {name} Real)\n(assert (<= 0.0 {name} {upper_bound}))\n" for name in symbols
    )


def _format_real(number: Fraction) -> str:
    magnitude = f"(/ {abs(number.numerator)}.0 {number.denominator}.0)"
    return f"(- {magnitude})" if number < 0 else magnitude
