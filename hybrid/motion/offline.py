"""Finds the changed region of each frame in an unordered collection from fixed cameras.

A frame's backgrounds are its most similar frames. Similarity uses pixels only, because a directory name may
be a label and must not leak. Frames of different cameras or shapes are never matched.
"""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

from hybrid.io.cache import get_file_version, load_or_build
from hybrid.io.cpu import CPU_COUNT
from hybrid.io.images import ImageInput, UnreadableImageError, get_source_path
from hybrid.io.paths import get_cache_directory
from hybrid.io.prefetch import map_prefetched
from hybrid.motion import subtraction
from hybrid.motion.roi import NO_BACKGROUND, RegionOfInterest

logger = logging.getLogger(__name__)

SEARCH_WINDOW = 4096
"""Backgrounds are searched this many frames to either side, in order of capture time and then file name."""

_CACHE_VERSION = 1  # increment when the computed regions change
_MAX_NEIGHBOR_COUNT = 8
_SOFTMAX_TEMPERATURE = 0.15  # a similarity lower by this much gives 1/e of the weight
_BLOCK_SIZE = 512
_MIN_FRAMES_TO_CACHE = 2000  # from this count, progress is logged and results are cached for resumed runs


@dataclass(frozen=True, slots=True)
class _FrameSummary:
    """The data kept for each frame between the two passes."""

    shape: tuple[int, ...]
    sort_key: tuple[datetime, str, bytes]
    texture: NDArray[np.float16]

    @property
    def digest(self) -> bytes:
        return self.sort_key[-1]


def find_changed_regions(frames: Sequence[ImageInput]) -> list[RegionOfInterest]:
    """Finds the region of each frame that differs from its backgrounds.

    Args:
        frames: Frames from one or more fixed cameras, in any order.

    Returns:
        One region per frame: `NO_BACKGROUND` if it is unreadable or no other frame shows its scene.
    """
    if len(frames) < _MIN_FRAMES_TO_CACHE or not all(isinstance(frame, str) for frame in frames):
        return _compute_rois(frames)
    # Absolute and sorted, so that `review` and `explain` hit the cache entry of `classify`.
    paths = [os.path.abspath(str(frame)) for frame in frames]  # noqa: PTH100
    unique_paths = sorted(set(paths))

    def build_cache_entry() -> bytes:
        logger.info("Comparing %s frames with each other first.", f"{len(unique_paths):,}")
        return orjson.dumps(list(map(astuple, _compute_rois(unique_paths))))

    file_versions = [(file, *get_file_version(file)) for file in unique_paths]
    key = hashlib.sha256(repr([_CACHE_VERSION, *file_versions]).encode()).hexdigest()
    stored = dict(
        zip(
            unique_paths,
            orjson.loads(load_or_build(get_cache_directory("surveys") / key, build_cache_entry)),
            strict=True,
        )
    )
    rows = (stored[path] for path in paths)
    return [
        RegionOfInterest(box and tuple(box), tuple(square_box), tuple(tight_box), *rest)
        for box, square_box, tight_box, *rest in rows
    ]


def _compute_rois(frames: Sequence[ImageInput]) -> list[RegionOfInterest]:
    summaries = list(
        map_prefetched(_summarize_frame, frames, thread_count=CPU_COUNT, buffer_size=_BLOCK_SIZE)
    )
    # A duplicate must not serve as a background: it would cancel the frame's foreground.
    unique_frames = {summary.digest: (index, summary) for index, summary in enumerate(summaries) if summary}
    by_shape = defaultdict(list)
    for index, summary in sorted(unique_frames.values(), key=lambda pair: pair[1].sort_key):
        by_shape[summary.shape].append((index, summary))
    neighbors = {
        index: frame_neighbors
        for same_shape in by_shape.values()
        for index, frame_neighbors in _find_neighbors(same_shape)
    }
    load_thumbnail = lru_cache(256)(lambda index: subtraction.read_thumbnail(frames[index])[0])

    def compute_frame_roi(index: int) -> RegionOfInterest:
        try:
            return _compute_roi(
                load_thumbnail(index),
                [(load_thumbnail(neighbor), similarity) for neighbor, similarity in neighbors[index]],
            )
        except UnreadableImageError:  # the file changed after the first pass
            return NO_BACKGROUND

    rois = map_prefetched(compute_frame_roi, neighbors, thread_count=CPU_COUNT, buffer_size=_BLOCK_SIZE)
    roi_by_index = dict(zip(neighbors, rois, strict=True))
    return [
        roi_by_index[unique_frames[summary.digest][0]] if summary else NO_BACKGROUND for summary in summaries
    ]


def _summarize_frame(frame: ImageInput) -> _FrameSummary | None:
    try:
        thumbnail, capture_time = subtraction.read_thumbnail(frame)
    except UnreadableImageError:
        return None
    sort_key = (
        capture_time or datetime.min,
        Path(get_source_path(frame) or "").name,
        hashlib.sha256(thumbnail.data).digest(),
    )
    return _FrameSummary(
        thumbnail.shape, sort_key, subtraction.compute_texture_descriptor(thumbnail).astype(np.float16)
    )


def _find_neighbors(
    same_shape: Sequence[tuple[int, _FrameSummary]],
) -> Iterator[tuple[int, list[tuple[int, float]]]]:
    """Yields each frame's index, with the (index, similarity) pairs of its nearest neighbours."""
    for start in range(0, len(same_shape), _BLOCK_SIZE):
        window_start = max(0, start - SEARCH_WINDOW)
        window = same_shape[window_start : start + _BLOCK_SIZE + SEARCH_WINDOW]
        textures = np.array([summary.texture for _, summary in window], np.float64)
        for own_index, similarities in enumerate(
            textures[start - window_start :][:_BLOCK_SIZE] @ textures.T, start - window_start
        ):
            similarities[own_index] = -1
            candidates = np.flatnonzero(
                similarities
                >= max(subtraction.SAME_SCENE_MIN_SIMILARITY, similarities.max() - 3 * _SOFTMAX_TEMPERATURE)
            )
            nearest = candidates[np.argsort(-similarities[candidates])[:_MAX_NEIGHBOR_COUNT]]
            yield (
                window[own_index][0],
                [(window[neighbor][0], float(similarities[neighbor])) for neighbor in nearest],
            )


def _compute_roi(
    frame: subtraction.Thumbnail, neighbors: Sequence[tuple[subtraction.Thumbnail, float]]
) -> RegionOfInterest:
    """Averages the change scores against all `neighbors`, with softmax weights on their similarity.

    An object in `frame` differs from every neighbour, whereas an object in a neighbour affects only one term.
    """
    if not neighbors:
        return NO_BACKGROUND
    weights = np.exp([similarity / _SOFTMAX_TEMPERATURE for _, similarity in neighbors])
    score = np.zeros(frame.shape[:2], np.float32)
    for (neighbor, _), weight in zip(neighbors, (weights / weights.sum()).tolist(), strict=True):
        background = subtraction.apply_gain(neighbor, subtraction.estimate_gain(frame, neighbor))
        score += weight * subtraction.compute_change_scores(frame, background).clip(
            max=subtraction.MAX_CHANGE_SCORE
        )
    components = subtraction.find_components(score)
    return RegionOfInterest.from_component(components[0], frame.shape) if components else RegionOfInterest()
