"""Leave-one-out effect of each rule and prior on the log-odds of an answer.

    effect(s) = logit P(answer | evidence) − logit P(answer | evidence, rule file without s)

Removing a rule replaces a few components by less constrained ones in the classes that it applies to, and
changes nothing else. Classes with the same replacements form a *variant*, whose weight is their original
weight times new factors / old factors.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid.reasoning.bitmasks import make_range_mask, unpack_mask
from hybrid.reasoning.circuit import CPU, LOG_ZERO, Circuit, Gather, apply_exp_, is_log_zero, make_log_column
from hybrid.reasoning.compiler import Product, StepBudgetError, multiply_products
from hybrid.reasoning.components import Component, Constraint
from hybrid.reasoning.distribution import CompiledDistribution, log_fraction
from hybrid.reasoning.schedule import build_schedule

logger = logging.getLogger(__name__)

_MAX_SMALL_COMPONENT_SIZE = 4
"""Components with at most this many traits are still compiled after a larger one exceeds the budget."""
_FLOAT64_LOG_RANGE = 700
type _RemovedConstraints = tuple[Constraint, ...]
type _Replacement = tuple[int, int]
"""Indices of a component's factor with a rule and without it."""


class _Variant(NamedTuple):
    statement: int
    leaves: int  # bit mask
    replacements: tuple[_Replacement, ...] = ()
    log_prior: float = 0.0


class StatementEffects:
    """Computes the effects of all statements. The R axis lists the rules, then the priors."""

    def __init__(self, distribution: CompiledDistribution) -> None:
        self._distribution = distribution
        rules, compiler = distribution.rules, distribution.compiler
        self._statement_count = len(rules.rules) + len(rules.priors)
        self._max_component_size = len(rules.traits)
        self._uncompiled_rules: set[int] = set()
        self._replacement_cache: dict[Component, dict[_RemovedConstraints, _Replacement]] = defaultdict(dict)
        self._factor_indices: dict[Product, int] = {}

        compiler.reset_budget()
        classes = [
            [self._intern_factor(compiler.compile_component(component)) for component in c.components]
            for c in distribution.class_constraints
        ]
        variants = self._build_variants()
        if self._uncompiled_rules:
            logger.warning(
                "%d rules are not cited: computing their effects exceeds the compilation budget",
                len(self._uncompiled_rules),
            )
        unique_masks = dict.fromkeys(
            [make_range_mask(range(len(classes))), *(variant.leaves for variant in variants)]
        )
        masks = {mask: row for row, mask in enumerate(unique_masks)}

        self._circuit = Circuit(build_schedule(compiler, list(self._factor_indices)))
        self.values_per_case = self._circuit.values_per_case + 8 * len(variants) + 4 * len(classes)
        """Tensor elements allocated per case, for choosing a batch size."""
        self._class_factors = Gather(classes, torch.float64, CPU)
        self._log_weights = make_log_column(distribution.log_weights)
        self._mask_members = torch.tensor(
            np.array([unpack_mask(mask, len(classes)) for mask in masks])
        ).double()
        self._mask_indices = torch.tensor([masks[variant.leaves] for variant in variants], dtype=torch.long)
        self._old_factors = Gather([[old for old, _ in v.replacements] for v in variants], torch.float64, CPU)
        self._new_factors = Gather([[new for _, new in v.replacements] for v in variants], torch.float64, CPU)
        self._log_priors = make_log_column(variant.log_prior for variant in variants)
        self._statement_indices = torch.tensor([variant.statement for variant in variants], dtype=torch.long)

    def __call__(self, log_class: Tensor, log_trait: Tensor, answer_mask: Tensor) -> Tensor:
        """Compute each statement's effect.

        Args:
            log_class: (K, B) class log-likelihoods.
            log_trait: (V, B) trait value log-likelihoods.
            answer_mask: (K, B) mask of the leaves under each case's answer.

        Returns:
            (R, B) effects in nats; NaN for a rule whose removal exceeds the compilation budget.
        """
        log_factors = self._circuit.evaluate_upward(log_trait).log_roots
        # A zero factor cannot be divided out, so zeros are counted separately from nonzero factors.
        is_zero, log_nonzero = (
            is_log_zero(log_factors).double(),
            log_factors.masked_fill(is_log_zero(log_factors), 0),
        )
        zero_counts, removed_zero_counts = self._class_factors(is_zero), self._old_factors(is_zero)
        scores = log_class + self._log_weights + self._class_factors(log_nonzero)
        # The first axis is (other classes, answer).
        sides = torch.where(torch.stack([~answer_mask, answer_mask]), scores, LOG_ZERO)

        log_masses = self._compute_log_masses(sides.masked_fill(zero_counts != 0, LOG_ZERO))
        baseline, variants = log_masses[:, :1], log_masses[:, self._mask_indices]
        for count in removed_zero_counts[removed_zero_counts > 0].unique():
            restored_log_masses = self._compute_log_masses(sides.masked_fill(zero_counts != count, LOG_ZERO))
            variants = restored_log_masses[:, self._mask_indices].where(
                removed_zero_counts == count, variants
            )
        variants += self._new_factors(log_factors) - self._old_factors(log_nonzero) - self._log_priors

        log_max = variants.new_full((2, self._statement_count, answer_mask.shape[1]), LOG_ZERO)
        log_max.scatter_reduce_(1, self._statement_indices[:, None].expand_as(variants), variants, "amax")
        weights = apply_exp_(variants - log_max[:, self._statement_indices])
        total = torch.zeros_like(log_max).index_add_(1, self._statement_indices, weights)
        effects = _compute_log_odds(baseline) - _compute_log_odds(total.log() + log_max)
        effects.nan_to_num_(0.0, math.inf, -math.inf)  # inf - inf: certain with and without the statement
        effects[list(self._uncompiled_rules)] = math.nan
        return effects

    def _compute_log_masses(self, scores: Tensor) -> Tensor:
        """Sum (2, K, B) log `scores` per leaf mask to (2, masks, B), recursing on scores that underflow."""
        log_max = scores.amax(1, keepdim=True)
        underflows = (scores < log_max - _FLOAT64_LOG_RANGE) & ~is_log_zero(scores)
        masses = self._mask_members @ apply_exp_(scores - log_max).masked_fill_(underflows, 0)
        log_masses = (masses.log() + log_max).clamp(min=LOG_ZERO)
        return (
            log_masses.logaddexp(self._compute_log_masses(scores.where(underflows, LOG_ZERO)))
            if underflows.any()
            else log_masses
        )

    def _build_variants(self) -> list[_Variant]:
        """Return each statement's variants, which partition the classes; one has no replacements."""
        distribution, rules = self._distribution, self._distribution.rules
        changed: dict[tuple[int, tuple[_Replacement, ...]], int] = defaultdict(int)
        for leaf in range(len(distribution.class_constraints)):
            for change in self._iter_rule_replacements(leaf):
                changed[change] |= 1 << leaf
        variants = [
            _Variant(index, leaves, replacements) for (index, replacements), leaves in changed.items()
        ]
        for index, prior in distribution.priors.items():
            leaves = make_range_mask(rules.taxonomy.leaf_ranges[prior.subject])
            variants.append(_Variant(len(rules.rules) + index, leaves, log_prior=log_fraction(prior.weight)))
        unchanged = [make_range_mask(range(len(distribution.class_constraints)))] * self._statement_count
        for variant in variants:
            unchanged[variant.statement] ^= variant.leaves
        return variants + [_Variant(statement, leaves) for statement, leaves in enumerate(unchanged)]

    def _iter_rule_replacements(self, leaf: int) -> Iterator[tuple[int, tuple[_Replacement, ...]]]:
        """Yield the index of each rule that applies to `leaf`, with the replacements that remove it."""
        class_constraints = self._distribution.class_constraints[leaf]
        component_indices = {
            c: component_index
            for component_index, component in enumerate(class_constraints.components)
            for c in component.constraints
        }
        by_rule: dict[int, dict[int, list[Constraint]]] = defaultdict(lambda: defaultdict(list))
        violated_indices = (
            component_index
            for component_index, component in enumerate(class_constraints.components)
            if not component.variables
        )
        for index, constraint in class_constraints.constraints:
            # Rules that the class alone violates yield equal constraints, but each has its own component.
            component_index = (
                component_indices[constraint]
                if class_constraints.components[component_indices[constraint]].variables
                else next(violated_indices)
            )
            by_rule[index][component_index].append(constraint)
        # One cache lookup per component instead of per rule: hashing a component reads all of its
        # constraints.
        cache = [self._replacement_cache[component] for component in class_constraints.components]
        for index, removed_by_component in by_rule.items():
            replacements = [
                self._compile_replacement(
                    class_constraints.components[component_index], tuple(removed), cache[component_index]
                )
                for component_index, removed in removed_by_component.items()
            ]
            if None in replacements:
                self._uncompiled_rules.add(index)
            yield index, tuple(filter(None, replacements))

    def _compile_replacement(
        self,
        component: Component,
        removed: _RemovedConstraints,
        cache: dict[_RemovedConstraints, _Replacement],
    ) -> _Replacement | None:
        if removed not in cache:
            if len(component.variables) > self._max_component_size:
                return None
            compiler = self._distribution.compiler
            try:
                compiler.consume_steps(len(component.constraints))
                remaining = list((Counter(component.constraints) - Counter(removed)).elements())
                new = multiply_products(
                    map(compiler.compile_component, compiler.split_components(component.variables, remaining))
                )
            except StepBudgetError:
                self._max_component_size = min(len(component.variables) - 1, _MAX_SMALL_COMPONENT_SIZE)
                compiler.reset_budget()
                return None
            cache[removed] = (
                self._intern_factor(compiler.compile_component(component)),
                self._intern_factor(new),
            )
        return cache[removed]

    def _intern_factor(self, product: Product) -> int:
        return self._factor_indices.setdefault(product, len(self._factor_indices))


def _compute_log_odds(sides: Tensor) -> Tensor:
    sides = sides.masked_fill(is_log_zero(sides), -math.inf)
    return sides[1] - sides[0]
