"""The unit of work that the journal stores and a Ray cluster executes."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from hybrid.io.images import FULL_IMAGE_BOX, Box, Crop, ImageInput
from hybrid.perception.encoders.backbone import ImageFeatures


@dataclass(frozen=True, slots=True)
class ExtractionJob:
    """One pass of the encoder over a file, or over a box of it."""

    path: str
    box: Box | None = None

    @classmethod
    def from_box(cls, path: str, box: Box) -> ExtractionJob:
        """Returns the job for `box`. The whole image has one journal key, however it was proposed."""
        return cls(path, None if box == FULL_IMAGE_BOX else box)

    def get_source(self, content: ImageInput | None = None) -> Crop:
        """Returns the encoder's input, from `content` if the file has been read already."""
        return Crop(self.path if content is None else content, self.box or FULL_IMAGE_BOX)


type ExtractFunction = Callable[[Sequence[ExtractionJob]], Generator[ImageFeatures]]
"""Yields the features of each job, in order, on this machine or on a cluster."""
