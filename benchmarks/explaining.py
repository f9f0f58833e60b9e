"""Explanation cost and localization of the `hooves` head: `python -m benchmarks.explaining [cost|hooves]`."""

import sys
import time
from statistics import median
from unittest.mock import patch

import numpy as np

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.explanation import explain
from hybrid.explanation.activation_maps import ActivationMapper
from hybrid.io.discovery import find_images
from hybrid.io.images import Crop
from hybrid.supervision.engine import DecisionEngine

HOOFED_CLASSES = (
    "horse",
    "zebra",
    "bison",
    "cow",
    "mountain_goat",
    "water_buffalo",
    "pig",
    "warthog",
    "deer",
    "giraffe",
)


def measure_cost(*, stride=12, explanation_count=10) -> None:
    """Print the fraction of `classify` time spent on `because` (with compilation), and `explain` latency."""
    model, images = hybrid.load(), list(find_images(DATA_DIRECTORY / "photos" / "known" / "fit"))[::stride]
    model.classifier  # noqa: B018 - build it before timing starts
    add_citations, citation_times = DecisionEngine._add_citations, []

    def time_citations(*arguments):
        start_time = time.thread_time()
        add_citations(*arguments)
        citation_times.append(time.thread_time() - start_time)

    with patch.object(DecisionEngine, "_add_citations", time_citations):
        start_time = time.perf_counter()
        model.classify(images)
        total_time = time.perf_counter() - start_time
    print(
        f"classify: {len(images)} images in {total_time:.2f} s, "
        f"{sum(citation_times) / total_time:.1%} of it for `because`"
    )

    def time_explanation(image):
        start_time = time.perf_counter()
        explain(model, image)
        return time.perf_counter() - start_time

    print(f"explain: {1000 * median(map(time_explanation, images[:explanation_count])):.0f} ms per image")


def measure_hooves_localization(*, images_per_class=20) -> None:
    """Measure whether the `hooves` head depends on the feet.

    Feet are near the bottom of most images, so such a head peaks in the lowest rows and fails on crops of the
    upper half.
    """
    model = hybrid.load()
    mapper, peak_is_low, correlations, upper_halves = ActivationMapper(model), [], [], []
    for name in HOOFED_CLASSES:
        for image in list(find_images(DATA_DIRECTORY / "photos" / "known" / "fit" / name))[:images_per_class]:
            maps = mapper.compute_maps(model.backbone.compute_feature_map(image), ["hooves", name])
            peak_is_low.append([cells.max(1).argmax() >= len(cells) - 2 for cells in maps.values()])
            correlations.append(np.corrcoef([cells.ravel() for cells in maps.values()])[0, 1])
            upper_halves.append(Crop(image, (0, 0, 1, 0.5)))
    detected_fraction = np.mean(
        [verdict.traits["hooves"]["seen"] > 0.5 for verdict in model.classify(upper_halves)]
    )
    hooves_low_fraction, class_low_fraction = np.mean(peak_is_low, axis=0)
    print(f"{len(peak_is_low)} images of hoofed animals")
    print(
        f"  strongest cell in the two lowest rows: "
        f"hooves {hooves_low_fraction:.0%}, the class {class_low_fraction:.0%}"
    )
    print(f"  median correlation of the two maps: {median(correlations):.2f}")
    print(f"  hooves still detected in the upper half alone: {detected_fraction:.0%}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cost", "hooves"):
        {"cost": measure_cost, "hooves": measure_hooves_localization}[name]()
