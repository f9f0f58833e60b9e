"""The condition number of the class head's Hessian, and the confusable classes that increase it.

With w an image's weight, x its features and p its probabilities, the softmax Hessian (Böhning, 1992,
"Multinomial Logistic Regression Algorithm") is a sum over pairs of classes:

    WEIGHT_DECAY·I + Σ_{i<j} (e_i − e_j)(e_i − e_j)ᵀ ⊗ Σ_images w·p_i·p_j·x·xᵀ

A well-separated pair contributes almost nothing, so confusable pairs dominate the top eigenvector.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn.functional import one_hot

from hybrid.optim.anadromic import make_hessian_product
from hybrid.perception.parameters import HeadParameters
from hybrid.pipeline.fitted import SplitKind
from hybrid.pipeline.schema import Conditioning
from hybrid.training.cross_validation import CrossValidationOutputs
from hybrid.training.heads import TrainingSet
from hybrid.training.logistic import WEIGHT_DECAY, LogisticObjective

MIN_CONFUSION_RATE = 0.05
"""Two classes are confusable if, on average, this fraction of each one's images is predicted as the other."""
_MIN_IMAGE_COUNT, _MIN_CONFUSION_COUNT = 8, 3
_MAX_REPORTED_PAIRS = 5


def measure_conditioning(
    training_set: TrainingSet,
    heads: HeadParameters[Tensor],
    cross_validation: CrossValidationOutputs,
    labels: Tensor,
    classes: Sequence[str],
) -> Conditioning:
    """Measure the conditioning of the class head.

    Args:
        training_set: The data that `heads` were trained on.
        heads: The fitted heads.
        cross_validation: Held-out outputs, which determine the confusable pairs.
        labels: Class index of each image that `cross_validation` refers to.
        classes: Class names by index.

    Returns:
        The condition number, and the confusable pairs that contribute most to the top eigenvalue.
    """
    objective = training_set.make_class_objective()
    parameters = torch.cat([heads.class_weight * objective.scale, heads.class_bias[None]]).T
    top_eigenvalue, direction = compute_top_eigenpair(objective, parameters)
    curvature_fractions = compute_pair_curvature(objective, parameters, direction) / top_eigenvalue

    held_out = cross_validation.split_kind == SplitKind.HELD_OUT
    confusion_rates = find_confusable_pairs(
        cross_validation.head_outputs.logit[held_out], labels[cross_validation.image_index[held_out]]
    )
    pairs = sorted(confusion_rates, key=lambda pair: -float(curvature_fractions[pair]))[:_MAX_REPORTED_PAIRS]
    return {
        # Adding one vector to every class's weights changes no probability, so the smallest eigenvalue is
        # WEIGHT_DECAY.
        "condition_number": round(top_eigenvalue / WEIGHT_DECAY),
        "alike": [
            {
                "classes": [classes[index] for index in pair],
                "curvature": round(float(curvature_fractions[pair]), 2),
                "swapped": round(confusion_rates[pair], 3),
            }
            for pair in pairs
        ],
    }


def compute_top_eigenpair(objective: LogisticObjective, parameters: Tensor) -> tuple[float, Tensor]:
    """Return the top eigenvalue of the Hessian at `parameters`, and its eigenvector in their shape."""
    product, size = make_hessian_product(parameters, lambda point: objective(point)[1]), parameters.numel()

    def multiply_hessian(vector: Any) -> Any:
        return product(torch.tensor(vector).view(parameters.shape)).numpy().ravel()

    initial_vector = np.random.default_rng(0).normal(size=size)
    values, vectors = eigsh(
        LinearOperator((size, size), multiply_hessian, dtype=float),
        1,
        which="LA",
        v0=initial_vector,
        tol=1e-3,
    )
    return float(values[0]), torch.tensor(vectors).view(parameters.shape)


def compute_pair_curvature(objective: LogisticObjective, parameters: Tensor, direction: Tensor) -> Tensor:
    """Compute each class pair's contribution to the curvature, Σ_images w·p_i·p_j·(s_i − s_j)².

    Args:
        objective: The class head's loss.
        parameters: The parameters, which give the probabilities p.
        direction: A direction in parameter space, which gives the logit changes s.

    Returns:
        A symmetric (F, F) matrix over the F fitted classes.
    """
    probabilities, logit_change = (
        objective.compute_logits(parameters).softmax(0),
        objective.compute_logits(direction),
    )
    weighted = probabilities * objective.weights.T
    squares = (weighted * logit_change.square()) @ probabilities.T
    return squares + squares.T - 2 * (weighted * logit_change) @ (probabilities * logit_change).T


def find_confusable_pairs(logit: Tensor, label: Tensor) -> dict[tuple[int, int], float]:
    """Find class pairs whose confusion rate is at least `MIN_CONFUSION_RATE`.

    The rate of (i, j) is (P(predict j | i) + P(predict i | j)) / 2.

    Args:
        logit: (N, F) held-out class logits.
        label: (N,) class indices; -1 for an image without a class label.

    Returns:
        The confusion rate of each pair (i, j) with i < j.
    """
    is_labelled = (label >= 0) & logit.gather(1, label.clamp(min=0)[:, None])[:, 0].isfinite()
    true_classes, predicted_classes = (
        one_hot(indices[is_labelled], logit.shape[1]).double() for indices in (label, logit.argmax(1))
    )
    counts, image_counts = true_classes.T @ predicted_classes, true_classes.sum(0)
    fractions = counts / image_counts.clamp(min=1)[:, None]
    confusion_rates = (fractions + fractions.T) / 2
    has_support = (counts + counts.T >= _MIN_CONFUSION_COUNT) & (
        image_counts.minimum(image_counts[:, None]) >= _MIN_IMAGE_COUNT
    )
    pairs = (has_support & (confusion_rates >= MIN_CONFUSION_RATE)).triu(1).nonzero().tolist()
    return {(first, second): float(confusion_rates[first, second]) for first, second in pairs}
