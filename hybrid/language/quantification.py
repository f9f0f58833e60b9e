"""Universal quantification of a formula over its unset contexts.

The supervisor evaluates the resulting formula and z3 reasons about it. In that formula, every `Given` atom of
an unset context is false.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import assert_never

from hybrid.errors import HybridError
from hybrid.language.formulas import (
    And,
    Answer,
    Atom,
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
    collect_contexts,
    get_children,
)
from hybrid.language.limits import MAX_CONTEXT_CASES, MAX_CONTEXT_DEPTH
from hybrid.language.rewriting import (
    FALSE,
    conjoin_formulas,
    disjoin_formulas,
    negate_formula,
    substitute_atoms,
    substitute_values,
)
from hybrid.language.statements import Rules

_EXPANSION_CACHE_SIZE = 4096


def quantify_unset_contexts(formula: Formula, rules: Rules) -> Formula:
    """Quantifies a formula universally over the contexts that are unset.

    Args:
        formula: The formula of a guard or claim.
        rules: The rules that declare the contexts.

    Returns:
        A formula that is true if `formula` holds for every value of the unset contexts. It has no context
        inside `p(…)`.

    Raises:
        HybridError: If the expansion exceeds `MAX_CONTEXT_CASES` or `MAX_CONTEXT_DEPTH`.

    >>> from hybrid.language import parse_rules, show
    >>> rules = parse_rules("trait a\\ncontext sky in {day, dusk, night}\\nguard sky = dusk -> seen(a) > 0")
    >>> show(quantify_unset_contexts(rules.guards[0].formula, rules))
    'sky in {day, night} or seen(a) > 0'
    """
    names = collect_contexts(formula) if rules.contexts else ()
    return (
        _expand_cached(formula, tuple((name, rules.contexts[name]) for name in names)) if names else formula
    )


@lru_cache(_EXPANSION_CACHE_SIZE)
def _expand_cached(formula: Formula, contexts: tuple[tuple[str, tuple[Value, ...]], ...]) -> Formula:
    return _ContextExpander(dict(contexts)).expand_formula(formula)


class _ContextExpander:
    def __init__(self, domains: Mapping[str, tuple[Value, ...]]) -> None:
        self._domains, self._case_count = domains, 0

    def expand_formula(self, formula: Formula, depth: int = 0) -> Formula:
        if isinstance(formula, And):
            return conjoin_formulas([self.expand_formula(operand, depth) for operand in formula.operands])
        occurrences: dict[str, set[tuple[Given, int]]] = defaultdict(set)
        for atom, polarity in _iter_polarities(formula, 1):
            occurrences[atom.context].add((atom, polarity))
        for context, context_occurrences in occurrences.items():
            if not self._has_worst_value(context, context_occurrences):
                return self._expand_operands(formula, context, depth)
        negative_atoms = {
            atom
            for context_occurrences in occurrences.values()
            for atom, polarity in context_occurrences
            if polarity < 0
        }

        def substitute_worst_case(atom: Atom) -> Formula:
            return (
                negate_formula(self._make_complement(atom))
                if isinstance(atom, Given) and atom in negative_atoms
                else atom
            )

        return substitute_atoms(formula, substitute_worst_case) if occurrences else formula

    def _has_worst_value(self, context: str, occurrences: set[tuple[Given, int]]) -> bool:
        """Returns whether one value is the worst case at every occurrence, which avoids a case split."""
        worst_values = set(self._domains[context])
        for atom, polarity in occurrences:
            worst_values = (
                worst_values - set(atom.values)
                if polarity > 0
                else worst_values & set(atom.values)
                if polarity
                else set()
            )
        return bool(worst_values)

    def _expand_operands(self, formula: Formula, context: str, depth: int) -> Formula:
        """Expands operands with disjoint contexts separately, so that their case counts do not multiply."""
        if isinstance(formula, Implies):
            formula = Or((negate_formula(formula.premise), formula.conclusion))
        if isinstance(formula, Not) and isinstance(inner := formula.operand, And | Or):
            dual = Or if isinstance(inner, And) else And
            return self.expand_formula(dual(tuple(map(negate_formula, inner.operands))), depth)
        if isinstance(formula, Or):
            names = [name for operand in formula.operands for name in collect_contexts(operand)]
            if len(names) == len(set(names)):
                return disjoin_formulas([self.expand_formula(operand, depth) for operand in formula.operands])
        return self._split_cases(formula, context, depth + 1)

    def _split_cases(self, formula: Formula, context: str, depth: int) -> Formula:
        """Applies Shannon expansion on `context`, merging the values that leave equal residual formulas."""
        cases: dict[Formula, list[Value]] = defaultdict(list)
        for value in self._domains[context]:
            cases[substitute_values(formula, {context: value})].append(value)
        self._case_count += len(cases)
        if self._case_count > MAX_CONTEXT_CASES or depth > MAX_CONTEXT_DEPTH:
            raise HybridError(
                f"the contexts of a guard or claim ({', '.join(self._domains)}) depend on each other in "
                "too many ways; split it into several"
            )
        conjuncts = []
        for residual, values in cases.items():
            conjuncts.append(
                disjoin_formulas(
                    [
                        self._make_complement(Given(context, tuple(values))),
                        self.expand_formula(residual, depth),
                    ]
                )
            )
        return conjoin_formulas(conjuncts)

    def _make_complement(self, atom: Given) -> Formula:
        """Returns a formula that is true if the context of `atom` is set to a value outside `atom.values`."""
        excluded = set(atom.values)
        remaining = tuple(value for value in self._domains[atom.context] if value not in excluded)
        return Given(atom.context, remaining) if remaining else FALSE


def _iter_polarities(node: Formula | Term, polarity: int) -> Iterator[tuple[Given, int]]:
    """Yields each `Given` atom with its polarity: 1 if positive, -1 if negative, 0 if mixed."""
    match node:
        case Given():
            yield node, polarity
            return
        case Implies(premise, conclusion):
            yield from _iter_polarities(premise, -polarity)
            yield from _iter_polarities(conclusion, polarity)
            return
        case Not():
            polarity = -polarity
        case Count(kind):
            polarity *= {"at_least": 1, "at_most": -1, "exactly": 0}[kind]
        case Iff() | Compare() | Probability():
            polarity = 0
        case And() | Or():
            pass
        case Truth() | IsA() | Has() | Answer() | Number() | Seen() | Novelty() | Conflict():
            return
        case _:
            assert_never(node)
    for child in get_children(node):
        yield from _iter_polarities(child, polarity)
