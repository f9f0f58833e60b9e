"""How often a class without images is suggested: by its description alone, and with its name too.

python -m benchmarks.descriptions

Six classes stay in the bundled rules, but their images are kept from a fit on a third of the rest.
"""

import re
from collections import Counter

import hybrid
from benchmarks.published_rules import DATA_DIRECTORY
from hybrid.datasets.labels import read_labels, read_ood_samples
from hybrid.io.paths import get_bundled_path
from hybrid.training.fit import extract_labelled_features, fit_from_features

ZERO_SHOT_CLASSES = ("polar_bear", "otter", "arctic_fox", "warthog", "snow_leopard", "giraffe")
UNKNOWN_SUFFIX = "_x"  # appended, it makes a name that the backbone has no label for


def main():
    text = get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8")
    rules, backbone = hybrid.parse_rules(text), hybrid.load().backbone
    images = read_labels(DATA_DIRECTORY / "photos" / "known" / "fit", rules)
    train_images = [image for image in images if image.label not in ZERO_SHOT_CLASSES][::3]
    test_images = [image for image in images if image.label in ZERO_SHOT_CLASSES]
    test_images += read_ood_samples(DATA_DIRECTORY / "photos" / "strangers" / "fit")
    model, features = (
        fit_from_features(
            rules, train_images, extract_labelled_features(train_images, backbone), backbone, 0.05
        ),
        extract_labelled_features(test_images, backbone),
    )

    print(f"{len(test_images):,} images:", dict(Counter(image.label for image in test_images)))
    for title, suffix in (("description alone", UNKNOWN_SUFFIX), ("with the name", "")):
        renamed = hybrid.parse_rules(re.sub(rf"\b({'|'.join(ZERO_SHOT_CLASSES)})\b", rf"\1{suffix}", text))
        verdicts = model.with_rules(renamed).predict_from_features(features)
        outcomes = Counter(
            image.label if verdict.suggestion == image.label + suffix else "wrong"
            for image, verdict in zip(test_images, verdicts, strict=True)
            if verdict.suggestion
        )
        print(f"{title:20}", ", ".join(f"{name} {outcomes[name]}" for name in (*ZERO_SHOT_CLASSES, "wrong")))


if __name__ == "__main__":
    main()
