"""Max-shifted log-likelihoods, which are the input of a circuit."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Floats, Indices, Mask
from hybrid.errors import UsageError
from hybrid.language.evidence import Evidence
from hybrid.language.statements import Rules
from hybrid.reasoning.circuit import LOG_ZERO


class NormalizedEvidence:
    """Log-likelihoods shifted so that the maximum over classes, and over each trait's values, is 0.

    Args:
        rules: The rule file that defines the K classes and V trait values.
        evidence: (B, K) and (B, V) log-likelihoods.

    Raises:
        UsageError: The shapes of `evidence` do not match `rules`.
    """

    def __init__(self, rules: Rules, evidence: Evidence) -> None:
        self._rules = rules
        log_class, log_trait = (
            np.asarray(log_values, float) for log_values in (evidence.log_class, evidence.log_trait)
        )
        case_count, leaf_count, value_count = (
            len(evidence.contexts),
            len(rules.taxonomy.leaves),
            len(rules.trait_values),
        )
        if (log_class.shape, log_trait.shape) != ((case_count, leaf_count), (case_count, value_count)):
            raise UsageError(
                "these rules need evidence of shapes "
                f"{case_count, leaf_count} and {case_count, value_count}, "
                f"not {log_class.shape} and {log_trait.shape}"
            )
        self.is_invalid: Mask = ~(np.hstack([log_class, log_trait]).max(axis=1) < np.inf)
        """(B,) cases with a NaN or +inf. Their evidence is made uniform, so it cannot affect other cases."""
        if self.is_invalid.any():
            log_class, log_trait = (
                np.where(self.is_invalid[:, None], 0, log_values) for log_values in (log_class, log_trait)
            )
        self.log_class = _subtract_max(log_class, log_class.max(axis=1, keepdims=True))
        self.log_trait = _subtract_max(log_trait, _reduce_per_trait(np.maximum, rules, log_trait))

    @cached_property
    def trait_probabilities(self) -> Floats:
        """(B, V) likelihoods normalized per trait; NaN for invalid cases."""
        probabilities = self.normalize_per_trait(self._rules, np.exp(self.log_trait))
        probabilities[self.is_invalid] = np.nan
        return probabilities

    def to_tensors(self, case_indices: Indices) -> tuple[Tensor, Tensor]:
        """Return the (K, B) class and (V, B) trait log-likelihoods of `case_indices`."""
        log_class, log_trait = (
            torch.from_numpy(log_values[case_indices]) for log_values in (self.log_class, self.log_trait)
        )
        return log_class.T.contiguous(), log_trait.T.contiguous()

    @staticmethod
    def normalize_per_trait(rules: Rules, weights: Floats) -> Floats:
        """Divide (B, V) `weights` by each trait's total, so that a certain value is exactly 1."""
        total = _reduce_per_trait(np.add, rules, weights)
        return weights / np.where(total > 0, total, 1)


def _subtract_max(log_values: Floats, log_max: Floats) -> Floats:
    with np.errstate(over="ignore"):  # a difference that overflows is clamped to LOG_ZERO
        shifted: Floats = np.maximum(log_values - np.where(log_max > -np.inf, log_max, 0), LOG_ZERO)
    return shifted


def _reduce_per_trait(reduction: np.ufunc, rules: Rules, values: Floats) -> Floats:
    """Replace each entry of (B, V) `values` by `reduction` over its trait's entries."""
    starts = np.array([columns.start for columns in rules.trait_slices.values()], dtype=np.intp)
    reduced: Floats = reduction.reduceat(values, starts, axis=1)
    return reduced.repeat(np.diff(starts, append=values.shape[1]), axis=1)
