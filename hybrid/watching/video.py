"""Decodes video files. PyAV, unlike OpenCV, detects a corrupt or truncated video."""

from collections.abc import Generator
from functools import partial
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video import VideoFrame, VideoStream
from numpy.typing import NDArray

from hybrid.errors import HybridError
from hybrid.io.images import MAX_PIXELS
from hybrid.motion.subtraction import make_thumbnail
from hybrid.watching.frame_sources import Frame

_DURATION_TOLERANCE = 0.05  # seconds, beyond one frame, by which a complete file may be shorter than declared


def read_video(path: str) -> Generator[Frame]:
    """Yields every decodable frame of the video at `path`.

    Raises:
        HybridError: If the file is no video, or, after the last frame, if it is corrupt or truncated.
    """
    try:
        # A playlist with a video extension must not cause network access.
        container = av.open(f"file:{path}", options={"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        is_denied = isinstance(error, PermissionError)
        reason = "permission denied" if is_denied else "not a video, or truncated before its index"
        raise HybridError(f"{path}: {reason}") from error
    with container:
        if not container.streams.video or container.format.name.endswith(("image2", "_pipe")):
            raise HybridError(
                f"{path}: not a video; `watch` takes a video, a directory of frames or a camera"
            )
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield from _decode_frames(path, container, stream)


def _decode_frames(path: str, container: InputContainer, stream: VideoStream) -> Generator[Frame]:
    frame_count = 0
    first_corrupt_index: int | None = None
    start_time: float | None = None
    demuxed_duration = 0.0
    try:
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                demuxed_duration = max(
                    demuxed_duration, float((packet.pts + (packet.duration or 0)) * packet.time_base)
                )
            if packet.stream is not stream:
                continue
            try:
                decoded, is_corrupt = stream.decode(packet), packet.is_corrupt
            except av.FFmpegError:
                decoded, is_corrupt = [], True
            if first_corrupt_index is None and (is_corrupt or any(frame.is_corrupt for frame in decoded)):
                first_corrupt_index = frame_count
            for frame in decoded:
                start_time = frame.time if start_time is None else start_time
                seconds = (
                    None if frame.time is None or start_time is None else round(frame.time - start_time, 3)
                )
                yield Frame(
                    path,
                    frame_count,
                    seconds,
                    make_thumbnail(_to_upright_array(frame)),
                    partial(_to_upright_array, frame),
                )
                frame_count += 1
    except av.FFmpegError:
        first_corrupt_index = frame_count if first_corrupt_index is None else first_corrupt_index
    declared_duration = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg scales its duration to what is left of the file
        declared_duration = float(stream.frames * (stream.time_base or 0))
    if (
        demuxed_duration < declared_duration - _DURATION_TOLERANCE - 1 / float(stream.average_rate or 1)
        or not frame_count
    ):
        raise HybridError(
            f"{path}: the video is truncated after {frame_count:,} frames, "
            f"at {demuxed_duration:.1f} of {declared_duration:.1f} s"
        )
    if first_corrupt_index is not None:
        raise HybridError(
            f"{path}: the video is corrupt or truncated near frame {first_corrupt_index:,}; "
            f"{frame_count:,} frames were read"
        )


def _to_upright_array(frame: VideoFrame) -> NDArray[Any]:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
