"""`hybrid classify` against timm with the same backbone: speed, memory and quality.

python -m benchmarks.perception speed | memory | quality
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
from PIL import Image

from hybrid.io.cache import load_or_build
from hybrid.io.paths import get_cache_directory
from hybrid.perception.encoders.backbone import DEFAULT_BACKBONE, Backbone, BackboneSpec

IMAGE_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "photos"
HYBRID = [sys.executable, "-m", "hybrid", "classify"]
COVERAGE_FRACTIONS = (0.88, 0.9, 0.92, 0.95)

TIMM_SCRIPT = f"""
import sys, timm, torch
from pathlib import Path
from PIL import Image
model = timm.create_model({DEFAULT_BACKBONE.removeprefix("timm/")!r}, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
files = sorted(Path(sys.argv[1]).iterdir())
with torch.inference_mode():
    for start in range(0, len(files), 8):
        batch = torch.stack([transform(Image.open(file).convert("RGB")) for file in files[start : start + 8]])
        print(model(batch).argmax(1))
"""
# The usual first optimization in torch. It is only faster on a CPU with bfloat16.
TIMM_BF16_SCRIPT = TIMM_SCRIPT.replace(
    ".eval()", ".eval().to(torch.bfloat16, memory_format=torch.channels_last)"
).replace("model(batch)", "model(batch.to(torch.bfloat16, memory_format=torch.channels_last))")
REUSE_FEATURES_SCRIPT = """
from dataclasses import replace
from hybrid.cli import main
from hybrid.perception.encoders.backbone import Backbone
first, encode_image = {}, Backbone._encode_image
def reuse_features(self, source, name, digest):
    first[0] = first.get(0) or encode_image(self, source, name, digest)
    return replace(first[0], name=name, features=first[0].features.copy())
Backbone._encode_image = reuse_features
main()
"""


@click.group(context_settings={"show_default": True})
def main():
    pass


@main.command("speed")
@click.option("--small", default=1000, help="How many images of about 256 × 256.")
@click.option("--large", default=150, help="How many JPEGs of 12 megapixels.")
@click.option("--repeats", default=3, help="How often to time one image; the median counts.")
@click.option("--bf16/--no-bf16", default=True, help="Whether to run the peer that needs bfloat16.")
def measure_speed(small, large, repeats, bf16):
    """Whole processes, from command to exit, with the weights on disk and no features cached."""
    files = sorted((IMAGE_DIRECTORY / "known" / "test").glob("*/*"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        cases = [
            ("one image", link_files(files, 1, directory / "one"), repeats),
            (f"{small} small images", link_files(files, small, directory / "small"), 1),
            (
                f"{large} of 12 megapixels",
                link_files(write_enlarged_copies(files[::150], directory), large, directory / "large"),
                1,
            ),
        ]
        measure_command(*HYBRID, cases[0][1])  # the first run ever prepares the graph
        for name, image_directory, repeat_count in cases:
            measurements = [
                measure_command(*HYBRID, image_directory, "-o", f"{image_directory}{number}.jsonl")
                for number in range(repeat_count)
            ]
            seconds, megabytes = np.median(measurements, axis=0)
            print(f"{name}\n  hybrid      {seconds:6.2f} s {megabytes:5.0f} MB", flush=True)
            for peer, script in [("timm", TIMM_SCRIPT)] + [("timm, bf16", TIMM_BF16_SCRIPT)] * bf16:
                peer_seconds, peer_megabytes = np.median(
                    [
                        measure_command(sys.executable, "-c", script, image_directory)
                        for _ in range(repeat_count)
                    ],
                    axis=0,
                )
                speedup = peer_seconds / seconds
                print(
                    f"  {peer:11} {peer_seconds:6.2f} s {peer_megabytes:5.0f} MB  {speedup:.1f}x", flush=True
                )


@main.command("memory")
@click.argument("counts", type=int, nargs=-1, required=True)
@click.option("--once", is_flag=True, help="Run the CNN on one image and reuse its features, to save time.")
def measure_memory(counts, once):
    """The peak memory of a run with --output, for each count of files in one directory."""
    command = [sys.executable, "-c", REUSE_FEATURES_SCRIPT, "classify"] if once else HYBRID
    for count in counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            image_directory = link_files(
                sorted((IMAGE_DIRECTORY / "known" / "test").glob("*/*")),
                count,
                Path(temporary_directory, "card"),
            )
            seconds, megabytes = measure_command(*command, image_directory, "-o", f"{image_directory}.jsonl")
            print(f"{count:7,} files {seconds:7.1f} s {megabytes:5.0f} MB", flush=True)


@main.command("quality")
def measure_quality():
    """One logistic head on each path's features: top-1 accuracy, and the number of accepted OOD samples."""
    parts = "known/fit", "known/test", "strangers/test"
    files = [sorted((IMAGE_DIRECTORY / part).rglob("*.*")) for part in parts]
    labels, test_labels = (np.array([file.parent.name for file in part]) for part in files[:2])
    print(f"OOD samples accepted at these fractions of correct known images: {COVERAGE_FRACTIONS}")
    for name, features in ("timm", extract_timm_features), ("hybrid", extract_hybrid_features):
        fit, known, ood_features = map(features, files)
        top1, accepted_counts = evaluate_head(fit, labels, known, test_labels, ood_features)
        print(f"{name}\n  test: top-1 {top1:.2%}; of {len(ood_features)} OOD samples, {accepted_counts}")
        fold_counts = [
            evaluate_head(fit[train], labels[train], fit[validation], labels[validation], fit[ood])[1]
            for train, validation, ood in generate_splits(labels)
        ]
        total_counts = np.round(4 * np.mean(fold_counts, 0))
        print(f"  each class of known/fit held out in turn: of {len(fit)}, {total_counts}")


def evaluate_head(fit, labels, known, test_labels, ood_features):
    """Accepts an image if its largest logit, divided by that class's median, reaches a threshold."""
    from sklearn.linear_model import LogisticRegression

    head = LogisticRegression(alpha=50, max_iter=500).fit(fit, labels)
    logits = head.decision_function(fit)
    median_logits = np.array([np.median(logits[labels == label, k]) for k, label in enumerate(head.classes_)])
    known_scores, ood_scores = (
        z.max(1) / median_logits[z.argmax(1)] for z in map(head.decision_function, (known, ood_features))
    )
    is_correct = head.predict(known) == test_labels
    thresholds = -np.sort(-known_scores[is_correct])[
        [round(fraction * len(known)) - 1 for fraction in COVERAGE_FRACTIONS]
    ]
    return is_correct.mean(), (ood_scores[:, None] >= thresholds).sum(0)


def generate_splits(labels, repeats=3):
    """Yields training, validation and OOD masks. Each split holds out a quarter of the classes as OOD."""
    classes = np.unique(labels)
    for seed in range(repeats):
        random = np.random.default_rng(seed)
        class_folds, image_folds = random.permutation(len(classes)) % 4, random.permutation(len(labels)) % 4
        for fold in range(4):
            is_ood = np.isin(labels, classes[class_folds == fold])
            yield ~is_ood & (image_folds != fold), ~is_ood & (image_folds == fold), is_ood


def extract_hybrid_features(files):
    return np.array(
        [result.features for result in Backbone(BackboneSpec.from_name()).extract_features(files, cache=True)]
    )


def extract_timm_features(files):
    """timm's own transform and float32. They take minutes, so they are cached."""
    directory = get_cache_directory("timm-features")
    stored = (
        load_or_build(directory / file.relative_to(IMAGE_DIRECTORY), partial(encode_with_timm, file))
        for file in files
    )
    return np.array([np.frombuffer(features, np.float32) for features in stored])


def encode_with_timm(file):
    model, transform = load_timm_model()
    return model(transform(Image.open(file).convert("RGB"))[None]).numpy().tobytes()


@cache
def load_timm_model():
    import timm

    model = timm.create_model(DEFAULT_BACKBONE.removeprefix("timm/"), pretrained=True, num_classes=0)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return model.eval().requires_grad_(False), transform


def measure_command(*command):
    """Returns the wall time of a command in seconds, and its peak memory in megabytes."""
    started = time.perf_counter()
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # excludes network latency
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=offline) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(messages.decode())
    return time.perf_counter() - started, usage.ru_maxrss / 1e3


def link_files(files, count, directory):
    directory.mkdir()
    for number, file in enumerate(islice(cycle(files), count)):
        (directory / f"{number:06}.jpg").symlink_to(file.resolve())
    return directory


def write_enlarged_copies(files, directory):
    """Yields 4000 × 3000 copies with sensor noise, which brings them to a camera's 3 to 4 MB."""
    noise = np.random.default_rng(0).integers(-9, 10, (3000, 4000, 1), dtype=np.int16)
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000))) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            path := directory / f"{number}.jpg", quality=90
        )
        yield path


if __name__ == "__main__":
    main()
