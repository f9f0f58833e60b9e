import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pyro
import pytest
import safetensors.numpy
import torch
from PIL import Image, PngImagePlugin

import hybrid
from hybrid.datasets.labels import LabelledImage, read_labels
from hybrid.io.paths import get_bundled_path
from hybrid.perception.encoders.backbone import BackboneSpec
from hybrid.training.fit import extract_labelled_features, fit_from_features
from hybrid.training.targets import build_training_data

TEXT = """
classes thing { cat, made { coffee, rocket, ... }, ... }
trait furry
rule furry <-> cat
"""
RULES = hybrid.parse_rules(TEXT)


@pytest.fixture(scope="module")
def crops(example_directory, tmp_path_factory):
    """Class directories with eight different crops of each example image."""
    root, random = tmp_path_factory.mktemp("crops"), np.random.default_rng(0)
    for name in ("cat", "coffee", "rocket"):
        (root / name).mkdir()
        image = Image.open(example_directory / f"{name}.jpg")
        for number in range(8):
            left, top, right, bottom = random.uniform(0, 0.25, 4) * (image.size * 2)
            crop = image.crop((left, top, image.width - right, image.height - bottom))
            crop.rotate(random.uniform(-20, 20)).save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def model(crops):
    return hybrid.fit(RULES, crops)


@pytest.fixture(scope="module")
def extracted(crops, model):
    labelled = read_labels(crops, RULES)
    return labelled, extract_labelled_features(labelled, model.backbone)


def test_small_fit_classifies_its_classes_without_a_certificate(model, example_directory):
    assert [verdict.answer for verdict in model.classify(example_directory)] == ["cat", "coffee", "rocket"]
    assert "estimated, not certified" in str(model.assurance)
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8)
    assert [verdict.status for verdict in model.classify([noise, Image.linear_gradient("L")])] == [
        "unknown"
    ] * 2


def test_backbone_without_classifier_fits_and_rejects_noise(crops, tmp_path):
    weights_path = BackboneSpec.from_name("resnet18.a1_in1k").locate_weights()
    weights = safetensors.numpy.load_file(weights_path)
    del weights["fc.weight"], weights["fc.bias"]
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = json.loads(weights_path.with_name("config.json").read_bytes())
    del config["pretrained_cfg"]["classifier"]
    (tmp_path / "config.json").write_text(json.dumps(config))

    # A class without images makes the suggester look for the pretrained labels.
    fitted = hybrid.fit(
        hybrid.parse_rules(TEXT.replace("rocket,", "rocket, tiger,")), crops, backbone=tmp_path
    )
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8)
    assert [verdict.answer for verdict in fitted.classify([crops / "cat" / "0.png", noise])] == ["cat", None]


def test_saved_model_is_independent_of_image_order(model, extracted, tmp_path):
    labelled, features = extracted
    model.save(tmp_path / "a")
    fit_from_features(RULES, labelled[::-1], features[::-1], model.backbone, 0.05).save(tmp_path / "b")
    assert (tmp_path / "a" / "model.json").read_bytes() == (tmp_path / "b" / "model.json").read_bytes()


def test_fit_restores_thread_count_and_parameter_store(model, extracted):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    fit_from_features(RULES, *extracted, model.backbone, 0.05)
    after = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert after == 3
    assert not pyro.get_param_store().keys()


def test_changed_metadata_does_not_hide_a_fitted_image_from_evaluate(model, crops, tmp_path):
    (tmp_path / "cat").mkdir()
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Keywords", "cat")
    Image.open(crops / "cat" / "0.png").save(tmp_path / "cat" / "0.png", pnginfo=tags)
    assert [case.in_fit for case in hybrid.evaluate(tmp_path, model).cases] == [True]


def test_saved_model_gives_the_same_verdicts(model, example_directory, tmp_path):
    model.save(tmp_path)
    loaded = hybrid.load(tmp_path)
    assert loaded.calibration == model.calibration
    assert loaded.classify(example_directory) == model.with_rules(loaded.rules).classify(example_directory)


def test_fit_accepts_single_image_class_and_constant_feature(model, extracted):
    labelled, features = (part[:17] for part in extracted)
    features = [replace(item, features=np.append(item.features[:-1], [1])) for item in features]
    fitted = fit_from_features(RULES, labelled, features, model.backbone, 0.05)
    assert fitted.learned.findings["photos"]["rocket"] == 1
    assert [verdict.answer for verdict in fitted.predict_from_features([features[0], features[8]])] == [
        "cat",
        "coffee",
    ]


@pytest.mark.parametrize(
    ("kept", "message"), [(slice(8), "at least two classes"), (slice(0, 24, 8), "too few")]
)
def test_too_few_images_raise_a_specific_error(model, extracted, kept, message):
    with pytest.raises(hybrid.HybridError, match=message):
        fit_from_features(RULES, extracted[0][kept], extracted[1][kept], model.backbone, 0.05)


def test_group_and_trait_labels_give_set_valued_targets():
    labelled = [LabelledImage("a", "coffee"), LabelledImage("b", "rocket"), LabelledImage("c", "made")]
    labelled += [LabelledImage("d", None, {"furry": "yes"}), LabelledImage("e", None, {"furry": "no"})]
    data = build_training_data(hybrid.Program(RULES), labelled, np.eye(5), np.arange(5))
    assert data.labels == ["coffee", "rocket", "made", "cat", None]
    assert data.training_set.classes.int().tolist() == [
        [0, 1, 0],
        [0, 0, 1],
        [0, 1, 1],
        [1, 0, 0],
        [0, 1, 1],
    ]
    assert data.training_set.traits[:, 1].tolist() == [False, False, False, True, False]


def test_label_that_violates_a_hard_rule_is_named_in_the_error():
    with pytest.raises(hybrid.HybridError, match=r"a\.jpg: its labels break the rules.*furry <-> cat"):
        build_training_data(
            hybrid.Program(RULES), [LabelledImage("a.jpg", "cat", {"furry": "no"})], np.eye(1), np.arange(1)
        )


def test_command_reports_label_conflicts_and_unreadable_files(run_cli, crops, tmp_path, caplog):
    directory = shutil.copytree(crops, tmp_path / "photos")
    shutil.copy(directory / "cat" / "0.png", directory / "rocket" / "duplicate.png")
    (directory / "cat" / "broken.jpg").write_text("no image")
    (tmp_path / "things.rules").write_text(TEXT)
    with caplog.at_level(logging.WARNING):
        result = run_cli("fit", tmp_path / "things.rules", directory, "--output", tmp_path / "model")
    assert result.exit_code == 1
    assert "duplicate.png is rocket" in caplog.text
    assert "broken.jpg" in caplog.text
    assert hybrid.load(tmp_path / "model").learned.label_schema.classes == ["cat", "coffee", "rocket"]


def test_command_exits_without_library_warnings(run_cli_process, crops, tmp_path):
    (tmp_path / "things.rules").write_text(TEXT)
    done = run_cli_process("fit", tmp_path / "things.rules", crops, "--output", tmp_path / "model")
    assert done.returncode == 0
    assert "leaked" not in done.stderr and "Warning" not in done.stderr


def test_non_model_directory_is_not_overwritten(crops, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(hybrid.HybridError, match="neither empty nor a model"):
        hybrid.fit(RULES, crops, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_rules_that_fail_a_check_are_refused(crops):
    with pytest.raises(hybrid.HybridError, match="never_furry"):
        hybrid.fit(hybrid.parse_rules(TEXT + "prove never_furry: not furry"), crops)


def test_trail_camera_days_are_the_sample_groups(data_directory):
    certificate = hybrid.fit(
        get_bundled_path("rules", "trailcam.rules"), data_directory / "trap" / "fit.csv"
    ).assurance
    assert (certificate.groups, certificate.certified) == (55, False)
    assert certificate.named_right > 0.7
    assert 0.01 < certificate.error_rate < 0.05


def test_zero_shot_class_is_suggested_by_traits_and_never_answered(data_directory):
    text = get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8")
    labelled = read_labels(data_directory / "photos" / "known" / "fit", hybrid.parse_rules(text))
    rules = hybrid.parse_rules(text.replace("polar_bear", "nanuq"))  # a name that the backbone does not know
    train_images = [image for image in labelled if image.label != "polar_bear"][::6]
    backbone = hybrid.load().backbone
    model = fit_from_features(
        rules, train_images, extract_labelled_features(train_images, backbone), backbone, 0.05
    )
    verdicts = model.classify([image.path for image in labelled if image.label == "polar_bear"][:30])
    suggested = [verdict for verdict in verdicts if verdict.suggestion == "nanuq"]
    assert len(suggested) >= 15
    assert {(verdict.status, verdict.reasons[0].code) for verdict in suggested} == {("partial", "no_photos")}
    assert "nanuq" not in {verdict.answer for verdict in verdicts}


def test_zero_shot_class_is_suggested_by_name_unless_rules_exclude_it(data_directory):
    text = get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8")
    text = (
        text.replace("    mongoose, ...", "    mongoose, Red_Panda, coati, ...")
        + "rule red_panda -> long_tail\n"
    )
    model = hybrid.load(rules=hybrid.parse_rules(text))
    features = list(
        model.extract_features(
            sorted((data_directory / "photos/strangers/fit/mammal/red_panda").iterdir()), cache=True
        )
    )
    suggested = [verdict for verdict in model.predict_from_features(features) if verdict.suggestion]
    assert len(suggested) >= 0.9 * len(features)
    assert {verdict.suggestion for verdict in suggested} == {"Red_Panda"}
    assert {verdict.answer for verdict in suggested} == {"carnivore", None}
    assert suggested[0].reasons[0].message.startswith('the backbone calls it "lesser panda"')
    for facts in ({"long_tail": False}, {"class.red_panda": False}):
        assert "Red_Panda" not in {
            verdict.suggestion for verdict in model.predict_from_features(features, facts)
        }


def test_closed_two_class_model_rejects_unrelated_objects(data_directory):
    rules, directory = hybrid.parse_rules("classes pet { cat, dog }"), data_directory / "photos"
    paths_by_class = {name: sorted((directory / "known" / "fit" / name).iterdir()) for name in ("cat", "dog")}
    train_images = [
        LabelledImage(str(path), name) for name, paths in paths_by_class.items() for path in paths[:6]
    ]
    backbone = hybrid.load().backbone
    model = fit_from_features(
        rules, train_images, extract_labelled_features(train_images, backbone), backbone, 0.05
    )
    objects = model.classify(sorted((directory / "strangers" / "fit" / "object").glob("*/*"))[::4])
    assert np.mean([verdict.status == "unknown" for verdict in objects]) >= 0.95
    assert (
        np.mean([verdict.answer == "cat" for verdict in model.classify(paths_by_class["cat"][6:26])]) >= 0.7
    )
