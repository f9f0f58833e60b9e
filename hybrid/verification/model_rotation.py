"""Finds necessary rules without a solver, by changing one trait of an allowed world.

This is model rotation (Marques-Silva and Lynce, 2011), vectorized over all worlds. In most files it shows
nearly every rule to be necessary, where z3 would need one query per rule.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hybrid.arrays import Mask
from hybrid.language.evaluation import evaluate_formula
from hybrid.language.formulas import Atom, Formula, Has, Value, collect_traits
from hybrid.language.rewriting import make_conditional_on_contexts
from hybrid.language.statements import Rules
from hybrid.verification.replay import WorldBatch

_MAX_TRAITS_PER_RULE = 64
"""A rule is evaluated once per trait, so the traits of a rule with more are left to z3."""


def find_necessary_rules(rules: Rules, witnesses: Sequence[Mapping[str, Value]]) -> set[int]:
    """Finds rules that a single-trait change of a witness shows to have an effect.

    Args:
        rules: The rule file.
        witnesses: Worlds that the hard rules allow.

    Returns:
        Indices into `rules.rules` of each hard rule that is the only one violated by a changed world, and of
        each soft rule whose truth value differs between two allowed worlds.
    """
    indices_by_trait, skipped_traits = defaultdict(list), set[str]()
    for index, rule in enumerate(rules.rules):
        if len(traits := collect_traits(rule.formula)) > _MAX_TRAITS_PER_RULE:
            skipped_traits.update(traits)
        for trait in traits:
            indices_by_trait[trait].append(index)

    formulas = [make_conditional_on_contexts(rule.formula, rules) for rule in rules.rules]
    batch, necessary_indices = WorldBatch(rules, witnesses), set[int]()
    for trait, indices in indices_by_trait.items():
        if trait in skipped_traits:
            continue
        rotated = _RotatedBatch(batch, trait, rules.traits[trait])
        violation_counts, violated_index = np.zeros(
            (2, len(rules.traits[trait]), len(witnesses)), dtype=np.int32
        )
        for index in indices:
            if rules.rules[index].weight is None:
                is_violated = ~rotated.evaluate_formula(formulas[index])
                violation_counts += is_violated
                np.copyto(violated_index, index, where=is_violated)
        necessary_indices.update(violated_index[violation_counts == 1].tolist())
        allowed = violation_counts == 0
        for index in indices:
            if rules.rules[index].weight is not None and index not in necessary_indices:
                is_satisfied = rotated.evaluate_formula(formulas[index])
                if ((allowed & is_satisfied).any(axis=0) & (allowed & ~is_satisfied).any(axis=0)).any():
                    necessary_indices.add(index)
    return necessary_indices


class _RotatedBatch:
    """The worlds of `batch`, each with `trait` set to each of `values`."""

    def __init__(self, batch: WorldBatch, trait: str, values: Sequence[Value]) -> None:
        self._batch, self._trait, self._values = batch, trait, values

    def evaluate_formula(self, formula: Formula) -> Mask:
        """Returns the truth values of `formula`, in a shape that broadcasts to (values, worlds)."""
        return np.asarray(evaluate_formula(formula, self._evaluate_atom))

    def _evaluate_atom(self, atom: Atom) -> Mask:
        if isinstance(atom, Has) and atom.trait == self._trait:
            return np.array([[value in atom.values] for value in self._values])
        return self._batch.evaluate_atom(atom)
