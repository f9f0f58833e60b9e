"""Chooses a confidence threshold that controls the error rate: Learn-then-Test (Angelopoulos et al., 2021).

The samples are groups of dependent images. The loss of a group is the fraction of wrong answers among its
answers, so every group has the same weight, whatever its size. The risk is the mean loss of the groups that
get an answer. If each group is one image, that is the plain error rate among answers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betainc, ndtri, rel_entr

from hybrid.arrays import Floats

DELTA = 0.05
"""A certificate is false in at most this fraction of fits."""
SIGNIFICANCE = 0.1
"""The level of the one-sided tests that decide whether to raise a threshold that is not certified."""
_Z_SCORE = float(ndtri(1 - SIGNIFICANCE))
_SECOND_START = 0.9


@dataclass(frozen=True)
class ErrorCounts:
    """The (G,) counts of each sample group, under one threshold."""

    answered: Floats
    wrong: Floats

    @property
    def error_rate(self) -> float:
        """Wrong answers over answers, with each image weighted equally."""
        return float(self.wrong.sum() / max(self.answered.sum(), 1))

    @property
    def standard_error(self) -> float:
        """Of `error_rate`, with groups as the samples: the ratio estimator's linearization."""
        residuals = self.wrong - self.error_rate * self.answered
        return float(np.linalg.norm(residuals) / max(self.answered.sum(), 1))

    @property
    def mean_group_loss(self) -> float:
        """The error rate with each answered group weighted equally."""
        has_answer = self.answered > 0
        return float(np.mean(self.wrong[has_answer] / self.answered[has_answer])) if has_answer.any() else 0.0

    def exceeds_risk(self, risk: float, significance: float = SIGNIFICANCE) -> bool:
        """Tests whether the error rate is above `risk`, at the one-sided level `significance`.

        This is the binomial test at Kish's effective sample size, so one wrong burst is one observation.
        """
        if self.error_rate <= risk:
            return False
        size = self.answered.sum() ** 2 / np.square(self.answered).sum()
        wrong = size * self.error_rate
        return bool(betainc(wrong, size - wrong + 1, risk) <= significance)

    def subtract_counts(self, stricter: ErrorCounts) -> ErrorCounts:
        """Returns the answers and errors that a stricter threshold removes."""
        wrong = (self.wrong - stricter.wrong).clip(min=0)
        return ErrorCounts(np.maximum(self.answered - stricter.answered, wrong), wrong)

    def compute_p_value(self, risk: float, growth_factor: float = 1) -> float:
        """Tests the hypothesis that the true risk is above `risk`.

        With n answered groups and a total loss of s, single images get the exact binomial tail
        P(Bin(n, risk) <= s). Larger groups get the Hoeffding-Bentkus bound (Bates et al., 2021),
        min(exp(-n KL(s/n, risk)), e P(Bin(n, risk) <= ceil(s))). The test also fails if the per-image
        `error_rate` is above `risk`, so that small correct groups cannot hide a large wrong one.

        Args:
            risk: The risk to certify.
            growth_factor: Scales n and s, to extrapolate to more groups like these.
        """
        has_answer = self.answered > 0
        if not has_answer.any() or self.error_rate > risk:
            return 1.0
        count = round(has_answer.sum() * growth_factor)
        mean_loss = self.mean_group_loss
        binomial_tail = float(bdtr(math.ceil(round(count * mean_loss, 9)), count, risk))
        if self.answered.max() == 1:
            return binomial_tail
        mean_loss = min(mean_loss, risk)
        divergence = rel_entr(mean_loss, risk) + rel_entr(1 - mean_loss, 1 - risk)
        return min(math.exp(-count * divergence), math.e * binomial_tail)


def certify_threshold(
    thresholds: Sequence[float], counts: Sequence[Sequence[ErrorCounts]], risk: float
) -> int | None:
    """Returns the index of the lowest of the ascending `thresholds` whose `counts` all pass, if any.

    This is the fallback procedure (Wiens, 2003), from the highest threshold down. Half of `DELTA` is spent
    on the highest and half on 0.9, and a test that passes hands its level on. So a threshold that is too
    strict to give enough answers does not end the search.
    """
    restart = max([0, *(index for index, threshold in enumerate(thresholds) if threshold <= _SECOND_START)])
    level, certified = DELTA / 2, None
    for index in reversed(range(len(thresholds))):
        level += DELTA / 2 * (index == restart)
        if all(each.compute_p_value(risk) <= level for each in counts[index]):
            certified = index
        else:
            level = 0
    return certified


def compute_certified_risk(counts: ErrorCounts, threshold_count: int) -> float:
    """Returns the lowest risk, in whole per cent, that holds for a threshold chosen after seeing the data."""
    risks = (percent / 100 for percent in range(1, 100))
    return next((risk for risk in risks if counts.compute_p_value(risk) <= DELTA / threshold_count), 1.0)


def estimate_growth_factor(counts: ErrorCounts, risk: float) -> float | None:
    """Returns how many times as many groups like these would certify `risk`. None if no number would."""
    factors = (1.1**step for step in range(1, 100))
    return next((factor for factor in factors if counts.compute_p_value(risk, factor) <= DELTA / 2), None)


def estimate_threshold(counts: Sequence[Sequence[ErrorCounts]], risk: float) -> int:
    """Returns the index of a threshold for the case that none is certified.

    The target is the lowest threshold whose error rate, plus a margin for chance, is at most `risk`. If
    there is none, it is the lowest within one standard error of the best (Breiman et al., 1984). The
    threshold rises towards the target only while the answers that it removes are significantly worse than
    `risk`. So one confident error, or a wrong label, cannot remove most answers.
    """
    worst = [max(row, key=lambda each: each.error_rate + _Z_SCORE * each.standard_error) for row in counts]
    bounds = [each.error_rate + _Z_SCORE * each.standard_error for each in worst]
    best = int(np.argmin(bounds))
    acceptable = risk if bounds[best] <= risk else bounds[best] + worst[best].standard_error
    target = next(index for index, bound in enumerate(bounds) if bound <= acceptable)
    chosen = 0
    for index in range(1, target + 1):
        pairs = zip(counts[chosen], counts[index], strict=True)
        if any(current.subtract_counts(stricter).exceeds_risk(risk) for current, stricter in pairs):
            chosen = index
    return chosen
