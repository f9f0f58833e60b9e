"""The `RegionProposer` protocol: image → boxes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from hybrid.errors import HybridError
from hybrid.io.images import (
    FULL_IMAGE_BOX,
    Box,
    Crop,
    ImageInput,
    ImageSource,
    UnreadableImageError,
    get_source_path,
)
from hybrid.supervision.certificate import WHOLE_IMAGE
from hybrid.verdict import Reason


@dataclass(frozen=True, slots=True)
class Region:
    """A part of an image that gets one verdict. The default is the whole image."""

    box: Box | None = None
    """The `box` of the verdict."""
    crop_box: Box = FULL_IMAGE_BOX
    """The part that is encoded."""
    blend_confidence: float | None = None
    """If set, the crop's features are weighted by this, and blended with those of the whole image."""
    has_background: bool = True
    has_change: bool = True
    """This and `has_background` are inputs of the rejections of the same names in `ImageChecks`."""

    @classmethod
    def from_box(cls, box: Box | None) -> Region:
        """Returns the region that encodes `box` alone, or the whole image for None."""
        return cls(box, box or FULL_IMAGE_BOX)

    @property
    def is_blended(self) -> bool:
        return self.blend_confidence is not None

    @property
    def input_boxes(self) -> list[Box]:
        """The boxes that the encoder runs on. A record's `pixel_digest` covers the first."""
        return list(dict.fromkeys([FULL_IMAGE_BOX, self.crop_box])) if self.is_blended else [self.crop_box]


WHOLE_REGION = Region()


@dataclass(frozen=True, slots=True)
class Proposal:
    """One future verdict: a region of an image, or the reason why the image has none."""

    image: ImageSource
    name: str
    """The `input` of the verdict."""
    region: Region = WHOLE_REGION
    skip_reason: Reason | None = None
    """`unreadable` or `nothing_detected`. If set, the encoder does not run."""


class RegionProposer(Protocol):
    """Chooses the boxes of an image that are classified.

    To add one, subclass this, set `name`, implement `propose_boxes`, and list the class in
    `hybrid.pipeline.regions.registry.PROPOSERS`.

    >>> class CentreProposer(RegionProposer):
    ...     name = "centre"
    ...
    ...     def propose_boxes(self, image):
    ...         return [(0.25, 0.25, 0.5, 0.5)]
    >>> [(each.name, each.region.box) for each in CentreProposer().propose_regions(["a.jpg"])]
    [('a.jpg', (0.25, 0.25, 0.5, 0.5))]
    """

    name: str
    """The value of `--regions`. A fitted model stores it."""
    empty_message: str = "no region was proposed in this image"
    """The message of the `nothing_detected` verdict of an image without boxes."""
    compares_frames: bool = False
    """Whether a region depends on the other images of the run. If so, `propose_regions` must yield exactly
    one proposal for each image, whose verdict is about the whole image."""

    def propose_boxes(self, image: ImageInput) -> Sequence[Box]:
        """Returns the boxes of one image. Each gets a verdict.

        Args:
            image: A path or an image in memory. `hybrid.io.images.read_image` decodes either.

        Returns:
            (left, top, width, height) as fractions of the upright image, the most important box first.

        Raises:
            UnreadableImageError: The image gets an `error` verdict, and the run continues.
        """

    def propose_regions(self, images: Iterable[ImageSource]) -> Iterator[Proposal]:
        """Yields at least one proposal for each image, in order. Override it to process images together.

        A `Crop` is a region already, and is passed through.

        Raises:
            HybridError: If `propose_boxes` returns a box that is not in fractions of the image.
        """
        for name, image in name_images(images):
            if isinstance(image, Crop):
                yield Proposal(image, name)
                continue
            try:
                boxes = self.propose_boxes(image)
            except UnreadableImageError as error:
                yield Proposal(image, name, skip_reason=Reason("unreadable", str(error)))
                continue
            try:
                unique_boxes = dict.fromkeys(map(parse_box, boxes))
            except (TypeError, ValueError) as error:
                raise HybridError(f"{name}: invalid box from the proposer {self.name!r}: {error}") from error
            if not unique_boxes:
                yield Proposal(image, name, skip_reason=Reason("nothing_detected", self.empty_message))
            yield from (Proposal(image, name, Region.from_box(box)) for box in unique_boxes)


class WholeImageProposer(RegionProposer):
    """Proposes each image as it is. Its verdicts have no `box`."""

    name = WHOLE_IMAGE

    def propose_boxes(self, image: ImageInput) -> Sequence[Box]:
        return [FULL_IMAGE_BOX]

    def propose_regions(self, images: Iterable[ImageSource]) -> Iterator[Proposal]:
        return (Proposal(image, name) for name, image in name_images(images))


def name_images(images: Iterable[ImageSource]) -> Iterator[tuple[str, ImageSource]]:
    """Pairs each image with its path, or with `image 3` if the third image has no path."""
    return ((get_source_path(image) or f"image {number}", image) for number, image in enumerate(images, 1))


def parse_box(values: Sequence[float]) -> Box:
    """Converts four numbers to a box, which may extend past the image's edges.

    Raises:
        ValueError: If there are not four numbers, or they are too large to be fractions.
    """
    left, top, width, height = box = tuple(map(float, values))
    if not all(-1 <= number <= 2 for number in box):
        raise ValueError(f"the box {list(values)} is not in fractions of the image")
    return left, top, width, height


def crop_image(image: ImageSource, box: Box) -> ImageSource:
    """Returns the part of `image` in `box`. A `Crop` is returned as it is."""
    return image if box == FULL_IMAGE_BOX or isinstance(image, Crop) else Crop(image, box)


def restore_regions(proposer: RegionProposer, records: Sequence[tuple[str, Box | None]]) -> list[Region]:
    """Returns the region behind each verdict of a finished run.

    Args:
        proposer: The proposer of the run.
        records: The image path and the `box` of every verdict of the run.
    """
    if not proposer.compares_frames:
        return [Region.from_box(box) for _, box in records]
    paths = dict.fromkeys(path for path, _ in records)
    regions = {proposal.name: proposal.region for proposal in proposer.propose_regions(paths)}
    return [regions[path] for path, _ in records]
