"""Checks of `prove`, `possible` and `test` statements."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

from hybrid.errors import HybridError
from hybrid.language import show
from hybrid.language.acceptance import Thresholds
from hybrid.language.formulas import (
    Compare,
    Conflict,
    Formula,
    IsA,
    Not,
    Novelty,
    Number,
    Probability,
    collect_contexts,
    collect_traits,
    uses_signals,
    walk_formula,
)
from hybrid.language.rewriting import TRUE, conjoin_formulas, make_applicability_condition
from hybrid.language.statements import Claim, Expectation, Rules
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.answer_search import AnswerSearch
from hybrid.verification.replay import is_satisfied_with_contexts, require_replayed
from hybrid.verification.results import Check, format_assignment, run_check

if TYPE_CHECKING:
    from hybrid.supervision.engine import DecisionEngine

KNOWN_REGIONS_CHECK = "known regions"
_HAS_POSTERIOR = Compare(Probability(TRUE), ">", Number(Fraction(0)))


def get_search_goal(claim: Claim) -> Formula:
    """Returns the formula that a witness of a `possible`, or a counterexample to a `prove`, satisfies."""
    return claim.formula if claim.kind == "possible" else Not(claim.formula)


def check_claim(claim: Claim, answer_search: AnswerSearch) -> Check:
    """Decides a `prove` or `possible` statement.

    Args:
        claim: The statement.
        answer_search: The search over the verdicts of its rule file.

    Returns:
        The check, with a witness or counterexample where one exists. It is undecided after a timeout.
    """
    decide = (
        partial(_check_signal_claim, answer_search)
        if uses_signals(claim.formula)
        else partial(_check_world_claim, answer_search.world_solver)
    )
    return run_check(
        answer_search.world_solver.budget,
        Check(claim.name, claim.kind, claim),
        partial(decide, get_search_goal(claim)),
    )


def _check_world_claim(world_solver: WorldSolver, formula: Formula, check: Check) -> Check:
    goal = conjoin_formulas([formula, make_applicability_condition(formula, world_solver.rules)])
    world = world_solver.find_world(goal)
    if world is None:
        if check.kind == "prove":
            return check.mark_passed("holds in every world")
        return check.mark_failed("holds in no world", world_solver.find_minimal_core(goal))
    require_replayed(is_satisfied_with_contexts(formula, world, world_solver.rules))
    mentions_class = any(isinstance(node, IsA) for node in walk_formula(formula))
    mentioned = ["class"] * mentions_class + [*collect_traits(formula), *collect_contexts(formula)]
    assignment_text = format_assignment({name: world[name] for name in mentioned}) or "nothing more is said"
    if check.kind == "prove":
        return check.mark_failed(f"fails where {assignment_text}").attach_world(world)
    return check.mark_passed(f"holds where {assignment_text}").attach_world(world)


def _check_signal_claim(answer_search: AnswerSearch, goal: Formula, check: Check) -> Check:
    root = answer_search.rules.taxonomy.root
    assignment = answer_search.find_assignment(goal, answer_search.candidates)
    if assignment is None:
        subject = "verdict" if root else "posterior"
        if check.kind == "prove":
            return check.mark_passed(f"holds for every {subject}, whatever the network emits")
        return check.mark_failed(
            f"holds for no {subject}", answer_search.find_minimal_core(goal, answer_search.candidates)
        )
    check = answer_search.attach_example(check, assignment, goal)
    if root and assignment.answer is None:
        return _report_abstention(check, root)
    example = format_assignment(check.example or {}) or "this"
    message = f"nothing rules out {example}; a real network may never get there"
    return check.mark_failed(message) if check.kind == "prove" else check.mark_passed(message)


def _report_abstention(check: Check, root: str) -> Check:
    """Completes a check whose example is an abstention. That is searched last, so no answer is an example."""
    claim = check.statement
    assert isinstance(claim, Claim)
    values = format_assignment(
        {name: value for name, value in (check.example or {}).items() if name != "answer"}
    )
    abstention = f"an abstention with {values}" if values else "an abstention"
    if claim.kind == "possible":
        return check.mark_passed(f"holds for no answer, but nothing rules out {abstention}")
    label = f"{claim.label}: " if claim.label else ""
    return check.mark_failed(
        f"fails for {abstention}; the supervisor may withhold any answer\n"
        f"to claim it of answers only, write: prove {label}answer({root}) -> ({show(claim.formula)})"
    )


def make_outside_region_formula(answer: str, rules: Rules, thresholds: Thresholds) -> Formula:
    """Returns the formula stating that the novelty of `answer` exceeds its entry in `thresholds`."""
    is_group = answer in rules.taxonomy.members
    threshold = Fraction(str(thresholds.group_novelty if is_group else thresholds.novelty))
    return Compare(Novelty(answer if is_group else None), ">", Number(threshold))


def check_known_regions(answer_search: AnswerSearch, check: Check) -> Check:
    """Returns `check`, passed if no answer is accepted with its novelty above the threshold.

    Raises:
        UndecidedError: On a timeout.
    """
    for answer in answer_search.rules.taxonomy.answers:
        goal = make_outside_region_formula(answer, answer_search.rules, answer_search.thresholds)
        if assignment := answer_search.find_assignment(goal, [answer]):
            return answer_search.attach_example(
                check.mark_failed(f"{answer} can be named outside its region"), assignment, goal
            )
    return check.mark_passed("no class or group is ever named outside its known region")


def check_tests(rules: Rules, thresholds: Thresholds | None) -> Iterator[Check]:
    """Runs the `test` statements of a rule file.

    Args:
        rules: The rule file.
        thresholds: A model's fitted thresholds, or None without a model.

    Yields:
        One check per statement. It is undecided if the rules exceed the compilation budget.
    """
    if not rules.tests:
        return
    from hybrid.supervision.engine import DecisionEngine  # imports torch

    engine = None
    for index, test in enumerate(rules.tests):
        try:
            engine = engine or DecisionEngine(rules, thresholds)
            yield _run_test(test, engine)
        except HybridError as error:
            # If compilation failed, it would fail again, as slowly, for each remaining test.
            undecided_tests = [test] if engine else rules.tests[index:]
            yield from (
                Check(undecided.name, "test", undecided).mark_undecided(str(error))
                for undecided in undecided_tests
            )
            if not engine:
                return


def _run_test(test: Expectation, engine: DecisionEngine) -> Check:
    check, given = Check(test.name, "test", test), dict(test.given)
    holds, signals = engine.evaluate_test(given, test.formula)
    # With unsatisfiable evidence every probability is reported as 0, so `p(x) = 0` would always pass.
    probabilities = {value for signal, value in signals.items() if isinstance(signal, Probability)}
    if (
        probabilities == {0}
        and Conflict() not in signals
        and not engine.evaluate_test(given, _HAS_POSTERIOR)[0]
    ):
        return check.mark_failed("the evidence contradicts the rules, so there is no posterior")
    example = {show(signal): value for signal, value in signals.items()}
    if holds:
        return replace(check.mark_passed(format_assignment(example, digits=4) or "holds"), example=example)
    return replace(
        check.mark_failed(f"got {format_assignment(example, digits=8) or 'false'}"), example=example
    )
