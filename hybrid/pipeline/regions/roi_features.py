"""Crops proposed regions, runs the encoder on them, and blends a crop with its frame where requested."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from hybrid.io.images import Box
from hybrid.perception.encoders.backbone import Backbone, ImageFeatures
from hybrid.perception.encoders.backends import Features
from hybrid.pipeline.regions.proposer import WHOLE_REGION, Proposal, Region, crop_image

_CROP_WEIGHT = 2 / 3

type EncodeFunction = Callable[[Iterable[tuple[Proposal, Box]]], Generator[ImageFeatures]]
"""Yields the features of each box of a proposal's image, in order."""


@dataclass(frozen=True, slots=True)
class RoiFeatures(ImageFeatures):
    """The features of a `Proposal`."""

    region: Region = WHOLE_REGION
    empty_message: str | None = None
    """Set if the proposer found no region in the image, whose verdict is then `nothing_detected`."""


def get_region(image_features: ImageFeatures) -> Region:
    """Returns the region that the features describe: the whole image, if they came from no proposer."""
    return image_features.region if isinstance(image_features, RoiFeatures) else WHOLE_REGION


class RoiFeatureExtractor:
    """Turns proposals into features.

    A region is encoded as its crop. A blended region with confidence c is encoded as
    2/3 * (c * crop + (1 - c) * blank) + 1/3 * frame, so the features of a grey image stand for "no change".
    """

    def __init__(self, backbone: Backbone, keep_pixels: bool = False) -> None:
        """With `keep_pixels`, the features of an image in memory hold a reference to it."""
        self.backbone, self._keep_pixels = backbone, keep_pixels

    def extract_features(self, proposals: Iterable[Proposal], cache: bool = False) -> Generator[RoiFeatures]:
        """Yields the features of each proposal, in order, computed on all cores.

        Args:
            proposals: Read lazily, as far ahead as the backbone prefetches.
            cache: Whether to keep each crop's features on disk, by content.
        """

        def encode_crops(crops: Iterable[tuple[Proposal, Box]]) -> Generator[ImageFeatures]:
            return self.backbone.extract_features((crop_image(each.image, box) for each, box in crops), cache)

        return self.extract_with_encoder(proposals, encode_crops)

    def extract_with_encoder(
        self, proposals: Iterable[Proposal], encode: EncodeFunction
    ) -> Generator[RoiFeatures]:
        """As `extract_features`, with `encode` in place of the local backbone."""
        pending: deque[Proposal] = deque()

        def iter_crops() -> Iterator[tuple[Proposal, Box]]:
            for proposal in proposals:
                pending.append(proposal)
                if not proposal.skip_reason:
                    yield from ((proposal, box) for box in proposal.region.input_boxes)

        with closing(encode(iter_crops())) as encoded:  # or an abandoned run would keep its workers busy
            for first in encoded:
                while (proposal := pending.popleft()).skip_reason:
                    yield self._fuse_features(proposal, [])
                others = islice(encoded, len(proposal.region.input_boxes) - 1)
                yield self._fuse_features(proposal, [first, *others])
        yield from (self._fuse_features(proposal, []) for proposal in pending)

    def extract_proposal_features(self, proposal: Proposal) -> RoiFeatures:
        """Returns the features of one proposal, computed on this thread."""
        boxes = [] if proposal.skip_reason else proposal.region.input_boxes
        crops = [crop_image(proposal.image, box) for box in boxes]
        return self._fuse_features(
            proposal, [self.backbone.extract_image_features(crop, proposal.name) for crop in crops]
        )

    def _fuse_features(self, proposal: Proposal, encoded: Sequence[ImageFeatures]) -> RoiFeatures:
        """`encoded` has the features of each of the region's `input_boxes`."""
        name, region = proposal.name, proposal.region
        if reason := proposal.skip_reason:
            if reason.code == "nothing_detected":
                return RoiFeatures(name, empty_message=reason.message)
            return RoiFeatures(name, error=reason.message)
        first, crop = encoded[0], encoded[-1]
        if first.features is None or crop.features is None:
            return RoiFeatures(name, error=first.error or crop.error, region=region)
        features = first.features
        if (confidence := region.blend_confidence) is not None:
            weighted_crop = confidence * crop.features + (1 - confidence) * self._blank_features
            features = _CROP_WEIGHT * weighted_crop + (1 - _CROP_WEIGHT) * features
        source = crop_image(proposal.image, region.crop_box)
        is_file = isinstance(proposal.image, str | os.PathLike)
        return RoiFeatures(
            name,
            features,
            None,
            first.digest,
            first.capture_time,
            first.contrast,
            first.pixel_digest,
            region,
            source=source if is_file or self._keep_pixels else None,
        )

    @cached_property
    def _blank_features(self) -> Features:
        features = self.backbone.extract_image_features(np.full((8, 8, 3), 128, np.uint8), "blank").features
        assert features is not None
        return features
