"""The reference evaluator, which defines the semantics of formulas."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, assert_never

from hybrid.language.formulas import (
    And,
    Answer,
    Atom,
    Compare,
    Count,
    Formula,
    Given,
    Has,
    Iff,
    Implies,
    IsA,
    Not,
    Or,
    Truth,
    Value,
)
from hybrid.language.taxonomy import Taxonomy

COMPARISONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "at_most": operator.le,
    "at_least": operator.ge,
    "exactly": operator.eq,
}


def evaluate_formula(formula: Formula, evaluate_atom: Callable[[Atom], Any]) -> Any:
    """Evaluates a formula from the truth values of its atoms.

    Args:
        formula: The formula to evaluate.
        evaluate_atom: Maps an atom to a bool, or to a Boolean array. Arrays must broadcast together.

    Returns:
        A bool or a Boolean array.
    """
    match formula:
        case Truth(value):
            return value
        case Not(operand):
            return evaluate_formula(operand, evaluate_atom) ^ True
        case And(operands):
            return reduce(
                operator.and_, (evaluate_formula(operand, evaluate_atom) for operand in operands), True
            )
        case Or(operands):
            return reduce(
                operator.or_, (evaluate_formula(operand, evaluate_atom) for operand in operands), False
            )
        case Implies(premise, conclusion):
            return (evaluate_formula(premise, evaluate_atom) ^ True) | evaluate_formula(
                conclusion, evaluate_atom
            )
        case Iff(left, right):
            return evaluate_formula(left, evaluate_atom) ^ evaluate_formula(right, evaluate_atom) ^ True
        case Count(kind, bound, operands):
            return COMPARISONS[kind](
                sum(evaluate_formula(operand, evaluate_atom) for operand in operands), bound
            )
        case IsA() | Has() | Given() | Answer() | Compare():
            return evaluate_atom(formula)
    assert_never(formula)


def holds_in_world(formula: Formula, world: Mapping[str, Value], taxonomy: Taxonomy) -> bool:
    """Returns whether `formula` is true in `world`.

    Args:
        formula: A formula without signals.
        world: The values of `class`, the traits and the contexts, by name.
        taxonomy: The taxonomy that class atoms refer to.

    Raises:
        TypeError: If `formula` contains a signal.

    >>> holds_in_world(Implies(Has("stripes"), Has("hooves")), {"stripes": True, "hooves": False}, Taxonomy())
    False
    """

    def evaluate_atom(node: Atom) -> bool:
        match node:
            case IsA(taxon_group):
                return taxonomy.is_a(str(world["class"]), taxon_group)
            case Has(name, values) | Given(name, values):
                return world[name] in values
            case Answer() | Compare():
                raise TypeError(f"cannot evaluate the signal {node} in a world")
        assert_never(node)

    return bool(evaluate_formula(formula, evaluate_atom))
