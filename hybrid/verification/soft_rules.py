"""Computes the effective probability of each soft rule, which often differs from its weight."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile

from hybrid.language.formulas import Implies, Value, collect_contexts
from hybrid.language.rewriting import TRUE
from hybrid.language.statements import Rule
from hybrid.reasoning.compiler import Compiler
from hybrid.reasoning.distribution import CompiledDistribution, TooEntangled
from hybrid.smt.budget import UndecidedError
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.lints import make_premise_goal
from hybrid.verification.results import SoftRule

logger = logging.getLogger(__name__)


def compute_effective_probabilities(world_solver: WorldSolver) -> tuple[SoftRule, ...]:
    """Computes P(rule

    premise) for each soft rule, before any evidence.

    A rule that mentions contexts is evaluated in one state in which its premise is satisfiable.

    Args:
        world_solver: The solver that supplies the rules and the time budget.

    Returns:
        One result per soft rule, in file order.
    """
    soft_rules = [rule for rule in world_solver.rules.rules if rule.weight is not None]
    results = {id(rule): SoftRule(rule, None) for rule in soft_rules}
    try:
        has_time, rules_by_state = world_solver.budget.start_pass_timer(), defaultdict(list)
        for rule in takewhile(lambda _: has_time(), soft_rules):
            if (state := _find_premise_state(rule, world_solver)) is not None:
                rules_by_state[frozenset(state.items())].append((rule, state))
        compiler = Compiler(world_solver.rules)
        for state_items in sorted(rules_by_state, key=len):
            distribution = CompiledDistribution(world_solver.rules, dict(state_items), compiler)
            for rule, state in rules_by_state[state_items]:
                if not has_time():
                    raise UndecidedError("timed out; increase the timeout")
                premise = rule.formula.premise if isinstance(rule.formula, Implies) else TRUE
                results[id(rule)] = SoftRule(
                    rule, distribution.compute_probability(rule.formula, premise), state
                )
    except (TooEntangled, UndecidedError) as error:
        logger.warning("some soft rules have no effective probability: %s", error)
    return tuple(results.values())


def _find_premise_state(rule: Rule, world_solver: WorldSolver) -> Mapping[str, Value] | None:
    """Returns values of the contexts of `rule` that make its premise satisfiable, or None."""
    if not (names := collect_contexts(rule.formula)):
        return {}
    world_solver.budget.reset_deadline()
    world = world_solver.find_world(make_premise_goal(rule.formula, world_solver.rules))
    return world and {name: world[name] for name in names}
