"""Searches the supervisor's possible verdicts, using the acceptance conditions that it evaluates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from hybrid.language import show
from hybrid.language.acceptance import AcceptanceCondition, Thresholds, build_acceptance_conditions
from hybrid.language.formulas import (
    Answer,
    Formula,
    IsA,
    Probability,
    Signal,
    Truth,
    collect_contexts,
    walk_formula,
)
from hybrid.language.quantification import quantify_unset_contexts
from hybrid.language.rewriting import (
    FALSE,
    TRUE,
    conjoin_formulas,
    make_applicability_condition,
    negate_formula,
    substitute_atoms,
)
from hybrid.language.statements import Guard, Statement
from hybrid.smt.minimal_core import shrink_core
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.replay import SignalAssignment, require_replayed
from hybrid.verification.results import Check
from hybrid.verification.signal_search import find_signal_solution


class AnswerSearch:
    """Searches the verdicts, and the signal values that permit each. A goal may use signals.

    The answer None is an abstention. It has no acceptance conditions, because the supervisor also rejects
    inputs for causes that no formula describes, such as a blank image.

    Args:
        world_solver: The solver for the hard rules.
        thresholds: The thresholds of the acceptance conditions.
    """

    def __init__(self, world_solver: WorldSolver, thresholds: Thresholds) -> None:
        self.world_solver, self.rules, self.thresholds = world_solver, world_solver.rules, thresholds
        taxonomy = self.rules.taxonomy
        self.candidates: Sequence[str | None] = [
            *sorted(taxonomy.answers, key=taxonomy.members.__contains__),
            None,
        ]
        """Leaves, then groups, then the abstention, which is the only verdict of a file without classes."""
        self.get_conditions = cache(self._build_conditions)
        self._signal_cache: dict[int, list[Signal]] = {}  # keyed by id: most answers reuse a guard's formula

    def build_obligation(
        self, goal: Formula, answer: str | None, disabled_guards: Iterable[Guard] = ()
    ) -> Formula:
        """Builds the formula stating that an answer is accepted and a goal holds.

        Args:
            goal: A formula over signals, contexts and `answer(…)` atoms.
            answer: A class, a taxon group, or None for an abstention.
            disabled_guards: Guards to omit from the acceptance conditions.

        Returns:
            A formula without `answer(…)` atoms.
        """
        if (answer_goal := self._build_answer_goal(goal, answer)) == FALSE:
            return FALSE
        disabled_ids = set(map(id, disabled_guards))
        return conjoin_formulas(
            [
                answer_goal,
                *(
                    formula
                    for condition, formula in self.get_conditions(answer)
                    if id(condition.guard) not in disabled_ids
                ),
            ]
        )

    def find_assignment(self, goal: Formula, answers: Sequence[str | None]) -> SignalAssignment | None:
        """Finds signal values under which one of `answers` is accepted and `goal` holds.

        Returns:
            The assignment, validated by replay, or None if there is none.

        Raises:
            UndecidedError: On a timeout, or if the assignment fails replay.
        """
        # A goal that is unsatisfiable without the acceptance conditions takes one query for all answers.
        is_satisfiable = cache(
            lambda answer_goal: (
                len(answers) == 1 or find_signal_solution(answer_goal, self.world_solver) is not None
            )
        )
        for answer in answers:
            self.world_solver.budget.reset_deadline()
            if not is_satisfiable(self._build_answer_goal(goal, answer)):
                continue
            if solution := find_signal_solution(self.build_obligation(goal, answer), self.world_solver):
                assignment = SignalAssignment(
                    self.rules, answer, solution.contexts, solution.posterior, solution.signals
                )
                has_contexts = assignment.contexts.keys() >= set(collect_contexts(goal))
                conditions = (
                    build_acceptance_conditions(answer, self.rules, self.thresholds) if answer else []
                )
                require_replayed(
                    has_contexts
                    and assignment.satisfies_formula(goal)
                    and assignment.meets_conditions(conditions)
                )
                return assignment
        return None

    def can_reject(self, guard: Guard) -> bool:
        """Returns whether `guard` can reject an answer that meets the thresholds, ignoring other guards."""
        expanded, names, default_formula = self._expanded_guards[id(guard)]
        is_satisfiable = cache(lambda goal: find_signal_solution(goal, self.world_solver) is not None)
        for answer in filter(None, self.candidates):
            self.world_solver.budget.reset_deadline()
            is_mentioned = not names.isdisjoint(self.rules.taxonomy.lineage[answer])
            violation = negate_formula(
                self._substitute_answer(expanded, answer) if is_mentioned else default_formula
            )
            if not is_satisfiable(violation):  # cached across the answers with the same formula
                continue
            threshold_formulas = [
                formula for condition, formula in self.get_conditions(answer) if not condition.guard
            ]
            if is_satisfiable(conjoin_formulas([violation, *threshold_formulas])):
                return True
        return False

    def find_minimal_core(self, goal: Formula, answers: Sequence[str | None]) -> list[Statement]:
        """Returns a minimal set of rules and guards that makes `goal` unsatisfiable for all `answers`."""

        def is_unsatisfiable(subset: list[Statement]) -> bool:
            subset_ids = set(map(id, subset))
            rules = [rule for rule in self.world_solver.hard_rules if id(rule) in subset_ids]
            disabled_guards = [guard for guard in self.rules.guards if id(guard) not in subset_ids]
            return not any(
                find_signal_solution(
                    self.build_obligation(goal, answer, disabled_guards), self.world_solver, rules
                )
                for answer in answers
            )

        self.world_solver.budget.reset_deadline()
        return shrink_core([*self.rules.guards, *self.world_solver.hard_rules], is_unsatisfiable)

    def attach_example(self, check: Check, assignment: SignalAssignment, goal: Formula = TRUE) -> Check:
        """Adds an assignment to a check as its example.

        Args:
            check: The check to copy.
            assignment: The witness or counterexample.
            goal: A formula whose signals to list, in addition to those of the guards.

        Returns:
            A copy of `check` whose example holds the answer, the contexts and the signal values.
        """
        answer, example = assignment.answer, dict[str, Any](assignment.contexts)
        signals = [*_collect_signals(goal), *self.get_guard_signals(answer)]
        if answer:
            example, signals = {"answer": answer, **example}, [Probability(IsA(answer)), *signals]
        elif self.rules.taxonomy.members:
            example = {"answer": None, **example}
        example |= {show(signal): float(assignment.evaluate_term(signal)) for signal in signals}
        return replace(check, example=example, worlds=assignment.posterior)

    def get_guard_signals(self, answer: str | None) -> dict[Signal, Guard]:
        """Maps each signal that the guards read for `answer` to the first guard that reads it."""
        guard_by_signal: dict[Signal, Guard] = {}
        for condition, formula in self.get_conditions(answer):
            if condition.guard:
                if id(formula) not in self._signal_cache:
                    self._signal_cache[id(formula)] = _collect_signals(formula)
                for signal in self._signal_cache[id(formula)]:
                    guard_by_signal.setdefault(signal, condition.guard)
        return guard_by_signal

    def _build_answer_goal(self, goal: Formula, answer: str | None) -> Formula:
        return conjoin_formulas(
            [self._substitute_answer(goal, answer), make_applicability_condition(goal, self.rules)]
        )

    def _build_conditions(self, answer: str | None) -> list[tuple[AcceptanceCondition, Formula]]:
        """Returns the conditions that can reject `answer`, each with its formula specialized to it."""
        if answer is None:
            return []
        lineage, conditions_with_formulas = self.rules.taxonomy.lineage[answer], []
        for condition in build_acceptance_conditions(answer, self.rules, self.thresholds):
            formula = condition.formula
            if condition.guard:
                expanded, names, default_formula = self._expanded_guards[id(condition.guard)]
                formula = (
                    default_formula
                    if names.isdisjoint(lineage)
                    else self._substitute_answer(expanded, answer)
                )
            if formula != TRUE:
                conditions_with_formulas.append((condition, formula))
        return conditions_with_formulas

    def _substitute_answer(self, formula: Formula, answer: str | None) -> Formula:
        lineage = self.rules.taxonomy.lineage[answer] if answer else ()
        return substitute_atoms(
            formula, lambda atom: Truth(atom.name in lineage) if type(atom) is Answer else atom
        )

    @cached_property
    def _expanded_guards(self) -> Mapping[int, tuple[Formula, set[str], Formula]]:
        """By guard id: the quantified formula, the answers it mentions, and the formula for other answers."""
        guards = {}
        for guard in self.rules.guards:
            expanded = quantify_unset_contexts(guard.formula, self.rules)
            names = {node.name for node in walk_formula(guard.formula) if isinstance(node, Answer)}
            guards[id(guard)] = expanded, names, self._substitute_answer(expanded, None)
        return guards


def _collect_signals(formula: Formula) -> list[Signal]:
    return [node for node in walk_formula(formula) if isinstance(node, Signal)]
