"""Runs motion detection and tracking on every frame. This module does not use the neural network."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hybrid.errors import HybridError
from hybrid.io.images import UnreadableImageError
from hybrid.motion.detector import MotionDetector
from hybrid.verdict import Verdict
from hybrid.watching.frame_sources import Frame
from hybrid.watching.results import FrameResult
from hybrid.watching.tracking import MAX_VISIT_GAP_SECONDS, Track, Tracker

_LOOKAHEAD_FRAME_COUNT = 4  # the rest of a trail camera's burst
_MAX_CONTINUOUS_GAP_SECONDS = 0.5  # up to this frame interval, tracks survive a scene change


@dataclass(frozen=True)
class TrackerUpdate:
    """The tracker's output for one frame. The next update mutates its tracks."""

    ended_tracks: list[Track]
    frame_result: FrameResult | None = None
    """The result before classification; None in the update after the last frame."""
    moving_tracks: list[Track] = field(default_factory=list)
    failure: BaseException | None = None
    """The exception that ended the source early, if any."""


def track_frames(frames: Iterable[Frame], live: bool, single_track: bool = False) -> Iterator[TrackerUpdate]:
    """Detects and tracks motion.

    Args:
        frames: The frames of one camera, in order.
        live: Whether to process each frame without reading ahead.
        single_track: Whether all motion in a frame belongs to one track.

    Yields:
        One update per frame, then a final one that ends the open tracks and carries any `failure`.
    """
    detector, tracker, last_time = MotionDetector(), Tracker(single_track), None
    failure: BaseException | None = None
    try:
        for frame, *lookahead in _iter_windows(frames, 0 if live else _LOOKAHEAD_FRAME_COUNT):
            reference = frame.reference
            if isinstance(frame.thumbnail, UnreadableImageError):
                error = Verdict.from_read_error(frame.name, str(frame.thumbnail))
                yield TrackerUpdate(
                    [], FrameResult(reference.input, reference.frame, reference.time, verdict=error)
                )
                continue
            gap, last_time = _compute_time_gap(last_time, frame.time), frame.time
            is_new_visit = gap is not None and gap > MAX_VISIT_GAP_SECONDS
            if is_new_visit:
                detector = MotionDetector()
            thumbnails = [
                later_frame.thumbnail
                for later_frame in lookahead
                if not isinstance(later_frame.thumbnail, UnreadableImageError)
            ]
            is_continuous = gap is not None and 0 < gap <= _MAX_CONTINUOUS_GAP_SECONDS
            motion_result = detector.process_frame(frame.thumbnail, thumbnails, is_continuous)
            ends_all_tracks = is_new_visit or (motion_result.is_new_scene and not is_continuous)
            ended = tracker.close_tracks(None if ends_all_tracks else reference)
            tracked_boxes = tracker.update_tracks(frame, frame.thumbnail.shape, motion_result)
            boxes, track_ids = (
                [box for box, _ in tracked_boxes],
                [track.track_id for _, track in tracked_boxes],
            )
            moving = list(dict.fromkeys(track for _, track in tracked_boxes))
            is_looming = any(track.is_looming for track in moving)
            frame_result = FrameResult(
                reference.input,
                reference.frame,
                reference.time,
                boxes,
                track_ids,
                is_looming,
                motion_result.is_new_scene,
            )
            yield TrackerUpdate(ended, frame_result, moving)
    except (HybridError, KeyboardInterrupt) as error:  # deferred, so that open tracks get their events first
        failure = error
    yield TrackerUpdate(tracker.close_tracks(), failure=failure)


def _compute_time_gap(earlier: float | None, later: float | None) -> float | None:
    return None if earlier is None or later is None else abs(later - earlier)


def _iter_windows(frames: Iterable[Frame], lookahead_count: int) -> Iterator[list[Frame]]:
    """Yields each frame with its successors. A source error is raised after the buffered frames."""
    window: deque[Frame] = deque()
    failure = None
    try:
        for frame in frames:
            window.append(frame)
            if len(window) > lookahead_count:
                yield list(window)
                window.popleft()
    except HybridError as error:
        failure = error
    while window:
        yield list(window)
        window.popleft()
    if failure:
        raise failure
