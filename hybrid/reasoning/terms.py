"""Hash-consed formulas in the normal form that the compiler simplifies.

A *literal* restricts a variable to a set of values. A *cardinality constraint* restricts the number of true
operands to a set of counts, which covers `and`, `or`, `->`, `<->` and the counting operators. Both sets are
bit masks, so negation is the complement. Equal terms have equal IDs.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, assert_never

from hybrid.language.evaluation import COMPARISONS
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
    Or,
    Truth,
    Value,
)
from hybrid.language.statements import Rules
from hybrid.reasoning.bitmasks import make_full_mask, make_range_mask, pack_mask

FALSE, TRUE = 0, 1
CLASS = -1
"""The variable whose values are the leaves. Trait variables are indexed from 0."""


class TermNode(NamedTuple):
    """A literal, whose `mask` holds values, or a cardinality constraint, whose `mask` holds counts."""

    mask: int
    operands: tuple[int, ...] = ()
    variable: int | None = None
    """None for a cardinality constraint."""


class TermTable:
    """Interned terms over the classes and traits of one rule file."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._variables = {trait: variable for variable, trait in enumerate(rules.traits)}
        self.sizes = [*map(len, rules.traits.values()), len(rules.taxonomy.leaves)]
        self.nodes = [TermNode(0), TermNode(1)]
        self.scopes: list[frozenset[int]] = [frozenset(), frozenset()]
        self.step_count = 0
        """Number of operands processed, which measures both time and memory."""
        self._term_ids: dict[TermNode, int] = {}
        self._restriction_cache: dict[tuple[int, int, int], int] = {}
        self._conjunct_cache: dict[int, tuple[int, ...]] = {TRUE: ()}

    def translate_formula(self, formula: Formula, contexts: Mapping[str, Value]) -> int:
        """Translate a formula to a term.

        Args:
            formula: A formula without signals.
            contexts: A value for every context in `formula`.

        Returns:
            The term ID.

        Raises:
            TypeError: `formula` contains a signal.
        """

        def translate_node(node: Formula) -> int:
            match node:
                case Truth(value):
                    return int(value)
                case Given(context, values):
                    return int(contexts[context] in values)
                case IsA(name):
                    return self.make_literal(CLASS, make_range_mask(self._rules.taxonomy.leaf_ranges[name]))
                case Has(trait, values):
                    mask = pack_mask(value in values for value in self._rules.traits[trait])
                    return self.make_literal(self._variables[trait], mask)
                case Not(operand):
                    return self.negate_term(translate_node(operand))
                case And(operands):
                    return self.negate_term(
                        self._make_disjunction(
                            self.negate_term(translate_node(operand)) for operand in operands
                        )
                    )
                case Or(operands):
                    return self._make_disjunction(translate_node(operand) for operand in operands)
                case Implies(premise, conclusion):
                    return self._make_disjunction(
                        [self.negate_term(translate_node(premise)), translate_node(conclusion)]
                    )
                case Iff(left, right):
                    return self.make_cardinality_constraint(
                        0b101, [translate_node(left), translate_node(right)]
                    )
                case Count(kind, bound, operands):
                    counts = pack_mask(COMPARISONS[kind](count, bound) for count in range(len(operands) + 1))
                    return self.make_cardinality_constraint(
                        counts, [translate_node(operand) for operand in operands]
                    )
                case Answer() | Compare():
                    raise TypeError(f"cannot translate {node}: signals have no value in a world")
            assert_never(node)

        return translate_node(formula)

    def make_literal(self, variable: int, values: int) -> int:
        """Return the term that restricts `variable` to the bit mask `values`."""
        if values in (0, make_full_mask(self.sizes[variable])):
            return int(values != 0)
        return self._intern_node(TermNode(values, (), variable))

    def make_cardinality_constraint(self, counts: int, operands: list[int]) -> int:
        """Return the term that restricts the number of true `operands` to the bit mask `counts`."""
        self.step_count += len(operands)
        undetermined = sorted(operand for operand in operands if operand > TRUE)
        counts = counts >> operands.count(TRUE) & make_full_mask(len(undetermined) + 1)
        if counts in (0, make_full_mask(len(undetermined) + 1)):
            return int(counts != 0)
        if len(undetermined) == 1:
            return undetermined[0] if counts == 0b10 else self.negate_term(undetermined[0])
        return self._intern_node(TermNode(counts, tuple(undetermined)))

    def negate_term(self, translate_node: int) -> int:
        """Return the negation of `term`."""
        if translate_node <= TRUE:
            return TRUE - translate_node
        mask, operands, variable = self.nodes[translate_node]
        size = len(operands) + 1 if variable is None else self.sizes[variable]
        return self._intern_node(TermNode(mask ^ make_full_mask(size), operands, variable))

    def restrict_term(self, translate_node: int, variable: int, value: int) -> int:
        """Return `term` simplified under the assignment `variable = value`."""
        if variable not in self.scopes[translate_node]:
            return translate_node
        mask, operands, _ = self.nodes[translate_node]
        if not operands:
            return mask >> value & 1
        key = (translate_node, variable, value)
        if key not in self._restriction_cache:
            self._restriction_cache[key] = self.make_cardinality_constraint(
                mask, [self.restrict_term(operand, variable, value) for operand in operands]
            )
        return self._restriction_cache[key]

    def get_conjuncts(self, translate_node: int) -> tuple[int, ...]:
        """Return the conjuncts of `term`. Splitting a hard rule into them keeps components small."""
        if translate_node not in self._conjunct_cache:
            mask, operands, _ = self.nodes[translate_node]
            parts: tuple[int, ...] = (translate_node,)
            if operands and mask in (1, 1 << len(operands)):
                signed_operands = map(self.negate_term, operands) if mask == 1 else operands
                parts = tuple(part for operand in signed_operands for part in self.get_conjuncts(operand))
            self._conjunct_cache[translate_node] = parts
        return self._conjunct_cache[translate_node]

    def get_forced_assignment(self, translate_node: int) -> tuple[int, int] | None:
        """Return `(variable, value)` if `term` is a literal with exactly one value, otherwise None."""
        mask, _, variable = self.nodes[translate_node]
        return None if variable is None or mask & (mask - 1) else (variable, mask.bit_length() - 1)

    def partition_by_class(self, translate_node: int) -> list[tuple[int, int]]:
        """Partition the leaves by their effect on `term`; return (leaf mask, restricted term) pairs."""
        leaf_masks = [make_full_mask(self.sizes[CLASS])]
        for mask in self._collect_class_masks(translate_node):
            self.step_count += len(leaf_masks)
            leaf_masks = [
                part for leaf_mask in leaf_masks for part in (leaf_mask & mask, leaf_mask & ~mask) if part
            ]
        return [
            (leaf_mask, self.restrict_term(translate_node, CLASS, leaf_mask.bit_length() - 1))
            for leaf_mask in leaf_masks
        ]

    def _collect_class_masks(self, translate_node: int) -> set[int]:
        mask, operands, _ = self.nodes[translate_node]
        if CLASS not in self.scopes[translate_node]:
            return set()
        return set().union(*map(self._collect_class_masks, operands)) if operands else {mask}

    def _make_disjunction(self, terms: Iterable[int]) -> int:
        """Return a flattened disjunction, with the literals of each variable merged into one."""
        values: dict[int, int] = {}
        others = set()
        queue = list(terms)
        for translate_node in queue:
            mask, operands, variable = self.nodes[translate_node]
            if variable is not None:
                values[variable] = values.get(variable, 0) | mask
            elif operands and mask == make_full_mask(len(operands) + 1) - 1:
                queue += operands
            elif operands and mask == make_full_mask(len(operands)):
                queue += map(self.negate_term, operands)
            else:
                others.add(translate_node)
        disjuncts = [*others, *(self.make_literal(variable, mask) for variable, mask in values.items())]
        return self.make_cardinality_constraint(make_full_mask(len(disjuncts) + 1) - 1, disjuncts)

    def _intern_node(self, node: TermNode) -> int:
        if node not in self._term_ids:
            self._term_ids[node] = len(self.nodes)
            self.nodes.append(node)
            own_scope = frozenset(() if node.variable is None else (node.variable,))
            self.scopes.append(own_scope.union(*(self.scopes[operand] for operand in node.operands)))
            self.step_count += len(self.scopes[-1])
        return self._term_ids[node]
