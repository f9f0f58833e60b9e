"""Rejections that depend on the image, and not on the posterior alone. Calibration applies them too."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybrid.arrays import Floats, Indices, Mask
from hybrid.io.text import normalize_name
from hybrid.language.acceptance import Thresholds
from hybrid.supervision.supervisor import Rejection


class ImageChecks(NamedTuple):
    """The (B,) measurements of each image that the rejections read."""

    condition: NDArray[np.floating[Any]]
    """The norm of the gradient of the top leaf's log-odds with respect to the unit-length features."""
    contrast: NDArray[np.floating[Any]]
    has_background: Mask
    """Whether another frame shows the scene. True unless the model was fitted to a fixed camera."""
    has_change: Mask
    """Whether the frame differs from its background. Likewise."""

    def select_rows(self, rows: Indices) -> ImageChecks:
        return ImageChecks(
            self.condition[rows], self.contrast[rows], self.has_background[rows], self.has_change[rows]
        )


@dataclass(frozen=True)
class ImageRejector:
    """Builds the rejections for a batch of images."""

    checks: ImageChecks
    top_leaves: NDArray[np.str_]  # (B,)
    log_odds: Floats  # (B,) of the top leaf
    static_labels: Collection[str]
    """The normalized names that a frame without change may get, such as `empty`."""

    @property
    def margins(self) -> Floats:
        """(B,) the relative change of the features that takes the top leaf to p = 0.5, to first order."""
        return np.asarray(self.log_odds / self.checks.condition.clip(1e-12), np.float64)

    def build_rejections(self, thresholds: Thresholds, answer: str) -> list[Rejection]:
        """Returns the rejections of one answer, each with the mask of the images that it applies to."""
        checks, margins = self.checks, self.margins
        is_static = (
            ~checks.has_change & checks.has_background & (normalize_name(answer) not in self.static_labels)
        )
        is_unstable = (self.top_leaves == answer) & (margins > 0) & (margins < thresholds.margin)
        contrast = checks.contrast.astype(np.float64)
        return [
            Rejection(
                ~checks.has_background,
                "outside_known_region",
                "no other frame shows this scene, so changes in it cannot be detected",
                cause="no_background",
            ),
            Rejection(
                is_static,
                "outside_known_region",
                f"nothing changed in this frame, unlike most frames of {answer}",
                cause="no_change",
            ),
            Rejection(
                contrast < thresholds.contrast,
                "outside_known_region",
                "the image is blank",
                contrast,
                thresholds.contrast,
                "blank_image",
            ),
            Rejection(
                is_unstable,
                "ill_conditioned",
                "a small change of the image would overturn the answer",
                margins.round(6),
                thresholds.margin,
            ),
        ]
