"""Reads frames from a directory, a video file, a camera or an iterable."""

import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from hybrid.errors import HybridError
from hybrid.io.cpu import CPU_COUNT
from hybrid.io.discovery import IMAGE_EXTENSIONS, PathLike, find_images
from hybrid.io.images import ImageInput, UnreadableImageError, get_source_path
from hybrid.io.prefetch import map_prefetched
from hybrid.motion.subtraction import Thumbnail, read_thumbnail
from hybrid.watching.results import FrameReference

type FrameSource = PathLike | int | Iterable[ImageInput]
"""A directory or video path, a camera index, or an iterable of images."""

type _DecodedFrame = tuple[ImageInput, Thumbnail | UnreadableImageError, datetime | None]

# Decoding takes several times as long as motion detection, so it runs concurrently.
_PREFETCH_FRAME_COUNT = 16
_CAMERA_PATTERN = re.compile(r"(?:/dev/video)?(\d{1,3})")


@dataclass(frozen=True)
class Frame:
    """One frame of a source. `thumbnail` holds the error if the frame is unreadable."""

    name: str
    index: int
    """0-based."""
    time: float | None
    """Seconds since the first frame, where that is known."""
    thumbnail: Thumbnail | UnreadableImageError
    load_image: Callable[[], ImageInput]
    """Loads the frame at full resolution, which most frames never need."""

    @property
    def reference(self) -> FrameReference:
        return FrameReference(self.name, self.index, self.time)


def get_camera_index(source: FrameSource) -> int | None:
    """Returns the camera index that `source` denotes, or None. An existing path such as `0` is no camera."""
    if isinstance(source, int):
        return source
    if not isinstance(source, str | os.PathLike) or Path(source).is_dir() or Path(source).is_file():
        return None
    return int(match[1]) if (match := _CAMERA_PATTERN.fullmatch(os.fspath(source))) else None


def read_frames(source: FrameSource, live: bool) -> Generator[Frame]:
    """Opens a frame source.

    Args:
        source: The source to read.
        live: Whether to time frames by the clock instead of their capture times. Video files ignore it.

    Returns:
        A generator of the frames. It raises `HybridError` if a video or camera fails.

    Raises:
        HybridError: If `source` does not exist, has no images, or is a video and PyAV is missing.
    """
    if (camera_index := get_camera_index(source)) is not None:
        return _make_frames(map(_decode_frame, _capture_frames(camera_index)), live, f"camera {camera_index}")
    if not isinstance(source, str | os.PathLike):
        assert not isinstance(source, int)
        return _make_frames(map(_decode_frame, source), live)
    path = os.fspath(source)
    if Path(path).is_dir():
        if not (files := sorted(find_images(path), key=_make_natural_sort_key)):
            raise HybridError(f"No frames in {path}: no name ends in {' '.join(IMAGE_EXTENSIONS)}")
        return _read_image_files(files, live)
    if not Path(path).is_file():
        raise HybridError(f"{path}: no such file, directory or camera")
    try:
        from hybrid.watching.video import read_video
    except ModuleNotFoundError as error:
        raise HybridError(f"{path}: videos need PyAV: install hybrid with its `video` extra") from error
    return _prefetch_frames(read_video(path))


def _read_image_files(files: list[str], live: bool) -> Generator[Frame]:
    decoded = map_prefetched(_decode_frame, files, thread_count=CPU_COUNT, buffer_size=_PREFETCH_FRAME_COUNT)
    with closing(decoded):
        yield from _make_frames(decoded, live)


def _prefetch_frames(frames: Generator[Frame]) -> Generator[Frame]:
    decoded = map_prefetched(
        lambda _: next(frames, None), count(), thread_count=1, buffer_size=_PREFETCH_FRAME_COUNT
    )
    with closing(frames), closing(decoded):
        while frame := next(decoded):
            yield frame


def _decode_frame(image: ImageInput) -> _DecodedFrame:
    try:
        return image, *read_thumbnail(image)
    except UnreadableImageError as error:
        return image, error, None


def _make_frames(decoded_frames: Iterable[_DecodedFrame], live: bool, name: str = "") -> Generator[Frame]:
    first_capture_time = start_time = None
    for index, (image, thumbnail, capture_time) in enumerate(decoded_frames):
        first_capture_time, start_time = first_capture_time or capture_time, start_time or time.monotonic()
        seconds = (
            (capture_time - first_capture_time).total_seconds()
            if capture_time and first_capture_time
            else None
        )
        seconds = round(time.monotonic() - start_time, 3) if live else seconds
        yield Frame(
            name or get_source_path(image) or f"frame {index}",
            index,
            seconds,
            thumbnail,
            _make_image_loader(image),
        )


def _make_image_loader(image: ImageInput) -> Callable[[], ImageInput]:
    """Copies an array, because a capture loop may overwrite its buffer before the frame is classified."""
    retained = image.copy() if isinstance(image, np.ndarray) else image
    return lambda: retained


def _capture_frames(camera_index: int) -> Iterator[ImageInput]:
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    capture = cv2.VideoCapture(camera_index)
    try:
        if not capture.isOpened():
            raise HybridError(
                f"camera {camera_index}: there is no such camera, or it is in use or not permitted"
            )
        while (pixels := capture.read()[1]) is not None:
            yield cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        raise HybridError(f"camera {camera_index}: it has stopped sending frames")
    finally:
        capture.release()


def _make_natural_sort_key(path: str) -> list[str | int]:
    """Returns a key that orders digit runs by numeric value.

    >>> sorted(["frame10.jpg", "Frame9.jpg"], key=_make_natural_sort_key)
    ['Frame9.jpg', 'frame10.jpg']
    """
    return [
        int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", path))
    ]
