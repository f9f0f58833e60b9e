"""The syntax tree of formulas, as hashable data. Names are resolved and spelled as declared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, assert_never

type Value = bool | str
"""A value of a trait or context: a bool, or an entry of its declared domain (integers too, as text)."""


@dataclass(frozen=True, slots=True)
class Truth:
    """The constant `true` or `false`."""

    value: bool


@dataclass(frozen=True, slots=True)
class IsA:
    """The input's class is the leaf `name`, or a descendant of the taxon group `name`."""

    name: str


@dataclass(frozen=True, slots=True)
class Has:
    """A trait takes one of these values. A bare `hooves` is `Has("hooves", (True,))`."""

    trait: str
    values: tuple[Value, ...] = (True,)


@dataclass(frozen=True, slots=True)
class Given:
    """A context takes one of these values."""

    context: str
    values: tuple[Value, ...] = (True,)


@dataclass(frozen=True, slots=True)
class Not:
    """Negation."""

    operand: Formula


@dataclass(frozen=True, slots=True)
class And:
    """Conjunction."""

    operands: tuple[Formula, ...]


@dataclass(frozen=True, slots=True)
class Or:
    """Disjunction."""

    operands: tuple[Formula, ...]


@dataclass(frozen=True, slots=True)
class Implies:
    """Implication."""

    premise: Formula
    conclusion: Formula


@dataclass(frozen=True, slots=True)
class Iff:
    """Equivalence."""

    left: Formula
    right: Formula


@dataclass(frozen=True, slots=True)
class Count:
    """A cardinality constraint: compares the number of true `operands` with `bound`."""

    kind: Literal["at_most", "at_least", "exactly"]
    bound: int
    operands: tuple[Formula, ...]


@dataclass(frozen=True, slots=True)
class Answer:
    """The supervisor's answer is `name` or one of its descendants."""

    name: str


@dataclass(frozen=True, slots=True)
class Compare:
    """A comparison of two numbers or signals."""

    left: Term
    operator: Literal["=", "!=", "<", "<=", ">", ">="]
    right: Term


@dataclass(frozen=True, slots=True)
class Number:
    """A numeric constant."""

    value: Fraction  # exact, so that 1 - 0.9 equals 0.1 in proofs


@dataclass(frozen=True, slots=True)
class Probability:
    """`p(F)`: the posterior probability of a formula over classes, traits and contexts."""

    formula: Formula


@dataclass(frozen=True, slots=True)
class Seen:
    """The predicted probability of a trait's value before inference."""

    trait: str
    value: Value = True


@dataclass(frozen=True, slots=True)
class Novelty:
    """The out-of-distribution score for the most probable class or, in a fitted threshold, for `group`."""

    group: str | None = None


@dataclass(frozen=True, slots=True)
class Conflict:
    """How strongly the evidence contradicts the rules."""


Signal = Probability | Seen | Novelty | Conflict  # a plain union, for `isinstance`
type Term = Number | Signal
type Atom = IsA | Has | Given | Answer | Compare
type Formula = Atom | Truth | Not | And | Or | Implies | Iff | Count


def get_children(node: Formula | Term) -> tuple[Formula | Term, ...]:
    """Returns the direct children of `node`."""
    match node:
        case Not(inner) | Probability(inner):
            return (inner,)
        case And(operands) | Or(operands) | Count(_, _, operands):
            return operands
        case Implies(left, right) | Iff(left, right):
            return (left, right)
        case Compare():
            return (node.left, node.right)
        case Truth() | IsA() | Has() | Given() | Answer() | Number() | Seen() | Novelty() | Conflict():
            return ()
    assert_never(node)


def walk_formula(root: Formula | Term) -> Iterator[Formula | Term]:
    """Yields every node under `root` in pre-order, including those inside signals."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(get_children(node)))


def collect_traits(formula: Formula) -> tuple[str, ...]:
    """Returns the distinct traits in `formula`, in order of first occurrence."""
    return tuple(dict.fromkeys(node.trait for node in walk_formula(formula) if isinstance(node, Has | Seen)))


def collect_contexts(formula: Formula | Term) -> tuple[str, ...]:
    """Returns the distinct contexts in `formula`, in order of first occurrence."""
    return tuple(dict.fromkeys(node.context for node in walk_formula(formula) if isinstance(node, Given)))


def uses_signals(formula: Formula) -> bool:
    """Returns whether `formula` contains `answer(…)` or a comparison of signals."""
    return any(isinstance(node, Answer | Compare) for node in walk_formula(formula))


def make_conjunction(operands: Sequence[Formula]) -> Formula:
    """Returns the `And` of `operands`, the operand itself if there is one, or `true` if there is none."""
    return And(tuple(operands)) if len(operands) > 1 else operands[0] if operands else Truth(True)


def make_disjunction(operands: Sequence[Formula]) -> Formula:
    """Returns the `Or` of `operands`, the operand itself if there is one, or `false` if there is none."""
    return Or(tuple(operands)) if len(operands) > 1 else operands[0] if operands else Truth(False)
