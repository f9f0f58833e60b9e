"""Finds the sample groups: images that are not independent, and must stay on one side of every split."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from statistics import median

import numpy as np
from networkx.utils import UnionFind

from hybrid.arrays import Indices
from hybrid.datasets.labels import LabelledImage
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.perception.encoders.backends import Features

NEAR_DUPLICATE_COSINE = 0.97
SAME_SCENE_COSINE = 0.85
"""Links images of one class, once near-duplicates have shown that the images come in bursts."""
_BURST_FRACTION = 0.2
_MAX_BURST_DAYS = 2  # a burst can cross midnight
_BLOCK_SIZE, _MAX_LINKS = 512, 32

type Link = tuple[int, int]


@dataclass(frozen=True)
class SampleGroups:
    ids: Indices  # (N,) from 0, in order of first appearance
    grouping_method: str
    dependence_warning: str | None = None
    """Evidence that the groups are not independent of each other."""
    ungrouped_count: int = 0
    """The number of images with neither a date nor a group."""


def find_sample_groups(
    images: Sequence[LabelledImage], features: Sequence[ImageFeatures], independent: bool = False
) -> SampleGroups:
    """Groups images by their `group` and their day; those with neither, by feature similarity.

    Copies, and the regions of one image, are always in one group.

    If that leaves most classes in one group, so that nothing could be validated, finer groups are
    returned with a `dependence_warning`.

    Args:
        images: The labels.
        features: The features and EXIF data of the same images.
        independent: The user states that the images are independent, so EXIF days are ignored.
    """
    for groups in _generate_partitions(images, features, independent):
        if _compute_validatable_fraction(images, groups.ids) >= 0.5:
            break
    return groups


def _generate_partitions(
    images: Sequence[LabelledImage], features: Sequence[ImageFeatures], independent: bool
) -> Iterator[SampleGroups]:
    """Yields partitions from the coarsest to the finest."""
    stacked = np.stack([each.features for each in features if each.features is not None])
    unit = stacked / np.linalg.norm(stacked, axis=1, keepdims=True).clip(1e-12)
    digests = [each.pixel_digest for each in features]
    # The regions of one image share its path.
    duplicates = _link_equal_keys(digests) + _link_equal_keys([image.path for image in images])

    def partition_by_keys(
        dependence_warning: str | None, *columns: Sequence[Hashable]
    ) -> Iterator[SampleGroups]:
        has_key = [any(column[index] for column in columns) for index in range(len(images))]
        ungrouped = np.flatnonzero(np.logical_not(has_key))
        grouping_method = " and ".join(["day or group"] * any(has_key) + ["similarity"] * (not all(has_key)))
        near_duplicates = list(_link_near_duplicates(unit, ungrouped))
        links = duplicates + near_duplicates + [link for keys in columns for link in _link_equal_keys(keys)]
        in_burst = {index for index, other in near_duplicates if digests[index] != digests[other]}
        if len(in_burst) > _BURST_FRACTION * len(images):
            dependence_warning = (
                dependence_warning or "the images come in bursts, and have no dates or groups"
            )
            by_label = defaultdict(list)
            for index in ungrouped.tolist():
                by_label[images[index].label].append(index)
            scenes = [link for members in by_label.values() for link in _link_scenes(unit, members)]
            yield SampleGroups(
                _number_components(len(images), links + scenes),
                grouping_method,
                dependence_warning,
                len(ungrouped),
            )
        yield SampleGroups(
            _number_components(len(images), links), grouping_method, dependence_warning, len(ungrouped)
        )

    names = [image.sample_group for image in images]
    days = [
        image.day or (each.capture_time.date() if each.capture_time and not independent else None)
        for image, each in zip(images, features, strict=True)
    ]
    if _are_groups_coarser_than_days(names, days):
        days = [None if name else day for name, day in zip(names, days, strict=True)]
    yield from partition_by_keys(None, names, days)
    dependence_warning = "most classes were photographed on one day or in one group"
    if any(names) and any(days):
        yield from partition_by_keys(dependence_warning, names)
    if any(names) or any(days):
        yield from partition_by_keys(dependence_warning)
    dependence_warning = (
        "the images of most classes are all near-duplicates, which also inflates the estimate"
    )
    yield SampleGroups(
        _number_components(len(images), duplicates), "content", dependence_warning, len(images)
    )


def _are_groups_coarser_than_days(names: Sequence[str | None], days: Sequence[date | None]) -> bool:
    """Sites that run for weeks are the sampling unit: linking their days too would merge them all."""
    days_by_group = defaultdict(set)
    for name, day in zip(names, days, strict=True):
        if name and day:
            days_by_group[name].add(day)
    return bool(days_by_group) and median(map(len, days_by_group.values())) > _MAX_BURST_DAYS


def _link_equal_keys(keys: Sequence[Hashable]) -> list[Link]:
    first_indices: dict[Hashable, int] = {}
    return [(index, first_indices.setdefault(key, index)) for index, key in enumerate(keys) if key]


def _number_components(count: int, links: Iterable[Link]) -> Indices:
    sets = UnionFind()
    for link in links:
        sets.union(*link)
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(sets[index], len(numbers)) for index in range(count)])


def _link_near_duplicates(unit: Features, indices: Indices) -> Iterator[Link]:
    """Links each of `indices` to its first near-duplicates. A few links an image connect a burst."""
    for start in range(0, len(indices), _BLOCK_SIZE):
        block = indices[start : start + _BLOCK_SIZE]
        cosines = unit[block] @ unit.T
        cosines[np.arange(len(block)), block] = 0
        for index, row in zip(block.tolist(), cosines, strict=True):
            matches = np.flatnonzero(row >= NEAR_DUPLICATE_COSINE)
            yield from ((index, other) for other in matches[:_MAX_LINKS].tolist())


def _link_scenes(unit: Features, indices: Sequence[int]) -> Iterator[Link]:
    """Leader clustering: links each image to the first image of the most similar scene."""
    leaders: list[int] = []
    for index in indices:
        cosines = unit[leaders] @ unit[index]
        if leaders and cosines.max() >= SAME_SCENE_COSINE:
            yield index, leaders[cosines.argmax()]
        else:
            leaders.append(index)


def _compute_validatable_fraction(images: Sequence[LabelledImage], ids: Indices) -> float:
    """Returns the fraction of images whose label also occurs in another group."""
    groups_by_label = defaultdict(set)
    for image, group in zip(images, ids.tolist(), strict=True):
        groups_by_label[image.label].add(group)
    return sum(len(groups_by_label[image.label]) > 1 for image in images) / len(images)
