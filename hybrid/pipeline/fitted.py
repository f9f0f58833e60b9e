"""The fitted state of a model. N counts the labelled images, and R the cross-validation predictions."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybrid.arrays import Floats
from hybrid.language import Rules, unparse
from hybrid.language.acceptance import Thresholds
from hybrid.perception.encoders.weights import BackboneSpec
from hybrid.perception.label_schema import LabelSchema
from hybrid.perception.parameters import Array, CalibrationParameters, HeadOutputs, HeadParameters
from hybrid.pipeline.schema import FitMetrics
from hybrid.supervision.certificate import RiskCertificate
from hybrid.supervision.rejections import ImageChecks


class SplitKind(IntEnum):
    HELD_OUT = 0
    """The heads were not trained on the image's sample group."""
    LEFT_OUT = 1
    """They were not trained on its class, so it represents a class without images."""
    OOD = 2
    """The user labelled it as none of the classes."""


class StoredImages(NamedTuple):
    """The images of a fit, without pixels or file names."""

    label_indices: NDArray[np.int32]
    """(N,) into `FittedParameters.labels`; -1 if only traits are labelled."""
    sample_groups: NDArray[np.int32]
    """(N,) equal for images that are not independent."""
    fingerprints: NDArray[np.uint64]
    """(N,) of the pixels; of the file in a model that was fitted in format 1."""
    ood_fingerprints: NDArray[np.uint64]
    is_suspect: NDArray[np.bool_]
    """(N,) whether the label is probably wrong."""


class StoredPredictions(NamedTuple):
    """The outputs of heads that were trained without the image. All thresholds are calibrated on these."""

    head_outputs: HeadOutputs[Array]
    split_kinds: NDArray[np.int8]  # (R,)
    image_indices: NDArray[np.int32]  # (R,) -1 for an out-of-distribution sample
    checks: ImageChecks


@dataclass(frozen=True)
class FittedParameters:
    """All that was fitted to the images. It is valid under any rule file."""

    backbone: BackboneSpec
    label_schema: LabelSchema
    labels: list[str]
    risk: float
    dependence_warning: str | None
    """Why the images cannot support a certificate."""
    findings: FitMetrics
    head_parameters: HeadParameters[Array]
    calibration_parameters: CalibrationParameters[Array]
    novelty_quantiles: Floats
    predictions: StoredPredictions
    images: StoredImages
    regions: str
    """The name of the region proposer of the fit."""
    independent: bool
    """Whether the user stated that images without a date or group are independent."""
    rules_digest: str | None
    """`compute_rules_digest` of the rules of the fit, the only ones that a certificate can cover."""


@dataclass(frozen=True)
class RuleCalibration:
    """All that depends on the rule file."""

    thresholds: Thresholds
    certificate: RiskCertificate
    disabled_heads: dict[str, str]
    """The trait heads that are disabled, each with the cause."""


def compute_fingerprints(digests: Iterable[str]) -> NDArray[np.uint64]:
    """Returns the first 64 bits of each hexadecimal digest."""
    return np.array([int(digest[:16], 16) for digest in digests], dtype=np.uint64)


def compute_rules_digest(rules: Rules) -> str:
    """Returns a hash of the statements that can change a verdict. Comments, claims and tests cannot."""
    return hashlib.sha256(unparse(replace(rules, claims=(), tests=())).encode()).hexdigest()
