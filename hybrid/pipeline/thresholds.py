"""Calibrates a model's thresholds for one rule file, from its stored predictions. It needs no images."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from hybrid.arrays import Mask
from hybrid.errors import UsageError
from hybrid.io.text import normalize_name
from hybrid.language.acceptance import Thresholds
from hybrid.language.statements import Rules
from hybrid.perception.label_schema import map_classes_to_leaves
from hybrid.pipeline.class_thresholds import choose_class_thresholds
from hybrid.pipeline.fitted import FittedParameters, RuleCalibration, compute_rules_digest
from hybrid.pipeline.threshold_evaluator import PredictionOutcomes, ThresholdEvaluator
from hybrid.pipeline.trait_descriptions import find_contradicted_heads
from hybrid.supervision import risk_control
from hybrid.supervision.certificate import ClassErrorCount, RiskCertificate
from hybrid.supervision.engine import DecisionEngine

REGION_COVERAGE = 0.97
"""A class's known region holds this fraction of its images."""
GROUP_PRECISION = 0.905
"""At least this fraction of the group answers on left-out classes must be true."""
MAX_MARGIN, MARGIN_QUANTILE = 0.03, 0.01
"""The margin threshold is the lower of a fixed value and this quantile of the held-out class answers."""
MIN_CONTRAST = 0.004
"""One grey level."""
_GROUP_CONFIDENCES = (0.75, 0.8, 0.825, 0.85, 0.875, 0.9, 0.95, 0.98, 0.995)
_CONFIDENCES = (0.6, 0.7, 0.75, 0.8, 0.85, 0.875, 0.9, 0.925, 0.95, 0.965, 0.98, 0.99)
_EDITED_RULES = (
    "the rules differ from those of the fit, and each further test on the same held-out images "
    "could pass by chance"
)


def calibrate_thresholds(fitted: FittedParameters, rules: Rules) -> RuleCalibration:
    """Chooses every threshold for `rules`, and measures the result on the held-out predictions.

    Raises:
        UsageError: If `rules` have none of the fitted classes.
    """
    if not any(map_classes_to_leaves(fitted.label_schema.classes, rules.taxonomy)):
        raise UsageError(
            f"{rules.path}: these rules have none of the model's classes, such as "
            f"{fitted.label_schema.classes[0]}; name their model with --model, or fit one for them"
        )
    engine = DecisionEngine(rules)
    disabled_heads = find_contradicted_heads(engine.program, fitted.label_schema)
    evaluator = ThresholdEvaluator(fitted, engine, disabled_heads)
    thresholds = _choose_group_thresholds(
        evaluator, _choose_rejection_thresholds(fitted, evaluator, disabled_heads)
    )

    minimum = float(rules.confidence)
    confidences = [minimum, *(confidence for confidence in _CONFIDENCES if confidence > minimum)]
    candidates = [
        replace(
            thresholds, confidence=confidence, group_confidence=max(confidence, thresholds.group_confidence)
        )
        for confidence in confidences
    ]
    outcomes = [evaluator.compute_outcomes(candidate) for candidate in candidates]
    # Suspect labels count against a certificate, since the model itself chose them.
    counts = [evaluator.count_errors(each, evaluator.held_out) for each in outcomes]
    certified_index = risk_control.certify_threshold(confidences, counts, fitted.risk)
    index = certified_index
    if index is None:
        trusted_counts = [evaluator.count_errors(each, evaluator.trusted) for each in outcomes]
        index = risk_control.estimate_threshold(trusted_counts, fitted.risk)
    rows = evaluator.trusted if certified_index is None else evaluator.held_out
    raised = choose_class_thresholds(evaluator, candidates[index], rows, confidences, fitted.risk)
    thresholds = replace(candidates[index], class_confidences=raised)

    final = evaluator.compute_outcomes(thresholds) if raised else outcomes[index]
    counts[index] = _count_conservatively(evaluator, outcomes[index], final)
    is_certified = risk_control.certify_threshold(confidences, counts, fitted.risk) == index
    certificate = _build_certificate(fitted, evaluator, final, counts[index], is_certified, len(candidates))
    if fitted.dependence_warning:
        certificate = certificate.withdraw_certification(fitted.dependence_warning)
    elif fitted.rules_digest != compute_rules_digest(rules):
        certificate = certificate.withdraw_certification(_EDITED_RULES)
    return RuleCalibration(thresholds, certificate, disabled_heads)


def _count_conservatively(
    evaluator: ThresholdEvaluator, base: PredictionOutcomes, final: PredictionOutcomes
) -> tuple[risk_control.ErrorCounts, risk_control.ErrorCounts]:
    """Class thresholds are chosen on these images: count the answers they cost, not the errors they save."""
    merged = PredictionOutcomes(
        *(np.where(base.is_wrong, old, new) for old, new in zip(base, final, strict=True))
    )
    return evaluator.count_errors(merged, evaluator.held_out)


def _build_certificate(
    fitted: FittedParameters,
    evaluator: ThresholdEvaluator,
    outcomes: PredictionOutcomes,
    counts: Sequence[risk_control.ErrorCounts],
    is_certified: bool,
    threshold_count: int,
) -> RiskCertificate:
    held_out, lineage = evaluator.held_out, evaluator.rules.taxonomy.lineage
    image_count, group_count = int(held_out.sum()), len(np.unique(evaluator.sample_groups[held_out]))
    worst = max(counts, key=lambda each: each.compute_p_value(fitted.risk))
    growth = None if is_certified else risk_control.estimate_growth_factor(worst, fitted.risk)
    bound = (
        1.0
        if is_certified
        else max(risk_control.compute_certified_risk(each, threshold_count) for each in counts)
    )
    has_group = np.array([len(lineage.get(label, ())) > 2 for label in evaluator.labels.tolist()])
    by_class = {}
    for leaf in evaluator.rules.taxonomy.leaves:
        if (rows := held_out & (evaluator.labels == leaf)).any():
            masks = rows, rows & outcomes.is_answered, rows & outcomes.is_wrong
            by_class[leaf] = ClassErrorCount(*(int(mask.sum()) for mask in masks))
    return RiskCertificate(
        risk=fitted.risk,
        certified=is_certified,
        certified_risk=bound if bound < 1 else None,
        more_photos=round(image_count * (growth - 1)) + 1 if growth else None,
        why_not=None if is_certified else _describe_failed_test(counts, fitted.risk, group_count),
        photos=image_count,
        groups=group_count,
        named_right=_compute_fraction(outcomes.is_leaf & outcomes.is_true, held_out) or 0.0,
        error_rate=_compute_fraction(outcomes.is_wrong, held_out & outcomes.is_answered) or 0.0,
        left_out_named=_compute_fraction(outcomes.is_leaf, evaluator.left_out),
        left_out_placed=_compute_fraction(
            outcomes.is_group & outcomes.is_true, evaluator.left_out & has_group
        ),
        by_class=by_class,
        regions=fitted.regions,
    )


def _describe_failed_test(counts: Sequence[risk_control.ErrorCounts], risk: float, group_count: int) -> str:
    """Names the tested error rate that is closest to `risk` or furthest above it."""
    rates = [
        (rate, noun, weighting)
        for each, noun in zip(counts, ("answers", "class answers"), strict=True)
        for rate, weighting in (
            (each.error_rate, ""),
            (each.mean_group_loss, " with each group weighted equally"),
        )
    ]
    rate, noun, weighting = max(rates, key=lambda item: round(item[0], 9))
    if rate >= risk:
        return f"{rate:.1%} of the held-out {noun} are wrong{weighting}"
    return (
        f"{group_count:,} independent groups are too few when {rate:.1%} of the {noun} are wrong{weighting}"
    )


def _choose_rejection_thresholds(
    fitted: FittedParameters, evaluator: ThresholdEvaluator, disabled_heads: Collection[str]
) -> Thresholds:
    """Returns the thresholds that depend on no label."""
    rules, taxonomy = evaluator.rules, evaluator.rules.taxonomy
    fitted_leaves = filter(None, map_classes_to_leaves(fitted.label_schema.classes, taxonomy))
    with_images = {name for leaf in fitted_leaves for name in taxonomy.lineage[leaf]}
    heads = {normalize_name(trait) for trait in fitted.label_schema.traits if trait not in disabled_heads}
    conflicts = evaluator.posterior.conflict[evaluator.held_out]
    thresholds = Thresholds(
        novelty=REGION_COVERAGE,
        conflict=round(float(np.quantile(conflicts, 0.995).clip(0.95, 0.99)), 4),
        contrast=MIN_CONTRAST,
        zero_shot_classes=frozenset(taxonomy.answers) - with_images,
        traits_without_heads=frozenset(trait for trait in rules.traits if normalize_name(trait) not in heads),
    )
    # The scale of a margin depends on the field: the features of blood cells vary less than those of animals.
    margins = evaluator.rejector.margins[evaluator.held_out & evaluator.compute_outcomes(thresholds).is_leaf]
    quantile = np.quantile(margins, MARGIN_QUANTILE, method="lower") if len(margins) else MAX_MARGIN
    return replace(thresholds, margin=min(MAX_MARGIN, float(np.floor(quantile * 1e4) / 1e4)))


def _choose_group_thresholds(evaluator: ThresholdEvaluator, thresholds: Thresholds) -> Thresholds:
    """Returns the lowest thresholds at which group answers on left-out classes reach `GROUP_PRECISION`."""
    taxonomy, minimum = evaluator.rules.taxonomy, float(evaluator.rules.confidence)
    # With no `...` for OOD samples, the posterior must favour some group, and only its region can object.
    is_open = all(not taxonomy.other_leaves.isdisjoint(members) for members in taxonomy.members.values())
    for confidence in (minimum, *(confidence for confidence in _GROUP_CONFIDENCES if confidence > minimum)):
        novelty = 0.9 if is_open else round(1 - confidence, 4)
        thresholds = replace(thresholds, group_confidence=confidence, group_novelty=novelty)
        outcomes = evaluator.compute_outcomes(thresholds)
        precision = _compute_fraction(outcomes.is_true, outcomes.is_group & evaluator.left_out)
        if precision is None or precision >= GROUP_PRECISION:
            break
    return thresholds


def _compute_fraction(mask: Mask, rows: Mask) -> float | None:
    return round(float(mask[rows].mean()), 4) if rows.any() else None
