"""The schema of `model.json` and of the tensor files.

Every field name in this module is a stored key. Changing one needs a new `FORMAT` and a migration.
"""

from collections.abc import Callable, Mapping
from typing import TypedDict

import msgspec

from hybrid.perception.parameters import Array
from hybrid.supervision.certificate import RiskCertificate

FORMAT = 2


class TraitAccuracy(TypedDict):
    """A head's balanced accuracy. None if too few classes have the trait."""

    held_out: float | None
    left_out: float | None


class ConfusablePair(TypedDict):
    classes: list[str]
    curvature: float
    swapped: float


class Conditioning(TypedDict):
    condition_number: int
    alike: list[ConfusablePair]


class FitMetrics(TypedDict):
    """The metrics of a fit, for the model card."""

    photos: dict[str, int]
    strangers: int
    grouped_by: str
    traits: dict[str, TraitAccuracy]
    conditioning: Conditioning
    still: list[str]
    """The labels in most of whose frames a fixed camera detected no change."""
    unreadable: int
    labelled_twice: int
    duplicates: int
    suspect_labels: int


class BackboneSchema(msgspec.Struct, kw_only=True):
    name: str
    checksum: str
    architecture: str
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classifier: str
    numerics: str
    revision: str | None = None


class StoredLabelSchema(msgspec.Struct, kw_only=True):
    classes: list[str]
    traits: dict[str, list[bool | str]]
    taught: dict[str, dict[str, list[bool | str]]]


class FittedParametersSchema(msgspec.Struct, kw_only=True):
    backbone: BackboneSchema
    vocabulary: StoredLabelSchema
    labels: list[str]
    risk: float
    doubt: str | None
    findings: FitMetrics
    regions: str
    independent: bool
    rules_digest: str | None


class ThresholdsSchema(msgspec.Struct, kw_only=True):
    confidence: float
    class_confidences: dict[str, float]
    group_confidence: float
    novelty: float
    group_novelty: float
    conflict: float
    margin: float
    contrast: float
    without_photos: list[str]
    without_heads: list[str]


class RuleCalibrationSchema(msgspec.Struct, kw_only=True):
    limits: ThresholdsSchema
    assurance: RiskCertificate
    distrusted: dict[str, str]


class ModelSchema(msgspec.Struct, kw_only=True):
    format: int
    learned: FittedParametersSchema
    settings: RuleCalibrationSchema | None
    """None after a migration, until the thresholds are calibrated."""


# The keys of the tensor files, each with the field that it is read into.
HEAD_KEYS = {
    "centre": "center",
    "class_weight": "class_weight",
    "class_bias": "class_bias",
    "trait_weight": "trait_weight",
    "trait_bias": "trait_bias",
    "means": "class_means",
    "whitening": "whitening",
    "typical_reach": "median_projection",
    "pairwise_cosine": "pairwise_cosine",
    "max_log_norm": "max_log_norm",
    "damage": "corruption_weight",
    "ridge_penalty": "ridge_penalty",
    "cosine_std_offset": "cosine_std_offset",
}
OUTPUT_KEYS = {
    "logit": "logit",
    "reach": "normalized_projection",
    "distance": "log_distance",
    "prototype_similarity": "prototype_similarity",
    "likeness": "prototype_coefficients",
    "log_norm": "log_norm",
    "damage": "corruption_logit",
    "trait": "trait",
}
CALIBRATION_KEYS = {
    "ood_weights": "ood_weights",
    "softmax_weights": "softmax_weights",
    "group_weights": "group_weights",
    "trait_power": "trait_power",
    "trait_shifts": "trait_shifts",
    "min_similarity": "min_similarity",
    "similarity_penalty": "similarity_penalty",
    "max_corruption_logit": "max_corruption_logit",
    "corruption_penalty": "corruption_penalty",
    "subgroup_penalty": "subgroup_penalty",
}


def encode_arrays(keys: Mapping[str, str], arrays: object) -> dict[str, Array]:
    """Returns the fields of `arrays` under their stored `keys`."""
    return {key: getattr(arrays, field) for key, field in keys.items()}


def decode_arrays[T](factory: Callable[..., T], keys: Mapping[str, str], stored: Mapping[str, Array]) -> T:
    """The inverse of `encode_arrays`. Raises `KeyError` if a key is missing."""
    return factory(**{field: stored[key] for key, field in keys.items()})
