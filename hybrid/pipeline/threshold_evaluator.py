"""Runs the supervisor on a model's stored cross-validation predictions, under any thresholds."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybrid.arrays import Floats, Mask
from hybrid.errors import HybridError
from hybrid.language.acceptance import Thresholds
from hybrid.perception.heads import to_tensors
from hybrid.perception.label_schema import map_classes_to_leaves
from hybrid.pipeline.evidence_builder import EvidenceBuilder
from hybrid.pipeline.fitted import FittedParameters, SplitKind
from hybrid.supervision.engine import DecisionEngine
from hybrid.supervision.risk_control import ErrorCounts
from hybrid.supervision.supervisor import Supervisor


class PredictionOutcomes(NamedTuple):
    """The (R,) decisions for the stored predictions."""

    answers: NDArray[np.str_]  # empty for an abstention
    probabilities: Floats
    is_leaf: Mask
    is_true: Mask

    @property
    def is_answered(self) -> Mask:
        return np.asarray(self.answers != "")

    @property
    def is_group(self) -> Mask:
        return self.is_answered & ~self.is_leaf

    @property
    def is_wrong(self) -> Mask:
        return self.is_answered & ~self.is_true


class ThresholdEvaluator:
    """The R stored predictions, under one rule file."""

    def __init__(
        self, fitted: FittedParameters, engine: DecisionEngine, disabled_heads: Collection[str]
    ) -> None:
        self.rules = rules = engine.rules
        predictions, images = fitted.predictions, fitted.images
        builder = EvidenceBuilder.from_fitted(engine.program, fitted, disabled_heads)
        evidence, signals, likelihoods = builder.build_evidence(to_tensors(predictions.head_outputs), {})
        self.posterior = engine.infer_posterior(evidence, signals)
        self.rejector = builder.build_rejector(
            evidence, likelihoods, predictions.checks, fitted.findings["still"]
        )

        # A vague label is no leaf, though a class that has since become a group still stands for one.
        exact = (*fitted.label_schema.classes, *rules.taxonomy.other_leaves)
        leaves = dict(zip(exact, map_classes_to_leaves(exact, rules.taxonomy), strict=True))
        names = np.array([*(leaves.get(label) or "" for label in fitted.labels), ""])
        self.labels = names[np.append(images.label_indices, [-1])[predictions.image_indices]]
        """(R,) the true leaf; empty for an OOD sample, a vague label or a class that the rules lack."""
        self.held_out: Mask = (self.labels != "") & (predictions.split_kinds == SplitKind.HELD_OUT)
        self.left_out: Mask = (self.labels != "") & (predictions.split_kinds == SplitKind.LEFT_OUT)
        if not self.held_out.any():
            raise HybridError(f"{rules.path}: the model could check none of these classes; fit one for them")
        self.sample_groups = images.sample_groups[predictions.image_indices]
        self.trusted: Mask = self.held_out & ~images.is_suspect[predictions.image_indices]
        """(R,) the held-out rows whose label is not suspect."""

    def compute_outcomes(self, thresholds: Thresholds) -> PredictionOutcomes:
        """Returns the supervisor's decisions, with every rejection that `classify` applies."""
        rejections = partial(self.rejector.build_rejections, thresholds)
        decisions = Supervisor(self.rules, thresholds).decide_answers(self.posterior, rejections)
        lineage = self.rules.taxonomy.lineage
        pairs = zip(decisions, self.labels.tolist(), strict=True)
        return PredictionOutcomes(
            np.array([decision.answer or "" for decision in decisions]),
            np.array([decision.probability or 0.0 for decision in decisions]),
            np.array([decision.status == "known" for decision in decisions]),
            np.array([bool(label) and decision.answer in lineage[label] for decision, label in pairs]),
        )

    def count_errors(self, outcomes: PredictionOutcomes, rows: Mask) -> tuple[ErrorCounts, ErrorCounts]:
        """Returns the errors of `rows` by sample group: among all answers, and among class names alone."""

        def count_by_group(is_answered: Mask) -> ErrorCounts:
            masks = is_answered, is_answered & ~outcomes.is_true
            return ErrorCounts(
                *(np.bincount(self.sample_groups[rows], mask[rows]).astype(float) for mask in masks)
            )

        return count_by_group(outcomes.is_answered), count_by_group(outcomes.is_leaf)
