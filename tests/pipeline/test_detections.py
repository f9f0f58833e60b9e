import json

import pytest
from PIL import Image

from hybrid.batch.run import Run
from hybrid.errors import UsageError

LEFT, RIGHT = [0, 0, 0.5, 1], [0.5, 0, 0.5, 1]


def make_detection(box, category="1", conf=0.9, **extra_fields):
    return {"category": category, "conf": conf, "bbox": box, **extra_fields}


def make_document(*images):
    return {
        "info": {"format_version": "1.4", "detector": "md_v5a.0.0.pt"},
        "detection_categories": {"1": "animal", "2": "person"},
        "classification_categories": {"3": "moose"},
        "images": list(images),
    }


@pytest.fixture
def detections_path(image_directory, example_directory, tmp_path):
    """Adds an image of a cup beside a cat to `image_directory`, and returns a detector's file."""
    pair = Image.new("RGB", (900, 300))
    for left, name in (0, "coffee.jpg"), (450, "cat.jpg"):
        pair.paste(Image.open(example_directory / name).resize((450, 300)), (left, 0))
    (image_directory / "site").mkdir()
    pair.save(image_directory / "site" / "pair.jpg")
    low_confidence = make_detection([0.1, 0.1, 0.2, 0.2], conf=0.1, classifications=[["3", 0.9]])
    content = make_document(
        {
            "file": "site\\pair.jpg",
            "detections": [make_detection(LEFT), make_detection(RIGHT), low_confidence],
        },
        {"file": "0000.jpg", "detections": [make_detection(LEFT, category="2")]},
        {"file": "0001.jpg", "failure": "Failure image access", "detections": None},
        {"file": "gone.jpg", "detections": [make_detection(LEFT)]},
    )
    (path := tmp_path / "md.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return path


def test_each_box_and_each_image_without_a_box_gets_a_verdict(model, image_directory, detections_path):
    person, failed, unlisted, cup, cat, missing = Run(model, image_directory, detections=detections_path)
    assert (person.status, person.reasons[0].code) == ("unknown", "nothing_detected")
    assert "Failure image access" in failed.reasons[0].message
    assert "not listed" in unlisted.reasons[0].message
    assert [(cup.answer, cup.box), (cat.answer, cat.box)] == [(None, LEFT), ("cat", RIGHT)]
    assert (missing.input, missing.status) == (str(image_directory.resolve() / "gone.jpg"), "error")
    moved_path = detections_path.rename(image_directory / "md.json")
    assert len(list(Run(model, image_directory / "site", detections=moved_path, min_confidence=0))) == 3


def test_megadetector_output_adds_classifications_to_the_input_file(
    model, image_directory, detections_path, tmp_path
):
    Run(model, image_directory, detections=detections_path).save(tmp_path / "out.json")
    output, original = (json.loads(path.read_bytes()) for path in (tmp_path / "out.json", detections_path))
    cup, cat, low_confidence = output["images"][0]["detections"]
    names = output["classification_categories"]
    assert [names[box["classifications"][0][0]] for box in (cup, cat)] == ["unknown", "cat"]
    assert low_confidence == make_detection(
        [0.1, 0.1, 0.2, 0.2], conf=0.1
    )  # its old class would now name another animal
    assert output["images"][1:4] == original["images"][1:]
    assert output["info"] == original["info"] | {"classifier": "hybrid"}


def test_megadetector_output_has_one_full_box_for_a_whole_image(run_cli, image_directory):
    (image_directory / "0003.jpg").touch()
    output = json.loads(run_cli("classify", image_directory, "--format", "megadetector").stdout)
    names, descriptions = output["classification_categories"], output["classification_category_descriptions"]
    assert float(output["info"]["format_version"]) >= 1.3
    assert all(key.isdigit() for key in names)
    assert names.keys() == descriptions.keys()
    cat, *_, empty = output["images"]
    [box] = cat["detections"]
    [(key, confidence)] = box["classifications"]
    assert (cat["file"], output["detection_categories"][box["category"]]) == ("0000.jpg", "animal")
    assert (names[key], descriptions[key].split(";")[-2:]) == ("cat", ["felid", "cat"])
    assert 0.8 <= confidence <= 1
    assert empty == {"file": "0003.jpg", "failure": "the file is empty", "detections": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"predictions": []}, "'images' is missing"),
        ([], "not MegaDetector's batch format"),
        (make_document({"file": 7}), "at image 1"),
        (
            make_document({"file": "0000.jpg", "detections": [make_detection([10, 20, 300, 400])]}),
            "0000.jpg: .* fractions",
        ),
        (make_document({"file": "0000.jpg", "detections": [make_detection(LEFT, conf=None)]}), "0000.jpg"),
        (make_document({"file": "D:/other/0000.jpg", "detections": []}), "none of its files"),
        (
            make_document(*({"file": "0000.jpg", "detections": [make_detection(b)]} for b in (LEFT, RIGHT))),
            "listed twice",
        ),
    ],
)
def test_invalid_detection_file_raises_usage_error(model, image_directory, tmp_path, content, message):
    (path := tmp_path / "md.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=message):
        Run(model, image_directory, detections=path)
