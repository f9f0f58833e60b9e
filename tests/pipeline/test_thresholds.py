"""Certificates and thresholds of whole fits, on real features with noise added to make many images."""

import json
import re
from dataclasses import replace
from datetime import date, timedelta
from hashlib import sha256

import numpy as np
import pytest

import hybrid
from hybrid.datasets.labels import LabelledImage
from hybrid.pipeline.class_thresholds import apply_class_thresholds
from hybrid.pipeline.threshold_evaluator import ThresholdEvaluator
from hybrid.training.fit import fit_from_features

RULES_TEXT = "classes thing { cat, made { coffee, rocket, ... }, ... }\n"
RULES = hybrid.parse_rules(RULES_TEXT)
CLASSES = ("cat", "coffee", "rocket")


@pytest.fixture(scope="module")
def bundled_model():
    return hybrid.load()


@pytest.fixture(scope="module")
def sample_images(bundled_model, example_directory):
    """Returns labels and features of `count` images a class. `separation` scales the class differences."""
    originals = list(bundled_model.extract_features([example_directory / f"{name}.jpg" for name in CLASSES]))
    centre = np.mean([original.features for original in originals], axis=0)

    def sample_classes(count, seed=0, separation=1.0):
        random, images, features = np.random.default_rng(seed), [], []
        for name, original in zip(CLASSES, originals, strict=True):
            for index in range(count):
                noise = random.normal(0, 0.5 * original.features.std(), centre.shape)
                vector = (centre + separation * (original.features - centre + noise)).astype(np.float32)
                digest = sha256(vector.tobytes()).hexdigest()
                images.append(LabelledImage(f"{name}{index}.jpg", name))
                features.append(replace(original, features=vector, digest=digest, pixel_digest=digest))
        return images, features

    return sample_classes


@pytest.fixture(scope="module")
def certified_model(sample_images, bundled_model):
    return fit_from_features(RULES, *sample_images(30), bundled_model.backbone, 0.05, independent=True)


def add_dates(images):
    return [replace(image, day=date(2020, 1, 1) + timedelta(index)) for index, image in enumerate(images)]


def compute_accuracy(model, images, features):
    pairs = zip(model.predict_from_features(features), images, strict=True)
    return np.mean([verdict.answer == image.label for verdict, image in pairs])


def test_dissimilar_images_are_certified_only_with_dates_or_the_independent_flag(
    certified_model, sample_images, bundled_model
):
    images, features = sample_images(30)
    undated = fit_from_features(RULES, images, features, bundled_model.backbone, 0.05).assurance
    assert (certified_model.assurance.certified, undated.certified, undated.certified_risk) == (
        True,
        False,
        None,
    )
    assert "--independent" in undated.why_not
    assert fit_from_features(
        RULES, add_dates(images), features, bundled_model.backbone, 0.05
    ).assurance.certified


def test_duplicates_do_not_change_the_certificate(certified_model, sample_images, bundled_model):
    images, features = sample_images(30)
    copies = [replace(features[0], digest=f"{index:064x}") for index in range(5)]
    model = fit_from_features(
        RULES, images + images[:1] * 5, features + copies, bundled_model.backbone, 0.05, True
    )
    assert (model.assurance, model.learned.findings["duplicates"]) == (certified_model.assurance, 5)


@pytest.mark.parametrize(
    "text",
    [RULES_TEXT + "prior cat 2", "classes thing { cat, coffee, tiger, ... }"],
    ids=["prior", "species"],
)
def test_edited_rules_withdraw_the_certificate_after_saving_too(certified_model, text, tmp_path):
    certified_model.with_rules(hybrid.parse_rules(text)).save(tmp_path)
    certificate = hybrid.load(tmp_path).assurance
    assert (certificate.certified, certificate.certified_risk) == (False, None)
    assert "rules differ" in certificate.why_not


def test_comments_and_claims_keep_the_certificate(certified_model, tmp_path):
    certified_model.save(tmp_path)
    [path] = (tmp_path / "rules").iterdir()
    path.write_text(f"# comment\n{RULES_TEXT}prove not (cat and coffee)\n")
    assert hybrid.load(tmp_path).calibration == certified_model.calibration


def test_crops_withdraw_the_certificate_of_a_whole_image_model(
    bundled_model, example_directory, tmp_path, caplog
):
    box = {"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.8, 0.8]}
    document = {
        "detection_categories": {"1": "animal"},
        "images": [{"file": str(example_directory / "cat.jpg"), "detections": [box]}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(document))
    for name, detections in ("whole", None), ("crops", tmp_path / "boxes.json"):
        run = hybrid.Run(
            bundled_model,
            example_directory / "cat.jpg",
            detections=detections,
            report=tmp_path / f"{name}.html",
        )
        run.save(tmp_path / f"{name}.jsonl")
    assert "5%: certified" in (tmp_path / "whole.html").read_text()
    assert "not certified, because this run classifies crops" in (tmp_path / "crops.html").read_text()
    assert caplog.text.count("certificate does not apply") == 1


def test_margin_threshold_adapts_to_features_that_vary_little(sample_images, bundled_model):
    images, features = sample_images(30, separation=0.03)
    model = fit_from_features(RULES, add_dates(images), features, bundled_model.backbone, 0.05)
    accuracy = compute_accuracy(model, *sample_images(100, seed=1, separation=0.03))
    assert 0 < model.thresholds.margin < 0.03
    assert accuracy > 0.85
    assert model.assurance.named_right == pytest.approx(accuracy, abs=0.06)


def test_calibration_counts_blank_images_as_abstentions(sample_images, bundled_model):
    images, features = sample_images(30)
    features[::2] = [replace(item, contrast=0.0) for item in features[::2]]
    assert (
        fit_from_features(RULES, images, features, bundled_model.backbone, 0.05).assurance.named_right <= 0.5
    )


def test_wrong_labels_are_listed_and_do_not_reduce_coverage(sample_images, bundled_model, caplog):
    images, features = sample_images(30)
    for index in range(0, 90, 10):
        images[index] = replace(images[index], label=CLASSES[index // 30 - 1])
    model = fit_from_features(RULES, images, features, bundled_model.backbone, 0.05, independent=True)
    listed = {index for index, image in enumerate(images) if f"{image.path} is labelled" in caplog.text}
    assert listed <= set(range(0, 90, 10)) and len(listed) >= 7
    assert compute_accuracy(model, *sample_images(50, seed=1)) >= 0.9
    assert not model.assurance.certified
    assert re.fullmatch(r"10\.\d% of the held-out (class )?answers are wrong", model.assurance.why_not)


def test_bundled_model_falls_back_to_the_group_for_seals_misclassified_as_sea_lions(bundled_model):
    thresholds = bundled_model.thresholds
    evaluator = ThresholdEvaluator(bundled_model.learned, bundled_model.classifier.engine, {})
    before = evaluator.compute_outcomes(replace(thresholds, class_confidences={}))
    after = evaluator.compute_outcomes(thresholds)
    seals, stored = (
        evaluator.held_out & (evaluator.labels == "seal"),
        bundled_model.assurance.by_class["seal"],
    )
    assert before.is_wrong[seals].sum() > 0.05 * stored.answers >= after.is_wrong[seals].sum() == stored.wrong
    assert set(after.answers[seals & before.is_wrong & after.is_true]) >= {"pinniped"}

    fallback = evaluator.compute_outcomes(replace(thresholds, confidence=2.0))
    assert (
        apply_class_thresholds(before, fallback, thresholds.class_confidences).answers == after.answers
    ).all()
