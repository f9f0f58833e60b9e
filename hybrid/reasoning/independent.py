"""The layer's fast path, for Boolean traits that are conditionally independent given the class.

This is naive Bayes with soft evidence. With q_kt = P(trait t | class k) and input probabilities r:

    P(k | r) ∝ P(k) · r_k · Π_t (q_kt · r_t + (1 − q_kt) · (1 − r_t))

A class-attribute table has this form. For each trait, q takes a few distinct *levels* across the classes, and
each level after the first costs two matrix products.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Floats, Indices
from hybrid.reasoning.circuit import FLOAT32_LOG_RANGE
from hybrid.reasoning.distribution import CompiledDistribution

_MAX_LEVELS = 4
_MIN_TRAIT_PROBABILITY = 1e-15  # gradients divide by the square of a trait's probability


class IndependentTraitMarginals:
    """Computes all marginals in closed form.

    Args:
        log_odds: (W, T) log-odds of each trait at each level, ascending.
        level_indices: (K, T) level of each trait in each class.
        log_prior: (K,) log prior of each class.
        template: A tensor whose dtype and device are used.
    """

    def __init__(self, log_odds: Floats, level_indices: Indices, log_prior: Floats, template: Tensor) -> None:
        logits = torch.from_numpy(log_odds)
        self._absent, self._present = (
            (-logits).sigmoid().to(template).unbind(),
            logits.sigmoid().to(template).unbind(),
        )
        self._members = [
            torch.from_numpy(level_indices == level).to(template) for level in range(1, len(log_odds))
        ]
        self._log_prior = torch.from_numpy(log_prior).to(template)

    @classmethod
    def from_distribution(cls, distribution: CompiledDistribution, template: Tensor) -> Self | None:
        """Return the fast path for `distribution`, or None if its rules do not have the required form."""
        possible = np.isfinite(distribution.log_prior)
        if not distribution.rules.taxonomy.root or not possible.any():
            return None
        if (class_log_odds := distribution.compute_independent_log_odds()) is None or not class_log_odds.size:
            return None
        class_log_odds[~possible] = class_log_odds[possible.argmax()]
        levels, level_indices = zip(
            *(np.unique(trait, return_inverse=True) for trait in class_log_odds.T), strict=True
        )
        if (width := max(map(len, levels))) > _MAX_LEVELS:
            return None
        log_odds = np.column_stack([np.pad(level, (0, width - len(level)), "edge") for level in levels])
        with torch.inference_mode(False):
            return cls(log_odds, np.column_stack(level_indices), distribution.log_prior, template)

    def __call__(self, probabilities: Tensor) -> Tensor | None:
        """Return (B, K + T) posteriors, or None if an input is too close to 0 or 1 to be stable."""
        classes, traits = (
            part.contiguous() for part in probabilities.tensor_split([len(self._log_prior)], dim=1)
        )
        bounds = torch.stack([*classes.detach().aminmax(), *traits.detach().aminmax()]).tolist()
        tiny = torch.finfo(probabilities.dtype).tiny
        if not (tiny <= bounds[0] <= bounds[1] <= 1 and _MIN_TRAIT_PROBABILITY <= bounds[2] <= bounds[3] < 1):
            return None

        base_likelihood, *other_likelihoods = (
            torch.lerp(*endpoints, traits) for endpoints in zip(self._absent, self._present, strict=True)
        )
        scores = classes.log().add_(self._log_prior)
        for likelihood, members in zip(other_likelihoods, self._members, strict=True):
            log_ratio = (likelihood / base_likelihood).log_()
            if (
                probabilities.dtype == torch.float32
                and log_ratio.detach().abs().sum(1).max() > FLOAT32_LOG_RANGE
            ):
                return None
            scores.addmm_(log_ratio, members.T)
        posterior = scores.softmax(1)

        # The first level has the lowest trait probability, so the other levels add only non-negative terms.
        present = base_ratio = self._present[0] / base_likelihood
        for likelihood, probability, members in zip(
            other_likelihoods, self._present[1:], self._members, strict=True
        ):
            present = torch.addcmul(present, posterior @ members, (probability / likelihood).sub_(base_ratio))
        columns = torch.cat([posterior, present * traits], dim=1)
        columns.detach().clamp_(max=1)  # clamp rounding error without zeroing the gradient
        return columns
