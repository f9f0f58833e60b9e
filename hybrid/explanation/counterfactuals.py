"""Counterfactual verdicts. The model evaluates each hypothetical fact as if it came from `--given`."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from hybrid.explanation.results import Counterfactual, Question
from hybrid.io.text import normalize_name
from hybrid.language.evidence import Evidence, Facts
from hybrid.language.formulas import Value
from hybrid.language.statements import Rules
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.pipeline.model import BATCH_SIZE, Model
from hybrid.verdict import Verdict

FACT_PROBABILITIES = (0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
"""Probabilities below 1 that the search tries for a hypothetical fact."""
_CERTAIN_LOG_RATIO = 20.0  # finite log-likelihood ratio of a certain fact, for ranking changes
_MAX_PAIRED_FACTS = 10


class HypotheticalFact(NamedTuple):
    """An assignment of `value` to the trait or context `name`, with a probability."""

    name: str
    value: Value
    probability: float = 1.0

    def to_given_item(self) -> tuple[str, str]:
        """Return the fact as a `--given` name and value.

        >>> HypotheticalFact("hooves", False, 0.9).to_given_item()
        ('hooves', '0.1')
        >>> HypotheticalFact("size", "small", 0.9).to_given_item()
        ('size.small', '0.9')
        """
        if self.probability == 1:
            return self.name, format_fact_value(self.value)
        if isinstance(self.value, bool):
            return self.name, f"{self.probability if self.value else 1 - self.probability:.3g}"
        return f"{self.name}.{self.value}", f"{self.probability:g}"


def format_fact_value(value: Value) -> str:
    """Return `value` in the syntax of `--given`."""
    return str(value).lower() if isinstance(value, bool) else value


def merge_facts(given: Facts, facts: Facts) -> dict[str, object]:
    """Merge two sets of facts.

    Args:
        given: The existing facts.
        facts: New facts, which replace every entry of `given` for the same trait or context.

    Returns:
        The merged facts.
    """
    replaced = set(map(_get_variable_name, facts))
    return {name: value for name, value in given.items() if _get_variable_name(name) not in replaced} | dict(
        facts
    )


def get_stated_variables(rules: Rules, given: Facts) -> set[str]:
    """Return the traits and contexts of `rules` that have a non-empty value in `given`."""
    names = {_get_variable_name(name) for name, value in given.items() if value not in (None, "")}
    return {name for name in (*rules.traits, *rules.contexts) if normalize_name(name) in names}


class CounterfactualSearch:
    """Searches for hypothetical facts that change one image's verdict.

    Args:
        model: The model that produced `verdict`.
        image_features: The image's features.
        given: The user's facts.
        verdict: The verdict under `given`.
    """

    def __init__(self, model: Model, image_features: ImageFeatures, given: Facts, verdict: Verdict) -> None:
        self._model, self._image_features, self._given, self._verdict = model, image_features, given, verdict
        self._variables = {**model.rules.traits, **model.rules.contexts}
        facts = [
            HypotheticalFact(name, value) for name, values in self._variables.items() for value in values
        ]
        self._certain_fact_verdicts = dict(
            zip(facts, self._predict_with_facts([fact] for fact in facts), strict=True)
        )

    def find_smallest_change(self, evidence: Evidence, subject: str) -> Counterfactual | None:
        """Find the fewest facts that change the answer; break ties by the smallest likelihood change.

        Args:
            evidence: The evidence behind the current verdict.
            subject: Pairs are searched only among the facts that change this class's probability most.

        Returns:
            The counterfactual, or None if no single fact or searched pair changes the answer.
        """
        rules = self._model.rules
        if changing_facts := [
            fact
            for fact, verdict in self._certain_fact_verdicts.items()
            if self._has_different_answer(verdict)
        ]:
            uncertain_facts = [
                fact._replace(probability=probability)
                for fact in changing_facts
                if fact.name in rules.traits
                for probability in FACT_PROBABILITIES
            ]
            candidates: list[Sequence[HypotheticalFact]] = [
                [fact] for fact in (*uncertain_facts, *changing_facts)
            ]
        else:
            sign = 1 if self._verdict.status == "known" else -1
            ranked_facts = sorted(
                self._certain_fact_verdicts,
                key=lambda fact: sign * _get_probability(self._certain_fact_verdicts[fact], subject),
            )
            pairs = combinations(ranked_facts[:_MAX_PAIRED_FACTS], 2)
            candidates = [pair for pair in pairs if pair[0].name != pair[1].name]
        candidates.sort(
            key=lambda facts: sum(self._compute_change_magnitude(fact, evidence) for fact in facts)
        )
        for facts, verdict in zip(candidates, self._predict_with_facts(candidates), strict=True):
            if self._has_different_answer(verdict):
                return Counterfactual.from_verdict(_format_given_facts(facts), verdict)
        return None

    def find_best_question(self) -> Question | None:
        """Find the trait or context whose value is expected to increase the answer's depth most.

        The score is Σ_v P(v) max(0, depth(verdict | v) − depth(verdict)). Ties go to the lowest expected
        class entropy Σ_v P(v) H(class | v), which is the highest expected information gain (Lindley, 1956,
        "On a Measure of the Information Provided by an Experiment").

        Returns:
            The question, or None if there is no candidate variable.
        """
        stated_variables = get_stated_variables(self._model.rules, self._given)
        in_conflict = any(reason.code == "rule_conflict" for reason in self._verdict.reasons)
        leaves = self._model.rules.taxonomy.leaves

        def score_question(name: str) -> tuple[float, float]:
            depth_gain = entropy = 0.0
            for value in self._variables[name]:
                verdict = self._certain_fact_verdicts[HypotheticalFact(name, value)]
                probability = (
                    1 / len(self._variables[name])
                    if name in stated_variables
                    else self._get_value_probability(name, value)
                )
                depth_gain += probability * max(
                    0, self._compute_answer_depth(verdict) - self._compute_answer_depth(self._verdict)
                )
                entropy -= probability * sum(
                    p * math.log(p) for leaf in leaves if (p := _get_probability(verdict, leaf)) > 0
                )
            return depth_gain, -entropy

        # A stated variable is a candidate only in a rule conflict, which its value may have caused.
        scores = {
            name: score_question(name)
            for name in self._variables
            if in_conflict or name not in stated_variables
        }
        if not scores:
            return None
        name = max(scores, key=scores.__getitem__)
        facts = [HypotheticalFact(name, value) for value in self._variables[name]]
        outcomes = tuple(
            Counterfactual.from_verdict(_format_given_facts([fact]), self._certain_fact_verdicts[fact])
            for fact in facts
        )
        return Question(name, outcomes, settles=scores[name][0] > 0)

    def _predict_with_facts(self, fact_sets: Iterable[Sequence[HypotheticalFact]]) -> Iterable[Verdict]:
        cases = [merge_facts(self._given, _format_given_facts(facts)) for facts in fact_sets]
        for start in range(0, len(cases), BATCH_SIZE):
            batch = cases[start : start + BATCH_SIZE]
            yield from self._model.predict_from_features(
                [self._image_features] * len(batch), batch, full_precision=True
            )

    def _has_different_answer(self, verdict: Verdict) -> bool:
        return verdict.answer != self._verdict.answer

    def _compute_answer_depth(self, verdict: Verdict) -> float:
        """Return 0 for no answer, 1 for a leaf, and an intermediate value for a taxon group."""
        if verdict.answer is None:
            return 0
        taxonomy = self._model.rules.taxonomy
        return 1 - math.log(len(taxonomy.leaf_ranges[verdict.answer]), len(taxonomy.leaves))

    def _get_value_probability(self, name: str, value: Value) -> float:
        if name in self._model.rules.contexts or not self._verdict.top:
            return 1 / len(self._variables[name])
        if isinstance(value, bool):
            return (
                _get_probability(self._verdict, name) if value else 1 - _get_probability(self._verdict, name)
            )
        return _get_probability(self._verdict, f"{name}.{value}")

    def _compute_change_magnitude(self, fact: HypotheticalFact, evidence: Evidence) -> float:
        """Return the largest change that `fact` makes to the log-likelihood ratio of two values."""
        rules = self._model.rules
        if fact.name in rules.contexts:
            return _CERTAIN_LOG_RATIO
        values = rules.traits[fact.name]
        other_probability = max(
            (1 - fact.probability) / max(len(values) - 1, 1), math.exp(-_CERTAIN_LOG_RATIO)
        )
        new_log_likelihoods = np.log(
            [fact.probability if value == fact.value else other_probability for value in values]
        )
        return float(
            np.ptp(
                new_log_likelihoods
                - evidence.log_trait[0, rules.trait_slices[fact.name]].clip(min=-_CERTAIN_LOG_RATIO)
            )
        )


def _format_given_facts(facts: Iterable[HypotheticalFact]) -> dict[str, str]:
    return dict(map(HypotheticalFact.to_given_item, facts))


def _get_variable_name(name: str) -> str:
    return "_".join(normalize_name(name).split()).partition(".")[0]


def _get_probability(verdict: Verdict, name: str) -> float:
    return (verdict.p or {}).get(name, 0.0)
