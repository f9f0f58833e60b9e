"""Raises the thresholds of the classes that another class is often mistaken for.

The overall risk is a mean over the fitted mix of classes, and can hide a class that is often wrong.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hybrid.arrays import Mask
from hybrid.language.acceptance import Thresholds
from hybrid.pipeline.threshold_evaluator import PredictionOutcomes, ThresholdEvaluator
from hybrid.supervision.risk_control import ErrorCounts

_SIGNIFICANCE = 0.2
"""Lenient, because a false alarm only turns some class answers into group answers."""
_MIN_WRONG_GROUPS = 3


def choose_class_thresholds(
    evaluator: ThresholdEvaluator,
    thresholds: Thresholds,
    rows: Mask,
    candidates: Sequence[float],
    risk: float,
) -> dict[str, float]:
    """Returns a threshold above `thresholds.confidence` for each class that needs one.

    For each class whose error rate is significantly above `risk`, the classes that it is mistaken for are
    raised, the most frequent first. Each gets the lowest candidate that brings the rate down to `risk`, or
    else the lowest that removes the most errors.

    Args:
        evaluator: The stored predictions.
        thresholds: The thresholds so far.
        rows: (R,) the predictions to calibrate on.
        candidates: Ascending thresholds above `thresholds.confidence`.
        risk: The error rate to aim for in each class.
    """
    base = evaluator.compute_outcomes(thresholds)
    class_rows = [rows & (evaluator.labels == label) for label in np.unique(evaluator.labels[rows])]
    class_rows = [own for own in class_rows if _is_above_risk(evaluator.count_errors(base, own)[0], risk)]
    if not class_rows:
        return {}
    fallback = evaluator.compute_outcomes(replace(thresholds, confidence=2.0))
    class_thresholds: dict[str, float] = {}

    def compute_error_rate(own: Mask, raised: Mapping[str, float]) -> float:
        outcomes = apply_class_thresholds(base, fallback, raised)
        return int(outcomes.is_wrong[own].sum()) / max(int(outcomes.is_answered[own].sum()), 1)

    for own in class_rows:
        for answer, _ in Counter(base.answers[own & base.is_leaf & base.is_wrong].tolist()).most_common():
            current = class_thresholds.get(answer, thresholds.confidence)
            options = [current, *(candidate for candidate in candidates if candidate > current)]
            best = min(
                options,
                key=lambda option: max(risk, compute_error_rate(own, class_thresholds | {answer: option})),
            )
            if best > current:
                class_thresholds[answer] = best
    return dict(sorted(class_thresholds.items()))


def _is_above_risk(counts: ErrorCounts, risk: float) -> bool:
    return int(np.count_nonzero(counts.wrong)) >= _MIN_WRONG_GROUPS and counts.exceeds_risk(
        risk, _SIGNIFICANCE
    )


def apply_class_thresholds(
    base: PredictionOutcomes, fallback: PredictionOutcomes, class_thresholds: Mapping[str, float]
) -> PredictionOutcomes:
    """Returns `base`, with the `fallback` outcome where a class answer is below its threshold."""
    is_rejected = np.zeros(len(base.answers), bool)
    for answer, threshold in class_thresholds.items():
        is_rejected |= (base.answers == answer) & (base.probabilities < threshold)
    return PredictionOutcomes(
        *(np.where(is_rejected, new, old) for old, new in zip(base, fallback, strict=True))
    )
