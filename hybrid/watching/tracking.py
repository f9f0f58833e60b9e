"""Associates moving components across frames, and detects looming (approaching) objects."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from hybrid.io.images import Box
from hybrid.motion.detector import MotionResult
from hybrid.motion.roi import RegionOfInterest
from hybrid.motion.subtraction import ConnectedComponent
from hybrid.watching.frame_sources import Frame
from hybrid.watching.results import FrameReference

MAX_TRACKS = 8
MAX_VISIT_GAP_SECONDS = 60.0
"""A longer interval between two frames ends all tracks and resets the background."""

_TRACK_TIMEOUT = 3, 0.3  # (frames, seconds): a track expires when its absence exceeds both
_STATIONARY_TRACK_TIMEOUT = 250, MAX_VISIT_GAP_SECONDS
_MIN_SECONDARY_WEIGHT = 15  # lighter components beside a much heavier one are discarded as noise
_MAX_MERGE_GAP = 0.4  # as a fraction of an object's size; closer components merge into it
_GROWTH_SPANS = (3, 6, 12, 24)  # frames over which growth is measured
_MIN_GROWTH_RATIO = 1.15
_BORDER_MARGIN = 0.005


@dataclass(frozen=True)
class TrackObservation:
    """A tracked object in one frame."""

    frame: Frame
    roi: RegionOfInterest
    box: Box
    quality: float
    """The weight of this observation: higher for a large, distinct object that is fully in the frame."""


@dataclass(eq=False)
class Track:
    """The observations of one object across frames."""

    track_id: int
    first: FrameReference
    latest: TrackObservation
    best: TrackObservation
    boxes: deque[Box] = field(default_factory=lambda: deque(maxlen=max(_GROWTH_SPANS) + 1))
    """The boxes of the most recent consecutive frames."""
    is_looming: bool = False
    has_loomed: bool = False
    is_stationary: bool = False

    def add_observation(self, observation: TrackObservation) -> None:
        """Appends `observation`, and updates `best` and the looming state."""
        if observation.frame.index != self.latest.frame.index + 1:
            self.boxes.clear()
        self.boxes.append(observation.box)
        self.latest, self.is_stationary = observation, False
        self.best = max(self.best, observation, key=lambda candidate: candidate.quality)
        self.is_looming = _is_growing(list(self.boxes), self.is_looming)
        self.has_loomed |= self.is_looming

    def has_expired(self, current_frame: FrameReference) -> bool:
        """Returns whether the track's timeout has elapsed at `current_frame`."""
        max_frames, max_seconds = _STATIONARY_TRACK_TIMEOUT if self.is_stationary else _TRACK_TIMEOUT
        latest_frame = self.latest.frame
        is_time_exceeded = (
            current_frame.time is None
            or latest_frame.time is None
            or current_frame.time - latest_frame.time > max_seconds
        )
        return is_time_exceeded and current_frame.frame - latest_frame.index > max_frames


class Tracker:
    """Greedy nearest-box tracking. With `single_track`, one track follows each frame's strongest object."""

    def __init__(self, single_track: bool = False) -> None:
        self._is_single_track = single_track
        self._open_tracks: list[Track] = []
        self._track_ids = count(1)

    def update_tracks(
        self, frame: Frame, shape: tuple[int, ...], motion_result: MotionResult
    ) -> list[tuple[Box, Track]]:
        """Assigns the moving objects of a frame to open or new tracks.

        Args:
            frame: The current frame.
            shape: The shape of its thumbnail.
            motion_result: The detector's result for it.

        Returns:
            The box and track of each object, strongest first.
        """
        objects = _merge_components(motion_result.components)
        observations = [
            _make_observation(frame, component, shape)
            for component in (objects[:1] if self._is_single_track else objects)
        ]
        pairs = [
            (_compute_center_distance(track.latest.box, observation.box), index, track)
            for index, observation in enumerate(observations)
            for track in self._open_tracks
        ]
        matched: dict[int, Track] = {}
        for distance, index, track in sorted(pairs, key=lambda pair: pair[0]):
            # In consecutive frames any distance matches: objects jump between the images of a burst.
            is_plausible = distance < 1 or track.latest.frame.index == frame.index - 1
            if is_plausible and index not in matched and track not in matched.values():
                matched[index] = track
        for index, observation in enumerate(observations):
            if index not in matched:
                matched[index] = Track(next(self._track_ids), frame.reference, observation, observation)
                self._open_tracks.append(matched[index])
            matched[index].add_observation(observation)
        for track in self._open_tracks:
            if track not in matched.values():
                track.is_stationary |= any(
                    compute_iou(track.latest.box, box) > 0.25 for box in motion_result.stationary_boxes
                )
        return [
            (component.box, matched[0 if self._is_single_track else index])
            for index, component in enumerate(objects)
        ]

    def close_tracks(self, current_frame: FrameReference | None = None) -> list[Track]:
        """Removes and returns the tracks that have expired at `current_frame`, or all if it is None."""
        expired = [
            track for track in self._open_tracks if current_frame is None or track.has_expired(current_frame)
        ]
        self._open_tracks = [track for track in self._open_tracks if track not in expired]
        return expired


def compute_iou(first: Box, second: Box) -> float:
    """Returns the intersection over union of two boxes.

    >>> compute_iou((0, 0, 0.5, 0.5), (0, 0, 0.5, 1))
    0.5
    """
    intersection = math.prod(max(0, -gap) for gap in _compute_gaps(first, second))
    return intersection / (first[2] * first[3] + second[2] * second[3] - intersection)


def _compute_gaps(first: Box, second: Box) -> list[float]:
    """Returns the horizontal and vertical gap between two boxes; negative where they overlap."""
    return [
        max(first[axis], second[axis]) - min(first[axis] + first[axis + 2], second[axis] + second[axis + 2])
        for axis in (0, 1)
    ]


def _compute_center_distance(first: Box, second: Box) -> float:
    """Returns the centre distance relative to the box sizes: 1/2 for boxes that just touch."""
    return max(
        abs(first[axis] + first[axis + 2] / 2 - second[axis] - second[axis + 2] / 2)
        / (first[axis + 2] + second[axis + 2])
        for axis in (0, 1)
    )


def _merge_components(components: Sequence[ConnectedComponent]) -> list[ConnectedComponent]:
    """Merges nearby components, such as legs and a body. Beyond `MAX_TRACKS`, each joins the nearest."""
    objects: list[ConnectedComponent] = []
    for component in components:
        gaps = [max(_compute_gaps(merged.box, component.box)) / max(merged.box[2:]) for merged in objects]
        if objects and component.weight < min(_MIN_SECONDARY_WEIGHT, objects[0].weight / 10):
            continue
        if not objects or (min(gaps) > _MAX_MERGE_GAP and len(objects) < MAX_TRACKS):
            objects.append(component)
            continue
        merged = objects[index := gaps.index(min(gaps))]
        left, top = (min(merged.box[axis], component.box[axis]) for axis in (0, 1))
        right, bottom = (
            max(box[axis] + box[axis + 2] for box in (merged.box, component.box)) for axis in (0, 1)
        )
        box = left, top, round(right - left, 4), round(bottom - top, 4)
        objects[index] = replace(merged, box=box, weight=merged.weight + component.weight)
    return objects


def _make_observation(
    frame: Frame, component: ConnectedComponent, shape: tuple[int, ...]
) -> TrackObservation:
    quality = math.sqrt(component.weight) * (0.5 if _touches_border(component.box) else 1)
    return TrackObservation(frame, RegionOfInterest.from_component(component, shape), component.box, quality)


def _touches_border(box: Box) -> bool:
    return min(box[0], box[1], 1 - box[0] - box[2], 1 - box[1] - box[3]) < _BORDER_MARGIN


def _is_growing(boxes: Sequence[Box], was_looming: bool) -> bool:
    """Returns whether `boxes` grow steadily and about equally in width and height, as in an approach.

    An object that enters the frame grows too, so a box at the border counts only if it grew before.
    """
    for span in (span for span in _GROWTH_SPANS if span < len(boxes)):
        steps = [boxes[-1 - span * third // 3] for third in (3, 2, 1, 0)]
        first, last = steps[0], steps[-1]
        areas = [box[2] * box[3] for box in steps]
        if was_looming and _touches_border(last):
            return areas[-1] > areas[0] or areas[-1] > 0.9
        min_log_growth, max_log_growth = sorted(math.log(last[axis] / first[axis]) for axis in (2, 3))
        is_steady = all(later > earlier * (areas[-1] / areas[0]) ** 0.1 for earlier, later in pairwise(areas))
        is_isotropic = (
            min_log_growth > math.log(_MIN_GROWTH_RATIO)
            and max_log_growth < 2 * min_log_growth
            and min(last[axis] - first[axis] for axis in (2, 3)) > 0.012
        )
        if is_steady and is_isotropic and not any(map(_touches_border, steps[:-1])):
            return True
    return False
