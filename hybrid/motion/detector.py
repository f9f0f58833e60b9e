"""Online motion detection by background subtraction, with no latency and no neural network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import cv2
import numpy as np

from hybrid.io.images import Box
from hybrid.motion import subtraction
from hybrid.motion.subtraction import ConnectedComponent, PixelMap, Thumbnail

BACKGROUND_MERGE_FRAMES = 12
"""A component that is stationary for this many frames is merged into the background."""

_LEARNING_RATE = 0.1  # of the background's running mean
_ACTIVITY_LEARNING_RATE = 0.01  # of each pixel's running activity rate
_DYNAMIC_ACTIVITY_THRESHOLD = 0.35  # the activity rate above which a pixel is dynamic, like foliage
_MAX_GAIN_RATIO = 1.5
_MAX_NOISE_RATIO = 3.0
_MIN_NOISE = 3.0  # grey levels
_UNOCCLUDED_FRACTION = 0.15  # if this fraction of the pixels is unchanged, so is the illumination
_SAME_TEXTURE_MIN_SIMILARITY = 0.8
_LARGE_DIFFERENCE = 20  # grey levels
_GHOST_CONTRAST_RATIO = 0.6
_OBJECT_MARGIN = 6  # pixels around a moving object that the background update skips


@dataclass(frozen=True)
class MotionResult:
    """The motion detected in one frame."""

    components: list[ConnectedComponent] = field(default_factory=list)
    stationary_boxes: list[Box] = field(default_factory=list)
    """The boxes of objects that stopped and were merged into the background."""
    is_new_scene: bool = False
    """Whether the whole image changed, as from day to night, so that the background model was reset."""


class MotionDetector:
    """Detects motion in the consecutive frames of one camera."""

    def __init__(self) -> None:
        self._background_model: _BackgroundModel | None = None
        self._was_reset = False

    def process_frame(
        self, frame: Thumbnail, lookahead: Sequence[Thumbnail] = (), is_continuous: bool = False
    ) -> MotionResult:
        """Detects motion in the next frame and updates the background model.

        Args:
            frame: The frame's thumbnail.
            lookahead: The following thumbnails, if known. They reveal the background behind an object in a
                scene's first frame.
            is_continuous: Whether `frame` directly follows the previous one. If not, it may start a new
                burst.

        Returns:
            The moving components, newly stationary objects, and whether the scene changed.
        """
        lookahead = list(takewhile(lambda other: other.shape == frame.shape, lookahead))
        previous_model = (
            self._background_model
            if self._background_model and self._background_model.last_frame.shape == frame.shape
            else None
        )
        is_discontinuity = (
            previous_model
            and lookahead
            and not is_continuous
            and _is_discontinuity(previous_model.last_frame, frame, lookahead[0])
        )
        if previous_model and not is_discontinuity and (motion_result := previous_model.compare_frame(frame)):
            self._was_reset = False
            return motion_result
        self._background_model = _BackgroundModel(frame, lookahead)
        # An illumination change persists. A transient global change is an object close to the lens.
        is_transient = self._background_model.is_transient if lookahead else self._was_reset
        adjacent_frames = [*([previous_model.last_frame] if previous_model else []), *lookahead[:1]]
        self._was_reset = previous_model is not None
        if (
            is_transient
            and adjacent_frames
            and all(_has_different_texture(frame, other) for other in adjacent_frames)
        ):
            return MotionResult(
                subtraction.find_components(np.full(frame.shape[:2], subtraction.MAX_CHANGE_SCORE))
            )
        return MotionResult(
            (self._background_model.compare_frame(frame) or MotionResult()).components, is_new_scene=True
        )


class _BackgroundModel:
    """A running-mean background for one illumination."""

    def __init__(self, frame: Thumbnail, lookahead: Sequence[Thumbnail]) -> None:
        spatial_noise = subtraction.estimate_quantile(
            subtraction.compute_difference(frame, cv2.blur(frame, (5, 5))), _UNOCCLUDED_FRACTION
        )
        self._noise = max(_MIN_NOISE, 2 * spatial_noise)
        gain_matched = (_match_gain(other, frame) for other in lookahead)
        burst = [frame, *takewhile(lambda other: self._is_background_visible(frame, other), gain_matched)]
        self.is_transient = len(burst) == 1
        self._background = np.median(burst if len(burst) > 2 else [frame], axis=0).astype(np.float32)
        self._gains = np.ones(3)
        self._activity = np.zeros(frame.shape[:2], np.float32)
        self._frame_count, self._largest_area = 0, 0.0
        self.last_frame = self._snapshot = frame

    def compare_frame(self, frame: Thumbnail) -> MotionResult | None:
        """Returns the motion in `frame`, or None if this background no longer applies."""
        stored_background = cv2.convertScaleAbs(self._background)
        gains = subtraction.estimate_gain(frame, stored_background)
        background = subtraction.apply_gain(stored_background, gains)
        difference = subtraction.compute_difference(frame, background)
        noise = subtraction.estimate_quantile(difference)
        if has_global_change := self._has_global_change(frame, stored_background, gains, noise):
            # Medians are biased if an object covers most of the frame, so use the previous gains.
            background = subtraction.apply_gain(stored_background, self._gains)
            if not self._is_occluded(frame, background):
                return None
        elif self._frame_count and self._largest_area < 0.3:
            self._gains = gains
            self._noise += (noise - self._noise) * (0.5 if noise < self._noise else _LEARNING_RATE)
        # The first frame is part of its own background, which hides some of its noise.
        noise = self._noise if has_global_change else noise if self._frame_count else 1.5 * noise
        if has_global_change or not subtraction.is_unchanged(difference, noise):
            extra_tolerance = cv2.convertScaleAbs(
                cv2.max(self._activity, _DYNAMIC_ACTIVITY_THRESHOLD),
                None,
                200,
                -200 * _DYNAMIC_ACTIVITY_THRESHOLD,
            )
            score = subtraction.compute_change_scores(frame, background, noise, extra_tolerance)
        else:
            score = np.zeros_like(self._activity)
        components = subtraction.find_components(score)
        if components and subtraction.fill_uniform_interiors(score, frame, background, components):
            components = subtraction.find_components(score)
        motion_result = self._classify_components(components, frame, background)
        self._update_background(frame, score, motion_result.components)
        return motion_result

    def _has_global_change(
        self, frame: Thumbnail, stored_background: Thumbnail, gains: PixelMap, noise: float
    ) -> bool:
        min_colorfulness, max_colorfulness = sorted(
            map(subtraction.compute_colorfulness, (frame, stored_background))
        )
        has_illumination_changed = (
            np.abs(np.log(gains)).max() > np.log(_MAX_GAIN_RATIO)
            or max_colorfulness > 4 * min_colorfulness + 4
        )
        return bool(has_illumination_changed or noise > _MAX_NOISE_RATIO * max(1, self._noise))

    def _is_occluded(self, frame: Thumbnail, background: Thumbnail) -> bool:
        """Returns whether an object, and not the illumination, changed most of the frame."""
        if _compute_texture_similarity(frame, background) > _SAME_TEXTURE_MIN_SIMILARITY:
            return False
        last_difference, background_difference = (
            subtraction.estimate_quantile(subtraction.compute_difference(frame, reference))
            for reference in (self.last_frame, background)
        )
        return self._is_background_visible(frame, background) or (
            self._largest_area > 0.3 and last_difference < 0.8 * background_difference
        )

    def _is_background_visible(self, frame: Thumbnail, background: Thumbnail) -> bool:
        return (
            subtraction.estimate_quantile(
                subtraction.compute_difference(frame, background), _UNOCCLUDED_FRACTION
            )
            <= self._noise + 1
        )

    def _classify_components(
        self, components: list[ConnectedComponent], frame: Thumbnail, background: Thumbnail
    ) -> MotionResult:
        """Separates moving from stationary components. Stationary ones and ghosts join the background."""
        self._frame_count += 1
        is_merge_due, motion_result = self._frame_count % BACKGROUND_MERGE_FRAMES == 0, MotionResult()
        for component in components:
            is_ghost = _is_ghost(component, frame, background) and not self._has_moved(
                component, frame, self.last_frame
            )
            if is_ghost or (is_merge_due and not self._has_moved(component, frame, self._snapshot)):
                window = subtraction.expand_window(component.window, _OBJECT_MARGIN)
                self._background[window] = subtraction.apply_gain(frame[window], 1 / self._gains)
                motion_result.stationary_boxes.extend([] if is_ghost else [component.box])
            else:
                motion_result.components.append(component)
        self.last_frame, self._snapshot = frame, frame if is_merge_due else self._snapshot
        return motion_result

    def _has_moved(self, component: ConnectedComponent, frame: Thumbnail, earlier: Thumbnail) -> bool:
        score = subtraction.compute_change_scores(
            frame[component.window], _match_gain(earlier, frame)[component.window], 1.5 * self._noise
        )
        return bool((score > 1).sum() > 0.02 * component.mask.sum())

    def _update_background(self, frame: Thumbnail, score: PixelMap, moving: list[ConnectedComponent]) -> None:
        static_mask = np.ones(frame.shape[:2], np.uint8)
        for component in moving:
            static_mask[subtraction.expand_window(component.window, _OBJECT_MARGIN)] = 0
        cv2.accumulateWeighted(frame, self._background, _LEARNING_RATE, static_mask if moving else None)
        active_mask = cv2.dilate((score > 0.6).view(np.uint8), np.ones((5, 5), np.uint8))
        cv2.accumulateWeighted(active_mask, self._activity, _ACTIVITY_LEARNING_RATE)
        self._largest_area = max((component.box[2] * component.box[3] for component in moving), default=0)


def _compute_texture_similarity(first: Thumbnail, second: Thumbnail) -> float:
    return float(
        subtraction.compute_texture_descriptor(first) @ subtraction.compute_texture_descriptor(second)
    )


def _has_different_texture(first: Thumbnail, second: Thumbnail) -> bool:
    """Returns whether both thumbnails have texture, and the textures differ."""
    have_detail = all(
        subtraction.estimate_quantile(subtraction.compute_local_contrast(thumbnail), 0.9) > _MIN_NOISE
        for thumbnail in (first, second)
    )
    return have_detail and _compute_texture_similarity(first, second) < _SAME_TEXTURE_MIN_SIMILARITY


def _is_discontinuity(last_frame: Thumbnail, frame: Thumbnail, next_frame: Thumbnail) -> bool:
    """Detects a time gap before `frame`: it then differs more from `last_frame` than from `next_frame`."""
    difference = subtraction.compute_difference(frame, last_frame)
    if subtraction.estimate_quantile(difference) < _MIN_NOISE:
        return False
    if (
        subtraction.estimate_quantile(difference, _UNOCCLUDED_FRACTION) <= _MIN_NOISE
        and subtraction.estimate_quantile(difference, 0.75) > _LARGE_DIFFERENCE
    ):
        return False  # a large object has entered
    backward_difference, forward_difference = (
        subtraction.estimate_quantile(
            subtraction.compute_difference(frame, _match_gain(reference, frame)), 0.4
        )
        for reference in (last_frame, next_frame)
    )
    return backward_difference > 1.5 * forward_difference + 0.5 and backward_difference > 2


def _match_gain(other: Thumbnail, frame: Thumbnail) -> Thumbnail:
    return subtraction.apply_gain(other, subtraction.estimate_gain(frame, other))


def _is_ghost(component: ConnectedComponent, frame: Thumbnail, background: Thumbnail) -> bool:
    """Returns whether `component` is a ghost: a departed object whose edges are only in `background`."""
    mask = np.zeros(frame.shape[:2], np.uint8)
    mask[component.window] = component.mask
    window = subtraction.expand_window(component.window, 3)
    outline = cv2.morphologyEx(mask[window], cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    frame_contrast, background_contrast = (
        cv2.mean(subtraction.compute_local_contrast(thumbnail[window]), outline)[0]
        for thumbnail in (frame, background)
    )
    return frame_contrast < _GHOST_CONTRAST_RATIO * background_contrast
