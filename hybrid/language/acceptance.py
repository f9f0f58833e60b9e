"""The acceptance conditions of an answer, as formulas that the supervisor evaluates and z3 reasons about."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from hybrid.language.formulas import Compare, Conflict, Formula, IsA, Novelty, Number, Probability, Truth
from hybrid.language.statements import Guard, Rules


@dataclass(frozen=True)
class Thresholds:
    """Fitted decision thresholds, applied in addition to the rules' `confidence`. The defaults accept all."""

    confidence: float = 0.0
    group_confidence: float = 0.0
    novelty: float = 1.0
    group_novelty: float = 1.0
    conflict: float = 1.0
    zero_shot_classes: frozenset[str] = frozenset()
    """Classes and taxon groups without training images. They are never the answer."""
    traits_without_heads: frozenset[str] = frozenset()
    """Traits that the network does not predict."""
    class_confidences: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Thresholds above `confidence`, for the classes that another class is often mistaken for."""
    margin: float = 0.0
    """A class is ill-conditioned if a smaller relative change of the features could overturn it."""
    contrast: float = 0.0
    """An image with less contrast is blank."""

    def get_confidence(self, answer: str, is_group: bool) -> float:
        """Returns the fitted minimum posterior probability for `answer`."""
        threshold = self.group_confidence if is_group else self.confidence
        return max(threshold, self.class_confidences.get(answer, 0.0))


@dataclass(frozen=True)
class AcceptanceCondition:
    """A formula that an answer must satisfy, with the `guard` that it comes from, if any."""

    code: Literal["ambiguous", "outside_known_region", "rule_conflict", "no_photos", "guard"]
    """The verdict's reason code if `formula` is false."""
    formula: Formula
    guard: Guard | None = None


def build_acceptance_conditions(
    answer: str, rules: Rules, thresholds: Thresholds
) -> list[AcceptanceCondition]:
    """Builds the conditions under which an answer may be given.

    The supervisor may abstain for further reasons, so proofs over-approximate it: they allow any answer that
    meets these conditions.

    Args:
        answer: One of `rules.taxonomy.answers`.
        rules: The source of the guards and the minimum confidence.
        thresholds: The fitted thresholds.

    Returns:
        Conditions that must each hold for every value of the unset contexts.
    """
    is_group = answer in rules.taxonomy.members
    confidence = max(rules.confidence, _to_fraction(thresholds.get_confidence(answer, is_group)))
    novelty = Novelty(answer if is_group else None)
    novelty_threshold = _to_fraction(thresholds.group_novelty if is_group else thresholds.novelty)
    return [
        AcceptanceCondition(
            "rule_conflict", Compare(Conflict(), "<=", Number(_to_fraction(thresholds.conflict)))
        ),
        AcceptanceCondition("outside_known_region", Compare(novelty, "<=", Number(novelty_threshold))),
        AcceptanceCondition("no_photos", Truth(answer not in thresholds.zero_shot_classes)),
        AcceptanceCondition("ambiguous", Compare(Probability(IsA(answer)), ">=", Number(confidence))),
        *(AcceptanceCondition("guard", guard.formula, guard) for guard in rules.guards),
    ]


def _to_fraction(threshold: float) -> Fraction:
    return Fraction(str(threshold))
