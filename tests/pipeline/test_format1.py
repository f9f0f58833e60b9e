"""What users stored with release 0.1.0 opens, whole."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

import hybrid
from hybrid.datasets.labels import OOD_LABEL, read_labels
from hybrid.pipeline.thresholds import calibrate_thresholds

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.mark.parametrize(
    ("model_name", "image_directory", "results_name"),
    [("model", "card", "results.jsonl"), ("fixed_camera_model", "frames", "fixed_camera_results.jsonl")],
)
def test_model_reproduces_its_stored_answers(model_name, image_directory, results_name):
    expected = list(map(json.loads, (FIXTURES / results_name).read_bytes().splitlines()))
    with chdir(FIXTURES):
        verdicts = hybrid.load(model_name).classify(image_directory)
    assert [(verdict.status, verdict.answer) for verdict in verdicts] == [
        (record["status"], record["answer"]) for record in expected
    ]


def test_migrated_model_keeps_its_measurements_and_loses_its_certificate(tmp_path):
    stored = json.loads((FIXTURES / "model" / "model.json").read_bytes())["settings"]
    model = hybrid.load(FIXTURES / "model")
    assert model.thresholds.confidence == stored["limits"]["confidence"]
    assert model.assurance.named_right == pytest.approx(stored["assurance"]["named_right"], abs=0.015)
    assert stored["assurance"]["certified_risk"] and model.assurance.certified_risk is None
    model.save(tmp_path)
    saved = hybrid.load(tmp_path)
    assert saved.calibration == model.calibration
    assert saved.classify(FIXTURES / "card") == model.with_rules(saved.rules).classify(FIXTURES / "card")


def test_model_recognizes_its_fitted_images(tmp_path):
    rows = (f"{FIXTURES / 'card' / name},cat\n" for name in ("fitted_cat.jpg", "cat.jpg"))
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows))
    evaluation = hybrid.evaluate(tmp_path / "labels.csv", FIXTURES / "model")
    assert [(case.in_fit, case.answer) for case in evaluation.cases] == [(True, "cat"), (False, "cat")]


def test_corrections_are_read_as_labels():
    labels = read_labels(FIXTURES / "results-corrections.csv", hybrid.load(FIXTURES / "model").rules)
    assert [(Path(image.path).name, image.label, image.traits) for image in labels] == [
        ("cat.jpg", "cat", {"furry": "true"}),
        ("rocket.jpg", "rocket", {}),
        ("coffee.jpg", OOD_LABEL, {}),
    ]


def test_bundled_thresholds_can_be_recomputed_from_the_stored_data():
    model = hybrid.load()
    assert calibrate_thresholds(model.learned, model.rules) == model.calibration
