"""Background subtraction that tolerates illumination changes, sensor noise and the camera's text overlay.

All functions work on thumbnails: downscaled, blurred frames. Windows and masks are in thumbnail pixels.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from hybrid.io.images import Box, ImageInput, open_image

type Thumbnail = NDArray[Any]
"""(H, W, 3) RGB from 0 to 255."""
type PixelMap = NDArray[Any]
"""(H, W) one number per thumbnail pixel."""
type Window = tuple[slice, slice]

THUMBNAIL_MAX_SIDE = 320
OVERLAY_BAND_FRACTION = 0.12
"""Cameras draw their text overlay within this fraction of the height from the top or bottom edge."""
OVERLAY_TEXT_HEIGHT = 0.09
"""The maximum height of overlay text, as a fraction of the frame height."""
MAX_CHANGE_SCORE = 3.0
"""Change scores are clipped to this value before they are summed."""
SAME_SCENE_MIN_SIMILARITY = 0.25
"""The minimum dot product of the texture descriptors of two frames of one scene."""

_DECODED_SIDE = 120  # with the decoder's headroom, a 720p JPEG decodes to exactly its thumbnail size
_MIN_DIFFERENCE = 4.0  # grey levels; the constant term of the difference threshold
_MIN_RELATIVE_DIFFERENCE = 0.06  # the term proportional to the background's brightness
_NOISE_FACTOR = 5.0  # multiplies the median difference
_JITTER_CONTRAST_FRACTION = 0.25  # of the local contrast; the effect of a sub-pixel camera shift
_ILLUMINATION_KERNEL_SIZE = (25, 25)  # illumination is assumed uniform within it
_MAX_SHADOW_DIFFERENCE = 0.4, 10  # fraction of the brightness, plus grey levels
_DARK_OFFSET = 4.0  # keeps the ratio of two dark pixels near 1
_MIN_COMPONENT_PIXELS = 12  # pixels
_MIN_PEAK_SCORE = 1.5
_MERGE_KERNEL = np.ones((9, 9), np.uint8)  # blobs closer than this form one component
_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class ConnectedComponent:
    """A connected set of changed pixels."""

    box: Box
    weight: float
    """The sum over its pixels of `min(score, MAX_CHANGE_SCORE) - 1`."""
    window: Window
    mask: PixelMap
    """Its pixels within the window."""


def read_thumbnail(image: ImageInput) -> tuple[Thumbnail, datetime | None]:
    """Returns the thumbnail of `image` and its capture time, if it has one.

    Raises:
        UnreadableImageError: If `image` cannot be decoded.
    """
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
        return make_thumbnail(image), None
    with open_image(image, _DECODED_SIDE) as opened_image:
        return make_thumbnail(
            np.asarray(opened_image.resize_region(get_thumbnail_size(*opened_image.size)))
        ), opened_image.capture_time


def get_thumbnail_size(width: float, height: float) -> tuple[int, int]:
    """Returns the (width, height) of the thumbnail of a frame of this size.

    >>> get_thumbnail_size(1280, 720), get_thumbnail_size(256, 256)
    ((320, 180), (256, 256))
    """
    scale = min(1, THUMBNAIL_MAX_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def make_thumbnail(pixels: NDArray[Any]) -> Thumbnail:
    """Returns the downscaled, blurred copy of (H, W, 3) uint8 `pixels`."""
    return cv2.GaussianBlur(
        downscale_image(pixels, get_thumbnail_size(pixels.shape[1], pixels.shape[0])), (3, 3), 0
    )


def downscale_image(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Returns `pixels` resized to `size`, a (width, height) pair."""
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:  # OpenCV halves much faster
        half_size = pixels.shape[1] // 2, pixels.shape[0] // 2
        pixels = cv2.resize(
            pixels[: 2 * half_size[1], : 2 * half_size[0]], half_size, interpolation=cv2.INTER_AREA
        )
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def estimate_gain(frame: Thumbnail, background: Thumbnail) -> NDArray[Any]:
    """Returns (3,) the median brightness ratio of `frame` to `background` in each channel."""
    ratios = (_sample_grid(frame) + np.float32(_DARK_OFFSET)) / (
        _sample_grid(background) + np.float32(_DARK_OFFSET)
    )
    medians: NDArray[Any] = np.sort(ratios.T)[:, len(ratios) // 2]
    return medians


def apply_gain(background: Thumbnail, gains: NDArray[Any]) -> Thumbnail:
    """Returns `background` scaled by `gains` from `estimate_gain`, so that it matches that frame."""
    return cv2.transform(background, np.column_stack([np.diag(gains), _DARK_OFFSET * (gains - 1)]))


def compute_difference(frame: Thumbnail, background: Thumbnail) -> PixelMap:
    """Returns the per-pixel absolute difference in grey levels, maximized over the channels."""
    red, green, blue = cv2.split(cv2.absdiff(frame, background))
    return cv2.max(cv2.max(red, green), blue)


def estimate_quantile(values: PixelMap, fraction: float = 0.5) -> float:
    """Returns the `fraction` quantile of `values`, from a sample grid that excludes the overlay bands."""
    sample = np.sort(_sample_grid(values).ravel().astype(np.float32))
    return float(sample[int(fraction * len(sample))])


def compute_colorfulness(thumbnail: Thumbnail) -> float:
    """Returns the median of |R - G| + |G - B|, which is near 0 for infrared frames."""
    red, green, blue = _sample_grid(thumbnail).T.astype(np.float32)
    return float(np.sort(np.abs(red - green) + np.abs(green - blue))[len(red) // 2])


def compute_local_contrast(thumbnail: Thumbnail) -> PixelMap:
    """Returns the brightness range in the 3 × 3 neighbourhood of each pixel."""
    return cv2.morphologyEx(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), cv2.MORPH_GRADIENT, _GRADIENT_KERNEL)


def compute_change_scores(
    frame: Thumbnail,
    background: Thumbnail,
    noise: float | None = None,
    extra_tolerance: PixelMap | None = None,
) -> PixelMap:
    """Scores each pixel's change as its illumination-corrected difference over a tolerance.

    tolerance = max(brightness threshold, `_NOISE_FACTOR` × noise) + jitter term + extra_tolerance.

    Args:
        frame: The thumbnail to score.
        background: The background, matched to `frame` with `apply_gain`.
        noise: The median `compute_difference` of a static scene. By default, estimated from this pair.
        extra_tolerance: An additional tolerance per pixel, in grey levels.

    Returns:
        (H, W) scores. Illumination, noise and camera jitter explain scores up to 1.
    """
    difference, score = compute_difference(frame, background), np.zeros(frame.shape[:2], np.float32)
    grey = cv2.cvtColor(background, cv2.COLOR_RGB2GRAY)
    tolerance = cv2.convertScaleAbs(grey, None, _MIN_RELATIVE_DIFFERENCE, _MIN_DIFFERENCE)
    candidates = difference > np.maximum(tolerance, int(min(255, _NOISE_FACTOR * (noise or 0))))
    if np.count_nonzero(candidates) < _MIN_COMPONENT_PIXELS:
        return score
    window = (
        np.s_[:, :]
        if noise is None
        else expand_window(_get_bounding_window(candidates), _ILLUMINATION_KERNEL_SIZE[0] // 2)
    )
    frame, background = frame[window], background[window]
    # Illumination varies smoothly and objects have edges, so also require a difference after local gain
    # correction.
    illumination = [
        cv2.blur(thumbnail, _ILLUMINATION_KERNEL_SIZE).astype(np.float32) + _DARK_OFFSET
        for thumbnail in (frame, background)
    ]
    expected = (background + np.float32(_DARK_OFFSET)) * (illumination[0] / illumination[1]) - _DARK_OFFSET
    difference = np.minimum(difference[window], compute_difference(frame.astype(np.float32), expected))
    noise = estimate_quantile(difference) if noise is None else noise
    tolerance = np.maximum(tolerance[window], np.float32(_NOISE_FACTOR * noise))
    tolerance = tolerance + np.float32(_JITTER_CONTRAST_FRACTION) * compute_local_contrast(background)
    score[window] = difference / (
        tolerance if extra_tolerance is None else tolerance + extra_tolerance[window]
    )
    return score


def is_unchanged(difference: PixelMap, noise: float) -> bool:
    """Returns whether `difference` has too few pixels above `noise`, outside the overlay, to need scoring."""
    band_height = int(OVERLAY_TEXT_HEIGHT * len(difference))
    threshold = int(min(255, max(_MIN_DIFFERENCE + 1, _NOISE_FACTOR * noise)))
    return bool(
        np.count_nonzero(difference[band_height : len(difference) - band_height] > threshold)
        < _MIN_COMPONENT_PIXELS // 2
    )


def fill_uniform_interiors(
    score: PixelMap, frame: Thumbnail, background: Thumbnail, components: list[ConnectedComponent]
) -> bool:
    """Marks the interiors of large uniform objects, which `compute_change_scores` mistakes for shadow.

    Args:
        score: The change scores, modified in place.
        frame: The scored thumbnail.
        background: Its gain-matched background.
        components: The components of `score`. Only interiors connected to one are marked.

    Returns:
        False if there are too few interior pixels, in which case `score` is unchanged.
    """
    shadow_threshold = cv2.convertScaleAbs(
        cv2.cvtColor(background, cv2.COLOR_RGB2GRAY), None, *_MAX_SHADOW_DIFFERENCE
    )
    interior = (compute_difference(frame, background) > shadow_threshold) & (score <= 1)
    if np.count_nonzero(interior) < _ILLUMINATION_KERNEL_SIZE[0] ** 2:
        return False
    _, labels = cv2.connectedComponents((interior | (score > 1)).view(np.uint8))
    component_labels = np.concatenate([labels[component.window][component.mask] for component in components])
    score[interior & np.isin(labels, component_labels, kind="table")] = _MIN_PEAK_SCORE
    return True


def find_components(score: PixelMap) -> list[ConnectedComponent]:
    """Returns the connected components of a `compute_change_scores` map, by descending weight."""
    changed = score > 1
    if np.count_nonzero(changed) < _MIN_COMPONENT_PIXELS:
        return []
    (row_count, column_count), window = score.shape, _get_bounding_window(changed)
    changed, score = _remove_noise_and_overlay(changed[window], window[0].start, row_count), score[window]
    _, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.dilate(changed.view(np.uint8), _MERGE_KERNEL))
    components = []
    for label, (x, y, width, height, _) in enumerate(stats.tolist()[1:], 1):
        label_window = np.s_[y : y + height, x : x + width]
        mask = (changed[label_window] > 0) & (labels[label_window] == label)
        scores = score[label_window][mask]
        if len(scores) >= _MIN_COMPONENT_PIXELS and scores.max() >= _MIN_PEAK_SCORE:
            tight_window = _get_bounding_window(mask)
            x, y = x + window[1].start + tight_window[1].start, y + window[0].start + tight_window[0].start
            height, width = mask[tight_window].shape
            box = tuple(
                round(fraction, 4)
                for fraction in (x / column_count, y / row_count, width / column_count, height / row_count)
            )
            weight = float(scores.clip(max=MAX_CHANGE_SCORE).sum() - len(scores))
            components.append(
                ConnectedComponent(
                    cast(Box, box), weight, np.s_[y : y + height, x : x + width], mask[tight_window]
                )
            )
    return sorted(components, key=lambda component: -component.weight)


def expand_window(window: Window, margin: int) -> Window:
    """Returns `window` extended by `margin` pixels on each side, clipped at 0."""
    rows, columns = (
        slice(max(0, axis_slice.start - margin), axis_slice.stop + margin) for axis_slice in window
    )
    return rows, columns


def compute_texture_descriptor(thumbnail: Thumbnail, side: int = 32) -> NDArray[np.float32]:
    """Returns an illumination-invariant unit vector. Frames of one scene have a large dot product."""
    grey: PixelMap = cv2.cvtColor(_crop_overlay_bands(thumbnail), cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
    detail = grey - cv2.blur(grey, (3, 3))
    detail = (detail / (cv2.blur(np.abs(detail), (5, 5)) + 0.25)).ravel()
    descriptor: NDArray[np.float32] = detail / max(np.linalg.norm(detail), np.float32(1e-6))
    return descriptor


def _get_bounding_window(mask: PixelMap) -> Window:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.s_[y : y + height, x : x + width]


def _remove_noise_and_overlay(changed: PixelMap, first_row: int, row_count: int) -> PixelMap:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(changed.view(np.uint8))
    top, height = (
        (stats[:, cv2.CC_STAT_TOP] + first_row) / row_count,
        stats[:, cv2.CC_STAT_HEIGHT] / row_count,
    )
    is_overlay = (height <= OVERLAY_TEXT_HEIGHT) & (
        (top + height <= OVERLAY_BAND_FRACTION) | (top >= 1 - OVERLAY_BAND_FRACTION)
    )
    keep_mask = ~is_overlay & (stats[:, cv2.CC_STAT_AREA] >= _MIN_COMPONENT_PIXELS // 2)
    keep_mask[0] = False
    mask: NDArray[np.uint8] = np.take(keep_mask.astype(np.uint8), np.asarray(labels, dtype=np.int32))
    return mask


def _crop_overlay_bands(image: Thumbnail | PixelMap) -> NDArray[Any]:
    band_height = int(OVERLAY_BAND_FRACTION * len(image))
    return image[band_height : len(image) - band_height]


def _sample_grid(image: Thumbnail | PixelMap) -> NDArray[Any]:
    """Returns (N, channels) pixels on a regular grid, which suffices to estimate a median."""
    grid = cv2.resize(_crop_overlay_bands(image), (32, 24), interpolation=cv2.INTER_NEAREST)
    return grid.reshape(32 * 24, -1)
