"""Applies a region proposer to labelled images, for `fit`, `evaluate` and `audit`.

Every region of an image gets the image's class label, and all of them are in one sample group.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybrid.datasets.labels import LabelledImage
from hybrid.errors import HybridError
from hybrid.io.images import FULL_IMAGE_BOX, Crop, ImageSource
from hybrid.io.progress import show_progress
from hybrid.perception.encoders.backbone import Backbone
from hybrid.pipeline.regions.proposer import Proposal, RegionProposer
from hybrid.pipeline.regions.roi_features import RoiFeatureExtractor, RoiFeatures

logger = logging.getLogger(__name__)

_REVIEW_CROP_PATH = re.compile(r"-boxes/[^/]*-[0-9a-f]{10}(-[0-9a-f]{10})?\.jpg$")
"""The copy of a box that `review` saves beside its corrections. It is not cropped again."""


def extract_labelled_regions(
    images: Sequence[LabelledImage], backbone: Backbone, proposer: RegionProposer, keep_empty: bool = False
) -> tuple[list[LabelledImage], list[RoiFeatures]]:
    """Returns a label and features, from the cache where possible, for each proposed region.

    Trait labels are dropped from an image with several regions, since they may describe only one.

    Args:
        images: The labelled images.
        backbone: The encoder.
        proposer: Chooses the regions.
        keep_empty: Whether an image without a region is kept. It then has an `empty_message`, and the
            features of the whole image, from which its sample group is found.

    Raises:
        HybridError: If images without a region are left out, and no other remains.
    """
    sources = [_get_source(image.path, proposer) for image in images]
    proposals_by_path: dict[str, list[Proposal]] = {image.path: [] for image in images}
    for proposal in proposer.propose_regions(dict.fromkeys(sources)):
        proposals_by_path[proposal.name].append(proposal)

    labels: list[LabelledImage] = []
    proposals: list[Proposal] = []
    empty_paths, multiple_count = [], 0
    for image in images:
        own = proposals_by_path[image.path]
        if (reason := own[0].skip_reason) and reason.code == "nothing_detected":
            empty_paths.append(image.path)
            own = [replace(own[0], skip_reason=None)] * keep_empty
        elif len(own) > 1:
            multiple_count += 1
            image, own = replace(image, traits={}), own if image.label else []
        labels += [image] * len(own)
        proposals += own
    if images and not proposals:
        raise HybridError(f"no labelled image has a usable region: {proposer.empty_message}")
    if multiple_count:
        logger.info(
            "Images with several boxes: %s. Each box gets its image's class label, and no trait labels.",
            f"{multiple_count:,}",
        )
    if empty_paths:
        outcome = "counted as abstentions" if keep_empty else "left out"
        logger.warning(
            "Images without a box, %s: %s, such as %r.", outcome, f"{len(empty_paths):,}", empty_paths[0]
        )

    features, is_empty = [], set(empty_paths).__contains__
    with show_progress() as report_progress:
        for each in RoiFeatureExtractor(backbone).extract_features(proposals, cache=True):
            has_message = is_empty(each.name) and not each.error
            features.append(replace(each, empty_message=proposer.empty_message) if has_message else each)
            report_progress(len(features), len(proposals))
    return labels, features


def _get_source(path: str, proposer: RegionProposer) -> ImageSource:
    is_crop = not proposer.compares_frames and _REVIEW_CROP_PATH.search(Path(path).as_posix())
    return Crop(path, FULL_IMAGE_BOX) if is_crop else path
