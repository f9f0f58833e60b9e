"""The `ImageEncoder` protocol, which each backbone runtime implements.

To add a runtime, write a class that follows the protocol and list it in `registry.ENCODER_TYPES`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from hybrid.perception.encoders.weights import BackboneSpec

type Features = NDArray[np.float32]
type Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class EncoderConfig:
    """The network that an encoder runs, and its resources."""

    spec: BackboneSpec
    weights_directory: Path | None
    """Replaces the hub as the source of the weights."""
    device: str | None
    """A torch device such as `cuda`; None unless the user requested one."""
    cache_directory: Path
    """For files that the encoder derives from the weights. It is specific to `spec` and the encoder type."""

    def locate_weights(self) -> Path:
        """Returns the path of the verified weights. Raises `HybridError` if they are unavailable."""
        return self.spec.locate_weights(self.weights_directory)


class ImageEncoder(Protocol):
    """Maps a batch of images to features.

    Methods are called from several threads at once. An image's result must not depend on the other
    images of its batch.
    """

    identity_tag: ClassVar[str]
    """Part of `Backbone.identity`. Encoders whose features differ, even by rounding, need different tags."""
    thread_count: ClassVar[int]
    """The number of concurrent calls that saturates the hardware."""

    def __init__(self, config: EncoderConfig) -> None:
        """Loads the network. Heavy imports belong here, since a run with cached features never calls it."""

    @staticmethod
    def is_applicable(spec: BackboneSpec, device: str | None) -> bool:
        """Returns whether this encoder can run `spec` on `device`."""

    def compute_features(self, pixels: Pixels) -> Features:
        """Returns (B, D) features for (B, H, W, 3) sRGB pixels."""

    def compute_feature_maps(self, pixels: Pixels) -> Features | None:
        """Returns (B, H', W', D) maps whose spatial mean is the features; None if the network has no maps."""
