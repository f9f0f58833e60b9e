"""Formula transformations with constant folding."""

from collections.abc import Callable, Iterable, Mapping
from typing import assert_never

from hybrid.language.evaluation import COMPARISONS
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
    Probability,
    Term,
    Truth,
    Value,
    collect_contexts,
    make_conjunction,
    make_disjunction,
)
from hybrid.language.statements import Rules

TRUE, FALSE = Truth(True), Truth(False)


def negate_formula(formula: Formula) -> Formula:
    """Returns the negation of `formula`, with constants and double negations folded."""
    if isinstance(formula, Truth):
        return Truth(not formula.value)
    return formula.operand if isinstance(formula, Not) else Not(formula)


def conjoin_formulas(formulas: Iterable[Formula]) -> Formula:
    """Returns the conjunction of `formulas`, with constants folded."""
    return _join_operands(make_conjunction, formulas, neutral=True)


def disjoin_formulas(formulas: Iterable[Formula]) -> Formula:
    """Returns the disjunction of `formulas`, with constants folded."""
    return _join_operands(make_disjunction, formulas, neutral=False)


def _join_operands(
    join: Callable[[list[Formula]], Formula], formulas: Iterable[Formula], *, neutral: bool
) -> Formula:
    operands: list[Formula] = []
    for formula in formulas:
        if not isinstance(formula, Truth):
            operands.append(formula)
        elif formula.value != neutral:
            return formula
    return join(operands)


def substitute_atoms(formula: Formula, replace_atom: Callable[[Atom], Formula]) -> Formula:
    """Returns `formula` with `replace_atom` applied to each atom, inside `p(…)` too, and constants folded."""
    match formula:
        case Truth():
            return formula
        case Not(operand):
            return negate_formula(substitute_atoms(operand, replace_atom))
        case And(operands):
            return conjoin_formulas(substitute_atoms(operand, replace_atom) for operand in operands)
        case Or(operands):
            return disjoin_formulas(substitute_atoms(operand, replace_atom) for operand in operands)
        case Implies(premise, conclusion):
            if (premise := substitute_atoms(premise, replace_atom)) == FALSE:
                return TRUE
            return disjoin_formulas([negate_formula(premise), substitute_atoms(conclusion, replace_atom)])
        case Iff(left, right):
            left, right = substitute_atoms(left, replace_atom), substitute_atoms(right, replace_atom)
            for side, other_side in (left, right), (right, left):
                if isinstance(side, Truth):
                    return other_side if side.value else negate_formula(other_side)
            return Iff(left, right)
        case Count(kind, bound, operands):
            substituted = [substitute_atoms(operand, replace_atom) for operand in operands]
            non_constant = tuple(operand for operand in substituted if not isinstance(operand, Truth))
            bound -= substituted.count(TRUE)
            outcomes = {COMPARISONS[kind](count, bound) for count in range(len(non_constant) + 1)}
            return Count(kind, bound, non_constant) if len(outcomes) > 1 else Truth(outcomes.pop())
        case Compare():
            return Compare(
                _substitute_term(formula.left, replace_atom),
                formula.operator,
                _substitute_term(formula.right, replace_atom),
            )
        case IsA() | Has() | Given() | Answer():
            return replace_atom(formula)
    assert_never(formula)


def _substitute_term(term: Term, replace_atom: Callable[[Atom], Formula]) -> Term:
    return (
        Probability(substitute_atoms(term.formula, replace_atom)) if isinstance(term, Probability) else term
    )


def substitute_values(formula: Formula, assignment: Mapping[str, Value]) -> Formula:
    """Returns `formula` partially evaluated under `assignment`, which maps traits and contexts to values."""

    def substitute_atom(atom: Atom) -> Formula:
        match atom:
            case Has(name, values) | Given(name, values):
                return Truth(assignment[name] in values) if name in assignment else atom
            case IsA() | Answer() | Compare():
                return atom
        assert_never(atom)

    return substitute_atoms(formula, substitute_atom)


def substitute_class(formula: Formula, lineage: Iterable[str]) -> Formula:
    """Returns `formula` partially evaluated for the leaf whose path from the root is `lineage`."""
    return substitute_atoms(
        formula, lambda atom: Truth(atom.name in lineage) if isinstance(atom, IsA) else atom
    )


def make_context_given(context: str, rules: Rules) -> Formula:
    """Returns a formula that is true if `context` is set.

    Proofs model "unset" as an additional value of the context, for which every `Given` atom is false.
    """
    return Given(context, rules.contexts[context])


def make_contexts_given(contexts: Iterable[str], rules: Rules) -> Formula:
    """Returns a formula that is true if all of `contexts` are set."""
    return conjoin_formulas(make_context_given(context, rules) for context in contexts)


def make_applicability_condition(formula: Formula, rules: Rules) -> Formula:
    """Returns a formula that is true if every context in `formula` is set."""
    return make_contexts_given(collect_contexts(formula), rules) if rules.contexts else TRUE


def make_conditional_on_contexts(formula: Formula, rules: Rules) -> Formula:
    """Returns a formula equal to `formula` if all its contexts are set, and otherwise true."""
    return disjoin_formulas([negate_formula(make_applicability_condition(formula, rules)), formula])


def make_context_atoms(state: Mapping[str, Value]) -> list[Formula]:
    """Returns one `Given` atom for each context value in `state`."""
    return [Given(context, (value,)) for context, value in state.items()]
