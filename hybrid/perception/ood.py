"""The out-of-distribution (OOD) score: the log-odds that an image shows a fitted class.

It is a logistic combination of detectors, as in Lee et al. (2018), "A Simple Unified Framework for Detecting
Out-of-Distribution Samples and Adversarial Attacks". `docs/benchmarks.md` has the ablation of each term.
"""

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Floats
from hybrid.perception.parameters import CalibrationParameters, HeadOutputs

LOG_ZERO = -1e4  # finite, so that gradients stay finite
MIN_VALIDATED_IMAGES = 4
_QUANTILE_COUNT = 501
_MIN_CLASS_SIZE = 10
"""A smaller class is weighted as if it had this size, so that one image cannot set a threshold."""


def stack_ood_features(outputs: HeadOutputs[Tensor]) -> Tensor:
    """Returns (B, F, 3): the projection, the log distance and the log norm."""
    columns = outputs.normalized_projection, outputs.log_distance, outputs.log_norm[:, None]
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


def compute_in_distribution_logits(
    outputs: HeadOutputs[Tensor], parameters: CalibrationParameters[Tensor]
) -> Tensor:
    """Returns (B, F) the log-odds of each class against an OOD sample.

    s = w0 + w . (projection, log distance, log norm)
          - similarity_penalty * max(0, min_similarity - prototype similarity)
          - corruption_penalty * sigmoid(corruption logit - max_corruption_logit)
    """
    linear = parameters.ood_weights[0] + stack_ood_features(outputs) @ parameters.ood_weights[1:]
    shortfall = (parameters.min_similarity - outputs.prototype_similarity).clamp(min=0)
    corruption = (outputs.corruption_logit - parameters.max_corruption_logit).sigmoid()[:, None]
    return linear - parameters.similarity_penalty * shortfall - parameters.corruption_penalty * corruption


def select_validated_rows(outputs: HeadOutputs[Tensor], class_indices: Tensor) -> Tensor:
    """Returns the rows whose heads were trained on the true class. `class_indices` is -1 to skip a row."""
    rows = (class_indices >= 0).nonzero()[:, 0]
    return rows[outputs.logit[rows, class_indices[rows]].isfinite()]


def fit_novelty_quantiles(
    outputs: HeadOutputs[Tensor], parameters: CalibrationParameters[Tensor], class_indices: Tensor
) -> Floats:
    """Returns the quantiles of the in-distribution logit of held-out images, for their own class.

    Each class has the same total weight. Otherwise large classes would set the threshold, and the images of
    small classes, which score lower, would be rejected far more often.

    Args:
        outputs: R cross-validation predictions.
        parameters: The observation model's weights.
        class_indices: (R,) the true class of each held-out row, and -1 for other rows.
    """
    rows = select_validated_rows(outputs, class_indices)
    # A misclassified image may be mislabelled, and must not widen the region of its class.
    correct = rows[outputs.logit[rows].argmax(1) == class_indices[rows]]
    rows = correct if len(correct) >= MIN_VALIDATED_IMAGES else rows
    logits = compute_in_distribution_logits(outputs, parameters)[rows, class_indices[rows]].numpy()
    classes, order = class_indices[rows].numpy(), logits.argsort()
    weights = (1 / np.bincount(classes)[classes].clip(min=_MIN_CLASS_SIZE))[order]
    # For equal weights these are Weibull's i / (n + 1), which keep the coverage unbiased for few images.
    ranks = (weights.cumsum() + (weights.mean() - weights) / 2) / (weights.sum() + weights.mean())
    # The clip keeps the region from extending to where an OOD sample is more probable than the class.
    quantiles: Floats = np.interp(np.linspace(0, 1, _QUANTILE_COUNT), ranks, logits[order])
    return quantiles.clip(min=0)


def compute_novelty(logits: Floats, quantiles: Floats) -> Floats:
    """Returns 1 - F(logits), where F is the empirical distribution function with these `quantiles`."""
    return 1 - np.interp(logits, quantiles, np.linspace(0, 1, len(quantiles)), left=0)


def compute_pairwise_cosine(prototypes: Tensor, squared_weight_sums: Tensor) -> Tensor:
    """Returns (F,) the weighted mean cosine between two different images of each class.

    It is (|m|^2 - q) / (1 - q), where `prototypes` are the (F, D) weighted means m of unit-length features
    and `squared_weight_sums` the (F,) sums q of the squared weights. A class of one image gets 0.6.
    """
    cosine = (prototypes.square().sum(1) - squared_weight_sums) / (1 - squared_weight_sums)
    return cosine.where(squared_weight_sums < 1 - 1e-9, 0.6).clamp(min=0.05)
