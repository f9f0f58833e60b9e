"""Finds rules that the images of some class violate more often than the rule weights predict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from hybrid.arrays import Floats, Indices, Mask
from hybrid.evaluation.intervals import Share
from hybrid.language.evaluation import evaluate_formula
from hybrid.language.formulas import Atom, Has, IsA, collect_contexts, collect_traits
from hybrid.language.statements import Rule, Rules
from hybrid.reasoning.distribution import CompiledDistribution

_PREDICTION_ERROR_MARGIN = 0.2
"""The fraction of a class's images that a head may mispredict before a rule is reported as violated."""
_LABEL_MARGIN = 0.02
_MAX_WEIGHT = 0.999


@dataclass(frozen=True)
class TraitObservations:
    """The traits of N images, each labelled with one leaf."""

    input: Sequence[str]
    leaf: Indices
    sample_group: Indices
    labelled: Mapping[str, Indices]
    """For each trait, the index of the labelled value, or -1."""
    predicted: Mapping[str, Indices]
    """For each trait, the index of the value that its head predicts, or -1."""


@dataclass(frozen=True)
class ClassViolation:
    """The violations of one rule by the images of one class."""

    label: str
    broken: Share
    allowed: float
    """The fraction of violations that the rules predict."""
    by_labels: bool
    """Whether the violations come from trait labels instead of the heads' predictions."""
    example: str


@dataclass(frozen=True)
class ViolatedRule:
    """A rule, with the classes that violate it."""

    rule: Rule
    violations: Sequence[ClassViolation]
    suggested_weight: float
    """The weight under which the expected rate of violations, over all classes, equals the observed rate."""


@dataclass(frozen=True)
class _RuleOutcomes:
    """The truth values of one rule on the images for which it can be evaluated."""

    image_indices: Indices
    is_violated: Mask
    by_labels: Mask


def find_violated_rules(
    rules: Rules, observations: TraitObservations
) -> tuple[list[ViolatedRule], list[Rule]]:
    """Tests each rule against the observed traits.

    A class violates a rule if the lower 95% confidence bound of its violation rate exceeds the predicted rate
    plus a margin, or if a trait label violates a hard rule.

    Args:
        rules: The rule file.
        observations: The labelled and predicted traits.

    Returns:
        The violated rules, most severe first, and the rules that could be evaluated on no image.
    """
    distribution, violations_by_index, untested = CompiledDistribution(rules), {}, []
    for index, rule in enumerate(rules.rules):
        if collect_contexts(rule.formula) or not len(
            (outcomes := _evaluate_rule(rules, rule, observations)).image_indices
        ):
            untested.append(rule)
        elif outcomes.is_violated.any() and (
            violations := list(_find_class_violations(distribution, rule, observations, outcomes))
        ):
            violations_by_index[index] = violations, outcomes

    # A hard rule masks its base rate of satisfaction, so violated hard rules get the neutral weight 0.5.
    relaxed = [
        replace(rule, weight=Fraction(1, 2)) if index in violations_by_index and rule.weight is None else rule
        for index, rule in enumerate(rules.rules)
    ]
    distribution = (
        CompiledDistribution(replace(rules, rules=tuple(relaxed))) if violations_by_index else distribution
    )
    violated_rules = [
        ViolatedRule(
            rules.rules[index],
            violations,
            _estimate_weight(distribution, relaxed[index], observations, outcomes),
        )
        for index, (violations, outcomes) in violations_by_index.items()
    ]
    return sorted(violated_rules, key=_compute_severity, reverse=True), untested


def _compute_severity(violated_rule: ViolatedRule) -> float:
    return max(violation.broken.low - violation.allowed for violation in violated_rule.violations)


def _evaluate_rule(rules: Rules, rule: Rule, observations: TraitObservations) -> _RuleOutcomes:
    """Evaluates `rule` per class on the images with trait labels or, if there are none, on predictions."""
    is_labelled = np.ones(len(observations.leaf), dtype=bool)
    is_usable = np.ones(len(observations.leaf), dtype=bool)
    values = {}
    for trait in collect_traits(rule.formula):
        labels = observations.labelled[trait]
        values[trait] = np.where(labels >= 0, labels, observations.predicted[trait])
        is_labelled &= labels >= 0
        is_usable &= values[trait] >= 0

    def evaluate_atom(node: Atom) -> Mask:
        if isinstance(node, IsA):
            leaf_range = rules.taxonomy.leaf_ranges[node.name]
            return (leaf_range.start <= observations.leaf) & (observations.leaf < leaf_range.stop)
        assert isinstance(node, Has)
        return np.array([value in node.values for value in rules.traits[node.trait]])[values[node.trait]]

    is_satisfied = np.broadcast_to(evaluate_formula(rule.formula, evaluate_atom), is_labelled.shape)
    image_indices = np.flatnonzero(
        np.where(np.isin(observations.leaf, observations.leaf[is_labelled]), is_labelled, is_usable)
    )
    return _RuleOutcomes(image_indices, ~is_satisfied[image_indices], is_labelled[image_indices])


def _find_class_violations(
    distribution: CompiledDistribution, rule: Rule, observations: TraitObservations, outcomes: _RuleOutcomes
) -> Iterator[ClassViolation]:
    leaves = observations.leaf[outcomes.image_indices]
    sample_groups = observations.sample_group[outcomes.image_indices]
    satisfaction_probabilities = _compute_satisfaction_probabilities(distribution, rule)
    for leaf in np.unique(leaves[outcomes.is_violated]).tolist():
        is_in_class = leaves == leaf
        violation_rate = Share.from_samples(outcomes.is_violated[is_in_class], sample_groups[is_in_class])
        by_labels = outcomes.by_labels[is_in_class].all()
        allowed = 0.0 if rule.weight is None else float(1 - satisfaction_probabilities[leaf])
        margin = (_LABEL_MARGIN if rule.weight else 0) if by_labels else _PREDICTION_ERROR_MARGIN
        # A single label refutes a hard rule.
        if violation_rate.low > allowed + margin or (by_labels and rule.weight is None):
            example = observations.input[outcomes.image_indices[is_in_class & outcomes.is_violated][0]]
            yield ClassViolation(
                distribution.rules.taxonomy.leaves[leaf], violation_rate, allowed, bool(by_labels), example
            )


def _compute_satisfaction_probabilities(distribution: CompiledDistribution, rule: Rule) -> Floats:
    """Returns the (K,) probability that `rule` holds given each class."""
    return np.array(
        [
            math.exp(min(conditioned.log_weight, 0))
            for conditioned in distribution.condition_on_formula(rule.formula)
        ]
    )


def _estimate_weight(
    distribution: CompiledDistribution, rule: Rule, observations: TraitObservations, outcomes: _RuleOutcomes
) -> float:
    """Returns the maximum-likelihood weight w of `rule`, with the other weights fixed.

    A weight adds logit(w) to each class's log-odds of satisfying the rule. The estimate therefore solves
    Σᵢ (expit(offsetᵢ + logit(w)) − satisfiedᵢ) = 0, the score equation of a logistic intercept.
    """
    assert rule.weight is not None
    class_offsets = logit(_compute_satisfaction_probabilities(distribution, rule)) - logit(float(rule.weight))
    offsets = class_offsets[observations.leaf[outcomes.image_indices]]
    is_informative = np.isfinite(offsets)
    # Heads trained on rule-derived labels mostly reproduce the rule, so violating labels take precedence.
    is_informative &= outcomes.by_labels | ~(outcomes.by_labels & outcomes.is_violated & is_informative).any()

    def compute_residual_sum(weight: float) -> float:
        return float(
            (expit(offsets[is_informative] + logit(weight)) - ~outcomes.is_violated[is_informative]).sum()
        )

    if compute_residual_sum(1 - _MAX_WEIGHT) >= 0:
        return round(1 - _MAX_WEIGHT, 3)
    return (
        _MAX_WEIGHT
        if compute_residual_sum(_MAX_WEIGHT) <= 0
        else round(brentq(compute_residual_sum, 1 - _MAX_WEIGHT, _MAX_WEIGHT), 3)
    )
