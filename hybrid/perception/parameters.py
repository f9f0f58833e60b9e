"""The fitted parameters and the outputs of the heads. A model holds arrays, and computes on tensors.

Importing this module does not import torch. Axes: B images, D features, F fitted classes, T trait heads,
H values of those traits. Fields without a shape are scalars.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

type Array = NDArray[Any]


class HeadParameters[A](NamedTuple):
    """The weights of the heads. They apply to unit-length features less `center`."""

    center: A  # (D,)
    class_weight: A  # (D, F)
    class_bias: A  # (F,)
    trait_weight: A  # (D, H)
    trait_bias: A  # (H,)
    class_means: A  # (F, D)
    whitening: A  # (D, D)
    median_projection: A  # (F,)
    pairwise_cosine: A  # (F,)
    max_log_norm: A
    corruption_weight: A
    """(D + 1,) weights and then a bias, on unit-length features that are not centred."""
    ridge_penalty: A
    cosine_std_offset: A
    """These two regularize `HeadOutputs.prototype_coefficients`."""


class HeadOutputs[A](NamedTuple):
    """The uncalibrated outputs of the heads for a batch."""

    logit: A
    """(B, F) of the class head; -inf for a class that these heads were not trained on."""
    normalized_projection: A
    """(B, F) the projection on the whitened class mean, over its median for the class."""
    log_distance: A
    """(B, F) the log of the Mahalanobis distance to the class mean."""
    prototype_similarity: A
    """(B, F) the mean cosine to the class's images, over their mean pairwise cosine."""
    prototype_coefficients: A
    """(B, F) ridge coefficients on the centred class means, over the standard deviation of the cosines."""
    log_norm: A
    """(B,) the log of the feature norm, at most `HeadParameters.max_log_norm`."""
    corruption_logit: A
    """(B,) the log-odds that the image is corrupted by blur, noise or compression."""
    trait: A
    """(B, H) logits, with the values of each trait adjacent."""


class CalibrationParameters[A](NamedTuple):
    """The weights and constants of the observation model. `docs/supervision.md` has the equations."""

    ood_weights: A
    """(4,) the bias, then the weights of `normalized_projection`, `log_distance` and `log_norm`."""
    softmax_weights: A
    """(2,) the weights of the class logit and the in-distribution logit in P(class | in distribution)."""
    group_weights: A
    """(2,) the bias and the weight of a taxon group's contrast."""
    trait_power: A
    """The exponent of each trait head's likelihood."""
    trait_shifts: A
    """(H,) added to the trait logits for zero-shot suggestions only."""
    min_similarity: A
    similarity_penalty: A
    """The log-odds subtracted for each unit of `prototype_similarity` below `min_similarity`."""
    max_corruption_logit: A
    corruption_penalty: A
    """Above `max_corruption_logit` no group is answered, and a class loses up to this much log-odds."""
    subgroup_penalty: A
    """The log-odds moved from a subgroup of an OOD sample to the group above it."""


def map_arrays(function: Callable[[Any], Any], arrays: NamedTuple) -> Any:
    """Returns a tuple of the same class, with `function` applied to each field."""
    return type(arrays)._make(map(function, arrays))
