"""Every command goes through the `RegionProposer`: with a detector's file, and with a new proposer."""

import json
import shutil

import msgspec
import pytest
from PIL import Image

import hybrid
from benchmarks.synthetic_video import MovingObject, make_background, render_frames
from hybrid.datasets.labels import LabelledImage
from hybrid.errors import HybridError, UsageError
from hybrid.io.images import Crop, read_image
from hybrid.pipeline.regions import registry
from hybrid.pipeline.regions.detections import DetectionProposer
from hybrid.reviewing import format_refit_command
from hybrid.reviewing.session import ReviewSession
from hybrid.training.labelled_regions import extract_labelled_regions
from hybrid.watching import Event

LEFT, RIGHT = (0.0, 0.0, 0.5, 1.0), (0.5, 0.0, 0.5, 1.0)
CLASS_SIZE = 6


class HalvesProposer(hybrid.RegionProposer):
    name = "halves"

    def propose_boxes(self, image):
        width, height = read_image(image, 64).size
        return [LEFT, RIGHT] if width > height else []


@pytest.fixture
def register_halves(monkeypatch):
    monkeypatch.setattr(registry, "PROPOSERS", [*registry.PROPOSERS, HalvesProposer])


def save_pair(path, left, right):
    pair = Image.new("RGB", (448, 224))
    for offset, image in (0, left), (224, right):
        pair.paste(image.resize((224, 224)), (offset, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    pair.save(path)


def write_detections(path, boxes_by_file):
    images = [
        {"file": file, "detections": [{"category": "1", "conf": conf, "bbox": box} for box, conf in boxes]}
        for file, boxes in boxes_by_file.items()
    ]
    path.write_text(json.dumps({"detection_categories": {"1": "animal"}, "images": images}))
    return path


@pytest.fixture(scope="module")
def root(data_directory, tmp_path_factory):
    """Images of two animals of one class. Only `0.jpg` has a box for both, and `none.jpg` has no box."""
    root, boxes = tmp_path_factory.mktemp("regions"), {}
    for label in "zebra", "koala":
        sources = map(Image.open, sorted((data_directory / "photos/known/fit" / label).iterdir()))
        for index in range(CLASS_SIZE):
            save_pair(root / f"fit/{label}/{index}.jpg", next(sources), next(sources))
            boxes[f"{label}/{index}.jpg"] = [(LEFT, 0.9), (RIGHT, 0.1 if index else 0.5)]
    Image.new("RGB", (100, 200), "green").save(root / "fit/zebra/none.jpg")
    write_detections(root / "md.json", boxes | {"zebra/none.jpg": []})
    (root / "zoo.rules").write_text("classes animal { zebra, koala }")
    return root


@pytest.fixture(scope="module")
def fit_result(root, run_cli):
    options = "--detections", root / "md.json", "--independent", "--output", root / "model"
    return run_cli("fit", root / "zoo.rules", root / "fit", *options)


@pytest.fixture(scope="module")
def box_model(root, fit_result):
    return hybrid.load(root / "model")


@pytest.fixture
def pair_path(example_directory, tmp_path):
    save_pair(
        path := tmp_path / "card/site/pair.jpg",
        *(Image.open(example_directory / name) for name in ("coffee.jpg", "cat.jpg")),
    )
    return path


def test_fit_uses_each_box_and_skips_images_without_one(fit_result, box_model):
    assert fit_result.exit_code == 0
    assert "Images without a box, left out: 1" in fit_result.stderr
    assert box_model.learned.findings["photos"] == {"zebra": CLASS_SIZE + 1, "koala": CLASS_SIZE + 1}
    assert len(set(box_model.learned.images.sample_groups.tolist())) == 2 * CLASS_SIZE
    assert box_model.learned.regions == box_model.assurance.regions == "detections"


def test_evaluate_groups_boxes_by_image_and_counts_no_box_as_abstention(root, box_model):
    evaluation = hybrid.evaluate(root / "fit", box_model, detections=root / "md.json", min_confidence=0)
    *cases, empty = evaluation.cases
    assert [case.box for case in cases] == [LEFT, RIGHT] * 2 * CLASS_SIZE
    assert [case.group for case in cases[::2]] == [case.group for case in cases[1::2]]
    assert len({case.group for case in cases}) == 2 * CLASS_SIZE
    assert sum(case.in_fit for case in cases) == 2 * CLASS_SIZE + 2
    assert (empty.input, empty.outcome, empty.box) == (str(root / "fit/zebra/none.jpg"), "abstained", None)


def test_evaluate_gives_each_box_the_verdict_of_classify(model, run_cli, pair_path, tmp_path):
    detections = write_detections(tmp_path / "md.json", {"site/pair.jpg": [(LEFT, 0.3), (RIGHT, 0.9)]})
    (labels := tmp_path / "labels.csv").write_text(f"file,label\n{pair_path},cat\n")
    answers = [case.answer for case in hybrid.evaluate(labels, model, detections=detections).cases]
    assert (
        answers == [each.answer for each in model.classify(pair_path, detections=detections)] == [None, "cat"]
    )
    result = run_cli(
        "evaluate", labels, "--detections", detections, "--min-confidence", 0.5, "--format", "json"
    )
    assert (json.loads(result.stdout)["photos"], json.loads(result.stdout)["right"]["count"]) == (1, 1)


def test_audit_reads_the_boxes_of_the_fit(root, fit_result, run_cli):
    options = "--model", root / "model", "--detections", root / "md.json", "--format", "json"
    record = json.loads(run_cli("audit", root / "fit", *options).stdout)
    assert record["photos"] == record["in_fit"] == 2 * CLASS_SIZE + 2


def test_trait_labels_are_dropped_from_an_image_with_several_boxes(root, model):
    images = [
        LabelledImage(str(root / f"fit/zebra/{index}.jpg"), "zebra", {"mane": "yes"}) for index in (0, 1)
    ]
    labels, _ = extract_labelled_regions(images, model.backbone, DetectionProposer(root / "md.json"))
    assert [label.traits for label in labels] == [{}, {}, {"mane": "yes"}]


def test_box_that_review_saved_is_not_cropped_again(root, box_model, tmp_path):
    card = shutil.copytree(root / "fit/koala", tmp_path / "card/koala").parent
    hybrid.Run(box_model, card, detections=root / "md.json").save(tmp_path / "results.jsonl")
    session = ReviewSession(tmp_path / "results.jsonl", box_model)
    session.save_decision([0], "koala", {})
    assert "--detections FIRST_DETECTIONS" in format_refit_command(session, box_model)
    evaluation = hybrid.evaluate(session.corrections.path, box_model, detections=root / "md.json")
    assert ([case.box for case in evaluation.cases], evaluation.unreadable) == ([None], {})


def test_explain_selects_a_box(model, run_cli, pair_path, tmp_path):
    boxes = {"pair.jpg": [], "site/pair.jpg": [(LEFT, 0.3), (RIGHT, 0.9)]}
    detections = write_detections(tmp_path / "md.json", boxes | {"other.jpg": []})
    (tmp_path / "card/other.jpg").touch()
    for number, verdict in enumerate(model.classify(pair_path, detections=detections), 1):
        explanation = hybrid.explain(model, pair_path, detections=detections, box_number=number)
        assert list(explanation.close_up) == explanation.verdict.box == verdict.box
        assert explanation.verdict.top == pytest.approx(verdict.top, abs=1e-5)
    assert number == 2
    command = "explain", pair_path, "--detections", detections
    assert "has 2 boxes" in run_cli(*command).stderr
    assert "pair.jpg: cat" in run_cli(*command, "--min-confidence", 0.5).stdout
    assert "found no animal" in run_cli(*command, "--min-confidence", 1).stdout
    assert run_cli(*command, "--box", 3).exit_code == 2


@pytest.mark.parametrize("command", ["classify", "explain", "evaluate"])
def test_model_fitted_on_boxes_warns_without_them(root, fit_result, run_cli, command):
    path = root / ("fit" if command == "evaluate" else "fit/koala/1.jpg")
    arguments = command, path, "--model", root / "model"
    assert run_cli(*arguments).stderr.count("fitted on crops of a detector's boxes (--detections)") == 1
    options = "--detections", shutil.copy(root / "md.json", root / "fit")
    result = run_cli(*arguments, *options)
    assert (result.exit_code, "was fitted on" in result.stderr) == (0, False)


@pytest.mark.parametrize("calibrated", ["whole-image", "fixed-camera", "detections", "halves"])
def test_certificate_covers_only_the_calibrated_regions(model, calibrated):
    certificate = msgspec.structs.replace(model.assurance, certified=True, regions=calibrated)
    for name in "whole-image", "fixed-camera", "detections", "halves":
        assert certificate.restrict_to_run(name, has_facts=False).certified == (name == calibrated)


def test_registered_proposer_reaches_classify_report_explain_and_review(
    register_halves, model, run_cli, pair_path
):
    card, output = pair_path.parent, pair_path.parent.parent / "results.jsonl"
    Image.new("RGB", (100, 200)).save(card / "tall.jpg")
    (card / "unreadable.jpg").write_text("no image")
    report = output.with_suffix(".html")
    assert run_cli("classify", card, "--regions", "halves", "-o", output, "--report", report).exit_code == 1
    verdicts = model.classify(card, regions="halves")
    assert list(map(json.loads, output.read_text().splitlines())) == [each.record() for each in verdicts]
    assert [(each.answer, each.box) for each in verdicts[:2]] == [(None, list(LEFT)), ("cat", list(RIGHT))]
    assert verdicts[1].top == pytest.approx(model.classify(Crop(pair_path, RIGHT))[0].top, abs=1e-5)
    assert [each.reasons[0].code for each in verdicts[2:]] == ["nothing_detected", "unreadable"]
    assert "not certified, because this run classifies crops from --regions halves" in report.read_text()
    assert "pair.jpg: cat" in run_cli("explain", pair_path, "--regions", "halves", "--box", 2).stdout

    session = ReviewSession(output, model.with_regions("halves"))
    assert session.explain_image(session.results.by_answer["cat"][0], {}).verdict.answer == "cat"

    result = run_cli("classify", card, "--regions", "halves", "--format", "megadetector")
    pair, tall, unreadable = json.loads(result.stdout)["images"]
    assert [tuple(each["bbox"]) for each in pair["detections"]] == [LEFT, RIGHT]
    assert (tall, unreadable["detections"]) == ({"file": "tall.jpg", "detections": []}, None)


def test_model_stores_a_registered_proposer(register_halves, root, tmp_path, monkeypatch):
    hybrid.fit(root / "zoo.rules", root / "fit", tmp_path / "model", regions="halves")
    path = root / "fit/koala/1.jpg"
    assert [tuple(each.box) for each in hybrid.load(tmp_path / "model").classify(path)] == [LEFT, RIGHT]
    assert hybrid.audit(root / "fit", tmp_path / "model").in_fit == 4 * CLASS_SIZE
    monkeypatch.undo()
    with pytest.raises(UsageError, match="'halves', which the model was fitted with"):
        hybrid.load(tmp_path / "model").classify(path)
    assert len(hybrid.load(tmp_path / "model").classify(path, regions=HalvesProposer())) == 2


def test_watch_uses_the_proposed_box_that_overlaps_the_motion(model, cat_path):
    cat = MovingObject(cat_path, range(5, 6), (0.75, 0.5, 0.6), (0.75, 0.5, 0.6))
    frames = list(render_frames(make_background((384, 216)), 6, [cat]))
    [event] = [
        each for each in hybrid.watch(frames, model, regions=HalvesProposer()) if isinstance(each, Event)
    ]
    assert event.verdict.top == pytest.approx(model.classify(Crop(frames[5], RIGHT))[0].top, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": "typo"}, "unknown region proposer 'typo'; --regions takes whole-image, fixed-camera"),
        ({"regions": "detections"}, "needs --detections"),
        ({"regions": "whole-image", "fixed_camera": True}, "cannot be used with --fixed-camera"),
        ({"detections": "md.json", "min_confidence": 20}, "from 0 to 1, not 20"),
    ],
)
def test_invalid_region_options_are_rejected(model, options, message):
    with pytest.raises(UsageError, match=message):
        model.with_regions(**options)


def test_box_in_pixels_is_rejected(model, cat_path):
    class PixelProposer(hybrid.RegionProposer):
        name = "pixels"

        def propose_boxes(self, image):
            return [(0, 0, 100, 100)]

    with pytest.raises(HybridError, match=r"'pixels'.*not in fractions"):
        model.classify(cat_path, regions=PixelProposer())
