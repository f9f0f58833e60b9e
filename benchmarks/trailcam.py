"""Measures the error rate on a real trail camera: with and without dates, and for a species left out.

python -m benchmarks.trailcam [--rehearse]

With --rehearse, random days of `fit` stand in for `test`, ten times over, which is how changes are tried.
"""

import argparse
import logging
import time
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.datasets.labels import read_labels
from hybrid.io.paths import get_bundled_path
from hybrid.perception.encoders.backbone import Backbone, BackboneSpec
from hybrid.training.fit import extract_labelled_features, fit_from_features

LEFT_OUT = ("bobcat", "cougar", "cow", "elk", "fox", "pig", "skunk", "squirrel")
RULES = hybrid.read_rules(get_bundled_path("rules", "trailcam.rules"))


def load_frames(name, backbone):
    """Returns each labelled image with its features."""
    images = read_labels(DATA_DIRECTORY / "trap" / name, RULES)
    return list(zip(images, extract_labelled_features(images, backbone), strict=True))


def fit_model(train_frames, backbone, dated):
    images = [image if dated else replace(image, day=None) for image, _ in train_frames]
    return fit_from_features(RULES, images, [item for _, item in train_frames], backbone, risk=0.05)


def count_softmax_names(train_frames, test_frames):
    """How many images scikit-learn's default logistic head names with a probability above 0.8."""
    head = LogisticRegression(max_iter=500)
    head.fit([item.features for _, item in train_frames], [image.label for image, _ in train_frames])
    return int((head.predict_proba([item.features for _, item in test_frames]).max(axis=1) > 0.8).sum())


def check_class_answers(model, test_frames):
    """Returns whether each class answer is correct."""
    pairs = zip(model.predict_from_features([item for _, item in test_frames]), test_frames, strict=True)
    return [verdict.answer == image.label for verdict, (image, _) in pairs if verdict.status == "known"]


def run_random_splits(backbone, splits=10, days_out=12):
    frames = load_frames("fit.csv", backbone)
    days = sorted({image.day for image, _ in frames})
    for dated in (True, False):
        counts = []
        for seed in range(splits):
            out = set(np.random.default_rng(seed).choice(days, days_out, replace=False))
            train_frames, test_frames = (
                [pair for pair in frames if (pair[0].day in out) == side] for side in (False, True)
            )
            right = check_class_answers(fit_model(train_frames, backbone, dated), test_frames)
            counts.append((len(test_frames), len(right), right.count(False)))
        total, accepted, wrong = np.transpose(counts)
        print(f"{'With' if dated else 'Without'} dates")
        for title, part, whole in (("named", accepted, total), ("of those, wrong", wrong, accepted)):
            fractions = part / whole
            print(
                f"  {title} {part.sum() / whole.sum():.1%}, "
                f"from {fractions.min():.1%} to {fractions.max():.1%}"
            )


def run_test_split(backbone):
    train_frames, test_frames = load_frames("fit.csv", backbone), load_frames("test.csv", backbone)
    for dated in (True, False):
        started = time.perf_counter()
        model = fit_model(train_frames, backbone, dated)
        print(f"\n{'With' if dated else 'Without'} dates, fitted in {time.perf_counter() - started:.1f} s")
        print(model.assurance)
        right = check_class_answers(model, test_frames)
        print(
            f"named {len(right) / len(test_frames):.1%} of {len(test_frames)}, "
            f"{1 - np.mean(right):.1%} of them wrong"
        )

        counts = []
        for species in LEFT_OUT:
            # A left-out species was never fitted on, so all of its frames can be tested.
            ood_frames = [pair for pair in train_frames + test_frames if pair[0].label == species]
            others = [pair for pair in train_frames if pair[0].label != species]
            verdicts = fit_model(others, backbone, dated).predict_from_features(
                [item for _, item in ood_frames]
            )
            accepted = sum(verdict.status == "known" for verdict in verdicts)
            counts.append((accepted, count_softmax_names(others, ood_frames), len(ood_frames)))
            print("  left out {:9} named {:3}, by softmax {:3}, of {}".format(species, *counts[-1]))
        print("  in all             named {:3}, by softmax {:3}, of {}".format(*np.sum(counts, axis=0)))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    (run_random_splits if parser.parse_args().rehearse else run_test_split)(
        Backbone(BackboneSpec.from_name())
    )
