"""Selects the deepest answer that meets every acceptance condition, and records why others were rejected."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from hybrid.arrays import Floats, Indices, Mask
from hybrid.language.acceptance import AcceptanceCondition, Thresholds, build_acceptance_conditions
from hybrid.language.formulas import Compare, Formula
from hybrid.language.statements import Rules
from hybrid.reasoning.posterior import Posterior
from hybrid.supervision.signals import SignalEvaluator, collect_probability_queries
from hybrid.verdict import Reason, ReasonCause, ReasonCode, Status


@dataclass(frozen=True)
class Rejection:
    """Rejects an answer in the cases of the mask `cases`. The other fields are copied to a `Reason`."""

    cases: Mask  # (B,)
    code: ReasonCode
    message: str
    values: Floats | None = None  # (B,)
    threshold: float | None = None
    cause: ReasonCause | None = None

    def make_reason(self, case_index: int) -> Reason:
        """Returns the reason to record in the verdict of the case at `case_index`."""
        value = None if self.values is None else float(self.values[case_index])
        return Reason(self.code, self.message, value, self.threshold, self.cause)


RejectionsByAnswer = Callable[[str], list[Rejection]]
"""Maps an answer to its rejections other than failed acceptance conditions."""


@dataclass(slots=True)
class Decision:
    """The supervisor's result for one case."""

    status: Status = "unknown"
    answer: str | None = None
    probability: float | None = None
    reasons: list[Reason] = field(default_factory=list)


class Supervisor:
    """Decides the answer from a posterior, independently of images and networks.

    Args:
        rules: The rule file, which supplies the taxonomy, the guards and `confidence`.
        thresholds: A model's fitted thresholds, if any.
    """

    def __init__(self, rules: Rules, thresholds: Thresholds | None = None) -> None:
        self.rules, self.thresholds = rules, thresholds or Thresholds()
        self._get_conditions = cache(
            lambda answer: build_acceptance_conditions(answer, rules, self.thresholds)
        )

    @cached_property
    def probability_queries(self) -> tuple[Formula, ...]:
        """The formulas whose probabilities the guards read from `Posterior.formulas`."""
        return collect_probability_queries((guard.formula for guard in self.rules.guards), self.rules)

    def get_top_class_index(self, posterior: Posterior) -> Indices:
        """Returns the (B,) index in `taxonomy.leaves` of the most probable nameable leaf."""
        if posterior.top_class_index is not None:
            return posterior.top_class_index
        taxonomy = self.rules.taxonomy
        unnameable_leaves = taxonomy.other_leaves | self.thresholds.zero_shot_classes
        is_nameable = [leaf not in unnameable_leaves for leaf in taxonomy.leaves]
        return np.asarray(np.where(is_nameable, posterior.leaves, -1.0).argmax(axis=1))

    def decide_answers(
        self,
        posterior: Posterior,
        rejections: RejectionsByAnswer = lambda answer: [],
        decimals: int | None = None,
    ) -> list[Decision]:
        """Decides each case. A case with non-finite values never gets an answer.

        Args:
            posterior: The posteriors of B cases.
            rejections: Maps an answer to its rejections other than failed acceptance conditions.
            decimals: If set, the conditions are evaluated on signals rounded to this many decimals.

        Returns:
            B decisions, in input order.
        """
        taxonomy, signals = self.rules.taxonomy, SignalEvaluator(self.rules, posterior, decimals)
        decisions = [Decision() for _ in posterior.leaves]
        is_nonfinite = ~posterior.impossible & ~_compute_finite_mask(posterior)
        for case_index in np.flatnonzero(is_nonfinite):
            decisions[case_index].reasons.append(Reason("numerical", "the readings are not finite numbers"))
        for case_index in np.flatnonzero(posterior.impossible):
            decisions[case_index].reasons.append(
                Reason("rule_conflict", "the evidence breaks the rules", 1.0, cause="unsatisfiable")
            )

        undecided = ~is_nonfinite & ~posterior.impossible
        if not taxonomy.root:
            return [
                Decision("known") if is_valid else decision
                for is_valid, decision in zip(undecided, decisions, strict=True)
            ]

        for answer, candidates in self._iter_candidates(signals):
            cases = candidates & undecided
            if not cases.any():
                continue
            accepted = cases.copy()
            for rejection in self._iter_rejections(answer, signals, rejections(answer), accepted):
                for case_index in np.flatnonzero(cases & rejection.cases):
                    _add_reason(decisions[case_index].reasons, rejection.make_reason(int(case_index)))
            status: Status = "partial" if answer in taxonomy.members else "known"
            probability = signals.class_probabilities[:, signals.class_indices[answer]]
            for case_index in np.flatnonzero(accepted):
                decision = decisions[case_index]
                decision.status, decision.answer = status, answer
                decision.probability = float(probability[case_index])
            undecided &= ~accepted

        for decision in decisions:
            if decision.status != "known" and not decision.reasons:
                decision.reasons.append(Reason("ambiguous", "the rules name no class here", cause="no_class"))
        return decisions

    def _iter_candidates(self, signals: SignalEvaluator) -> Iterator[tuple[str, Mask]]:
        """Yields each answer, leaves first, with a mask of the cases in which it is a candidate."""
        taxonomy = self.rules.taxonomy
        top_class_index = self.get_top_class_index(signals.posterior)
        for index in np.unique(top_class_index):
            if (leaf := taxonomy.leaves[index]) not in taxonomy.other_leaves and leaf != taxonomy.root:
                yield leaf, top_class_index == index
        # Groups with probability above 0.5 lie on one path; reverse file order visits the deepest first.
        for group in reversed(taxonomy.groups[1:]):
            yield group, signals.class_probabilities[:, signals.class_indices[group]] > 0.5

    def _iter_rejections(
        self, answer: str, signals: SignalEvaluator, rejections: list[Rejection], accepted: Mask
    ) -> Iterator[Rejection]:
        """Yields every rejection of `answer`, and clears the rejected cases from `accepted` in-place."""
        for rejection in rejections:
            accepted &= ~rejection.cases
        # An unusable image explains the other failures, so it is reported first.
        yield from (rejection for rejection in rejections if rejection.code == "outside_known_region")
        for condition in self._get_conditions(answer):
            if (failed := ~signals.evaluate_formula(condition.formula, answer)).any():
                accepted &= ~failed
                yield self._make_rejection(condition, answer, failed, signals)
        yield from (rejection for rejection in rejections if rejection.code != "outside_known_region")

    def _make_rejection(
        self, condition: AcceptanceCondition, answer: str, cases: Mask, signals: SignalEvaluator
    ) -> Rejection:
        if condition.guard:
            return Rejection(
                cases, "guard", f"the guard {condition.guard.name} forbids it: {condition.guard.origin.text}"
            )
        message = _MESSAGES[condition.code].format(answer)
        if condition.code == "outside_known_region" and answer not in self.rules.taxonomy.members:
            message = f"unlike any class seen in fitting; the likeliest of them is {answer}"
        if not isinstance(condition.formula, Compare):
            return Rejection(cases, condition.code, message)
        values = signals.evaluate_term(condition.formula.left)
        threshold = signals.evaluate_term(condition.formula.right)[0]
        return Rejection(
            cases, condition.code, message, values, float(threshold), _CAUSES.get(condition.code)
        )


_MESSAGES: Mapping[str, str] = {
    "outside_known_region": "unlike any {} seen in fitting",
    "rule_conflict": "what was seen contradicts the rules",
    "no_photos": "{} is known by description alone",
    "ambiguous": "not sure enough of {}",
}


_CAUSES: Mapping[str, ReasonCause] = {
    "outside_known_region": "novelty",
    "rule_conflict": "high_conflict",
    "ambiguous": "low_probability",
}


def _add_reason(reasons: list[Reason], reason: Reason) -> None:
    """Appends `reason` if it is the first for its cause or guard, and so refers to the deepest answer."""
    for existing in reasons:
        is_same_cause = (existing.code, existing.cause) == (reason.code, reason.cause)
        if is_same_cause and (reason.code != "guard" or existing.message == reason.message):
            return
    reasons.append(reason)


def _compute_finite_mask(posterior: Posterior) -> Mask:
    signals = (posterior.conflict, *posterior.formulas.values(), *posterior.novelty.values())
    return np.asarray(
        np.isfinite(
            np.column_stack([posterior.leaves, posterior.traits, posterior.trait_probabilities, *signals])
        ).all(1)
    )
