"""Matches the names of zero-shot classes to the labels of the backbone's pretrained classifier."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from hybrid.arrays import Floats
from hybrid.io.text import normalize_name
from hybrid.language.identifiers import to_identifier
from hybrid.perception.encoders.backbone import Backbone


class PretrainedLabelMatcher:
    """Predicts N class names from features, where the pretrained classifier has a matching label."""

    def __init__(self, backbone: Backbone, names: Sequence[str]) -> None:
        self._weight, self._bias = backbone.load_pretrained_head()
        self._members = np.zeros((len(self._bias), len(names)))
        self._descriptions = backbone.load_pretrained_labels()
        index = _LabelIndex(self._descriptions)
        for column, name in enumerate(names):
            self._members[index.find_labels(name), column] = 1
        self._members /= self._members.sum(1, keepdims=True).clip(min=1)

    def __call__(self, features: Floats) -> Floats:
        """(B, N) probabilities from (B, D) features. They add up to at most 1."""
        if not self._descriptions:  # the backbone has no classifier, or its labels are unknown
            return np.zeros((len(features), self._members.shape[1]))
        probabilities: Floats = softmax(features @ self._weight.T + self._bias, axis=1) @ self._members
        return probabilities

    def predict_label(self, features: Floats) -> str:
        """Returns the pretrained classifier's top label for (D,) features."""
        return self._descriptions[int((self._weight @ features + self._bias).argmax())].partition(",")[0]


class _LabelIndex:
    """Finds the labels that have a name as a synonym, or else as the last word of the first one.

    >>> labels = ["tiger, Panthera tigris", "tiger shark", "red fox", "kit fox", "koala, koala bear"]
    >>> index = _LabelIndex(labels)
    >>> [index.find_labels(name) for name in ("Tiger", "panthera_tigris", "fox", "koala", "bear")]
    [[0], [0], [2, 3], [4], []]
    """

    def __init__(self, descriptions: Sequence[str]) -> None:
        self._exact: dict[str, set[int]] = {}
        self._kinds: dict[str, set[int]] = {}
        for label_index, description in enumerate(descriptions):
            names = [normalize_name(to_identifier(synonym)) for synonym in description.split(",")]
            self._kinds.setdefault(names[0].rpartition("_")[2], set()).add(label_index)
            for name in names:
                self._exact.setdefault(name, set()).add(label_index)

    def find_labels(self, name: str) -> list[int]:
        return sorted(self._exact.get(normalize_name(name)) or self._kinds.get(normalize_name(name)) or [])
