"""Linear heads on the backbone's features. `hybrid.perception.parameters` names the axes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hybrid.perception.parameters import HeadOutputs, HeadParameters, map_arrays
from hybrid.perception.trait_predictors import LinearTraitHead


def to_tensors(arrays: NamedTuple) -> Any:
    """Converts each array of a parameter or output tuple to a float64 tensor."""
    return map_arrays(lambda array: torch.from_numpy(np.array(array, np.float64)), arrays)


def to_arrays(tensors: NamedTuple, dtype: type[np.floating[Any]]) -> Any:
    """Converts each tensor of a parameter or output tuple to an array for storage."""
    return map_arrays(lambda tensor: tensor.numpy().astype(dtype, order="C"), tensors)


class Heads:
    """Computes the class logits, the trait logits and the inputs of the OOD score."""

    def __init__(self, parameters: HeadParameters[Tensor]) -> None:
        self.parameters = parameters
        self._trait_head = LinearTraitHead(parameters)
        self._whitened_means = parameters.class_means @ parameters.whitening
        self._directions = normalize(parameters.class_means)
        identity = torch.eye(len(self._directions), dtype=self._directions.dtype)
        self._gram = self._directions @ self._directions.T + parameters.ridge_penalty * identity

    def compute_outputs(self, features: Tensor) -> HeadOutputs[Tensor]:
        """Returns the outputs for (B, D) `features`, differentiably.

        For x = features / |features| - center, class mean m and within-class covariance S, the projection
        is x' S^-1 m, and the squared Mahalanobis distance is (x - m)' S^-1 (x - m).
        """
        parameters, unit = self.parameters, normalize(features)
        centred = unit - parameters.center
        whitened = centred @ parameters.whitening
        projection = whitened @ self._whitened_means.T
        squared_distance = (
            whitened.square().sum(1, keepdim=True) - 2 * projection + self._whitened_means.square().sum(1)
        )
        # Ridge regression credits similar classes once, where plain cosines would credit each in full.
        cosines = normalize(centred) @ self._directions.T
        coefficients = torch.linalg.solve(self._gram, cosines, left=False)
        prototypes = parameters.class_means + parameters.center
        return HeadOutputs(
            logit=centred @ parameters.class_weight + parameters.class_bias,
            normalized_projection=projection / parameters.median_projection,
            log_distance=squared_distance.clamp(min=1e-6).log() / 2,
            prototype_similarity=unit @ prototypes.T / parameters.pairwise_cosine,
            prototype_coefficients=coefficients
            / (cosines.std(1, keepdim=True) + parameters.cosine_std_offset),
            log_norm=features.norm(dim=1).log().minimum(parameters.max_log_norm),
            corruption_logit=unit @ parameters.corruption_weight[:-1] + parameters.corruption_weight[-1],
            trait=self._trait_head.predict_logits(features, ()),
        )
