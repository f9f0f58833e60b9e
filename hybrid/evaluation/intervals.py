"""Proportions with confidence intervals that count a sample group of dependent images as one observation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv

from hybrid.arrays import Indices, Mask

_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class Share:
    """A proportion estimate with a 95% confidence interval.

    Attributes:
        count: The number of images with the property.
        of: The total number of images.
        share: `count / of`, or None if `of` is 0.
        low: The lower bound of the interval.
        high: The upper bound of the interval.
    """

    count: int
    of: int
    share: float | None
    low: float
    high: float

    @classmethod
    def from_samples(cls, hits: Mask, sample_groups: Indices) -> Self:
        """Computes the Clopper–Pearson (1934) interval at Kish's (1965) effective sample size.

        For N images in sample groups of sizes mᵢ, n = N² / Σ mᵢ² and k = n · count / N. The bounds are the
        2.5% quantile of Beta(k, n − k + 1) and the 97.5% quantile of Beta(k + 1, n − k).

        This assumes perfect correlation within a group. Estimating the between-group variance gives narrower
        intervals, but they undercover when the sample contains no high-error group.

        Args:
            hits: (N,) whether each image has the property.
            sample_groups: (N,) the sample group id of each image.

        Returns:
            The estimate. Without images its interval is [0, 1].

        >>> hits = np.zeros(100, bool)
        >>> independent = Share.from_samples(hits, np.arange(100))
        >>> grouped = Share.from_samples(hits, np.arange(100) // 10)
        >>> round(independent.high, 3), round(grouped.high, 3)
        (0.036, 0.308)
        """
        count, total = int(hits.sum()), len(hits)
        if not total:
            return cls(0, 0, None, 0.0, 1.0)
        effective_size = total**2 / np.square(np.unique(sample_groups, return_counts=True)[1]).sum()
        successes, failures = effective_size * count / total, effective_size * (total - count) / total
        low = betaincinv(successes, failures + 1, _TAIL_PROBABILITY) if successes else 0
        high = betaincinv(successes + 1, failures, 1 - _TAIL_PROBABILITY) if failures else 1
        return cls(count, total, count / total, float(low), float(high))
