"""Evaluates formulas over signals on a batch of posteriors."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import assert_never

import numpy as np

from hybrid.arrays import Floats, Mask
from hybrid.language.evaluation import COMPARISONS, evaluate_formula
from hybrid.language.formulas import (
    Answer,
    Atom,
    Compare,
    Conflict,
    Formula,
    Given,
    Has,
    IsA,
    Novelty,
    Number,
    Probability,
    Seen,
    Term,
    Value,
    collect_contexts,
    walk_formula,
)
from hybrid.language.quantification import quantify_unset_contexts
from hybrid.language.statements import Rules
from hybrid.reasoning.posterior import Posterior, snap_to_decimals


class SignalEvaluator:
    """Computes the signal values that verdicts report, and that acceptance conditions and tests read.

    Args:
        rules: The rule file.
        posterior: The posteriors of B cases.
        decimals: If set, each signal is rounded after summation. Rounding is monotonic, so it preserves `p(A)
            <= p(B)`, which a sum of rounded probabilities would not.
    """

    def __init__(self, rules: Rules, posterior: Posterior, decimals: int | None = None) -> None:
        self.rules, self.posterior, self._decimals = rules, posterior, decimals
        self._batch_size = len(posterior.leaves)
        self._atom_cache: dict[Compare | Given, Mask] = {}

    @cached_property
    def class_probabilities(self) -> Floats:
        """(B, M) the probability of each of `taxonomy.names`."""
        taxonomy, leaves = self.rules.taxonomy, self.posterior.leaves
        leaf_ranges = (taxonomy.leaf_ranges[name] for name in taxonomy.names)
        sums = [leaves[:, leaf_range.start : leaf_range.stop].sum(axis=1) for leaf_range in leaf_ranges]
        return self._round_values(snap_to_decimals(np.stack(sums, axis=1)).clip(max=1.0))

    @cached_property
    def class_indices(self) -> Mapping[str, int]:
        """The column of each name in `class_probabilities`."""
        return {name: index for index, name in enumerate(self.rules.taxonomy.names)}

    def evaluate_term(self, term: Term) -> Floats:
        """Returns the (B,) values of `term`, which must mention no context."""
        posterior = self.posterior
        match term:
            case Number(number):
                return np.full(self._batch_size, float(number))
            case Conflict():
                return self._round_values(posterior.conflict)
            case Novelty(group):
                return self._round_values(posterior.novelty.get(group, np.zeros(self._batch_size)))
            case Seen(trait, value):
                return self._sum_trait_probabilities(posterior.trait_probabilities, trait, (value,))
            case Probability(formula):
                if isinstance(formula, IsA):
                    return self.class_probabilities[:, self.class_indices[formula.name]]
                if isinstance(formula, Has):
                    return self._sum_trait_probabilities(posterior.traits, formula.trait, formula.values)
                return self._round_values(posterior.formulas[formula])
        assert_never(term)

    def evaluate_formula(self, formula: Formula, answer: str | None) -> Mask:
        """Returns a (B,) mask of the cases in which `formula` holds for every value of the unset contexts.

        Args:
            formula: A formula over signals and contexts.
            answer: The answer that `answer(…)` atoms refer to, or None for an abstention.
        """
        truth_values = evaluate_formula(
            quantify_unset_contexts(formula, self.rules), partial(self._evaluate_atom, answer)
        )
        return np.broadcast_to(truth_values, self._batch_size)

    def _evaluate_atom(self, answer: str | None, atom: Atom) -> Mask | bool:
        if isinstance(atom, Answer):
            return answer is not None and self.rules.taxonomy.is_a(answer, atom.name)
        if isinstance(atom, Given):
            if atom not in self._atom_cache:
                states = self.posterior.contexts
                self._atom_cache[atom] = np.array(
                    [state.get(atom.context) in atom.values for state in states], bool
                )
            return self._atom_cache[atom]
        assert isinstance(atom, Compare), "class and trait atoms are allowed only inside p(…)"
        if atom not in self._atom_cache:
            self._atom_cache[atom] = COMPARISONS[atom.operator](
                self.evaluate_term(atom.left), self.evaluate_term(atom.right)
            )
        return self._atom_cache[atom]

    def _sum_trait_probabilities(self, probabilities: Floats, trait: str, values: Iterable[Value]) -> Floats:
        columns = [value in values for value in self.rules.traits[trait]]
        total: Floats = probabilities[:, self.rules.trait_slices[trait]][:, columns].sum(axis=1)
        return self._round_values(np.minimum(snap_to_decimals(total), 1.0))

    def _round_values(self, values: Floats) -> Floats:
        return values if self._decimals is None else values.round(self._decimals)


def collect_probability_queries(formulas: Iterable[Formula], rules: Rules) -> tuple[Formula, ...]:
    """Returns each F, other than a marginal, for which evaluating `formulas` requires `p(F)`."""
    variants = (
        variant for formula in formulas for variant in (formula, quantify_unset_contexts(formula, rules))
    )
    queries = dict.fromkeys(
        node.formula
        for variant in variants
        for node in walk_formula(variant)
        if isinstance(node, Probability)
    )
    return tuple(
        formula for formula in queries if not (isinstance(formula, IsA | Has) or collect_contexts(formula))
    )
