"""Runs the checks of a rule file in order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from hybrid.language.acceptance import Thresholds
from hybrid.language.formulas import Value
from hybrid.language.rewriting import make_contexts_given
from hybrid.language.statements import Claim, Rules
from hybrid.smt.budget import TimeBudget, UndecidedError
from hybrid.smt.world_solver import WorldSolver
from hybrid.verification.answer_search import AnswerSearch
from hybrid.verification.claims import KNOWN_REGIONS_CHECK, check_claim, check_known_regions, check_tests
from hybrid.verification.consistency import check_consistent
from hybrid.verification.distinguishability import check_distinguishable
from hybrid.verification.lints import check_redundant, check_vacuous
from hybrid.verification.model_rotation import find_necessary_rules
from hybrid.verification.reachability import check_classes
from hybrid.verification.replay import validate_example_worlds
from hybrid.verification.results import Check, VerificationReport, run_check
from hybrid.verification.self_composition import WorldPairSolver
from hybrid.verification.smtlib import write_obligations
from hybrid.verification.soft_rules import compute_effective_probabilities


class CheckSuite:
    """The checks of one rule file.

    Args:
        rules: The rules to verify.
        thresholds: A model's fitted thresholds, or None without a model.
        timeout: The seconds after which a proof is undecided.
    """

    def __init__(self, rules: Rules, thresholds: Thresholds | None, timeout: float) -> None:
        self._rules, self._thresholds, self._budget = rules, thresholds, TimeBudget(timeout)
        self._world_solver = WorldSolver(rules, self._budget)
        self._answer_search = AnswerSearch(self._world_solver, thresholds or Thresholds())

    def run_all_checks(self) -> VerificationReport:
        """Returns a report of the required checks, the advisory checks and the soft rules."""
        required_checks = self.run_required_checks()
        witnesses = [
            check.example for check in required_checks if check.kind == "reachable" and check.example
        ]
        checks = (*required_checks, *self._run_advisory_checks(witnesses))
        return VerificationReport(
            self._rules.path, checks, compute_effective_probabilities(self._world_solver)
        )

    def run_required_checks(self) -> list[Check]:
        """Returns the results of the checks that can fail."""
        proofs = validate_example_worlds(list(self._run_proofs()), self._rules)
        return [*proofs, *check_tests(self._rules, self._thresholds)]

    def check_claim(self, claim: Claim) -> Check:
        """Returns the result of one `prove` or `possible` statement."""
        return check_claim(claim, self._answer_search)

    def export_obligations(self, output_directory: Path) -> None:
        """Writes the proof obligations to `output_directory` as SMT-LIB files."""
        write_obligations(self._answer_search, output_directory, has_thresholds=self._thresholds is not None)

    def _run_proofs(self) -> Iterator[Check]:
        run_with_budget = partial(run_check, self._budget)
        yield run_with_budget(
            Check("consistent", "consistent"), partial(check_consistent, self._world_solver)
        )
        yield from check_classes(self._answer_search)
        if self._thresholds is not None:
            yield run_with_budget(
                Check(KNOWN_REGIONS_CHECK, "prove"), partial(check_known_regions, self._answer_search)
            )
        yield from map(self.check_claim, self._rules.claims)

    def _run_advisory_checks(self, witnesses: Sequence[Mapping[str, Value]]) -> Iterator[Check]:
        pair_solver = WorldPairSolver(self._world_solver)
        if self._rules.taxonomy.members:
            decide = partial(check_distinguishable, self._world_solver, pair_solver, witnesses)
            yield run_check(self._budget, Check("distinguishable", "distinguishable"), decide)
        witnesses = witnesses or self._find_fallback_witnesses()
        necessary_indices = find_necessary_rules(self._rules, witnesses)
        yield from check_redundant(self._world_solver, necessary_indices)
        yield from check_vacuous(self._answer_search, pair_solver, witnesses, necessary_indices)

    def _find_fallback_witnesses(self) -> list[Mapping[str, Value]]:
        """Returns at most one allowed world, for a file whose reachability checks gave no witness."""
        self._budget.reset_deadline()
        with suppress(UndecidedError):
            if world := self._world_solver.find_world(make_contexts_given(self._rules.contexts, self._rules)):
                return [world]
        return []
