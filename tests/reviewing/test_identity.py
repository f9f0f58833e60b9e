"""Decisions are keyed by image content as well as by path."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import hybrid
from hybrid.batch.run import Run
from hybrid.datasets.labels import read_labels
from hybrid.errors import HybridError
from hybrid.reviewing import views
from hybrid.reviewing.app import create_app
from hybrid.reviewing.session import ReviewSession

FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "format1"


@pytest.fixture
def image_path(fitted_directory, tmp_path):
    (tmp_path / "card").mkdir()
    return Path(
        shutil.copyfile(fitted_directory / "images" / "cat" / "cat00.jpg", tmp_path / "card" / "IMG_0001.jpg")
    )


def classify_and_review(model, image_directory, name="results.jsonl", **options):
    Run(model, image_directory, **options).save(image_directory.parent / name)
    return ReviewSession(
        image_directory.parent / name, model, fixed_camera=options.get("fixed_camera", False)
    )


def download_labels(session):
    rows = csv.DictReader(session.export_labels_csv().decode("utf-8-sig").splitlines())
    return [(row["label"], row["checked"]) for row in rows]


def read_fit_labels(session):
    return [image.label for image in read_labels(session.corrections.path, session.rule_editor.rules)]


def add_jpeg_comment(path):
    content = path.read_bytes()
    path.write_bytes(content[:2] + b"\xff\xfe\x00\x08tagged" + content[2:])


@pytest.mark.parametrize("name", ["results.jsonl", "results.csv"])
def test_images_at_a_reused_path_have_separate_labels(model, example_directory, image_path, name):
    classify_and_review(model, image_path.parent, name).save_decision([0], "cat", {})
    first_content = image_path.read_bytes()
    shutil.copyfile(example_directory / "rocket.jpg", image_path)
    session = classify_and_review(model, image_path.parent, name)
    assert views.build_items(session, [0])[0]["label"] is None
    assert download_labels(session) == [("", "no")]
    session.save_decision([0], "none of these", {})
    assert read_fit_labels(session) == ["none of these"]

    image_path.write_bytes(first_content)
    session = classify_and_review(model, image_path.parent, name)
    assert download_labels(session) == [("cat", "yes")]
    assert read_fit_labels(session) == ["cat"]


@pytest.mark.parametrize("name", ["results.jsonl", "results.csv"])
@pytest.mark.parametrize("is_decided", [True, False])
def test_a_replaced_image_does_not_show_the_old_verdict(
    model, example_directory, image_path, name, is_decided
):
    session = classify_and_review(model, image_path.parent, name)
    client = create_app(session, "secret").test_client()
    if is_decided:
        session.save_decision([0], "cat", {})
    assert download_labels(session) == [("cat", "yes" if is_decided else "no")]
    shutil.copyfile(example_directory / "coffee.jpg", image_path)

    [item] = client.get("/secret/queue?name=all").json["items"]
    assert (item["label"], item["verdict"]["answer"], item["verdict"]["top"]) == (None, None, [])
    assert download_labels(session) == [("", "no")]
    assert "replaced" in client.get("/secret/images/0/large").json["error"]
    assert "replaced" in client.post("/secret/decide", json={"images": [0], "label": "cat"}).json["error"]


def test_deleted_image_keeps_its_label_in_the_download(model, image_path):
    session = classify_and_review(model, image_path.parent)
    session.save_decision([0], "coffee", {})
    image_path.unlink()
    assert download_labels(session) == [("coffee", "yes")]


def test_a_metadata_change_keeps_the_verdict_and_the_decision(model, image_path):
    session = classify_and_review(model, image_path.parent)
    session.save_decision([0], "coffee", {})
    add_jpeg_comment(image_path)
    [item] = views.build_items(session, [0])
    assert (item["label"], item["verdict"]["answer"]) == ("coffee", "cat")
    assert read_fit_labels(session) == ["coffee"]

    session = classify_and_review(model, image_path.parent)
    assert download_labels(session) == [("coffee", "yes")]
    session.save_decision([0], "cat", {})
    assert read_fit_labels(session) == ["cat"]


@pytest.mark.parametrize("command", ["fit", "evaluate", "audit"])
def test_commands_skip_a_replaced_image(
    run_cli, fitted_directory, model, example_directory, image_path, tmp_path, command
):
    session = classify_and_review(model, image_path.parent)
    session.save_decision([0], "cat", {})
    shutil.copyfile(example_directory / "coffee.jpg", image_path)
    arguments = [session.corrections.path, "--model", fitted_directory / "model"]
    if command == "fit":
        arguments = [
            fitted_directory / "things.rules",
            session.corrections.path,
            "--output",
            tmp_path / "second",
        ]
    result = run_cli(command, *arguments)
    assert result.exit_code == 1
    assert "results-corrections.csv:2: card/IMG_0001.jpg has been replaced" in result.stderr


def test_the_same_box_of_another_image_gets_its_own_row_and_crop(
    model, example_directory, image_path, tmp_path
):
    detection = {"category": "1", "conf": 0.9, "bbox": [0, 0, 0.75, 1]}
    images = [{"file": image_path.name, "detections": [detection]}]
    detections = tmp_path / "detections.json"
    detections.write_text(json.dumps({"images": images, "detection_categories": {"1": "animal"}}))
    for name in ("cat", "coffee"):
        shutil.copyfile(example_directory / f"{name}.jpg", image_path)
        session = classify_and_review(model, image_path.parent, detections=detections)
        assert session.get_decision(0) is None
        session.save_decision([0], name, {})
    crops = read_labels(session.corrections.path, model.rules)
    assert [crop.label for crop in crops] == ["cat", "coffee"]
    assert Path(crops[0].path).read_bytes() != Path(crops[1].path).read_bytes()

    add_jpeg_comment(image_path)
    assert download_labels(ReviewSession(session.results.path, model)) == [("coffee", "yes")]


@pytest.mark.parametrize("model_name", ["model", "fixed_camera_model"])
def test_only_the_replaced_frame_of_a_fixed_camera_loses_its_verdict(example_directory, tmp_path, model_name):
    frames = shutil.copytree(FORMAT_1_DIRECTORY / "frames", tmp_path / "frames")
    session = classify_and_review(hybrid.load(FORMAT_1_DIRECTORY / model_name), frames, fixed_camera=True)
    rows = session.results.rows
    assert any(row.box for row in rows)

    def list_replaced():
        items = views.build_items(session, range(len(rows)))
        return [Path(item["input"]).name for item in items if item["verdict"]["status"] == "error"]

    add_jpeg_comment(Path(next(row.input for row in rows if row.box)))
    assert list_replaced() == []
    shutil.copyfile(example_directory / "cat.jpg", frames / "0.jpg")
    assert list_replaced() == ["0.jpg"]


@pytest.fixture
def format_1_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "old"))
    return tmp_path / "old"


def test_format_1_decisions_apply_to_their_results_and_gain_hashes(format_1_directory):
    session = ReviewSession(Path("results.jsonl"), hybrid.load("model"))
    expected = [("cat", "yes"), ("none of these", "yes"), ("rocket", "yes")]
    assert [row for row in download_labels(session) if row[1] == "yes"] == expected
    original = session.corrections.path.read_text("utf-8-sig").splitlines()
    session.save_decision(session.results.by_answer["rocket"], "coffee", {})
    assert sorted(read_fit_labels(session)) == ["cat", "coffee", "none of these"]
    session.undo_decision()
    restored = session.corrections.path.read_text("utf-8-sig").splitlines()
    assert [line.rstrip(",") for line in restored[1:]] == [line.rstrip(",") for line in original[1:]]


def test_format_1_decisions_need_confirmation_for_a_later_run(format_1_directory, example_directory):
    Run(model := hybrid.load("model"), "card").save("later.jsonl")
    session = ReviewSession(Path("later.jsonl"), model, corrections=Path("results-corrections.csv"))
    assert "yes" not in [checked for _, checked in download_labels(session)]
    assert views.build_overview(session)["unconfirmedCount"] == 3
    session.confirm_decisions()
    assert [checked for _, checked in download_labels(session)].count("yes") == 3
    assert len(session.corrections) == 3
    shutil.copyfile(example_directory / "coffee.jpg", "card/cat.jpg")
    assert read_fit_labels(session) == ["rocket", "none of these"]


def test_a_format_1_decision_on_another_verdict_is_kept_but_not_applied(format_1_directory):
    corrections = Path("results-corrections.csv")
    corrections.write_text("file,label,decision,predicted\ncard/rocket.jpg,cat,accepted,cat\n")
    session = ReviewSession(Path("results.jsonl"), hybrid.load("model"))
    [item] = views.build_items(session, rocket := session.results.by_answer["rocket"])
    assert (item["label"], item["unconfirmedLabel"]) == (None, "cat")
    session.save_decision(rocket, "rocket", {})
    assert len(session.corrections) == 2
    assert read_fit_labels(session) == ["rocket"]


def test_format_1_results_detect_changed_capture_time(model, example_directory, image_path, tmp_path):
    def save_image(name, capture_time):
        (exif := Image.Exif())[ExifTags.Base.DateTime] = capture_time
        Image.open(example_directory / name).save(image_path, exif=exif)

    save_image("cat.jpg", "2024:05:17 21:03:44")
    record = {"input": str(image_path), "status": "known", "answer": "cat", "taken": "2024-05-17 21:03:44"}
    (results := tmp_path / "results.jsonl").write_text(json.dumps(record) + "\n")
    ReviewSession(results, model).save_decision([0], "cat", {})
    save_image("coffee.jpg", "2024:06:01 08:00:00")
    with pytest.raises(HybridError, match="replaced"):
        ReviewSession(results, model).save_decision([0], "cat", {})
    assert download_labels(ReviewSession(results, model)) == [("", "no")]
