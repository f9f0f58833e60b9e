"""The sources of trait probabilities: the fitted linear head, and a user's function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from hybrid.errors import UsageError
from hybrid.language.formulas import Value
from hybrid.language.statements import BOOLEAN
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.perception.parameters import HeadParameters

type TraitFunction = Callable[[ImageFeatures], float | Mapping[Any, float]]


class TraitPredictor(Protocol):
    """Predicts the values of one or more traits."""

    def predict_logits(self, features: Tensor, images: Sequence[ImageFeatures]) -> Tensor:
        """Returns (B, H) logits, with the values of each trait adjacent and in their declared order.

        Args:
            features: (B, D) the backbone's features, possibly with a gradient.
            images: The same B images, with their paths and metadata.
        """


class LinearTraitHead:
    """The trait heads that `fit` trains."""

    def __init__(self, parameters: HeadParameters[Tensor]) -> None:
        self._parameters = parameters

    def predict_logits(self, features: Tensor, images: Sequence[ImageFeatures]) -> Tensor:
        parameters = self._parameters
        return (normalize(features) - parameters.center) @ parameters.trait_weight + parameters.trait_bias


class FunctionTraitPredictor:
    """One trait from a user's function, which returns a probability or a probability for each value."""

    def __init__(self, trait: str, values: Sequence[Value], function: TraitFunction) -> None:
        self._trait, self._values, self._function = trait, tuple(values), function

    def predict_logits(self, features: Tensor, images: Sequence[ImageFeatures]) -> Tensor:
        return features.new_tensor([self._predict_probabilities(image) for image in images]).log()

    def _predict_probabilities(self, image: ImageFeatures) -> list[float]:
        result = self._function(image)
        probabilities: list[float] = []
        if isinstance(result, Mapping):
            by_name = {str(value): float(probability) for value, probability in result.items()}
            if by_name.keys() == set(map(str, self._values)):
                probabilities = [by_name[str(value)] for value in self._values]
        elif self._values == BOOLEAN and np.ndim(result) == 0 and result is not None:
            probabilities = [1 - float(result), float(result)]
        if not (any(probabilities) and all(0 <= probability <= 1 for probability in probabilities)):
            expected = (
                "a probability" if self._values == BOOLEAN else f"a probability for each of {self._values}"
            )
            raise UsageError(
                f"{image.name}: the predictor of {self._trait} returned {result!r}; expected {expected}"
            )
        return probabilities
