"""Lints for redundant rules, unsatisfiable premises, and guards and soft rules without effect."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from fractions import Fraction
from functools import partial

from hybrid.language import show
from hybrid.language.formulas import Answer, Formula, Implies, Value, uses_signals
from hybrid.language.rewriting import conjoin_formulas, make_applicability_condition, negate_formula
from hybrid.language.statements import Claim, Guard, Rule, Rules, Statement
from hybrid.smt.budget import UndecidedError
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.answer_search import AnswerSearch
from hybrid.verification.replay import WorldBatch
from hybrid.verification.results import Check, CheckKind, run_check
from hybrid.verification.self_composition import WorldPairSolver, make_primed_copy

_MAX_EXPLAINED_WARNINGS = 20
"""Warnings of each kind that get a minimal core, which costs far more than the warning itself."""
_RULE_BATCH_SIZE = 32
_IMPLIED_MESSAGE = "the other rules imply it"


def check_redundant(world_solver: WorldSolver, necessary_indices: Set[int]) -> list[Check]:
    """Finds the hard rules that the other hard rules imply.

    Args:
        world_solver: The solver for the hard rules.
        necessary_indices: Indices of rules already known not to be redundant.

    Returns:
        A check for each redundant or undecided rule, or one passed check if there is none.
    """
    has_time = world_solver.budget.start_pass_timer()
    candidates = [
        rule
        for index, rule in enumerate(world_solver.rules.rules)
        if rule.weight is None and index not in necessary_indices
    ]
    rules_by_formula: dict[Formula, list[Rule]] = defaultdict(list)
    for rule in candidates:
        rules_by_formula[rule.formula].append(rule)
    duplicates = [
        rule for equal_rules in rules_by_formula.values() if len(equal_rules) > 1 for rule in equal_rules
    ]
    unique_rules = [equal_rules[0] for equal_rules in rules_by_formula.values() if len(equal_rules) == 1]
    checks = [Check(rule.name, "redundant", rule).mark_warning(_IMPLIED_MESSAGE) for rule in duplicates]
    if unique_rules:
        unique_ids = set(map(id, unique_rules))
        with world_solver.assume_rules(
            [rule for rule in world_solver.hard_rules if id(rule) not in unique_ids]
        ):
            checks += _check_implied_rules(world_solver, unique_rules, has_time)
    order = {id(rule): index for index, rule in enumerate(candidates)}
    checks.sort(key=lambda check: order[id(check.statement)])
    results = _summarize_checks("redundant", checks, len(candidates), "no hard rule follows from the others")
    for index, check in enumerate(results[:_MAX_EXPLAINED_WARNINGS]):
        if isinstance(implied_rule := check.statement, Rule) and check.status == "warning" and has_time():
            copies = _exclude_rule(implied_rule, rules_by_formula[implied_rule.formula])
            other_rules = copies[:1] or _exclude_rule(implied_rule, world_solver.hard_rules)
            core = _find_optional_core(
                world_solver, _make_violation_goal(implied_rule, world_solver.rules), other_rules
            )
            message = "it is always true" if core == [] else check.message
            results[index] = check.mark_warning(message, core or ())
    return results


def _check_implied_rules(
    world_solver: WorldSolver, rules: Sequence[Rule], has_time: Callable[[], bool]
) -> Iterator[Check]:
    """Checks each half of `rules` with the other half assumed: n log n assumptions instead of n²."""
    if not has_time():
        return
    if len(rules) > _RULE_BATCH_SIZE:
        first_half, second_half = rules[: len(rules) // 2], rules[len(rules) // 2 :]
        for checked_rules, assumed_rules in (first_half, second_half), (second_half, first_half):
            with world_solver.assume_rules(assumed_rules):
                yield from _check_implied_rules(world_solver, checked_rules, has_time)
        return

    def check_rule(rule: Rule, check: Check) -> Check:
        if world_solver.has_world(_make_violation_goal(rule, world_solver.rules), _exclude_rule(rule, rules)):
            return check.mark_passed("")
        return check.mark_warning(_IMPLIED_MESSAGE)

    for rule in rules:
        yield run_check(world_solver.budget, Check(rule.name, "redundant", rule), partial(check_rule, rule))


def check_vacuous(
    answer_search: AnswerSearch,
    pair_solver: WorldPairSolver,
    witnesses: Sequence[Mapping[str, Value]],
    necessary_indices: Set[int],
) -> list[Check]:
    """Finds unsatisfiable premises, and guards and soft rules without effect.

    Args:
        answer_search: The search over verdicts.
        pair_solver: The solver for pairs of worlds.
        witnesses: Allowed worlds. A premise that holds in one needs no query.
        necessary_indices: Indices of rules already known to have an effect.

    Returns:
        A check for each vacuous or undecided statement, or one passed check if there is none.
    """
    world_solver, rules = answer_search.world_solver, answer_search.rules
    witness_batch = WorldBatch(rules, witnesses)
    has_time = world_solver.budget.start_pass_timer()

    def is_known_nonvacuous(index: int, rule: Rule) -> bool:
        if rule.weight is None:
            return witness_batch.is_satisfied_in_any(make_premise_goal(rule.formula, rules))
        return index in necessary_indices and rule.weight != Fraction(1, 2)

    candidates = [rule for index, rule in enumerate(rules.rules) if not is_known_nonvacuous(index, rule)]
    satisfiable_ids = _find_jointly_satisfiable_rules(
        [rule for rule in candidates if rule.weight is None], world_solver, has_time
    )
    unproved = (rule for rule in candidates if id(rule) not in satisfiable_ids)
    statements: list[Claim | Guard | Rule] = [*rules.claims, *rules.guards, *unproved]
    checks = [
        run_check(
            world_solver.budget,
            Check(statement.name, "vacuous", statement),
            partial(_check_statement_effect, answer_search, pair_solver, statement),
        )
        for statement in statements
        if isinstance(statement, Claim) or has_time()
    ]
    success_message = "every premise can hold, and every guard and soft rule has an effect"
    results = _summarize_checks("vacuous", checks, len(statements), success_message)
    for index, check in enumerate(results[:_MAX_EXPLAINED_WARNINGS]):
        if isinstance(statement := check.statement, Claim | Rule) and not uses_signals(statement.formula):
            goals = [make_premise_goal(statement.formula, rules), _make_violation_goal(statement, rules)]
            cores = (_find_optional_core(world_solver, goal) for goal in goals if check.status == "warning")
            results[index] = replace(
                check, because=tuple(next((core for core in cores if core is not None), ()))
            )
    return results


def _find_jointly_satisfiable_rules(
    rules: Sequence[Rule], world_solver: WorldSolver, has_time: Callable[[], bool]
) -> set[int]:
    """Returns the ids of rules in batches whose premises hold in one world. A batch takes one query."""
    if len(rules) < _RULE_BATCH_SIZE or not has_time():
        return set()
    world_solver.budget.reset_deadline()
    try:
        if world_solver.has_world(
            conjoin_formulas(make_premise_goal(rule.formula, world_solver.rules) for rule in rules)
        ):
            return set(map(id, rules))
    except UndecidedError:
        return set()
    halves = rules[: len(rules) // 2], rules[len(rules) // 2 :]
    return set().union(*(_find_jointly_satisfiable_rules(half, world_solver, has_time) for half in halves))


def make_premise_goal(formula: Formula, rules: Rules) -> Formula:
    """Returns a goal stating that the contexts of `formula` are set and that its premise, if any, holds."""
    return conjoin_formulas(
        [
            make_applicability_condition(formula, rules),
            *([formula.premise] if isinstance(formula, Implies) else []),
        ]
    )


def _check_statement_effect(
    answer_search: AnswerSearch, pair_solver: WorldPairSolver, statement: Claim | Guard | Rule, check: Check
) -> Check:
    if isinstance(statement, Guard):
        return _check_guard_effect(answer_search, statement, check)
    formula, world_solver = statement.formula, answer_search.world_solver
    goal = make_premise_goal(formula, world_solver.rules)
    has_effective_weight = isinstance(statement, Rule) and statement.weight not in (None, Fraction(1, 2))
    if has_effective_weight and pair_solver.has_pair(
        conjoin_formulas([_make_violation_goal(statement, world_solver.rules), make_primed_copy(formula)])
    ):
        return check.mark_passed("")  # a violation implies that the premise is satisfiable
    if isinstance(formula, Implies):
        premise = _get_claim_premise(formula, world_solver.rules)
        if uses_signals(formula) and not answer_search.find_assignment(
            conjoin_formulas([goal, premise]), answer_search.candidates
        ):
            return check.mark_warning(f"its premise, {show(premise)}, holds for no verdict")
        if not uses_signals(formula) and not world_solver.has_world(goal):
            return check.mark_warning(f"its premise, {show(formula.premise)}, can never hold")
    if isinstance(statement, Claim) or statement.weight is None:
        return check.mark_passed("")
    if statement.weight == Fraction(1, 2):
        return check.mark_warning("it has no effect: at 0.5, satisfying and violating it have equal weight")
    if world_solver.has_world(_make_violation_goal(statement, world_solver.rules)):
        return check.mark_warning(
            "it has no effect: for each class, the hard rules determine whether it holds"
        )
    return check.mark_warning("it has no effect: no allowed world violates it")


def _get_claim_premise(claim: Implies, rules: Rules) -> Formula:
    """Returns the premise. In `answer(ROOT) -> (A -> B)`, a claim about answers only, it includes A."""
    if claim.premise == Answer(rules.taxonomy.root) and isinstance(claim.conclusion, Implies):
        return conjoin_formulas([claim.premise, claim.conclusion.premise])
    return claim.premise


def _check_guard_effect(answer_search: AnswerSearch, guard: Guard, check: Check) -> Check:
    if not answer_search.rules.taxonomy.members:
        return check.mark_warning("it can never fire: a file without classes has no answer to withhold")
    if answer_search.can_reject(guard):
        return check.mark_passed("")
    return check.mark_warning(
        "it can never fire: it holds for every answer that the hard rules and thresholds allow"
    )


def _summarize_checks(
    kind: CheckKind, checks: Sequence[Check], expected_count: int, success_message: str
) -> list[Check]:
    results = [check for check in checks if check.status != "passed"]
    if skipped_count := expected_count - len(checks):
        message = f"timed out with {skipped_count:,} of the rules not examined; increase the timeout"
        results.insert(0, Check(kind, kind).mark_warning(message))
    return results or [Check(kind, kind).mark_passed(success_message)]


def _make_violation_goal(statement: Claim | Rule, rules: Rules) -> Formula:
    return conjoin_formulas(
        [make_applicability_condition(statement.formula, rules), negate_formula(statement.formula)]
    )


def _exclude_rule(rule: Rule, rules: Sequence[Rule]) -> list[Rule]:
    return [other for other in rules if other is not rule]


def _find_optional_core(
    world_solver: WorldSolver, goal: Formula, active_rules: Sequence[Rule] | None = None
) -> list[Statement] | None:
    """Returns a minimal core for `goal`, or None if `goal` is satisfiable or the query times out."""
    world_solver.budget.reset_deadline()
    try:
        return (
            None
            if world_solver.has_world(goal, active_rules)
            else [*world_solver.find_minimal_core(goal, active_rules)]
        )
    except UndecidedError:
        return None
