"""Leave-one-out attribution of a class's log-odds to traits, rules and priors.

The effect of x is logit P(subject | evidence) − logit P(subject | evidence, with x removed). For a trait this
is its weight of evidence (Good, 1950, "Probability and the Weighing of Evidence").
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit

from hybrid.arrays import Floats, Mask
from hybrid.explanation.results import (
    EvidenceSteps,
    Exclusion,
    RunnerUp,
    StatementInfluence,
    TraitContribution,
)
from hybrid.language.evidence import Evidence
from hybrid.language.statements import Prior
from hybrid.reasoning.program import Program
from hybrid.supervision.engine import MIN_CITED_EFFECT, make_citation

_MAX_EXCLUSION_CANDIDATES = 5


class Attribution:
    """Attributes the posterior of one class or taxon group to the evidence of one image.

    Args:
        program: The compiled rules.
        network_evidence: Evidence from the network alone.
        evidence: The same evidence after the user's facts override it.
        subject: The class or taxon group whose log-odds are attributed.
    """

    def __init__(
        self, program: Program, network_evidence: Evidence, evidence: Evidence, subject: str
    ) -> None:
        self._program, self._rules = program, program.rules
        self._network_evidence, self._evidence, self._subject = network_evidence, evidence, subject
        self._subject_mask = self._make_leaf_mask(subject)

        uniform_class, uniform_traits = (
            np.zeros_like(network_evidence.log_class),
            np.zeros_like(network_evidence.log_trait),
        )
        cases = [
            (uniform_class, uniform_traits),
            (network_evidence.log_class, uniform_traits),
            (network_evidence.log_class, network_evidence.log_trait),
            (evidence.log_class, evidence.log_trait),
        ]
        for columns in self._rules.trait_slices.values():
            cases.append((evidence.log_class, evidence.log_trait.copy()))
            cases[-1][1][:, columns] = 0
        log_class, log_trait = (torch.from_numpy(np.vstack(arrays)) for arrays in zip(*cases, strict=True))
        self._log_posteriors = program.log_posterior(log_class, log_trait, evidence.contexts[0]).numpy()
        """(4 + T, K) log posteriors: one row per `EvidenceSteps` field, then one per omitted trait."""
        self._subject_log_odds = self._compute_log_odds(~self._subject_mask)
        self._is_possible = self._subject_log_odds[3] > -math.inf

    def compute_steps(self) -> EvidenceSteps:
        """Return the subject's probability after each kind of evidence is added."""
        return EvidenceSteps(*np.nan_to_num(expit(self._subject_log_odds[:4])).tolist())

    def compute_trait_contributions(
        self, trait_probabilities: Floats, observed_traits: Collection[str], given_traits: Collection[str]
    ) -> list[TraitContribution]:
        """Compute each observed trait's effect on the subject's log-odds.

        Args:
            trait_probabilities: (V,) probability of each trait value before inference.
            observed_traits: Traits that have a head or a given fact.
            given_traits: Traits that have a given fact.

        Returns:
            The contributions, in descending order of absolute effect.
        """
        contributions = []
        for (trait, columns), effect in zip(
            self._rules.trait_slices.items(), _compute_trait_effects(self._subject_log_odds), strict=True
        ):
            if trait in observed_traits:
                probabilities, values = trait_probabilities[columns], self._rules.traits[trait]
                contributions.append(
                    TraitContribution(
                        trait,
                        values[probabilities.argmax()],
                        float(probabilities.max()),
                        trait in given_traits,
                        effect,
                    )
                )
        return sorted(contributions, key=lambda contribution: -abs(contribution.effect))

    def compute_influences(self) -> list[StatementInfluence]:
        """Compute the effect of each rule and prior on the subject's log-odds.

        Returns:
            Effects of at least `MIN_CITED_EFFECT`, largest absolute value first. Empty if the hard rules
            exclude the subject, which `find_exclusions` reports instead.
        """
        if not self._is_possible:
            return []
        effects, log_odds = (
            self._program.effects(self._evidence, [self._subject])[0],
            self._subject_log_odds[3],
        )
        pairs = zip(self._program.statements, effects.tolist(), strict=True)
        return [
            StatementInfluence(
                "prior" if isinstance(statement, Prior) else "rule",
                make_citation(statement, effect),
                float(expit(log_odds - effect)) if math.isfinite(log_odds) else None,
            )
            for statement, effect in sorted(
                (pair for pair in pairs if abs(pair[1]) >= MIN_CITED_EFFECT), key=lambda pair: -abs(pair[1])
            )
        ]

    def find_runner_up(self, contributions: Collection[TraitContribution]) -> RunnerUp | None:
        """Compare the subject with the most probable leaf outside it.

        Args:
            contributions: The result of `compute_trait_contributions`.

        Returns:
            The runner-up, or None if the subject or every other leaf has zero probability.
        """
        other_log_posteriors = np.where(self._subject_mask, -math.inf, self._log_posteriors[3])
        if not self._is_possible or other_log_posteriors.max() == -math.inf:
            return None
        name = self._rules.taxonomy.leaves[other_log_posteriors.argmax()]
        log_odds = self._compute_log_odds(self._make_leaf_mask(name))
        effects = dict(zip(self._rules.traits, _compute_trait_effects(log_odds), strict=True))
        pairwise = [
            replace(contribution, effect=effects[contribution.trait]) for contribution in contributions
        ]
        strongest = max(pairwise, key=lambda contribution: contribution.effect, default=None)
        prior_effect, class_head_effect, trait_effect = np.diff(log_odds[[0, 1, 3]], prepend=0).tolist()
        strongest = strongest if strongest and strongest.effect >= MIN_CITED_EFFECT else None
        return RunnerUp(
            name,
            math.exp(other_log_posteriors.max()),
            prior_effect,
            class_head_effect,
            trait_effect,
            strongest,
        )

    def find_exclusions(self) -> Iterator[Exclusion]:
        """Yield a minimal unsatisfiable core for each top-scoring class that the hard rules exclude."""
        leaves = np.argsort(-self._network_evidence.log_class[0], kind="stable")[:_MAX_EXCLUSION_CANDIDATES]
        one_hot_log_class = np.where(np.arange(len(self._subject_mask)) == leaves[:, None], 0, -math.inf)
        log_trait, contexts = self._evidence.log_trait, list(self._evidence.contexts)
        cores = self._program.clashes(
            Evidence(
                one_hot_log_class,
                log_trait.repeat(len(one_hot_log_class), 0),
                contexts * len(one_hot_log_class),
            )
        )
        for case_index, core in sorted(cores.items()):
            name = self._rules.taxonomy.leaves[leaves[case_index]]
            facts = tuple(fact for fact in core.facts if fact != name)
            if core.rules:
                yield Exclusion(name, facts, tuple(map(make_citation, core.rules)))

    def _make_leaf_mask(self, name: str) -> Mask:
        taxonomy = self._rules.taxonomy
        return np.isin(np.arange(len(taxonomy.leaves)), taxonomy.leaf_ranges[name])

    def _compute_log_odds(self, alternative_mask: Mask) -> Floats:
        """Return the subject's log-odds against `alternative_mask` per case; NaN if both are impossible."""
        log_subject, log_alternative = (
            np.logaddexp.reduce(self._log_posteriors[:, mask], axis=1)
            for mask in (self._subject_mask, alternative_mask)
        )
        with np.errstate(invalid="ignore"):
            return np.asarray(log_subject - log_alternative)


def _compute_trait_effects(log_odds: Floats) -> list[float]:
    """Return each trait's effect; 0 where the log-odds are equally infinite with and without it."""
    with np.errstate(invalid="ignore"):
        effects: list[float] = np.nan_to_num(
            log_odds[3] - log_odds[4:], posinf=math.inf, neginf=-math.inf
        ).tolist()
    return effects
