"""Compares the figures that `fit` reports with those on test images, also with wrong or added labels.

python -m benchmarks.calibration
"""

import logging

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.datasets.labels import read_labels
from hybrid.io.paths import get_bundled_path

CASES = DATA_DIRECTORY.parent / "cases"


def print_comparison(title, model, test_images):
    evaluation, certificate = hybrid.evaluate(test_images, model), model.assurance
    right, errors = evaluation.outcomes["right"], evaluation.error_rate
    print(
        f"{title:22} named right: reported {certificate.named_right:.1%}, test {right.share:.1%} "
        f"({right.count} of {right.of}); wrong answers: reported {certificate.error_rate:.1%}, "
        f"test {errors.count} of {errors.of}; suspect labels {model.learned.findings['suspect_labels']}; "
        f"certified risk {certificate.risk if certificate.certified else certificate.certified_risk}",
        flush=True,
    )


def main():
    logging.disable(logging.WARNING)
    for name, test_name in ("cells", "test.csv"), ("signs", "test"), ("karoo", "test.csv"):
        directory = DATA_DIRECTORY / name
        print_comparison(
            name, hybrid.fit(directory / f"{name}.rules", directory / "fit.csv"), directory / test_name
        )

    for name in "clean", "noisy":
        model = hybrid.fit(CASES / "label-noise" / "five.rules", CASES / "label-noise" / f"{name}.csv")
        print_comparison(f"five classes, {name}", model, DATA_DIRECTORY / "photos" / "known" / "test")

    rules, tables = hybrid.read_rules(get_bundled_path("rules", "trailcam.rules")), []
    for name in "ten.csv", "more_empty.csv":
        tables.append(CASES / "more-labels" / name)
        title = f"trap, {len(read_labels(tables, rules))} labels"
        print_comparison(
            title, hybrid.fit(rules, tables, fixed_camera=True), DATA_DIRECTORY / "trap" / "test.csv"
        )


if __name__ == "__main__":
    main()
