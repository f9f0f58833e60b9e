"""Satisfiability queries over the worlds that the hard rules allow, in any state of the contexts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from hybrid.language.formulas import Formula
from hybrid.language.rewriting import make_conditional_on_contexts
from hybrid.language.statements import Rule, Rules
from hybrid.smt.budget import TimeBudget
from hybrid.smt.encoding import FormulaEncoder, World, format_assertions, format_declarations, read_values
from hybrid.smt.minimal_core import shrink_core
from hybrid.smt.solver import Solver


class WorldSolver:
    """Loads the hard rules into z3 once, for repeated queries.

    A `goal` is a formula without signals. A context that it does not constrain may have any value or be
    unset. `active_rules` restricts a query to those hard rules; None means all. Every query raises
    `UndecidedError` on a timeout.

    Args:
        rules: The rule file.
        budget: Supplies the timeout of each query.
    """

    def __init__(self, rules: Rules, budget: TimeBudget) -> None:
        self.rules, self.budget = rules, budget
        self.hard_rules = [rule for rule in rules.rules if rule.weight is None]
        self.encoder = FormulaEncoder(rules)
        self._variables = self.encoder.world | self.encoder.contexts
        self._encoded_rules = [
            self.encoder(make_conditional_on_contexts(rule.formula, rules)) for rule in self.hard_rules
        ]
        # Keyed by identity, because duplicate rules compare equal but need separate selectors.
        self._selectors = {id(rule): f"rule{index}" for index, rule in enumerate(self.hard_rules)}
        self._base_solver = Solver(
            format_declarations(self._variables) + format_assertions(self._encoded_rules), budget
        )

    def has_world(self, goal: Formula, active_rules: Sequence[Rule] | None = None) -> bool:
        """Returns whether a world that `active_rules` allow satisfies `goal`."""
        with self._solve_goal(goal, active_rules) as solver:
            return solver is not None

    def find_world(
        self,
        goal: Formula,
        active_rules: Sequence[Rule] | None = None,
        choose_free_value: Callable[[], bool] = bool,
    ) -> World | None:
        """Finds an allowed world that satisfies a goal.

        Args:
            goal: The formula to satisfy.
            active_rules: The hard rules to enforce; all by default.
            choose_free_value: Supplies the value of each Boolean that the solver leaves unassigned.

        Returns:
            The world, or None if `goal` is unsatisfiable.
        """
        with self._solve_goal(goal, active_rules) as solver:
            return (
                read_values(self._variables, solver.get_boolean_model(choose_free_value)) if solver else None
            )

    def find_core(self, goal: Formula, active_rules: Sequence[Rule] | None = None) -> list[Rule]:
        """Returns a subset of `active_rules` that excludes `goal`, which must be unsatisfiable."""
        with self._selector_solver.push_scope(format_assertions([self.encoder(goal)])):
            is_satisfiable = self._selector_solver.is_satisfiable(
                self._get_selectors(self.hard_rules if active_rules is None else active_rules)
            )
            assert not is_satisfiable, "only an unsatisfiable goal has a core"
            indices = sorted(
                int(selector.removeprefix("rule")) for selector in self._selector_solver.get_unsat_core()
            )
        return [self.hard_rules[index] for index in indices]

    def find_minimal_core(self, goal: Formula, active_rules: Sequence[Rule] | None = None) -> list[Rule]:
        """Returns a minimal subset of `active_rules` that excludes `goal`, which must be unsatisfiable."""
        self.budget.reset_deadline()
        return shrink_core(
            self.find_core(goal, active_rules), lambda subset: not self.has_world(goal, subset)
        )

    def assume_rules(self, rules: Sequence[Rule]) -> AbstractContextManager[None]:
        """Enforces `rules` in addition to any explicit `active_rules`, inside the `with` block."""
        return self._selector_solver.push_scope(format_assertions(self._get_selectors(rules)))

    @cached_property
    def _selector_solver(self) -> Solver:
        """A second solver, in which each rule is enforced only if its selector literal is true."""
        commands = (
            f"(declare-const rule{index} Bool)(assert (=> rule{index} {term}))"
            for index, term in enumerate(self._encoded_rules)
        )
        return Solver(format_declarations(self._variables) + "".join(commands), self.budget)

    def _get_selectors(self, rules: Sequence[Rule]) -> list[str]:
        return [self._selectors[id(rule)] for rule in rules]

    @contextmanager
    def _solve_goal(self, goal: Formula, active_rules: Sequence[Rule] | None) -> Iterator[Solver | None]:
        solver = self._base_solver if active_rules is None else self._selector_solver
        with solver.push_scope(format_assertions([self.encoder(goal)])):
            yield solver if solver.is_satisfiable(self._get_selectors(active_rules or ())) else None
