"""Self-composition: queries over two worlds of one class, which is what a soft rule compares."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from random import Random

from hybrid.language.formulas import Atom, Formula, Has, Value, collect_traits
from hybrid.language.rewriting import make_conditional_on_contexts, substitute_atoms
from hybrid.language.statements import Rule
from hybrid.smt.world_solver import WorldSolver

type WorldPair = tuple[Mapping[str, Value], Mapping[str, Value]]


def make_primed_copy(formula: Formula) -> Formula:
    """Returns `formula` over the second world: each trait `t` becomes `t'`."""

    def prime_atom(atom: Atom) -> Formula:
        return Has(f"{atom.trait}'", atom.values) if isinstance(atom, Has) else atom

    return substitute_atoms(formula, prime_atom)


class WorldPairSolver:
    """Finds pairs of allowed worlds with the same class and contexts.

    Args:
        world_solver: The solver for single worlds, which supplies the rules and the time budget.
    """

    def __init__(self, world_solver: WorldSolver) -> None:
        self._rules, self._world_solver, self._random = world_solver.rules, world_solver, Random(0)

    @cached_property
    def _product_solver(self) -> WorldSolver:
        rules, world_solver = self._rules, self._world_solver
        traits = {**rules.traits, **{f"{trait}'": values for trait, values in rules.traits.items()}}
        # Applicability is made explicit first, because constant folding can remove a context from a formula.
        conditional_formulas = (
            make_conditional_on_contexts(rule.formula, rules)
            for rule in world_solver.hard_rules
            if collect_traits(rule.formula)
        )
        primed_rules = [Rule(make_primed_copy(formula)) for formula in conditional_formulas]
        product_rules = replace(rules, traits=traits, rules=(*world_solver.hard_rules, *primed_rules))
        product_solver = WorldSolver(product_rules, world_solver.budget)
        world_solver.budget.reset_deadline()  # loading does not count against the current proof
        return product_solver

    def has_pair(self, goal: Formula) -> bool:
        """Returns whether a pair satisfies `goal`, in which primed traits refer to the second world."""
        return self._product_solver.has_world(goal)

    def find_pair(self, goal: Formula) -> WorldPair | None:
        """Returns a pair that satisfies `goal`, with random values for unconstrained traits, or None."""
        product_world = self._product_solver.find_world(
            goal, choose_free_value=lambda: self._random.random() < 0.5
        )
        return (
            None
            if product_world is None
            else (
                product_world,
                product_world | {name: product_world[f"{name}'"] for name in self._rules.traits},
            )
        )
