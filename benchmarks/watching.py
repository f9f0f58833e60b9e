"""Benchmarks of `hybrid watch` and `--fixed-camera` against baselines.

python -m benchmarks.watching reflex | live | speed | bursts | trap
"""

import csv
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import av
import click
import cv2
import numpy as np

import hybrid
from benchmarks.synthetic_video import MovingObject, make_background, render_frames, save_frames, save_video
from hybrid.io.paths import get_bundled_path, get_cache_directory
from hybrid.watching import Event
from hybrid.watching.frame_sources import read_frames
from hybrid.watching.tracking_loop import track_frames

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
HD_SIZE = 1280, 720


@click.group()
def main():
    pass


def make_moving_objects(length, duration):
    """Returns animals that cross in turn, at about one body length per second, in 10% of the frames."""
    classes = sorted((DATA_DIRECTORY / "photos" / "known" / "test").iterdir())
    starts = range(5 * duration, length, 10 * duration)
    return [
        MovingObject(
            min(classes[7 * index % len(classes)].iterdir()),
            range(start, start + duration),
            (0.3, 0.6, height := 0.2 + 0.05 * (index % 4)),
            (0.3 + height * duration / 40, 0.55, height),
        )
        for index, start in enumerate(starts)
    ]


@main.command("reflex")
@click.option("--length", default=300)
def measure_motion_detection(length):
    """Milliseconds per decoded 720p frame on one core, against OpenCV's MOG2 background subtractor."""
    cv2.setNumThreads(1)
    moving_objects = make_moving_objects(length, 15)
    frames = list(
        render_frames(
            make_background(HD_SIZE), length, moving_objects, night=range(length * 6 // 10, length * 9 // 10)
        )
    )
    has_motion = np.array(
        [any(index in moving_object.frames for moving_object in moving_objects) for index in range(length)]
    )

    def run_mog2(size):
        subtractor = cv2.createBackgroundSubtractorMOG2()
        for frame in frames:
            mask = subtractor.apply(cv2.resize(frame, size, interpolation=cv2.INTER_AREA)) == 255
            mask[: size[1] // 8] = False  # masks the timestamp overlay for MOG2
            mask = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
            areas = cv2.connectedComponentsWithStats(mask)[2][1:, cv2.CC_STAT_AREA]
            yield (areas > mask.size / 4800).any()

    hybrid_flags = (
        update.frame_result.motion for update in track_frames(read_frames(frames, live=True), live=True)
    )
    for name, flags in (
        ("hybrid", hybrid_flags),
        ("MOG2", run_mog2(HD_SIZE)),
        ("MOG2 at 320 x 180", run_mog2((320, 180))),
    ):
        times, flagged = np.zeros(length), np.zeros(length, bool)
        for index in range(length):
            start = time.perf_counter()
            flagged[index] = next(flags)
            times[index] = 1000 * (time.perf_counter() - start)
        print(
            f"{name:18} still {times[~has_motion].mean():.2f} ms, moving {times[has_motion].mean():.2f} ms, "
            f"99th percentile {np.percentile(times, 99):.2f} ms; missed {(has_motion & ~flagged).sum()} of "
            f"{has_motion.sum()} frames, "
            f"false alarms {(flagged & ~has_motion).sum()} of {(~has_motion).sum()}"
        )


@main.command("live")
@click.option("--length", default=100)
@click.option("--rate", default=60, help="Frames a second.")
def measure_live_latency(length, rate):
    """The latency of each frame's result from a paced source, while the network runs concurrently."""
    moving_object = make_moving_objects(300, 30)[0]
    frames, send_times = (
        list(
            render_frames(make_background(HD_SIZE), length, [replace(moving_object, frames=range(5, length))])
        ),
        [],
    )

    def generate_paced_frames():
        start = time.perf_counter()
        for index, frame in enumerate(frames):
            send_times.append(start + index / rate)
            time.sleep(max(0, send_times[-1] - time.perf_counter()))
            yield frame

    results = [(result, time.perf_counter()) for result in hybrid.watch(generate_paced_frames(), live=True)]
    delays = [
        1000 * (now - send_times[result.frame]) for result, now in results if not isinstance(result, Event)
    ]
    extraction_count = sum(result.looks for result, _ in results if isinstance(result, Event))
    print(
        f"delay: median {np.median(delays):.1f} ms, most {max(delays):.1f} ms; "
        f"{extraction_count} feature extractions"
    )


@main.command("speed")
@click.option("--length", default=1500)
@click.option("--form", type=click.Choice(["video", "folder"]), multiple=True, default=["video", "folder"])
@click.option("--sample", default=300, help="Frames to classify; the time for all is in proportion.")
def measure_throughput(length, form, sample):
    """Throughput on 720p video that is 90% static, including decoding and excluding model loading."""
    moving_objects = make_moving_objects(length, 30)
    video, directory = get_or_render_video(length, moving_objects)
    model = hybrid.load()
    model.classify(np.zeros((8, 8, 3), np.uint8))
    for name, source in ("video", video), ("folder", directory):
        if name not in form:
            continue
        start = time.perf_counter()
        if source == video:
            with av.open(video) as file:
                model.classify(
                    frame.to_ndarray(format="rgb24") for frame in islice(file.decode(video=0), sample)
                )
        else:
            model.classify(sorted(directory.iterdir())[:sample])
        baseline_seconds = (time.perf_counter() - start) / min(sample, length)
        print(f"{name}: classifying every frame, {1 / baseline_seconds:.0f} frames/s")
        for every_frame in False, True:
            start = time.perf_counter()
            events = [
                result
                for result in hybrid.watch(source, model, every_frame=every_frame)
                if isinstance(result, Event)
            ]
            frame_seconds = (time.perf_counter() - start) / length
            answers_by_span = {
                (event.first.frame, event.last.frame): event.verdict.answer for event in events
            }
            answers = [
                answers_by_span.get((moving_object.frames[0], moving_object.frames[-1]), False)
                for moving_object in moving_objects
            ]
            correct_count = sum(
                answer == moving_object.image_path.parent.name
                for answer, moving_object in zip(answers, moving_objects, strict=True)
            )
            print(
                f"  watch{' --every-frame' * every_frame}: {1 / frame_seconds:.0f} frames/s, "
                f"{baseline_seconds / frame_seconds:.1f}x; "
                f"{len(events)} events for {len(moving_objects)} visits, "
                f"{len(moving_objects) - answers.count(False)} "
                f"exact to the frame, {correct_count} named right; "
                f"{sum(event.looks for event in events)} feature extractions"
            )
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "hybrid", "watch", source], check=True, capture_output=True)
        print(f"  the command, with its start: {time.perf_counter() - start:.1f} s for {length:,} frames")


def get_or_render_video(length, moving_objects):
    """Returns a video and a directory of its frames. Cached, since rendering is slower than the benchmark."""
    cache_directory = get_cache_directory("benchmarks") / f"watching-{length}"
    if not cache_directory.exists():
        cache_directory.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(dir=cache_directory.parent))
        with av.open(
            save_video(
                render_frames(make_background(HD_SIZE), length, moving_objects),
                temporary_directory / "field.mp4",
            )
        ) as file:
            save_frames(
                (frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)),
                temporary_directory / "frames",
            )
        temporary_directory.rename(cache_directory)
    return cache_directory / "field.mp4", cache_directory / "frames"


def read_labelled_rows(split):
    with (DATA_DIRECTORY / "trap" / f"{split}.csv").open() as file:
        return sorted(csv.DictReader(file), key=lambda row: Path(row["file"]).name)


@main.command("bursts")
def measure_burst_detection():
    """Motion detection on a real trail camera's bursts, in capture order."""
    rows = read_labelled_rows("fit")
    updates = track_frames(
        read_frames([DATA_DIRECTORY / "trap" / row["file"] for row in rows], live=False), live=False
    )
    pairs = [(row, update.frame_result.motion) for row, update in zip(rows, updates, strict=False)]
    runs = groupby(pairs, lambda pair: (pair[0]["label"], pair[0]["date"]))
    detected = [any(motion for _, motion in run) for (label, _), run in runs if label != "empty"]
    print(f"visits detected: {sum(detected)} of {len(detected)}")
    for name, is_empty in ("with something in them", False), ("empty", True):
        flagged = [motion for row, motion in pairs if (row["label"] == "empty") == is_empty]
        print(f"frames {name}: {np.mean(flagged):.0%} flagged")


@main.command("trap")
def measure_fixed_camera_errors():
    """Errors on trap/test of models fitted on trap/fit, with and without `--fixed-camera`."""
    rows, rules = read_labelled_rows("test"), hybrid.read_rules(get_bundled_path("rules", "trailcam.rules"))
    for fixed_camera in False, True:
        model = hybrid.fit(rules, DATA_DIRECTORY / "trap" / "fit.csv", fixed_camera=fixed_camera)
        verdicts = model.predict_from_features(
            list(model.extract_features([DATA_DIRECTORY / "trap" / row["file"] for row in rows], cache=True)),
            full_precision=True,
        )
        pairs = [(verdict, row["label"]) for verdict, row in zip(verdicts, rows, strict=True)]
        forced_predictions = [
            (max(model.learned.label_schema.classes, key=verdict.p.get), label) for verdict, label in pairs
        ]
        errors = Counter(
            f"{label} as {prediction}" for prediction, label in forced_predictions if prediction != label
        )
        answers = [rules.taxonomy.is_a(label, verdict.answer) for verdict, label in pairs if verdict.answer]
        print(
            f"{'--fixed-camera' if fixed_camera else 'whole frames'}: {errors.total()} of {len(rows)} wrong "
            f"at full coverage ({errors.total() / len(rows):.1%}); when it may abstain, "
            f"{sum(verdict.answer == label for verdict, label in pairs)} named right and "
            f"{answers.count(False)} of {len(answers)} answers wrong\n  {dict(errors.most_common())}"
        )


if __name__ == "__main__":
    main()
