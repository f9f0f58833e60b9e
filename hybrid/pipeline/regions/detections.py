"""Proposes the boxes in a MegaDetector batch output file."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

from hybrid.errors import UsageError
from hybrid.io.discovery import PathLike
from hybrid.io.images import Box, Crop, ImageInput, ImageSource, UnreadableImageError, get_source_path
from hybrid.io.path_matching import PathMatcher, iter_path_and_parents
from hybrid.pipeline.regions.proposer import Proposal, RegionProposer, parse_box

DEFAULT_MIN_CONFIDENCE = 0.2
_NON_ANIMAL_CATEGORIES = ("person", "human", "vehicle", "empty")
_ROOT_SAMPLE_SIZE = 100


class DetectionProposer(RegionProposer):
    """The animals that a detector found.

    Args:
        path: A file in MegaDetector's batch format.
        min_confidence: Boxes below it are skipped. By default the file's typical threshold, or 0.2.

    Raises:
        UsageError: If the file is not in that format, or `min_confidence` is not from 0 to 1.
    """

    name = "detections"

    def __init__(self, path: PathLike, min_confidence: float | None = None) -> None:
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise UsageError(f"min_confidence must be from 0 to 1, not {min_confidence}")
        self._path = Path(path)
        self._is_matched = False
        self.entries: dict[str, dict[str, Any]] = {}
        """After `match_images`, the file's entry for each image name."""
        location = "its start"
        try:
            self.document: dict[str, Any] = json.loads(self._path.read_bytes())
            entries = self.document["images"]
            self._animal_categories = {
                key
                for key, name in self.document["detection_categories"].items()
                if name.lower() not in _NON_ANIMAL_CATEGORIES
            }
            metadata = self.document.get("info", {}).get("detector_metadata") or {}
            typical_threshold = float(metadata.get("typical_detection_threshold", DEFAULT_MIN_CONFIDENCE))
            self._min_confidence = typical_threshold if min_confidence is None else min_confidence
            for number, entry in enumerate(entries, 1):
                location = f"image {number}"
                location = f"the entry for {os.fspath(entry['file'])}"
                self._parse_boxes(entry)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UsageError(f"{path}: not MegaDetector's batch format, at {location}: {cause}") from error
        self.empty_message = (
            f"the detector found no animal with a confidence of {self._min_confidence:g} or more"
        )

    def match_images(self, matcher: PathMatcher) -> Self:
        """Returns a copy whose `entries` cover the matcher's images, and files missing from its directories.

        Raises:
            UsageError: If no entry matches, or an image has two different entries.
        """
        matched, entries = copy(self), self.document["images"]
        matched.entries, matched._is_matched = {}, True
        paths = matcher.resolve_paths([entry["file"] for entry in entries], self._path)
        directories = set(matcher.directories)
        for path, entry in zip(paths, entries, strict=True):
            is_missing = not (os.path.lexists(path) or directories.isdisjoint(iter_path_and_parents(path)))
            if path not in matcher.images and not is_missing:
                continue
            if matched.entries.setdefault(matcher.images.get(path, path), entry) != entry:
                raise UsageError(f"{self._path}: {entry['file']} is listed twice, with different boxes")
        return matched

    def propose_boxes(self, image: ImageInput) -> Sequence[Box]:
        name = get_source_path(image) or ""
        if (entry := self.entries.get(name)) is None:
            raise UnreadableImageError(f"not listed in {self._path}")
        if entry.get("failure"):
            raise UnreadableImageError(f"the detector failed: {entry['failure']}")
        return self._parse_boxes(entry)

    def propose_regions(self, images: Iterable[ImageSource]) -> Iterator[Proposal]:
        if self._is_matched:
            return super().propose_regions(images)
        images = list(images)
        paths = [path for image in images if not isinstance(image, Crop) and (path := get_source_path(image))]
        if not paths:
            return super().propose_regions(images)
        matcher = PathMatcher(self._find_root_directories(paths), paths)
        matched = self.match_images(matcher)
        for path in paths:  # `matcher.images` keeps only one spelling of each file
            if entry := matched.entries.get(matcher.images[matcher.canonicalize_path(path)]):
                matched.entries[path] = entry
        return matched.propose_regions(images)

    def _find_root_directories(self, paths: Sequence[str]) -> list[str]:
        """Returns the ancestors of `paths` under which most of the file's relative names exist."""
        names = [Path(entry["file"].replace("\\", "/")) for entry in self.document["images"]]
        # The entries that may be these images come first: the other files may have been deleted.
        file_names = {Path(path).name for path in paths}
        samples = (
            [name for name in group[:: len(group) // _ROOT_SAMPLE_SIZE + 1] if not name.is_absolute()]
            for group in ([name for name in names if name.name in file_names], names)
        )
        sample = {name for group in samples for name in group}
        parents = {Path(os.path.abspath(path)).parent for path in paths}  # noqa: PTH100 - keeps links
        counts = {
            str(directory): sum((directory / name).exists() for name in sample)
            for directory in sorted({each for parent in parents for each in (parent, *parent.parents)})
        }
        max_count = max(counts.values())
        return [directory for directory, count in counts.items() if count == max_count > 0]

    def _parse_boxes(self, entry: dict[str, Any]) -> list[Box]:
        boxes = []
        for detection in () if entry.get("failure") else entry["detections"]:
            box = parse_box(detection["bbox"])
            is_animal = str(detection["category"]) in self._animal_categories
            if is_animal and detection["conf"] >= self._min_confidence:
                boxes.append(box)
        return boxes
