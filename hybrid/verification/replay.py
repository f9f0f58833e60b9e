"""Validates z3's models with the formula evaluator and exact fractions, independently of the encoding."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, cached_property
from typing import assert_never

import numpy as np

from hybrid.arrays import Indices, Mask
from hybrid.language.acceptance import AcceptanceCondition
from hybrid.language.evaluation import COMPARISONS, evaluate_formula, holds_in_world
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
    Signal,
    Term,
    Value,
    collect_contexts,
)
from hybrid.language.quantification import quantify_unset_contexts
from hybrid.language.statements import Rules
from hybrid.smt.budget import UndecidedError
from hybrid.verification.results import Check, Mixture

_REPLAY_FAILURE_MESSAGE = "z3's example does not hold when replayed, which is a bug in the verifier"


class WorldBatch:
    """Evaluates formulas on many worlds at once.

    Args:
        rules: The rule file that declares the variables.
        worlds: The worlds, one per element of each resulting mask.
    """

    def __init__(self, rules: Rules, worlds: Sequence[Mapping[str, Value]]) -> None:
        self._rules, self._worlds = rules, worlds
        self.evaluate_atom = cache(self._compute_atom_mask)

    def is_satisfied_in_any(self, formula: Formula) -> bool:
        """Returns whether `formula` holds in at least one world."""
        return bool(self._worlds and np.any(evaluate_formula(formula, self.evaluate_atom)))

    def _compute_applicability_mask(self, formula: Formula) -> Mask:
        """Returns a mask of the worlds that set every context in `formula`."""
        applies = np.ones(len(self._worlds), dtype=bool)
        for context in collect_contexts(formula) if self._rules.contexts else ():
            applies &= self.evaluate_atom(Given(context, self._rules.contexts[context]))
        return applies

    def compute_allowed_mask(self) -> Mask:
        """Returns a mask of the worlds that satisfy every applicable hard rule."""
        allowed = np.ones(len(self._worlds), dtype=bool)
        for rule in self._rules.rules:
            if rule.weight is None:
                allowed &= evaluate_formula(
                    rule.formula, self.evaluate_atom
                ) | ~self._compute_applicability_mask(rule.formula)
        return allowed

    @cached_property
    def _leaf_indices(self) -> Indices:
        leaf_ranges = self._rules.taxonomy.leaf_ranges
        return np.array([leaf_ranges[str(world["class"])].start for world in self._worlds], dtype=np.intp)

    def _compute_atom_mask(self, atom: Atom) -> Mask:
        match atom:
            case IsA(name):
                leaf_range = self._rules.taxonomy.leaf_ranges[name]
                return (leaf_range.start <= self._leaf_indices) & (self._leaf_indices < leaf_range.stop)
            case Has(name, values) | Given(name, values):
                return np.array([world.get(name) in values for world in self._worlds], dtype=bool)
            case Answer() | Compare():
                raise TypeError(f"{atom} has no value in a world")
        assert_never(atom)


def validate_example_worlds(checks: Sequence[Check], rules: Rules) -> Iterator[Check]:
    """Yields each of `checks`, marked undecided if a world of its example violates a hard rule."""
    allowed = iter(
        WorldBatch(rules, [world for check in checks for _, world in check.worlds]).compute_allowed_mask()
    )
    for check in checks:
        is_allowed = [next(allowed) for _ in check.worlds]
        yield check if all(is_allowed) else check.mark_undecided(_REPLAY_FAILURE_MESSAGE)


def require_replayed(is_valid: bool) -> None:
    """Raises `UndecidedError` unless `is_valid`, the result of replaying a model, is true."""
    if not is_valid:
        raise UndecidedError(_REPLAY_FAILURE_MESSAGE)


def is_satisfied_with_contexts(formula: Formula, world: Mapping[str, Value], rules: Rules) -> bool:
    """Returns whether `world` sets every context in `formula` and satisfies it."""
    return world.keys() >= set(collect_contexts(formula)) and holds_in_world(formula, world, rules.taxonomy)


class SignalAssignment:
    """A witness or counterexample over signals.

    Args:
        rules: The rule file.
        answer: The answer, or None for an abstention.
        contexts: The contexts that are set.
        posterior: Weighted worlds, which determine each `p(…)`.
        signals: The values of the other signals. A missing signal is 0.
    """

    def __init__(
        self,
        rules: Rules,
        answer: str | None,
        contexts: Mapping[str, Value],
        posterior: Mixture,
        signals: Mapping[Signal, Fraction],
    ) -> None:
        self.rules, self.answer, self.contexts, self.posterior = rules, answer, contexts, posterior
        self._signals = signals

    def meets_conditions(self, conditions: Iterable[AcceptanceCondition]) -> bool:
        """Returns whether the values are valid probabilities and satisfy all of `conditions`."""
        weights = [weight for weight, _ in self.posterior]
        traits = {signal.trait for signal in self._signals if isinstance(signal, Seen)}
        trait_distributions = [
            [self.evaluate_term(Seen(trait, value)) for value in self.rules.traits[trait]] for trait in traits
        ]
        in_range = all(0 <= value <= 1 for value in (*weights, *self._signals.values()))
        is_normalized = all(sum(probabilities) == 1 for probabilities in (weights, *trait_distributions))
        return (
            in_range
            and is_normalized
            and all(self.satisfies_formula(condition.formula) for condition in conditions)
        )

    def satisfies_formula(self, formula: Formula) -> bool:
        """Returns whether `formula` holds for every value of the unset contexts."""
        are_contexts_set = len(self.contexts) == len(self.rules.contexts)
        return bool(
            evaluate_formula(
                formula if are_contexts_set else quantify_unset_contexts(formula, self.rules),
                self._evaluate_atom,
            )
        )

    def evaluate_term(self, term: Term) -> Fraction:
        """Returns the exact value of `term`."""
        match term:
            case Number(number):
                return number
            case Probability(formula):
                taxonomy = self.rules.taxonomy
                return Fraction(
                    sum(
                        weight for weight, world in self.posterior if holds_in_world(formula, world, taxonomy)
                    )
                )
            case Seen() | Novelty() | Conflict():
                return self._signals.get(term, Fraction(0))
        assert_never(term)

    def _evaluate_atom(self, atom: Atom) -> bool:
        match atom:
            case Answer(name):
                return self.answer is not None and self.rules.taxonomy.is_a(self.answer, name)
            case Compare(left, operator, right):
                return bool(COMPARISONS[operator](self.evaluate_term(left), self.evaluate_term(right)))
            case Given(context, values):
                return self.contexts.get(context) in values
            case IsA() | Has():
                raise TypeError(f"{atom} is not allowed outside p(…) in a formula over signals")
        assert_never(atom)
