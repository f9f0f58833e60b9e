"""Checks that each class has an allowed world and can be the answer."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial

from hybrid.language.formulas import Formula, IsA, Seen, Signal, Value
from hybrid.language.rewriting import TRUE, conjoin_formulas, make_contexts_given
from hybrid.language.statements import Rules
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.answer_search import AnswerSearch
from hybrid.verification.replay import SignalAssignment, is_satisfied_with_contexts, require_replayed
from hybrid.verification.results import Check, run_check


def make_reachability_goal(leaf: str, rules: Rules) -> Formula:
    """Returns a goal stating that the class is `leaf` and that every context of `rules` is set."""
    return conjoin_formulas([IsA(leaf), make_contexts_given(rules.contexts, rules)])


def check_classes(answer_search: AnswerSearch) -> Iterator[Check]:
    """Yields a `reachable` check for each leaf, then an `answerable` check for each nameable leaf."""
    world_solver, taxonomy = answer_search.world_solver, answer_search.rules.taxonomy
    run_with_budget = partial(run_check, world_solver.budget)
    leaves = taxonomy.leaves if taxonomy.members else ()
    reachable = [
        run_with_budget(Check(leaf, "reachable"), partial(_check_reachable, world_solver)) for leaf in leaves
    ]
    yield from reachable
    for check in reachable:
        if (
            check.name not in taxonomy.other_leaves
            and check.name not in answer_search.thresholds.zero_shot_classes
        ):
            answerable = run_with_budget(
                Check(check.name, "answerable"), partial(_check_answerable, answer_search, check.example)
            )
            # Skip a failure that only repeats the failed `reachable` check of the same class.
            if answerable.status != "failed" or answerable.blame or check.status != "failed":
                yield answerable


def _check_reachable(world_solver: WorldSolver, check: Check) -> Check:
    goal = make_reachability_goal(check.name, world_solver.rules)
    if world := world_solver.find_world(goal):
        require_replayed(is_satisfied_with_contexts(goal, world, world_solver.rules))
        return check.mark_passed(f"{check.name} can occur").attach_world(world)
    suffix = ", whatever the contexts are" if world_solver.has_world(IsA(check.name)) else ""
    return check.mark_failed(
        f"the rules make {check.name} impossible{suffix}", world_solver.find_minimal_core(goal)
    )


def _check_answerable(
    answer_search: AnswerSearch, witness: Mapping[str, Value] | None, check: Check
) -> Check:
    leaf, rules, thresholds = check.name, answer_search.rules, answer_search.thresholds
    if witness is None and not answer_search.world_solver.has_world(IsA(leaf)):
        return check.mark_failed(f"{leaf} is impossible")
    guarded_traits = [
        (guard, signal.trait)
        for signal, guard in answer_search.get_guard_signals(leaf).items()
        if isinstance(signal, Seen)
    ]
    for guard, trait in guarded_traits:
        if trait in thresholds.traits_without_heads:
            return check.mark_failed(
                f"a guard on {leaf} reads {trait}, for which the model has no head", [guard]
            )

    assignment = None
    if witness:  # most classes pass with all probability on the witness, which needs no query
        signals: dict[Signal, Fraction] = {
            Seen(trait, witness[trait]): Fraction(1) for _, trait in guarded_traits
        }
        state = {context: witness[context] for context in rules.contexts}
        assignment = SignalAssignment(rules, leaf, state, ((Fraction(1), witness),), signals)
    if not (
        assignment
        and assignment.meets_conditions(condition for condition, _ in answer_search.get_conditions(leaf))
    ):
        assignment = answer_search.find_assignment(TRUE, [leaf])
    if assignment:
        return answer_search.attach_example(check.mark_passed(f"{leaf} can be the answer"), assignment)
    core = answer_search.find_minimal_core(TRUE, [leaf])
    confidence = max(float(rules.confidence), thresholds.get_confidence(leaf, is_group=False))
    cause = f"with a confidence threshold of {confidence:g}, the guards" if core else "the model's thresholds"
    return check.mark_failed(f"{cause} never let {leaf} be the answer", core)
