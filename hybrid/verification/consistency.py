"""Checks that the hard rules allow a world in every state of the contexts.

There are too many states to enumerate, so the search is counterexample-guided: one solver proposes a state,
`WorldSolver` finds a world for it, and every state that allows this world is blocked. Unsetting a context
only disables rules, so only states that set every context are proposed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from networkx.utils import UnionFind

from hybrid.language.formulas import Formula, IsA, collect_contexts, collect_traits
from hybrid.language.rewriting import (
    TRUE,
    conjoin_formulas,
    disjoin_formulas,
    make_context_atoms,
    make_context_given,
    negate_formula,
    substitute_values,
)
from hybrid.language.statements import Rule
from hybrid.smt.encoding import World, format_assertions, format_declarations, read_values
from hybrid.smt.minimal_core import shrink_core
from hybrid.smt.solver import Solver
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.residuals import ResidualIndex
from hybrid.verification.results import Check, format_assignment


def check_consistent(world_solver: WorldSolver, check: Check) -> Check:
    """Returns `check`, failed with a minimal core if some state of the contexts allows no world.

    Raises:
        UndecidedError: On a timeout.
    """
    state = _find_unsatisfiable_state(world_solver)
    if state is None:
        suffix = " in every state of the contexts" if world_solver.rules.contexts else ""
        return check.mark_passed(f"the rules allow a world{suffix}")

    # A core that is minimal in one state may have a proper subset that is unsatisfiable in another.
    core = world_solver.find_minimal_core(conjoin_formulas(make_context_atoms(state)))
    state_by_core_size = {len(core): state}

    def is_inconsistent(subset: list[Rule]) -> bool:
        if (subset_state := _find_unsatisfiable_state(world_solver, subset)) is not None:
            state_by_core_size[len(subset)] = subset_state
        return subset_state is not None

    minimal_core = shrink_core(core, is_inconsistent) if state else core
    example = {
        name: state_by_core_size[len(minimal_core)][name]
        for rule in minimal_core
        for name in collect_contexts(rule.formula)
    }
    given_text = f" given {format_assignment(example)}" if example else ""
    return replace(
        check.mark_failed(f"the rules contradict each other{given_text}", minimal_core),
        example=example or None,
    )


def _find_unsatisfiable_state(
    world_solver: WorldSolver, active_rules: Sequence[Rule] | None = None
) -> World | None:
    rules, encoder = world_solver.rules, world_solver.encoder
    hard_rules = world_solver.hard_rules if active_rules is None else active_rules
    if not rules.contexts or not any(collect_contexts(rule.formula) for rule in hard_rules):
        return None if world_solver.has_world(TRUE, active_rules) else {}

    contexts_set = [encoder(make_context_given(context, rules)) for context in rules.contexts]
    state_solver = Solver(
        format_declarations(encoder.contexts) + format_assertions(contexts_set), world_solver.budget
    )
    residuals, covers = ResidualIndex(rules, hard_rules), dict[str, _StateCover]()
    default_residuals = [residuals.get_residual(index, None) for index in range(len(hard_rules))]
    while state_solver.is_satisfiable():
        state = read_values(encoder.contexts, state_solver.get_boolean_model())
        covered_classes = disjoin_formulas(map(IsA, covers)) if rules.taxonomy.members else TRUE
        world = world_solver.find_world(
            conjoin_formulas([*make_context_atoms(state), covered_classes]), active_rules
        ) or world_solver.find_world(conjoin_formulas(make_context_atoms(state)), active_rules)
        if world is None:
            return state
        if (leaf := str(world.get("class", ""))) not in covers:
            leaf_residuals = {
                index: residuals.get_residual(index, leaf)
                for index in residuals.find_rules_mentioning(rules.taxonomy.lineage[leaf])
            }
            covers[leaf] = _StateCover(
                [leaf_residuals.get(index, formula) for index, formula in enumerate(default_residuals)]
            )
        covered_states = covers[leaf].add_world({trait: world[trait] for trait in rules.traits})
        state_solver.add_script(format_assertions([encoder(negate_formula(covered_states))]))
    return None


class _StateCover:
    """The states of the contexts that the worlds found for one class satisfy.

    Rules without a common trait can take their trait values from different worlds. Without this
    decomposition, n contexts that each determine a trait would need 2ⁿ worlds.
    """

    def __init__(self, formulas: Sequence[Formula]) -> None:
        nontrivial = [formula for formula in formulas if formula != TRUE]
        connected = UnionFind()
        for index, formula in enumerate(nontrivial):
            connected.union(index, *collect_traits(formula))
        components = defaultdict(list)
        for index, formula in enumerate(nontrivial):
            if collect_contexts(formula):  # context-free formulas hold in every world found
                components[connected[index]].append(formula)
        self._components = [
            (conjoin_formulas(component), dict[Formula, None]()) for component in components.values()
        ]

    def add_world(self, traits: World) -> Formula:
        """Adds a world's `traits`, and returns a formula over the contexts for all covered states."""
        for component, covered_states in self._components:
            covered_states[substitute_values(component, traits)] = None
        return conjoin_formulas(disjoin_formulas(covered_states) for _, covered_states in self._components)
