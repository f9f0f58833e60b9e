"""Decides whether any network output satisfies a goal over signals.

The posterior may be any distribution over the allowed worlds. An encoding with k + 1 weighted worlds for k
`p(…)` terms decides this, but copies every rule k + 1 times and makes z3 explore the permutations of the
copies. Here the arithmetic solver receives no rules. It distributes probability mass over cells, each of
which fixes the truth values of some terms; the initial cell fixes none. Each solution is decomposed into
patterns of truth values, and `WorldSolver` is queried for a world of each pattern. If a pattern has none,
cells are split until its mass can be constrained to 0, and the search continues. It terminates because the
number of patterns is finite.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, pairwise

from hybrid.language.formulas import Formula, IsA, Probability, Signal
from hybrid.language.rewriting import FALSE, conjoin_formulas, make_context_atoms, negate_formula
from hybrid.language.statements import Rule
from hybrid.smt.encoding import (
    World,
    format_assertions,
    format_declarations,
    format_probability_declarations,
    read_values,
)
from hybrid.smt.minimal_core import find_minimal_subset
from hybrid.smt.solver import Solver
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.results import Mixture


@dataclass(frozen=True)
class SignalSolution:
    """Contexts, signal values and a posterior that the supervisor could receive."""

    contexts: World
    """The contexts that are set."""
    signals: Mapping[Signal, Fraction]
    posterior: Mixture


@dataclass(frozen=True, eq=False)
class _Cell:
    fixed_terms: Mapping[Formula, bool]
    mass: str
    term_masses: Mapping[Formula, str]
    """For each term that is not fixed, the symbol of the mass in which it is true."""


def find_signal_solution(
    goal: Formula, world_solver: WorldSolver, active_rules: Sequence[Rule] | None = None
) -> SignalSolution | None:
    """Finds signal values that satisfy a goal.

    Args:
        goal: A formula over signals and contexts.
        world_solver: The solver for the hard rules.
        active_rules: The hard rules to enforce; all by default.

    Returns:
        A solution, or None if `goal` is unsatisfiable.

    Raises:
        UndecidedError: On a timeout.
    """
    return None if goal == FALSE else _CellRefinement(goal, world_solver, active_rules).find_solution()


class _CellRefinement:
    def __init__(self, goal: Formula, world_solver: WorldSolver, active_rules: Sequence[Rule] | None) -> None:
        self._world_solver, self._active_rules = world_solver, active_rules
        self._encoder = world_solver.encoder
        script = (
            format_declarations(self._encoder.contexts)
            + self._encoder.encode_goal(goal)
            + "(declare-const all Real)"
        )
        self._solver = Solver(script + format_assertions(["(= all 1.0)"]), world_solver.budget, reals=True)
        self._signals = self._encoder.signals
        terms = {term.formula: name for term, name in self._signals.items() if isinstance(term, Probability)}
        self._cells = [_Cell({}, "all", terms)]
        self._cell_counter = count()

    def find_solution(self) -> SignalSolution | None:
        while self._solver.is_satisfiable():
            state = read_values(self._encoder.contexts, self._solver.get_boolean_model())
            get_value = self._solver.get_real_model()
            signals = {signal: get_value(name) for signal, name in self._signals.items()}
            posterior = []
            for cell, weight, pattern in self._iter_patterns():
                world = self._world_solver.find_world(
                    conjoin_formulas([*make_context_atoms(state), *_make_literals(pattern)]),
                    self._active_rules,
                )
                if world is None:
                    self._block_pattern(cell, pattern, state)
                    break
                # Unsetting the contexts outside `state` only disables rules, so the world stays allowed.
                posterior.append((weight, {name: world[name] for name in self._encoder.world} | state))
            else:
                return SignalSolution(state, signals, tuple(posterior))
        return None

    def _iter_patterns(self) -> Iterator[tuple[_Cell, Fraction, dict[Formula, bool]]]:
        """Yields weighted patterns that sum to the solution, by partitioning each cell at its term masses."""
        get_value = self._solver.get_real_model()
        for cell in self._cells:
            if mass := get_value(cell.mass):
                term_masses = {term: get_value(symbol) for term, symbol in cell.term_masses.items()}
                for low, high in pairwise(sorted({Fraction(0), mass, *term_masses.values()})):
                    yield (
                        cell,
                        high - low,
                        {**cell.fixed_terms, **{term: high <= term_masses[term] for term in term_masses}},
                    )

    def _block_pattern(self, cell: _Cell, pattern: Mapping[Formula, bool], state: World) -> None:
        """Sets the mass of `pattern` to 0, in every part of `cell` and state that has the same core."""
        literals, context_atoms = _make_literals(pattern), make_context_atoms(state)
        core = find_minimal_subset(
            [*literals, *context_atoms],
            lambda subset: not self._world_solver.has_world(conjoin_formulas(subset), self._active_rules),
        )
        terms = [
            term
            for term, literal in zip(pattern, literals, strict=True)
            if term in cell.term_masses and literal in core
        ]
        # Class terms recur in many cores, so splitting on them first minimizes the cell count.
        terms.sort(key=lambda term: not isinstance(term, IsA))
        for term in terms[:-1]:
            cell = self._split_cell(cell, term)[pattern[term]]
        zero_mass = f"(= {cell.mass} 0.0)"
        if terms:  # the last term needs no split: its mass in the cell is constrained directly
            zero_mass = f"(= {cell.term_masses[terms[-1]]} {'0.0' if pattern[terms[-1]] else cell.mass})"
        condition = self._encoder(conjoin_formulas(atom for atom in context_atoms if atom in core))
        self._solver.add_script(format_assertions([f"(=> {condition} {zero_mass})"]))

    def _split_cell(self, cell: _Cell, term: Formula) -> list[_Cell]:
        """Replaces `cell` with the two cells in which `term` is false and true, and returns them."""
        remaining_terms = [other for other in cell.term_masses if other != term]
        parts = []
        for truth_value in False, True:
            mass = f"cell{next(self._cell_counter)}"
            term_masses = {other: f"{mass}.{index}" for index, other in enumerate(remaining_terms)}
            self._solver.add_script(
                format_probability_declarations([mass])
                + format_probability_declarations(term_masses.values(), mass)
            )
            parts.append(_Cell({**cell.fixed_terms, term: truth_value}, mass, term_masses))
        false_cell, true_cell = parts
        sum_constraints = [
            f"(= {cell.mass} (+ {false_cell.mass} {true_cell.mass}))",
            f"(= {cell.term_masses[term]} {true_cell.mass})",
        ]
        sum_constraints += [
            f"(= {cell.term_masses[other]} "
            f"(+ {false_cell.term_masses[other]} {true_cell.term_masses[other]}))"
            for other in remaining_terms
        ]
        self._solver.add_script(format_assertions(sum_constraints))
        self._cells = [*(other for other in self._cells if other is not cell), *parts]
        return parts


def _make_literals(pattern: Mapping[Formula, bool]) -> list[Formula]:
    return [term if truth_value else negate_formula(term) for term, truth_value in pattern.items()]
