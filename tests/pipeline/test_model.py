import json
import logging
import math
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import hybrid
from hybrid.io.paths import get_bundled_path

MAMMALS = get_bundled_path("rules", "mammals.rules").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def model():
    return hybrid.load()


@pytest.fixture(scope="module")
def cat(model, example_directory):
    return next(model.extract_features(example_directory / "cat.jpg"))


def edit_rules(model, old, new):
    assert old in MAMMALS
    return model.with_rules(hybrid.parse_rules(MAMMALS.replace(old, new)))


def get_reason_codes(verdict):
    return [reason.code for reason in verdict.reasons]


def test_bundled_model_is_certified_for_the_bundled_rules(model):
    assert model.rules == hybrid.parse_rules(MAMMALS)
    assert model.assurance.certified
    assert sum(file.stat().st_size for file in get_bundled_path("models", "mammals").rglob("*")) < 10_000_000


def test_cat_is_classified_and_ood_samples_are_rejected(model, example_directory):
    verdicts = model.classify(example_directory)
    assert [verdict.answer for verdict in verdicts] == ["cat", None, None]
    assert [get_reason_codes(verdict)[:1] for verdict in verdicts] == [[], *[["outside_known_region"]] * 2]


def test_verdict_is_independent_of_input_type_and_batch(model, example_directory):
    image = Image.open(example_directory / "cat.jpg")
    [alone] = model.classify(image)
    _, in_batch = model.classify([example_directory / "rocket.jpg", np.asarray(image)])
    assert replace(in_batch, input=alone.input) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_gets_one_verdict_per_image(model, example_directory, dtype):
    tensor = (
        torch.from_numpy(np.array(Image.open(example_directory / "cat.jpg"))).permute(2, 0, 1) / 255
    ).to(dtype)
    assert [verdict.answer for verdict in model.classify(tensor)] == ["cat"]
    assert [verdict.answer for verdict in model.classify(torch.stack([tensor] * 2))] == ["cat"] * 2


def test_classify_and_explain_work_in_inference_mode(model, example_directory):
    with torch.inference_mode():
        fresh = hybrid.load()
        verdicts = fresh.classify(example_directory)
        explanation = hybrid.explain(fresh, example_directory / "cat.jpg")
    assert verdicts == fresh.classify(example_directory) == model.classify(example_directory)
    assert explanation.verdict.answer == "cat"


def test_blank_and_noise_images_are_rejected(model):
    random = np.random.default_rng(0)
    flat = [np.full((99, 99, 3), level, dtype=np.uint8) for level in (0, 128, 255)]
    noise = [
        random.integers(0, top, (side, side, 3), dtype=np.uint8) for top in (9, 256) for side in (32, 400)
    ]
    verdicts = model.classify([*flat, *noise, np.full((99, 99, 3), np.nan)])
    assert [verdict.status for verdict in verdicts] == ["unknown"] * 7 + ["error"]


def test_nan_features_do_not_affect_other_verdicts(model, cat):
    broken, whole = model.predict_from_features([replace(cat, features=cat.features * np.nan), cat])
    assert (broken.status, get_reason_codes(broken), whole.answer) == ("unknown", ["numerical"], "cat")


def test_prior_multiplies_the_posterior_odds(model, cat):
    def compute_odds(model):
        p = model.predict_from_features([cat], full_precision=True)[0].p
        return p["cat"] / p["dog"]

    assert compute_odds(edit_rules(model, "prior cat 2", "prior cat 0.02")) == pytest.approx(
        compute_odds(model) / 100
    )


def test_hard_rule_changes_the_verdict(model, cat):
    changed = edit_rules(
        model, "prior cat 2", "prior cat 2\nrule no_cats_here: region = australia -> not cat"
    )
    [in_europe], [in_australia] = (
        changed.predict_from_features([cat], {"region": region}) for region in ("europe", "australia")
    )
    assert (in_europe.answer, in_australia.status, get_reason_codes(in_australia)[0]) == (
        "cat",
        "unknown",
        "rule_conflict",
    )
    assert in_australia.because[0].rule == "no_cats_here"


def test_contradicting_fact_gives_rule_conflict(model, cat):
    [verdict] = model.predict_from_features([cat], {"hooves": True})
    assert (verdict.status, get_reason_codes(verdict)[0]) == ("unknown", "rule_conflict")
    assert "looks like cat" in verdict.reasons[0].message


def test_condition_matches_finite_difference_gradient_norm(model, cat):
    def compute_log_odds(features):
        verdicts = model.predict_from_features(
            [replace(cat, features=row) for row in features], full_precision=True
        )
        return np.array([math.log(verdict.p["cat"] / (1 - verdict.p["cat"])) for verdict in verdicts])

    features = cat.features.astype(float)
    steps = 1e-6 * np.linalg.norm(features) * np.eye(len(features))
    slopes = (compute_log_odds(features + steps) - compute_log_odds(features - steps)) / 2e-6
    with torch.no_grad():
        assert model.predict_from_features([cat], full_precision=True)[0].condition == pytest.approx(
            np.linalg.norm(slopes), rel=1e-3
        )


def test_ill_conditioned_class_falls_back_to_its_group(model, cat):
    [verdict] = model.predict_from_features([cat], full_precision=True)
    margin = math.log(verdict.probability / (1 - verdict.probability)) / verdict.condition
    calibration = replace(model.calibration, thresholds=replace(model.thresholds, margin=margin * 1.01))
    [rejected] = hybrid.Model(model.learned, model.rules, model.backbone, calibration).predict_from_features(
        [cat]
    )
    assert (rejected.answer, get_reason_codes(rejected)) == ("felid", ["ill_conditioned"])


def test_edited_rules_log_certificate_status_and_disabled_heads(cat, tmp_path, caplog):
    text = MAMMALS.replace("rule porcupine -> quills @ 0.99", "rule porcupine -> not quills")
    text = text.replace("snow_leopard, ... }", "snow_leopard, tiger, ... }") + "trait pouch\n"
    (tmp_path / "edited.rules").write_text(text, encoding="utf-8")
    with caplog.at_level(logging.INFO, "hybrid"):
        model = hybrid.load(rules=tmp_path / "edited.rules")
    for expected in (
        "estimated, not certified",
        "never named: tiger",
        "quills is not used",
        "lack of a head: antlers, pouch",
    ):
        assert expected in caplog.text
    [verdict] = model.predict_from_features([cat])
    assert (verdict.answer, verdict.suggestion, verdict.traits["quills"]["seen"]) == ("cat", None, 0.5)


def test_rules_edited_inside_a_model_recalibrate_thresholds(tmp_path):
    rules = (
        shutil.copytree(get_bundled_path("models", "mammals"), tmp_path / "model") / "rules" / "mammals.rules"
    )
    rules.write_text(MAMMALS.replace("confidence 0.67", "confidence 0.95"), encoding="utf-8")
    assert hybrid.load(tmp_path / "model").thresholds.confidence == 0.95


@pytest.mark.parametrize(
    ("name", "corrupt_content", "message"),
    [
        (
            "heads.safetensors",
            lambda content: content[:-1] + b"!",
            "heads.safetensors: this file is missing or",
        ),
        ("model.json", lambda content: content[:99], "model.json: this file is corrupt"),
        ("model.json", lambda content: content.replace(b'"novelty": 0.97', b'"novelty": 1'), "was edited"),
        (
            "model.json",
            lambda content: content.replace(b'"format": 2', b'"format": 3'),
            "needs a newer release",
        ),
    ],
)
def test_corrupt_model_file_is_named_in_the_error(tmp_path, name, corrupt_content, message):
    file = shutil.copytree(get_bundled_path("models", "mammals"), tmp_path / "model") / name
    file.write_bytes(corrupt_content(file.read_bytes()))
    with pytest.raises(hybrid.HybridError, match=message):
        hybrid.load(tmp_path / "model")


def test_wheel_classifies_outside_the_checkout(example_directory, tmp_path):
    def run_python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run_python(
        "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, example_directory.parent.parent
    )
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path, *tmp_path.glob("*.whl")
    )
    assert run_python(
        "-c", "from hybrid.io.paths import get_bundled_path; print(get_bundled_path())"
    ).startswith(str(tmp_path))
    assert (
        json.loads(
            run_python("-m", "hybrid", "classify", example_directory / "cat.jpg", "--format", "jsonl")
        )["answer"]
        == "cat"
    )


def test_help_imports_no_torch():
    code = "import sys, hybrid.cli as c; c.main(['-h'], standalone_mode=False); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == 0


def test_class_that_became_an_open_group_is_answered_as_that_group(model, cat):
    text = "classes mammal { cat { siamese, ... }, dog, ... }"
    [verdict] = model.with_rules(hybrid.parse_rules(text)).predict_from_features([cat])
    assert (verdict.status, verdict.answer) == ("partial", "cat")


def test_rules_without_fitted_classes_are_rejected(run_cli, example_directory):
    result = run_cli("classify", example_directory, "--rules", get_bundled_path("rules", "signs.rules"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "none of the model's classes" in result.stderr


def test_rounding_does_not_change_the_top_class_of_an_ood_sample(model, example_directory):
    features = list(
        model.extract_features([example_directory / "coffee.jpg", example_directory / "rocket.jpg"])
    )
    rounded, exact = (
        [verdict.reasons[0].message for verdict in model.predict_from_features(features, full_precision=full)]
        for full in (False, True)
    )
    assert rounded == exact


def test_rules_edited_inside_a_model_are_not_overwritten(model, tmp_path):
    model.save(tmp_path)
    own = tmp_path / "rules" / "mammals.rules"
    own.write_text(MAMMALS + "prior badger 5\n", encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(hybrid.HybridError, match=r"mammals\.rules has been edited"):
        model.save(tmp_path)
    hybrid.load(tmp_path).save(tmp_path)
    assert "prior badger 5" in own.read_text(encoding="utf-8")
