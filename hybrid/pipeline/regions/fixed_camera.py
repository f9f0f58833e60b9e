"""Proposes the part of a fixed camera's frame that differs from its background."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hybrid.errors import UsageError
from hybrid.io.images import FULL_IMAGE_BOX, Box, Crop, ImageInput, ImageSource
from hybrid.motion.roi import RegionOfInterest
from hybrid.pipeline.regions.proposer import Proposal, Region, RegionProposer, name_images


@dataclass(frozen=True)
class FixedCameraProposer(RegionProposer):
    """Background subtraction against the most similar other frames of the run."""

    name = "fixed-camera"
    compares_frames = True

    blend: bool = False
    """True for a model that is fitted with this proposer: it gets the crop blended with the whole frame.
    Any other model was fitted on images that their subject fills, so it gets the tight box alone."""

    def propose_boxes(self, image: ImageInput) -> Sequence[Box]:
        return [FULL_IMAGE_BOX]  # a single frame has no background

    def propose_regions(self, images: Iterable[ImageSource]) -> Iterator[Proposal]:
        from hybrid.motion.offline import find_changed_regions  # loads OpenCV

        names, frames = [], []
        for name, image in name_images(images):
            if isinstance(image, Crop):
                raise UsageError(f"{name}: --fixed-camera needs whole frames, not a Crop")
            names.append(name)
            frames.append(image)
        for name, frame, roi in zip(names, frames, find_changed_regions(frames), strict=True):
            yield Proposal(frame, name, self.build_region(roi))

    def build_region(self, roi: RegionOfInterest) -> Region:
        """Converts a result of background subtraction, offline or online."""
        if not self.blend:
            return Region(roi.box, roi.tight_box)
        return Region(roi.box, roi.square_box, roi.confidence, not roi.lacks_background, roi.box is not None)
