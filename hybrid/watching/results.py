"""The results of `watch`: a `FrameResult` for each frame and an `Event` for each finished track."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from hybrid.io.images import Box, Crop, read_image
from hybrid.verdict import Verdict

_MAX_CROP_SIDE = 2048


@dataclass(frozen=True)
class FrameReference:
    """Identifies one frame of a source."""

    input: str
    frame: int
    """The 0-based frame index."""
    time: float | None
    """Seconds since the first frame, where that is known."""

    def record(self) -> dict[str, Any]:
        return {"input": self.input, "frame": self.frame, "time": self.time}


@dataclass(frozen=True)
class FrameResult(FrameReference):
    """The result for one frame. `boxes` and `tracks` are parallel lists, strongest component first."""

    boxes: list[Box] = field(default_factory=list)
    tracks: list[int] = field(default_factory=list)
    looming: bool = False
    new_scene: bool = False
    verdict: Verdict | None = None
    """The first track's verdict from its frames so far, or the error verdict of an unreadable frame."""

    @property
    def motion(self) -> bool:
        return bool(self.boxes)

    def record(self) -> dict[str, Any]:
        """Returns the result as a JSON-serializable dict."""
        fields = {"motion": self.motion, "boxes": list(map(list, self.boxes)), "tracks": self.tracks}
        fields |= {"looming": self.looming, "new_scene": self.new_scene}
        return super().record() | fields | _get_verdict_fields(self.verdict)


@dataclass(frozen=True)
class Event:
    """One finished track, from its first frame with motion to its last."""

    track: int
    first: FrameReference
    last: FrameReference
    best: FrameReference
    """The frame with the highest-quality observation, to which `box` refers."""
    box: Box
    looming: bool
    looks: int
    """The number of frames whose features were averaged for the verdict."""
    verdict: Verdict
    get_crop: Callable[[], Crop] = field(repr=False, compare=False)

    def picture(self) -> Image.Image:
        """Returns the crop of the object in the best frame."""
        return read_image(self.get_crop(), _MAX_CROP_SIDE)

    def record(self) -> dict[str, Any]:
        """Returns the event as a JSON-serializable dict. `input` is that of the best frame."""
        fields: dict[str, Any] = {"input": self.best.input, "track": self.track}
        for name, reference in ("first", self.first), ("last", self.last), ("best", self.best):
            fields |= {f"{name}_frame": reference.frame, f"{name}_time": reference.time}
        fields |= {"first_input": self.first.input, "last_input": self.last.input}
        return (
            fields
            | {"box": list(self.box), "looming": self.looming, "looks": self.looks}
            | _get_verdict_fields(self.verdict)
        )


def _get_verdict_fields(verdict: Verdict | None) -> dict[str, Any]:
    return (
        {key: value for key, value in verdict.record().items() if key not in ("input", "box")}
        if verdict
        else {}
    )
