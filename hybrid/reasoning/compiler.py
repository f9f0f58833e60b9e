"""Knowledge compilation of trait constraints into sums and products of likelihoods.

The compiler branches on one trait, applies unit propagation to the hard rules, splits the residual
constraints into connected components and caches each compiled component. The result is a weighted
decision-DNNF (Huang and Darwiche, "The language of search", 2007) in which every sum is normalized.
"""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hybrid.language.statements import Rules
from hybrid.reasoning.components import (
    Component,
    Constraint,
    index_occurrences,
    rank_variables,
    split_components,
)
from hybrid.reasoning.terms import FALSE, TRUE, TermTable

HARD_COST = -math.inf
MAX_COMPILE_STEPS = 20_000_000
"""Step budget of one compilation. Unlike a timeout, it gives the same result on every machine."""
_BRANCH_STEPS = 30


class Product(NamedTuple):
    """A weighted product of inputs. IDs below V are trait values, V is zero, and higher IDs are sums."""

    log_weight: float
    inputs: tuple[int, ...]


type Sum = tuple[Product, ...]
type _CompileCoroutine = Generator[Component, Product, Product]


class StepBudgetError(Exception):
    """Compilation exceeded its step budget."""


class Compiler:
    """Compiles the components of one rule file, sharing identical sums between them.

    Args:
        rules: The rule file.
        budget: Maximum number of steps between calls of `reset_budget`.
    """

    def __init__(self, rules: Rules, budget: int = MAX_COMPILE_STEPS) -> None:
        self.terms = TermTable(rules)
        self.zero_index = len(rules.trait_values)
        self.sums: dict[int, Sum] = {}
        """Sums by input ID, in topological order. The weights of each sum total 1."""
        self.zero_product = Product(-math.inf, (self.zero_index,))
        self._column_offsets = [columns.start for columns in rules.trait_slices.values()]
        self._component_cache: dict[Component, Product] = {}
        self._sum_ids: dict[Sum, int] = {}
        self._budget = budget
        self.reset_budget()

    def reset_budget(self) -> None:
        """Reset the step count to 0."""
        self.terms.step_count = 0

    def consume_steps(self, steps: int) -> None:
        """Add `steps` to the step count.

        Raises:
            StepBudgetError: The count exceeds the budget.
        """
        self.terms.step_count += steps
        if self.terms.step_count > self._budget:
            raise StepBudgetError

    def split_components(
        self, variables: Iterable[int], constraints: Sequence[Constraint]
    ) -> list[Component]:
        """Split `variables` and `constraints` into connected components."""
        return split_components(variables, constraints, self.terms.scopes)

    def compile_component(self, component: Component) -> Product:
        """Compile `component`, or return its cached result.

        Returns:
            The total weight of its assignments, and the inputs whose product is the evidence likelihood.

        Raises:
            StepBudgetError: The step budget is exceeded.
        """
        if component in self._component_cache:
            return self._component_cache[component]
        ranks = rank_variables(component, self.terms.scopes) if len(component.variables) > 4 else {}
        # An explicit stack of generators avoids recursion, whose depth would grow with the component size.
        stack = [(component, self._compile_branches(component, ranks))]
        result: Any = None
        while stack:
            try:
                child = stack[-1][1].send(result)
            except StopIteration as stop:
                result = self._component_cache[stack.pop()[0]] = stop.value
            else:
                if (result := self._component_cache.get(child)) is None:
                    stack.append((child, self._compile_branches(child, ranks)))
        return self._component_cache[component]

    def _compile_branches(self, component: Component, ranks: Mapping[int, int]) -> _CompileCoroutine:
        """Branch on one variable; yield each child component and receive its compiled product."""
        variables, constraints = component
        if not variables:
            return self.zero_product  # only a hard rule that the class violates has no variables
        occurrences = index_occurrences(constraints, self.terms.scopes)
        forced = [
            fact
            for term, cost in constraints
            if cost == HARD_COST and (fact := self.terms.get_forced_assignment(term))
        ]
        choices = [forced]
        if not forced:
            variable = max(variables, key=lambda v: (ranks.get(v, 0), len(occurrences[v])))
            choices = [[(variable, value)] for value in range(self.terms.sizes[variable])]

        branches = []
        for facts in choices:
            self.consume_steps(_BRANCH_STEPS + len(variables) + sum(map(len, occurrences.values())))
            log_weight, assignment, residual = self._propagate_units(facts, constraints, occurrences)
            if log_weight == -math.inf:
                continue
            inputs = [self._column_offsets[variable] + value for variable, value in assignment.items()]
            for child in self.split_components((v for v in variables if v not in assignment), residual):
                factor = yield child
                log_weight += factor.log_weight
                inputs += factor.inputs
                if log_weight == -math.inf:
                    break
            else:
                branches.append(Product(log_weight, tuple(sorted(inputs))))
        return self._make_sum(branches)

    def _propagate_units(
        self,
        facts: list[tuple[int, int]],
        constraints: Iterable[Constraint],
        occurrences: Mapping[int, list[int]],
    ) -> tuple[float, dict[int, int], list[Constraint]]:
        """Assign `facts` and propagate; return the violation cost, assignment and residual constraints."""
        terms = self.terms
        current = list(constraints)
        assignment: dict[int, int] = {}
        for variable, value in facts:
            if variable in assignment:
                if assignment[variable] != value:
                    return HARD_COST, assignment, []
                continue
            assignment[variable] = value
            for index in occurrences[variable]:
                term, cost = current[index]
                term = terms.restrict_term(term, variable, value)
                if cost == HARD_COST and term != TRUE:
                    if term == FALSE:
                        return HARD_COST, assignment, []
                    forced = list(map(terms.get_forced_assignment, terms.get_conjuncts(term)))
                    self.consume_steps(len(forced))
                    facts += filter(None, forced)
                    term = TRUE if all(forced) else term
                current[index] = (term, cost)
        costs: dict[int, float] = {}
        for term, cost in current:
            for conjunct in terms.get_conjuncts(term) if cost == HARD_COST else (term,):
                costs[conjunct] = costs.get(conjunct, 0.0) + cost
        costs.pop(TRUE, None)
        return costs.pop(FALSE, 0.0), assignment, list(costs.items())

    def _make_sum(self, branches: list[Product]) -> Product:
        if len(branches) < 2:
            return branches[0] if branches else self.zero_product
        log_total = log_sum_exp(branch.log_weight for branch in branches)
        mixture = tuple(Product(log_weight - log_total, inputs) for log_weight, inputs in branches)
        sum_id = self._sum_ids.setdefault(mixture, self.zero_index + 1 + len(self.sums))
        self.sums[sum_id] = mixture
        return Product(log_total, (sum_id,))


def multiply_products(factors: Iterable[Product]) -> Product:
    """Return the product of `factors`."""
    log_weight = 0.0
    inputs: list[int] = []
    for factor in factors:
        log_weight += factor.log_weight
        inputs += factor.inputs
    return Product(log_weight, tuple(inputs))


def log_sum_exp(log_values: Iterable[float]) -> float:
    """Return log Σ exp(x) over `log_values` without overflow; -inf if there are none."""
    values = list(log_values)
    log_max = max(values, default=-math.inf)
    return (
        log_max
        if log_max == -math.inf
        else log_max + math.log(math.fsum(math.exp(value - log_max) for value in values))
    )
