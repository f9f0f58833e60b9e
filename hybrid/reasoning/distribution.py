"""The prior distribution that a rule file defines: P(class) and P(traits | class).

P(k) is proportional to the product of the prior weights of class k, and is 0 if k has no world. P(t | k) is
proportional to the product, over the rules that (k, t) violates, of (1 − p) / p for a soft rule of weight p
and 0 for a hard rule. Source: Richardson and Domingos (2006), "Markov Logic Networks", here normalized per
class.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from itertools import compress
from types import MappingProxyType

import numpy as np

from hybrid.arrays import Floats
from hybrid.errors import HybridError
from hybrid.language.evaluation import holds_in_world
from hybrid.language.formulas import And, Formula, Truth, Value, collect_contexts
from hybrid.language.statements import BOOLEAN, Rule, Rules
from hybrid.reasoning.bitmasks import get_set_bits, pack_mask, unpack_mask
from hybrid.reasoning.compiler import (
    HARD_COST,
    Compiler,
    Product,
    StepBudgetError,
    log_sum_exp,
    multiply_products,
)
from hybrid.reasoning.components import Component, Constraint
from hybrid.reasoning.terms import FALSE, TRUE

type ContextValues = Mapping[str, Value]
NO_CONTEXTS: ContextValues = MappingProxyType({})
TRUE_FORMULA = Truth(True)
_MAX_DISPLAYED_RULES = 10


class TooEntangled(HybridError):
    """Compilation exceeded its step budget. `rules` lists the rules that connect too many traits."""

    def __init__(self, rules: Sequence[Rule], cause: str) -> None:
        listed_rules = "".join(
            f"\n  {rule.name}: {rule.origin.text[:80]}" for rule in rules[:_MAX_DISPLAYED_RULES]
        )
        omitted_count = len(rules) - _MAX_DISPLAYED_RULES
        omitted_rules = f"\n  and {omitted_count} more, up to {rules[-1].name}" if omitted_count > 0 else ""
        location = (
            f"{rules[0].origin.file}:{rules[0].origin.line}: " if rules and rules[0].origin.file else ""
        )
        super().__init__(
            f"{location}the rules are too entangled for exact reasoning: "
            f"{cause}{listed_rules}{omitted_rules}\n"
            "Drop or split the rules that link otherwise separate traits, or state them for each class."
        )
        self.rules = tuple(rules)


@dataclass(frozen=True)
class ClassConstraints:
    """The rules restricted to one class, and their compiled form."""

    constraints: Sequence[tuple[int, Constraint]]
    """Pairs of a rule index and a constraint derived from that rule."""
    components: Sequence[Component]
    product: Product
    """The total weight of the class's worlds, and the inputs whose product is the evidence likelihood."""


class CompiledDistribution:
    """The distribution over worlds for one assignment of the contexts.

    Args:
        rules: The rule file.
        contexts: Context values. Statements that mention an unset context are skipped.
        compiler: A compiler for `rules`, to reuse its cache across context assignments.

    Raises:
        TooEntangled: Compilation exceeds the step budget.

    >>> from hybrid.language import parse_rules
    >>> rules = parse_rules("trait rain, wet\\nrule rain -> wet @ 0.9")
    >>> implication = rules.rules[0].formula
    >>> round(CompiledDistribution(rules).compute_probability(implication.conclusion,
    ...     given=implication.premise), 6)
    0.9
    """

    def __init__(self, rules: Rules, contexts: ContextValues = NO_CONTEXTS, compiler: Compiler | None = None):
        self.rules = rules
        self.contexts = contexts
        self.compiler = compiler or Compiler(rules)
        self.compiler.reset_budget()
        self.priors = {
            index: prior
            for index, prior in enumerate(rules.priors)
            if self._is_applicable(prior.when) and holds_in_world(prior.when, contexts, rules.taxonomy)
        }
        """The priors that apply in `contexts`, by index."""
        self.class_constraints = [
            self._compile_class(constraints) for constraints in self._group_constraints_by_class()
        ]

        self.log_weights = [0.0] * len(self.class_constraints)
        """Log of the product of each class's prior weights."""
        for prior in self.priors.values():
            for leaf in rules.taxonomy.leaf_ranges[prior.subject]:
                self.log_weights[leaf] += log_fraction(prior.weight)
        possible = [
            class_constraints.product.log_weight > -math.inf for class_constraints in self.class_constraints
        ]
        self._possible_leaves = pack_mask(possible)
        log_total = log_sum_exp(compress(self.log_weights, possible)) if self._possible_leaves else 0.0
        self.log_prior = np.where(possible, self.log_weights, -math.inf) - log_total

    def compute_probability(self, formula: Formula, given: Formula = TRUE_FORMULA) -> float | None:
        """Return P(`formula` | `given`), or None if no world satisfies `given`.

        Raises:
            TooEntangled: Compilation exceeds the step budget.
        """
        log_joint, log_given = (
            log_sum_exp(
                self._compute_log_prior_mass(leaves) + new.log_weight - old.log_weight
                for leaves, old, new in changes
            )
            for changes in (self._conjoin_formula(And((formula, given))), self._conjoin_formula(given))
        )
        return min(1.0, math.exp(log_joint - log_given)) if log_given > -math.inf else None

    def condition_on_formula(self, formula: Formula) -> list[Product]:
        """Condition each class on `formula`.

        Returns:
            Per class, a product with weight P(formula | class) whose inputs give the evidence likelihood
            given the class and the formula.

        Raises:
            TooEntangled: Compilation exceeds the step budget.
        """
        products = [self.compiler.zero_product] * len(self.class_constraints)
        for leaves, old, new in self._conjoin_formula(formula):
            for leaf in get_set_bits(leaves):
                unaffected_inputs = set(self.class_constraints[leaf].product.inputs).difference(old.inputs)
                products[leaf] = Product(new.log_weight - old.log_weight, (*unaffected_inputs, *new.inputs))
        return products

    def compute_independent_log_odds(self) -> Floats | None:
        """Return (K, T) trait log-odds per class; None unless all are Boolean and independent given it."""
        if any(values != BOOLEAN for values in self.rules.traits.values()):
            return None

        @cache
        def compute_trait_log_odds(component: Component) -> float:
            restrict, [trait] = self.compiler.terms.restrict_term, component.variables
            absent, present = (
                sum(cost for term, cost in component.constraints if restrict(term, trait, value) == FALSE)
                for value in (0, 1)
            )
            return present - absent

        log_odds = np.zeros((len(self.class_constraints), len(self.rules.traits)))
        for row, class_constraints in zip(log_odds, self.class_constraints, strict=True):
            for component in class_constraints.components:
                if len(component.variables) > 1:
                    return None
                if component.variables:
                    row[component.variables] = compute_trait_log_odds(component)
        return log_odds

    def _conjoin_formula(self, formula: Formula) -> Iterator[tuple[int, Product, Product]]:
        """Yield (leaf mask, product without `formula`, product with it) per set of affected components."""
        compiler, terms = self.compiler, self.compiler.terms
        compiler.reset_budget()
        for leaf_mask, residual in terms.partition_by_class(terms.translate_formula(formula, self.contexts)):
            groups: list[tuple[int, frozenset[Component]]] = [
                (leaf_mask & self._possible_leaves, frozenset())
            ]
            for variable in terms.scopes[residual]:
                leaf_masks = self._components_by_variable[variable].items()
                groups = [
                    (a & b, collected | {component})
                    for a, collected in groups
                    for component, b in leaf_masks
                    if a & b
                ]
            for leaves, affected in groups if residual != FALSE else ():
                variables = [variable for component in affected for variable in component.variables]
                constraints = [constraint for component in affected for constraint in component.constraints]
                constraints += [(conjunct, HARD_COST) for conjunct in terms.get_conjuncts(residual)]
                sources = self.class_constraints[leaves.bit_length() - 1].constraints
                new = self._compile_components(compiler.split_components(variables, constraints), sources)
                yield leaves, multiply_products(map(compiler.compile_component, affected)), new

    @cached_property
    def _components_by_variable(self) -> Mapping[int, Mapping[Component, int]]:
        """For each variable, the components that contain it, each with the mask of leaves that have it."""
        leaf_masks: dict[int, dict[Component, int]] = defaultdict(lambda: defaultdict(int))
        for leaf, class_constraints in enumerate(self.class_constraints):
            for component in class_constraints.components:
                for variable in component.variables:
                    leaf_masks[variable][component] |= 1 << leaf
        return leaf_masks

    def _compute_log_prior_mass(self, leaves: int) -> float:
        return float(np.logaddexp.reduce(self.log_prior[unpack_mask(leaves, len(self.class_constraints))]))

    def _is_applicable(self, formula: Formula) -> bool:
        return not self.rules.contexts or all(
            context in self.contexts for context in collect_contexts(formula)
        )

    def _group_constraints_by_class(self) -> list[list[tuple[int, Constraint]]]:
        rules, terms = self.rules.rules, self.compiler.terms
        by_class: list[list[tuple[int, Constraint]]] = [[] for _ in self.rules.taxonomy.leaves]
        for index, rule in enumerate(rules):
            if not self._is_applicable(rule.formula):
                continue
            cost = HARD_COST if rule.weight is None else log_fraction(1 / rule.weight - 1)
            term = terms.translate_formula(rule.formula, self.contexts)
            for leaf_mask, residual in terms.partition_by_class(term):
                # A soft rule that the class alone decides scales all of its worlds equally, so it cancels in
                # normalization.
                conjuncts = (
                    terms.get_conjuncts(residual)
                    if cost == HARD_COST
                    else ()
                    if residual in (FALSE, TRUE)
                    else (residual,)
                )
                constraints = [(index, (conjunct, cost)) for conjunct in conjuncts]
                leaves = get_set_bits(leaf_mask) if conjuncts else []
                try:
                    self.compiler.consume_steps(len(leaves) * len(conjuncts))
                except StepBudgetError:
                    raise TooEntangled(rules[: index + 1], "too many rules apply to every class") from None
                for leaf in leaves:
                    by_class[leaf] += constraints
        return by_class

    def _compile_class(self, constraints: Sequence[tuple[int, Constraint]]) -> ClassConstraints:
        components = self.compiler.split_components(
            range(len(self.rules.traits)), [constraint for _, constraint in constraints]
        )
        return ClassConstraints(constraints, components, self._compile_components(components, constraints))

    def _compile_components(
        self, components: Sequence[Component], constraints: Sequence[tuple[int, Constraint]]
    ) -> Product:
        factors = []
        for component in components:
            try:
                self.compiler.consume_steps(1 + len(component.constraints))
                factors.append(self.compiler.compile_component(component))
            except StepBudgetError:
                raise self._make_budget_error(
                    max(components, key=lambda candidate: len(candidate.variables)), constraints
                ) from None
        return multiply_products(factors)

    def _make_budget_error(
        self, component: Component, constraints: Sequence[tuple[int, Constraint]]
    ) -> TooEntangled:
        component_constraints = set(component.constraints)
        rule_indices = sorted(
            {index for index, constraint in constraints if constraint in component_constraints}
        )
        return TooEntangled(
            [self.rules.rules[index] for index in rule_indices],
            f"the step budget was exceeded, with {len(component.variables)} traits connected by",
        )


def log_fraction(number: Fraction) -> float:
    """Return the log of `number`, even if `number` is outside the range of a float."""
    return math.log(number.numerator) - math.log(number.denominator)
