"""Runs inference on evidence, then the supervisor, to produce verdicts."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np

from hybrid.arrays import Floats
from hybrid.errors import UsageError
from hybrid.language import Rules, ensure_rules
from hybrid.language.acceptance import Thresholds
from hybrid.language.evidence import Evidence, Facts, get_trait_columns, read_cases, read_evidence
from hybrid.language.formulas import Answer, Formula, Signal, collect_contexts, walk_formula
from hybrid.language.rewriting import substitute_values
from hybrid.language.statements import Prior, Statement
from hybrid.reasoning.posterior import Posterior
from hybrid.reasoning.program import Program
from hybrid.supervision.signals import SignalEvaluator, collect_probability_queries
from hybrid.supervision.supervisor import RejectionsByAnswer, Supervisor
from hybrid.verdict import Citation, Verdict

_MAX_LISTED_ITEMS = 3
"""The maximum length of `Verdict.top` and of `Verdict.because`."""
MIN_CITED_EFFECT = 0.05
_DECIMALS = 6


@dataclass(frozen=True)
class NetworkSignals:
    """The signals that a network supplies in addition to its evidence."""

    trait_probabilities: Floats  # (B, V) predictions before calibration
    novelty: Floats  # (B, K) per leaf
    group_novelty: Mapping[str, Floats]  # (B,)
    rejections: RejectionsByAnswer = field(default=lambda answer: [])


class DecisionEngine:
    """A compiled rule file with its supervisor.

    Args:
        rules: The rule file.
        thresholds: A model's fitted thresholds, if any.
    """

    def __init__(self, rules: Rules, thresholds: Thresholds | None = None) -> None:
        self.rules = rules
        self.program = Program(rules)
        self.supervisor = Supervisor(rules, thresholds)
        self._trait_columns = get_trait_columns(rules)

    def infer_posterior(self, evidence: Evidence, network_signals: NetworkSignals | None = None) -> Posterior:
        """Computes the posterior, with every signal that the supervisor reads.

        Args:
            evidence: The log-likelihoods and contexts of B cases.
            network_signals: Trait probabilities and novelty scores, if the evidence comes from a network.

        Returns:
            The posterior of each case.

        Raises:
            TooEntangled: If the rules exceed the compilation budget.
        """
        posterior = self.program.believe(evidence, self.supervisor.probability_queries)
        if network_signals is None:
            return posterior
        top_class_index = self.supervisor.get_top_class_index(posterior)
        class_novelty = np.take_along_axis(network_signals.novelty, top_class_index[:, None], axis=1)[:, 0]
        novelty: dict[str | None, Floats] = {None: class_novelty}
        novelty.update(network_signals.group_novelty.items())
        return replace(
            posterior,
            trait_probabilities=network_signals.trait_probabilities,
            novelty=novelty,
            top_class_index=top_class_index,
        )

    def compute_verdicts(
        self,
        evidence: Evidence,
        names: Sequence[str],
        full_precision: bool = True,
        network_signals: NetworkSignals | None = None,
    ) -> list[Verdict]:
        """Computes a verdict for each case.

        Args:
            evidence: The log-likelihoods and contexts of B cases.
            names: The `input` field of each verdict.
            full_precision: If true, verdicts include `p`. If false, their values are rounded.
            network_signals: Additional signals and rejections, if the evidence comes from a network.

        Returns:
            B verdicts, in input order.

        Raises:
            TooEntangled: If the rules exceed the compilation budget.
        """
        posterior = self.infer_posterior(evidence, network_signals)
        rejections: RejectionsByAnswer = network_signals.rejections if network_signals else lambda answer: []
        # The supervisor rounds too, so that the recorded values satisfy the thresholds and guards.
        decisions = self.supervisor.decide_answers(
            posterior, rejections, None if full_precision else _DECIMALS
        )
        verdicts = [
            Verdict(name, decision.status, decision.answer, decision.probability, decision.reasons)
            for name, decision in zip(names, decisions, strict=True)
        ]
        self._add_probabilities(
            verdicts, posterior if full_precision else _round_posterior(posterior), full_precision
        )
        self._add_citations(verdicts, evidence, full_precision)
        if posterior.impossible.any():
            for case_index, core in self.program.clashes(evidence).items():
                verdicts[case_index].reasons[0].message = str(core)
                verdicts[case_index].because = [make_citation(rule) for rule in core.rules]
        return verdicts

    def evaluate_test(
        self, given: Facts, formula: Formula
    ) -> tuple[bool, dict[Signal | Answer, float | bool]]:
        """Evaluates a `test` statement without a network.

        Args:
            given: The evidence of the test.
            formula: The expectation.

        Returns:
            Whether `formula` holds, and the value of each signal and `answer(…)` atom in it.
        """
        evidence = read_evidence(self.rules, given)
        formula = substitute_values(formula, evidence.contexts[0])
        queries = (*self.supervisor.probability_queries, *collect_probability_queries([formula], self.rules))
        posterior = self.program.believe(evidence, queries)
        signals = SignalEvaluator(self.rules, posterior)
        answer = self.supervisor.decide_answers(posterior)[0].answer
        values: dict[Signal | Answer, float | bool] = {}
        for node in walk_formula(formula):
            if isinstance(node, Answer):
                values[node] = bool(signals.evaluate_formula(node, answer)[0])
            elif isinstance(node, Signal) and not collect_contexts(node):
                values[node] = float(signals.evaluate_term(node)[0])
        return bool(signals.evaluate_formula(formula, answer)[0]), values

    def _add_probabilities(
        self, verdicts: Sequence[Verdict], posterior: Posterior, full_precision: bool
    ) -> None:
        taxonomy, columns = self.rules.taxonomy, list(self._trait_columns.values())
        order = (
            np.argsort(-posterior.leaves, axis=1, kind="stable")[:, :_MAX_LISTED_ITEMS]
            if taxonomy.root
            else None
        )
        trait_posterior = posterior.traits[:, columns]
        usable = np.isfinite(posterior.conflict).tolist()
        rows = zip(
            verdicts,
            usable,
            posterior.trait_probabilities[:, columns].tolist(),
            trait_posterior.tolist(),
            strict=True,
        )
        for index, (verdict, is_usable, predictions, probabilities) in enumerate(rows):
            if not is_usable:
                continue
            verdict.conflict = float(posterior.conflict[index])
            verdict.traits = {
                name: {"seen": prediction, "p": probability}
                for name, prediction, probability in zip(
                    self._trait_columns, predictions, probabilities, strict=True
                )
            }
            if None in posterior.novelty:
                verdict.novelty = float(posterior.novelty[None][index])
        if order is not None:
            top_probabilities = np.take_along_axis(posterior.leaves, order, axis=1)
            for verdict, leaf_indices, probabilities in zip(
                verdicts, order.tolist(), top_probabilities.tolist(), strict=True
            ):
                verdict.top = {
                    taxonomy.leaves[leaf_index]: probability
                    for leaf_index, probability in zip(leaf_indices, probabilities, strict=True)
                    if probability > 0
                }
        if full_precision:
            names = [*taxonomy.names, *self._trait_columns] if taxonomy.root else list(self._trait_columns)
            classes = [SignalEvaluator(self.rules, posterior).class_probabilities] if taxonomy.root else []
            table = np.nan_to_num(np.hstack([*classes, trait_posterior])).tolist()
            for verdict, probabilities in zip(verdicts, table, strict=True):
                verdict.p = dict(zip(names, probabilities, strict=True))

    def _add_citations(self, verdicts: Sequence[Verdict], evidence: Evidence, full_precision: bool) -> None:
        """Cites the statements with the largest effect on the answer or, in a conflict, the top class."""
        leaves = self.rules.taxonomy.leaves
        top_leaves = [leaves[index] for index in evidence.log_class.argmax(axis=1)]
        subjects = [
            verdict.answer or (leaf if leaf and _has_rule_conflict(verdict) else None)
            for verdict, leaf in zip(verdicts, top_leaves, strict=True)
        ]
        has_class_evidence = (evidence.log_class.max(axis=1) > evidence.log_class.min(axis=1)).tolist()
        for verdict, leaf, is_informative in zip(verdicts, top_leaves, has_class_evidence, strict=True):
            if (
                is_informative
                and _has_rule_conflict(verdict)
                and leaf not in self.rules.taxonomy.other_leaves
            ):
                conflict = verdict.reasons[0]
                conflict.message = f"it looks like {leaf}, but the rest of the evidence contradicts that"
        effects = self.program.effects(evidence, subjects)
        magnitudes = np.nan_to_num(np.abs(effects), posinf=1e9).round(_DECIMALS)
        order = np.argsort(-magnitudes, axis=1, kind="stable")[:, :_MAX_LISTED_ITEMS]
        top_effects = np.take_along_axis(effects if full_precision else effects.round(3), order, axis=1)
        for verdict, indices, values in zip(verdicts, order.tolist(), top_effects.tolist(), strict=True):
            verdict.because = [
                make_citation(self.program.statements[index], effect)
                for index, effect in zip(indices, values, strict=True)
                if abs(effect) >= MIN_CITED_EFFECT
            ]


def make_citation(statement: Statement, effect: float = math.inf) -> Citation:
    """Returns a citation of `statement` with its log-odds `effect`. A non-finite effect becomes None."""
    origin = statement.origin
    text = f"prior {origin.text}" if isinstance(statement, Prior) else origin.text
    return Citation(statement.name, origin.file, origin.line, text, effect if math.isfinite(effect) else None)


@overload
def reason(rules: Rules | str | os.PathLike[str], evidence: Facts | None = None) -> Verdict: ...
@overload
def reason(rules: Rules | str | os.PathLike[str], evidence: Iterable[Facts]) -> list[Verdict]: ...
def reason(
    rules: Rules | str | os.PathLike[str], evidence: Facts | Iterable[Facts] | None = None
) -> Verdict | list[Verdict]:
    """Computes verdicts from rules and evidence alone, without a network.

    Args:
        rules: Rules or the path of a rule file.
        evidence: One case or an iterable of cases. A case maps evidence names to values, as `--given` does,
            and may have an `id`.

    Returns:
        A verdict for one case, or a list of verdicts for an iterable.

    Raises:
        RuleError: If the rule file is invalid.
        EvidenceError: If a case has an unknown name or an invalid value.
        UsageError: If a case is not a mapping.

    >>> from hybrid.language import parse_rules
    >>> rules = parse_rules("classes animal {horse, cat}\\ntrait hooves\\nrule hooves -> horse")
    >>> reason(rules, {"hooves": True}).answer
    'horse'
    """
    rules = ensure_rules(rules)
    if evidence is None or isinstance(evidence, Mapping):
        return reason(rules, [evidence or {}])[0]
    items: list[object] = list(evidence)
    cases = [dict(case) for case in items if isinstance(case, Mapping)]
    if len(cases) < len(items):
        raise UsageError('evidence is a mapping, such as {"hooves": True}, or a list of mappings')
    names = [str(case.pop("id", number)) for number, case in enumerate(cases, 1)]
    return DecisionEngine(rules).compute_verdicts(read_cases(rules, cases), names) if cases else []


def _has_rule_conflict(verdict: Verdict) -> bool:
    return bool(verdict.reasons) and verdict.reasons[0].code == "rule_conflict"


def _round_posterior(posterior: Posterior) -> Posterior:
    """Rounds `posterior` for a record. The last bits of a matrix product vary with the batch size."""
    return replace(
        posterior,
        leaves=posterior.leaves.round(_DECIMALS),
        traits=posterior.traits.round(_DECIMALS),
        trait_probabilities=posterior.trait_probabilities.round(_DECIMALS),
        conflict=posterior.conflict.round(_DECIMALS),
        novelty={group: novelty.round(_DECIMALS) for group, novelty in posterior.novelty.items()},
    )
