"""The region of interest of a frame, derived from its changed pixels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hybrid.io.images import FULL_IMAGE_BOX, Box

if TYPE_CHECKING:  # every model imports this module, and most never need OpenCV
    from hybrid.motion.subtraction import ConnectedComponent

_SQUARE_SCALE = 1.3
_MIN_ASPECT_RATIO = 0.6  # the shorter side over the longer
_HALF_CONFIDENCE_WEIGHT = 10.0  # the component weight at which `confidence` is 0.5
_MIN_SQUARE_FRACTION = 0.25  # of the frame's shorter side, so that a small component keeps some context


@dataclass(frozen=True, slots=True)
class RegionOfInterest:
    """The crops of one frame that the encoder should process."""

    box: Box | None = None
    """The bounding box of the change, or None if nothing changed."""
    square_box: Box = FULL_IMAGE_BOX
    """A square around `box`, with a margin."""
    tight_box: Box = FULL_IMAGE_BOX
    """`box`, widened if its aspect ratio is below `_MIN_ASPECT_RATIO`."""
    confidence: float = 0.0
    """From 0 to 1: the confidence that the change is an object."""
    lacks_background: bool = False
    """There was no background to compare with."""

    @classmethod
    def from_component(cls, component: ConnectedComponent, shape: tuple[int, ...]) -> RegionOfInterest:
        """Returns the region around `component`, which was found in a thumbnail of `shape`."""
        frame_size = np.array(shape[1::-1])
        corner, size = np.array(component.box).reshape(2, 2)
        longest_side = (size * frame_size).max()

        def make_centered_box(extent: NDArray[np.float64]) -> Box:
            extent = extent.clip(max=1)
            start = (corner + (size - extent) / 2).clip(0, 1 - extent)
            x, y, width, height = np.round([*start, *extent], 4).tolist()
            return x, y, width, height

        return cls(
            component.box,
            make_centered_box(
                max(_SQUARE_SCALE * longest_side, _MIN_SQUARE_FRACTION * frame_size.min()) / frame_size
            ),
            make_centered_box(np.maximum(size, _MIN_ASPECT_RATIO * longest_side / frame_size)),
            component.weight / (component.weight + _HALF_CONFIDENCE_WEIGHT),
        )


NO_BACKGROUND = RegionOfInterest(confidence=1.0, lacks_background=True)
