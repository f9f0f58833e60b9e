"""The posterior that reasoning passes to supervision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hybrid.arrays import Floats, Indices, Mask
from hybrid.language.formulas import Formula, Value


@dataclass(frozen=True)
class Posterior:
    """The posterior for a batch of cases, with every signal that a guard can read."""

    leaves: Floats  # (B, K); 0 throughout where `impossible`
    traits: Floats  # (B, V); likewise
    trait_probabilities: Floats  # (B, V) before inference, summing to 1 for each trait
    conflict: Floats  # (B,)
    impossible: Mask  # (B,) no world satisfies the evidence
    contexts: Sequence[Mapping[str, Value]]
    formulas: Mapping[Formula, Floats] = field(default_factory=dict)
    """(B,) `p(F)` for each requested formula. These formulas contain no context."""
    novelty: Mapping[str | None, Floats] = field(default_factory=dict)
    """(B,) by `Novelty.group`. Empty without a network, in which case novelty is taken as 0."""
    top_class_index: Indices | None = None
    """(B,) the leaf that `novelty[None]` refers to. Rounded `leaves` all tie at 0 for an OOD sample."""


def snap_to_decimals(probabilities: Floats) -> Floats:
    """Round the `probabilities` that are within a relative 1e-14 of a 9-digit decimal to that decimal.

    Thresholds are short decimals, so an input of 0.9 must still equal 0.9 after `log` and `exp`.

    >>> snap_to_decimals(np.array([0.8999999999999999, 1 / 3, 1e-30])).tolist()
    [0.9, 0.3333333333333333, 1e-30]
    """
    rounded = probabilities.clip(0, 1).round(9)
    return np.where(abs(probabilities - rounded) <= 1e-14 * rounded, rounded, probabilities)
