"""Benchmarks the two pages on large runs: `python -m benchmarks.review [review|report|clustering]`.

The records are real verdicts, repeated. Each has a distinct path, which is a symbolic link to an image.
"""

import os
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import numpy as np

import hybrid
from benchmarks.browser_support import LAPTOP_VIEWPORT, launch_chromium, run_review_server
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.io.discovery import find_images
from hybrid.reporting.html_report import write_report
from hybrid.reporting.records import format_json_line
from hybrid.reviewing.clustering import cluster_features
from hybrid.verdict import Verdict

# Measures from each key press to the first frame after the next image has loaded, and to the end of the save.
_TIMING_SCRIPT = """() => {
  window.latencies = { displayed: [], saved: [] };
  const image = document.getElementById("image"), saveStatus = document.getElementById("save-status");
  let keyDownTime, isSaving = false;
  addEventListener("keydown", (event) => (keyDownTime = event.timeStamp), true);
  const recordLatency = (kind) => latencies[kind].push(performance.now() - keyDownTime);
  const recordAfterPaint = () => requestAnimationFrame(() => setTimeout(recordLatency, 0, "displayed"));
  image.addEventListener("load", recordAfterPaint);
  new MutationObserver(() => {
    if (isSaving && saveStatus.textContent.includes("saved")) recordLatency("saved");
    isSaving = saveStatus.textContent.startsWith("Saving");
  }).observe(saveStatus, { childList: true });
}"""


def generate_verdicts(model: hybrid.Model, directory: Path, record_count: int) -> list[Verdict]:
    """Returns `record_count` verdicts with paths in `directory`: nine known images per OOD sample."""
    known, ood_samples = (
        list(find_images(DATA_DIRECTORY / "photos" / kind / "fit")) for kind in ("known", "strangers")
    )
    image_paths = [os.path.abspath(image_path) for image_path in (*known[::26], *ood_samples[::28])]  # noqa: PTH100
    original_verdicts = list(model.iter_verdicts(model.extract_features(image_paths, cache=True)))
    (directory / "0").mkdir()
    for index, image_path in enumerate(image_paths):
        (directory / "0" / f"{index}.jpg").symlink_to(image_path)
    for copy_index in range(1, record_count // len(image_paths) + 1):
        (directory / str(copy_index)).symlink_to("0")
    return [
        replace(
            verdict, input=str(directory / str(index // len(image_paths)) / f"{index % len(image_paths)}.jpg")
        )
        for index, verdict in zip(range(record_count), cycle(original_verdicts))
    ]


def benchmark_review(*, record_count=100_000, key_count=30, delay_seconds=0.25) -> None:
    """Prints startup and key latency. Keys start while the server is loading torch and clustering."""
    with TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        results = Path(temporary_directory, "results.jsonl")
        with results.open("w", encoding="utf-8") as file:
            file.writelines(
                format_json_line(verdict.record())
                for verdict in generate_verdicts(hybrid.load(), Path(temporary_directory), record_count)
            )
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        started = time.perf_counter()
        with run_review_server(results) as url:
            listening_seconds = time.perf_counter() - started
            page.goto(url)
            page.locator("#image").wait_for(state="visible")
            page.wait_for_function("() => image.naturalWidth")
            first_image_seconds = time.perf_counter() - started
            page.evaluate(_TIMING_SCRIPT)
            for press_count in range(1, key_count + 1):
                page.wait_for_timeout(1000 * delay_seconds)
                page.keyboard.press("a")
                page.wait_for_function(
                    "count => latencies.displayed.length >= count && latencies.saved.length >= count",
                    arg=press_count,
                )
            latencies = page.evaluate("() => latencies")
        print(f"review: {record_count:,} results, {results.stat().st_size / 1e6:.0f} MB")
    print(
        f"  from the command: listening after {listening_seconds:.2f} s, "
        f"first image after {first_image_seconds:.2f} s"
    )
    for kind, values in latencies.items():
        summary = f"median {median(values):.0f}, 95% {quantiles(values, n=20, method='inclusive')[-1]:.0f}"
        print(f"  from a key until {kind}, ms: {summary}, worst {max(values):.0f}")


def benchmark_report(*, record_count=10_000) -> None:
    """Prints the size of an HTML report, and the time to write and to load it."""
    model = hybrid.load()
    with TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        verdicts, path = (
            generate_verdicts(model, Path(temporary_directory), record_count),
            Path(temporary_directory, "report.html"),
        )
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        started = time.perf_counter()
        write_report(model, verdicts, path)
        written = time.perf_counter()
        page.goto(path.as_uri())
        print(
            f"report: {record_count:,} images, {path.stat().st_size / 1e6:.0f} MB, written in "
            f"{written - started:.1f} s, loaded in {time.perf_counter() - written:.1f} s"
        )


def benchmark_clustering() -> None:
    """Prints the purity of OOD clusters. The similarity threshold was chosen on the `fit` split."""
    model = hybrid.load()
    extracted = list(model.extract_features(DATA_DIRECTORY / "photos" / "strangers" / "test", cache=True))
    labels = [Path(entry.name).parent.name for entry in extracted]
    features = np.array([entry.features for entry in extracted])
    clusters = cluster_features(features, model.learned.head_parameters.center)
    clustered_count = sum(map(len, clusters))
    majorities = [Counter(labels[index] for index in cluster).most_common(1)[0] for cluster in clusters]
    print(
        f"clustering: {clustered_count / len(labels):.0%} of {len(labels)} images "
        f"fall into {len(clusters)} clusters, "
        f"{sum(count for _, count in majorities) / clustered_count:.0%} of them "
        "with their cluster's majority label; "
        f"{len(dict(majorities))} of {len(set(labels))} labels are the majority of a cluster"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("review", "report", "clustering"):
        {"review": benchmark_review, "report": benchmark_report, "clustering": benchmark_clustering}[name]()
