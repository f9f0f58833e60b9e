"""Exports proof obligations as standard SMT-LIB 2 files, for another solver to check.

Each file states its check as a single query, without the search procedures that `hybrid verify` runs around
z3, so agreement validates those procedures too.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from hybrid.errors import HybridError
from hybrid.io.overwrite import can_overwrite, check_overwrite
from hybrid.language import show
from hybrid.language.formulas import Formula, Probability, uses_signals, walk_formula
from hybrid.language.rewriting import (
    TRUE,
    conjoin_formulas,
    disjoin_formulas,
    make_applicability_condition,
    make_conditional_on_contexts,
)
from hybrid.smt.budget import UndecidedError
from hybrid.smt.encoding import (
    FormulaEncoder,
    format_application,
    format_assertions,
    format_declarations,
    format_probability_declarations,
)
from hybrid.verification.answer_search import AnswerSearch
from hybrid.verification.claims import KNOWN_REGIONS_CHECK, get_search_goal, make_outside_region_formula
from hybrid.verification.reachability import make_reachability_goal

_EXPECTED_RESULTS = {
    "consistent": "unsat",
    "reachable": "sat",
    "answerable": "sat",
    "prove": "unsat",
    "possible": "sat",
}
_HEADER_PREFIX = "; hybrid verify:"
_OBLIGATION_FILE_PATTERN = re.compile(rf"\d{{4,}}-({'|'.join(_EXPECTED_RESULTS)})-\w*\.smt2")


def write_obligations(answer_search: AnswerSearch, output_directory: Path, *, has_thresholds: bool) -> None:
    """Writes one file per check that can fail, except `test`, replacing those of an earlier run.

    Args:
        answer_search: The search that supplies the rules and acceptance conditions.
        output_directory: The directory to write to. It is created if missing.
        has_thresholds: Whether to include the `known regions` check of a fitted model.

    Raises:
        UsageError: If a file that `hybrid verify` did not write has the name of an obligation.
        HybridError: If building an obligation times out.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in output_directory.iterdir():
        if _OBLIGATION_FILE_PATTERN.fullmatch(path.name) and can_overwrite(path, _is_obligation):
            path.unlink()
    try:
        obligations = _ObligationEncoder(answer_search).iter_obligations(has_thresholds=has_thresholds)
        for number, (kind, name, script) in enumerate(obligations, 1):
            stem = re.sub(r"\W", "_", name)[:50]
            header = f"{_HEADER_PREFIX} {kind} {name!a} passes if this is {_EXPECTED_RESULTS[kind]}.\n"
            logic = "LRA" if kind == "consistent" else "QF_LRA"
            path = output_directory / f"{number:04}-{kind}-{stem}.smt2"
            check_overwrite(path, _is_obligation, "was not written by hybrid verify", "--smtlib directory")
            path.write_text(f"{header}(set-logic {logic})\n{script}(check-sat)\n", encoding="ascii")
    except UndecidedError as error:
        raise HybridError(f"cannot write the proof obligations: {error}") from None


def _is_obligation(file: BinaryIO) -> bool:
    return file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX.encode()


class _ObligationEncoder:
    def __init__(self, answer_search: AnswerSearch) -> None:
        self._answer_search, self._rules = answer_search, answer_search.rules
        self._hard_formulas = [
            make_conditional_on_contexts(rule.formula, self._rules)
            for rule in answer_search.world_solver.hard_rules
        ]
        self._world_copies: list[tuple[FormulaEncoder, str]] = []
        self._encoder = self._get_world_copy(0)[0]
        self._context_declarations = format_declarations(self._encoder.contexts)

    def iter_obligations(self, *, has_thresholds: bool) -> Iterator[tuple[str, str, str]]:
        """Yields the kind, name and script of each obligation."""
        rules, answer_search, taxonomy = self._rules, self._answer_search, self._rules.taxonomy
        yield "consistent", "consistent", self._encode_inconsistency()
        for leaf in taxonomy.leaves if taxonomy.members else ():
            yield "reachable", leaf, self._encode_world_goal(make_reachability_goal(leaf, rules))
            if leaf not in taxonomy.other_leaves and leaf not in answer_search.thresholds.zero_shot_classes:
                yield "answerable", leaf, self._encode_signal_goals([(leaf, TRUE)])
        if has_thresholds:
            region_goals = (
                (name, make_outside_region_formula(name, rules, answer_search.thresholds))
                for name in taxonomy.answers
            )
            yield "prove", KNOWN_REGIONS_CHECK, self._encode_signal_goals(region_goals)
        for claim in rules.claims:
            if uses_signals(goal := get_search_goal(claim)):
                yield (
                    claim.kind,
                    claim.name,
                    self._encode_signal_goals((answer, goal) for answer in answer_search.candidates),
                )
            else:
                yield (
                    claim.kind,
                    claim.name,
                    self._encode_world_goal(
                        conjoin_formulas([goal, make_applicability_condition(goal, rules)])
                    ),
                )

    def _encode_inconsistency(self) -> str:
        """Returns a script asserting that, in some state of the contexts, every world violates a rule."""
        encodings = self._encoder.world.values()
        allowed = [
            *(constraint for encoding in encodings for constraint in encoding.get_order_constraints()),
            *map(self._encoder, self._hard_formulas),
        ]
        violation = f"(not {format_application('and', allowed)})"
        bound_variables = " ".join(
            f"({literal} Bool)" for encoding in encodings for literal in encoding.order_literals
        )
        return self._context_declarations + format_assertions(
            [f"(forall ({bound_variables}) {violation})" if bound_variables else violation]
        )

    def _encode_world_goal(self, goal: Formula) -> str:
        return (
            self._context_declarations + self._get_world_copy(0)[1] + format_assertions([self._encoder(goal)])
        )

    def _encode_signal_goals(self, goals: Iterable[tuple[str | None, Formula]]) -> str:
        """Returns a script asserting that some answer in `goals` is accepted while its goal holds.

        For k `p(…)` terms, k + 1 weighted worlds realize any values that a posterior can (Carathéodory's
        theorem).
        """
        cases = []
        for answer, goal in goals:
            self._answer_search.world_solver.budget.reset_deadline()
            cases.append(self._answer_search.build_obligation(goal, answer))
        max_term_count = max(
            (len({node for node in walk_formula(case) if isinstance(node, Probability)}) for case in cases),
            default=0,
        )
        copies = {f"weight{index}": self._get_world_copy(index) for index in range(max_term_count + 1)}
        script = [
            self._context_declarations,
            *(text for _, text in copies.values()),
            format_probability_declarations(copies),
        ]
        script += [
            format_assertions([f"(= 1.0 {format_application('+', list(copies))})"]),
            self._encoder.encode_goal(disjoin_formulas(cases)),
        ]
        for signal, symbol in self._encoder.signals.items():
            script.append(f"; {symbol} is {show(signal)!a}\n")
            if isinstance(signal, Probability):
                parts = [
                    f"(ite {encoder(signal.formula)} {name} 0.0)" for name, (encoder, _) in copies.items()
                ]
                script.append(format_assertions([f"(= {symbol} {format_application('+', parts)})"]))
        return "".join(script)

    def _get_world_copy(self, index: int) -> tuple[FormulaEncoder, str]:
        """Returns the encoder and script of world copy `index`. All copies have the same contexts."""
        while len(self._world_copies) <= index:
            encoder = FormulaEncoder(self._rules, suffix=f".{len(self._world_copies)}", portable=True)
            self._world_copies.append(
                (
                    encoder,
                    format_declarations(encoder.world) + format_assertions(map(encoder, self._hard_formulas)),
                )
            )
        return self._world_copies[index]
