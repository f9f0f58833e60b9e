"""Feature extraction with a frozen pretrained network: decoding, caching and prefetch around an encoder."""

import hashlib
import os
import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image, ImageStat

from hybrid.errors import HybridError
from hybrid.io.cache import load_or_build
from hybrid.io.cpu import CPU_COUNT
from hybrid.io.images import (
    Crop,
    ImageSource,
    UnreadableImageError,
    compute_digest,
    get_source_path,
    read_encoder_input,
    read_image,
)
from hybrid.io.paths import get_cache_directory
from hybrid.io.prefetch import map_prefetched
from hybrid.perception.encoders.backends import EncoderConfig, Features, ImageEncoder
from hybrid.perception.encoders.registry import select_encoder_type
from hybrid.perception.encoders.weights import DEFAULT_BACKBONE, NUMERICS_VERSION, BackboneSpec

__all__ = ["DEFAULT_BACKBONE", "Backbone", "BackboneSpec", "Crop", "ImageFeatures", "stack_features"]

SERIALIZATION_VERSION = 2
"""The version of `ImageFeatures.to_bytes`. Caches and journals of another version are not read."""

_PATH_BUFFER_SIZE = 512  # keeps every core busy while the caller imports torch
_IN_MEMORY_BUFFER_SIZE = 2 * CPU_COUNT  # each buffered input holds a whole image
# Existing feature caches and journals are keyed by the hash of this exact text.
_IDENTITY_TEMPLATE = (
    "(BackboneSpec(name='', checksum={spec.checksum!r}, architecture={spec.architecture!r}, "
    "size={spec.size!r}, mean={spec.mean!r}, std={spec.std!r}, classifier={spec.classifier!r}, "
    "numerics={spec.numerics!r}), {encoder_tag})"
)


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    """The backbone's result for one input: either `features` or an `error`."""

    name: str
    """The path as given, or `image 3` for the third input if it has none."""
    features: Features | None = None
    error: str | None = None
    digest: str = ""
    """A hash of the content; empty if the input is unreadable."""
    capture_time: datetime | None = None
    contrast: float = 0.0
    """The standard deviation of brightness, from 0 to 0.5, without the rows of a camera's info banner."""
    pixel_digest: str = ""
    """A hash of the pixels that the network received. Unlike `digest`, it survives a change of metadata."""
    source: ImageSource | None = field(default=None, kw_only=True, compare=False, repr=False)
    """The region that the features describe, if its pixels are still available."""

    def read_image(self, size: int = 224) -> Image.Image:
        """Returns the region in RGB, at most `size` pixels a side.

        Raises:
            UnreadableImageError: If the file has become unreadable, or an image in memory was not kept.
        """
        if self.source is None:
            raise UnreadableImageError(
                f"{self.name}: the pixels were not kept; extract the features with the model that reads them"
            )
        return read_image(self.source, size)

    def to_bytes(self) -> bytes:
        """Serializes a result without an error: one line of JSON metadata, then little-endian float32."""
        assert self.features is not None
        metadata = orjson.dumps([self.capture_time, self.contrast, self.pixel_digest])
        return metadata + b"\n" + self.features.astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, name: str, digest: str, content: bytes) -> Self:
        """Deserializes the output of `to_bytes`, which omits `name` and `digest`."""
        metadata, _, feature_bytes = content.partition(b"\n")
        timestamp, contrast, pixel_digest = orjson.loads(metadata)
        features = np.frombuffer(feature_bytes, "<f4").copy()
        capture_time = timestamp and datetime.fromisoformat(timestamp)
        return cls(name, features, None, digest, capture_time, contrast, pixel_digest)


def stack_features(results: Iterable[ImageFeatures]) -> NDArray[np.float64]:
    """Returns the (B, D) features of `results`, none of which may have an error."""
    return np.array([result.features for result in results], dtype=np.float64)


class Backbone:
    """A pretrained network. Its encoder is loaded when the first image needs it.

    Args:
        spec: Identifies the network.
        weights_directory: Replaces the hub as the source of the weights.
        device: A torch device such as `cuda`. None selects the fastest CPU encoder.

    Raises:
        HybridError: `spec.numerics` is unsupported, or `weights_directory` lacks the weights of `spec`.
    """

    def __init__(
        self,
        spec: BackboneSpec,
        weights_directory: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> None:
        if spec.numerics != NUMERICS_VERSION:
            raise HybridError(
                f"The model's thresholds were calibrated on features of version {spec.numerics!r}, "
                f"but this release computes version {NUMERICS_VERSION!r}. Fit the model again."
            )
        self.spec, self.device = spec, device
        self.weights_directory = None if weights_directory is None else Path(weights_directory)
        if self.weights_directory:
            spec.locate_weights(self.weights_directory)  # a cache hit must not mask a wrong directory
        self._encoder_type = select_encoder_type(spec, device)
        identity_text = _IDENTITY_TEMPLATE.format(spec=spec, encoder_tag=self._encoder_type.identity_tag)
        self.identity = hashlib.sha256(identity_text.encode()).hexdigest()[:16]
        """Equal for backbones that compute the same features."""
        self._cache_directory = get_cache_directory("backbones") / self.identity
        self._encoder_lock = threading.Lock()
        self._encoder: ImageEncoder | HybridError | None = None

    def extract_features(
        self, inputs: Iterable[ImageSource], cache: bool = False
    ) -> Generator[ImageFeatures]:
        """Extracts the features of many images, on all cores.

        Args:
            inputs: The images. They are consumed lazily.
            cache: Whether to use the disk cache, which is keyed by content.

        Yields:
            One result for each input, in order. That of an unreadable input has an `error`.

        Raises:
            HybridError: The weights are unavailable.
        """

        def extract_numbered_input(item: tuple[int, ImageSource]) -> ImageFeatures:
            number, source = item
            return self.extract_image_features(source, get_source_path(source) or f"image {number}", cache)

        for buffer_size, items in groupby(enumerate(inputs, 1), lambda item: _get_buffer_size(item[1])):
            yield from map_prefetched(
                extract_numbered_input,
                items,
                thread_count=self._encoder_type.thread_count,
                buffer_size=buffer_size,
            )

    def extract_image_features(self, source: ImageSource, name: str, cache: bool = False) -> ImageFeatures:
        """Computes one result of `extract_features`, with the given `name`, on the calling thread."""
        try:
            digest = compute_digest(source)
            if not cache:
                return self._encode_image(source, name, digest)
            path = self._cache_directory / f"features-{SERIALIZATION_VERSION}" / digest[:2] / digest
            content = load_or_build(path, lambda: self._encode_image(source, name, digest).to_bytes())
            return ImageFeatures.from_bytes(name, digest, content)
        except UnreadableImageError as error:
            return ImageFeatures(name, error=str(error))

    def compute_feature_map(self, source: ImageSource) -> Features:
        """Returns (H, W, D) cells that tile the whole upright image, and whose mean is its features.

        Raises:
            HybridError: `source` is unreadable, or the network has no feature map.
        """
        pixels = np.asarray(read_encoder_input(source, self.spec.size).image)
        if (feature_maps := self._get_encoder().compute_feature_maps(pixels[None])) is None:
            raise HybridError(f"{self.spec.name} has no feature map: heat maps need a convolutional backbone")
        feature_map: Features = feature_maps[0]
        return feature_map

    def load_pretrained_head(self) -> tuple[Features, Features]:
        """Returns the weight (N, D) and bias (N,) of the published classifier. Without one, N is 0."""

        def extract_head() -> bytes:
            weights = safetensors.numpy.load_file(self.spec.locate_weights(self.weights_directory))
            if (bias := weights.get(f"{self.spec.classifier}.bias")) is not None:
                weight = weights[f"{self.spec.classifier}.weight"]
            else:
                black_image = np.zeros((1, self.spec.size, self.spec.size, 3), np.uint8)
                weight, bias = self._get_encoder().compute_features(black_image)[:0], np.zeros(0)
            return safetensors.numpy.save(
                {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
            )

        head = safetensors.numpy.load(load_or_build(self._cache_directory / "head", extract_head))
        return head["weight"].reshape(head["weight"].shape[:2]), head["bias"]  # a 1 × 1 convolution is 4-D

    def load_pretrained_labels(self) -> list[str]:
        """Returns the comma-separated synonyms of that classifier's N classes, or [] if they are unknown."""

        def find_labels() -> bytes:
            from timm.data import imagenet_info

            subset = imagenet_info.infer_imagenet_subset({"num_classes": len(self.load_pretrained_head()[1])})
            return orjson.dumps(imagenet_info.ImageNetInfo(subset).label_descriptions() if subset else [])

        return list(orjson.loads(load_or_build(self._cache_directory / "names", find_labels)))

    def _encode_image(self, source: ImageSource, name: str, digest: str) -> ImageFeatures:
        decoded = read_encoder_input(source, self.spec.size)
        [features] = self._get_encoder().compute_features(np.asarray(decoded.image)[None])
        contrast = _compute_contrast(decoded.image)
        return ImageFeatures(
            name, features, None, digest, decoded.capture_time, contrast, decoded.pixel_digest
        )

    def _get_encoder(self) -> ImageEncoder:
        with self._encoder_lock:
            if self._encoder is None:
                config = EncoderConfig(self.spec, self.weights_directory, self.device, self._cache_directory)
                try:
                    self._encoder = self._encoder_type(config)
                except HybridError as error:
                    self._encoder = error  # otherwise every queued image would retry the download
            if isinstance(self._encoder, HybridError):
                raise self._encoder
            return self._encoder


def _get_buffer_size(source: ImageSource) -> int:
    image = source.image if isinstance(source, Crop) else source
    return _PATH_BUFFER_SIZE if isinstance(image, str | os.PathLike) else _IN_MEMORY_BUFFER_SIZE


def _compute_contrast(image: Image.Image) -> float:
    middle_rows = image.crop((0, image.height // 10, image.width, image.height - image.height // 10))
    return float(ImageStat.Stat(middle_rows.convert("L")).stddev[0]) / 255
