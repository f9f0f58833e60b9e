"""Selects the images of a fit: readable, without copies, and in an order that depends on content alone."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid.datasets.labels import OOD_LABEL, LabelledImage
from hybrid.errors import HybridError
from hybrid.perception.encoders.backbone import ImageFeatures

logger = logging.getLogger(__name__)

type _Pair = tuple[LabelledImage, ImageFeatures]


@dataclass(frozen=True)
class SelectedImages:
    images: Sequence[LabelledImage]
    features: Sequence[ImageFeatures]
    ood_features: Sequence[ImageFeatures]
    unreadable_count: int
    duplicate_count: int
    conflict_count: int
    """The number of images that have the pixels of another, and a different label."""


def select_images(images: Sequence[LabelledImage], features: Sequence[ImageFeatures]) -> SelectedImages:
    """Logs the unreadable images and the conflicting labels, and separates the OOD samples.

    Raises:
        HybridError: If no labelled image is readable.
    """
    unreadable = [f"{each.name}: {each.error}" for each in features if each.error]
    log_list("Left out, as unreadable", unreadable)
    readable = sorted(
        (pair for pair in zip(images, features, strict=True) if not pair[1].error),
        key=lambda pair: (pair[1].pixel_digest, pair[0].label or "", pair[1].digest),
    )
    pairs = _drop_duplicates(readable)
    conflicts = _describe_label_conflicts(pairs)
    log_list("Identical images with different labels", conflicts)
    labelled = [pair for pair in pairs if pair[0].label != OOD_LABEL]
    if not labelled:
        raise HybridError("none of the labelled images could be read")
    return SelectedImages(
        images=[image for image, _ in labelled],
        features=[each for _, each in labelled],
        ood_features=[each for image, each in pairs if image.label == OOD_LABEL],
        unreadable_count=len(unreadable),
        duplicate_count=len(readable) - len(pairs),
        conflict_count=len(conflicts),
    )


def log_list(heading: str, lines: Sequence[str], max_lines: int = 10) -> None:
    """Logs the first `max_lines` of `lines` as one warning, if there are any."""
    if lines:
        remainder = [f"and {len(lines) - max_lines:,} more"] * (len(lines) > max_lines)
        logger.warning("\n  ".join([f"{heading}:", *lines[:max_lines], *remainder]))


def _drop_duplicates(pairs: Sequence[_Pair]) -> list[_Pair]:
    """Keeps one of the images with equal pixels and labels, one with a date or group if there is one."""
    unique: dict[object, _Pair] = {}
    for image, features in pairs:
        key = features.pixel_digest, image.label, frozenset(image.traits.items())
        if key not in unique or _rank_metadata(image, features) > _rank_metadata(*unique[key]):
            unique[key] = image, features
    return list(unique.values())


def _rank_metadata(image: LabelledImage, features: ImageFeatures) -> tuple[str, ...]:
    return tuple(str(value or "") for value in (image.sample_group, image.day, features.capture_time))


def _describe_label_conflicts(pairs: Sequence[_Pair]) -> list[str]:
    first_images: dict[str, LabelledImage] = {}
    return [
        f"{first.path} is {first.label}, but {image.path} is {image.label}"
        for image, features in pairs
        if (first := first_images.setdefault(features.pixel_digest, image)).label != image.label
    ]
