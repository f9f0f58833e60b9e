"""Trains a head to detect corrupted images, so that they are not answered with a taxon group."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from hybrid.io.images import ImageSource, UnreadableImageError, read_image
from hybrid.perception.encoders.backbone import Backbone, stack_features
from hybrid.training.logistic import LogisticObjective, minimize_objective

_SAMPLE_COUNT = 48


def apply_blur(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def add_noise(image: Image.Image, deviation: float) -> Image.Image:
    pixels = np.asarray(image)
    noisy = pixels + np.random.default_rng(0).normal(0, deviation, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def apply_jpeg_compression(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def fit_corruption_head(sources: Sequence[ImageSource], features: Tensor, backbone: Backbone) -> Tensor:
    """Returns (D + 1,) logistic weights and a bias, trained on corrupted copies of a few of the images."""
    step = max(len(sources) // _SAMPLE_COUNT, 4)
    copies = stack_features(
        backbone.extract_features(_generate_corrupted_copies(sources[::step], backbone.spec.size), cache=True)
    )
    if not len(copies):
        return torch.cat([features.new_zeros(features.shape[1]), features.new_tensor([-20])])
    unit = normalize(torch.cat([features, torch.from_numpy(copies)]))
    is_corrupted = (torch.arange(len(unit)) >= len(features)).long()
    weights = 0.5 / is_corrupted.bincount()[is_corrupted, None].double()
    weight, bias = minimize_objective(
        LogisticObjective(unit - unit.mean(0), one_hot(is_corrupted).bool(), weights, [2])
    )
    axis = weight.diff()[:, 0]
    return torch.cat([axis, bias.diff() - unit.mean(0) @ axis])


def _generate_corrupted_copies(sources: Sequence[ImageSource], size: int) -> Iterator[Image.Image]:
    for source in sources:
        with suppress(UnreadableImageError):
            image = read_image(source, size).resize((size, size))
            yield from (apply_blur(image, 5), add_noise(image, 70), apply_jpeg_compression(image, 5))
