"""`evaluate` and `audit` on a small model that is fitted here, with two horses among its cows."""

import json
import shutil
from collections import Counter
from xml.etree import ElementTree

import pytest
from PIL import Image

import hybrid
from hybrid.evaluation.metrics import Evaluation, EvaluationCase

RULES = """
classes mammal { ungulate { horse, zebra, cow, ... }, koala, ... }
trait stripes
rule barcode: zebra -> stripes
rule horse or cow or koala -> not stripes
"""
FITTED, NEW = slice(0, 16), slice(16, 21)


@pytest.fixture(scope="module")
def dataset_directory(data_directory, tmp_path_factory):
    dataset_directory = tmp_path_factory.mktemp("evaluation")

    def copy_images(species, part, directory):
        (dataset_directory / directory).mkdir(parents=True, exist_ok=True)
        for path in sorted((data_directory / "photos/known/fit" / species).iterdir())[part]:
            shutil.copy(path, dataset_directory / directory / f"{species}-{path.name}")

    for species in ("horse", "zebra", "cow", "koala"):
        copy_images(species, FITTED, f"fit/{species}")
        copy_images(species, NEW, f"new/{species}")
    copy_images("horse", slice(30, 32), "fit/cow")
    copy_images("zebra", slice(30, 32), "new/koala")
    copy_images("zebra", slice(32, 34), "new/some ungulate")
    copy_images("dolphin", NEW, "strangers")
    (dataset_directory / "my.rules").write_text(RULES)
    hybrid.fit(dataset_directory / "my.rules", dataset_directory / "fit", dataset_directory / "model")
    return dataset_directory


@pytest.fixture(scope="module")
def model(dataset_directory):
    return hybrid.load(dataset_directory / "model")


def test_new_images_get_the_verdicts_of_classify(dataset_directory, model, caplog):
    evaluation = hybrid.evaluate(dataset_directory / "new", model, strangers=dataset_directory / "strangers")
    verdicts = model.classify([dataset_directory / "new", dataset_directory / "strangers"])
    assert [(case.input, case.answer) for case in evaluation.cases] == [(v.input, v.answer) for v in verdicts]
    assert "in the fit" not in caplog.text

    outcomes = evaluation.outcomes
    assert sum(estimate.count for estimate in outcomes.values()) == 24
    assert outcomes["right"].count >= 12
    assert {case.label for case in evaluation.cases if case.outcome == "wrong"} == {"koala"}
    assert {case.label for case in evaluation.labelled_cases if case.outcome == "unjudged"} == {"ungulate"}
    answer_count = sum(outcomes[outcome].count for outcome in ("right", "partial", "wrong"))
    assert evaluation.error_rate.share == outcomes["wrong"].count / answer_count


def test_fitted_images_are_detected_by_content_and_predicted_out_of_fold(
    dataset_directory, model, tmp_path, run_cli
):
    renamed = shutil.copytree(dataset_directory / "fit", tmp_path / "renamed")
    result = run_cli("evaluate", renamed, "--model", dataset_directory / "model", "--format", "json")
    assert "66 of these 66 images were in the fit" in result.stderr
    record = json.loads(result.stdout)
    assert record["right"]["share"] == pytest.approx(model.assurance.named_right, abs=1e-4)
    assert record["error_rate"]["share"] == pytest.approx(model.assurance.error_rate, abs=1e-4)


def test_curves_match_a_direct_count(dataset_directory, model):
    evaluation = hybrid.evaluate(dataset_directory / "new", model)
    cases = [case for case in evaluation.cases if case.label != "ungulate"]
    for threshold, coverage, risk in zip(*evaluation.compute_risk_coverage(), strict=True):
        wrong = [case.likeliest != case.label for case in cases if case.probability >= threshold]
        assert (coverage, risk) == pytest.approx((len(wrong) / 22, sum(wrong) / len(wrong)))
    assert coverage == 1
    assert sum(each.right.count for each in evaluation.compute_calibration_bins()) == wrong.count(False)


def test_dates_widen_the_intervals(dataset_directory, model, tmp_path):
    rows = [
        f"{path},{path.parent.name},2020-01-0{1 + n % 2}"
        for n, path in enumerate(sorted(dataset_directory.glob("new/*/*")))
    ]
    (tmp_path / "new.csv").write_text("\n".join(["file,label,date", *rows]))
    undated, dated = (
        hybrid.evaluate(source, model).outcomes["right"]
        for source in (dataset_directory / "new", tmp_path / "new.csv")
    )
    assert undated.count == dated.count
    assert dated.low < undated.low - 0.2


def test_command_writes_only_the_requested_plot(dataset_directory, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = (
        "evaluate",
        dataset_directory / "new",
        "--strangers",
        dataset_directory / "strangers",
        "--model",
        dataset_directory / "model",
    )
    assert "Photos of strangers: 5" in run_cli(*arguments).stdout
    assert run_cli(*arguments, "--plot", "plot.txt").exit_code == 2
    assert not any(tmp_path.iterdir())
    assert (
        run_cli(*arguments, "--plot", "plot.svg").exit_code
        == run_cli(*arguments, "--plot", "plot.PNG").exit_code
        == 0
    )
    texts = Counter(ElementTree.parse("plot.svg").getroot().itertext())
    assert (texts["Risk and coverage"], texts["koala"], texts["(strangers)"]) == (1, 2, 1)
    assert Image.open("plot.PNG").format == "PNG"


def test_evaluate_accepts_only_ood_samples_and_reports_unreadable_images(
    dataset_directory, run_cli, tmp_path
):
    ood_directory = shutil.copytree(dataset_directory / "strangers", tmp_path / "strangers")
    (ood_directory / "broken.jpg").write_text("no image")
    result = run_cli(
        "evaluate", "--strangers", ood_directory, "--model", dataset_directory / "model", "--format", "json"
    )
    record = json.loads(result.stdout)
    assert (result.exit_code, record["photos"], record["strangers"]["photos"]) == (1, 0, 5)
    assert list(record["unreadable"]) == [str(ood_directory / "broken.jpg")]
    assert run_cli("evaluate").exit_code == 2


def test_audit_finds_mislabelled_training_images(dataset_directory, model):
    result = hybrid.audit(dataset_directory / "fit", model)
    assert {issue.input for issue in result.labels[:2]} == set(
        map(str, dataset_directory.glob("fit/cow/horse-*"))
    )
    assert {issue.looks_like for issue in result.labels[:2]} == {"horse"}
    assert (result.in_fit, result.rules) == (66, [])


def test_audit_finds_a_violated_rule_from_trait_predictions(dataset_directory, run_cli, tmp_path):
    edited = RULES.replace("zebra ->", "zebra or koala ->").replace("cow or koala", "cow")
    (tmp_path / "edited.rules").write_text(edited)
    arguments = (
        "audit",
        dataset_directory / "fit",
        "--model",
        dataset_directory / "model",
        "--rules",
        tmp_path / "edited.rules",
    )
    [rule] = json.loads(run_cli(*arguments, "--format", "json").stdout)["rules"]
    assert (rule["rule"], rule["line"], rule["weight"]) == ("barcode", 4, None)
    assert rule["suggested_weight"] == pytest.approx(0.5, abs=0.05)
    assert "koala: broken in 16 of 16 photos by the readings" in run_cli(*arguments).stdout


def test_audit_prefers_trait_labels_and_takes_every_kind_of_label(dataset_directory, model, tmp_path):
    zebras, koalas = (
        sorted(dataset_directory.glob(f"new/{species}/{species}-*")) for species in ("zebra", "koala")
    )
    labels = ["zebra,no", "zebra,yes", "zebra,", ",yes", "ungulate,", "none of these,", "some ungulate,"]
    rows = [f"{path},{label}" for path, label in zip([*zebras, *koalas], labels, strict=False)]
    (tmp_path / "new.csv").write_text("\n".join(["file,label,stripes", *rows]))
    result = hybrid.audit(tmp_path / "new.csv", model)
    [violation] = result.rules[0].violations
    assert (violation.by_labels, violation.broken.count, violation.broken.of, violation.example) == (
        True,
        1,
        2,
        str(zebras[0]),
    )
    assert {(issue.label, issue.looks_like) for issue in result.labels} == {
        ("none of these", "koala"),
        ("ungulate", "koala"),
    }


def test_many_classes_in_another_script_are_plotted(tmp_path, caplog):
    names = [f"鳥{number}" for number in range(80)]
    taxonomy = hybrid.parse_rules(f"classes root {{ {', '.join(names)} }}").taxonomy
    cases = [EvaluationCase(name, name, name, "right", name, 0.9, 0, False) for name in names]
    cases.append(EvaluationCase("odd", "鳥79", "鳥78", "wrong", "鳥78", 0.9, 1, False))
    evaluation = Evaluation(cases, taxonomy, 0.05, "likeness", {})
    evaluation.plot(tmp_path / "plot.svg")
    texts = Counter(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert (texts["鳥79"], texts["鳥78"], texts["鳥77"], caplog.text) == (2, 1, 0, "")


def test_unknown_label_counts_as_an_ood_sample(dataset_directory, model, tmp_path):
    later = shutil.copytree(dataset_directory / "new", tmp_path / "later")
    shutil.copytree(dataset_directory / "strangers", later / "Dolphin")
    (later / "Dolphin" / "cow").mkdir()
    next((later / "Dolphin").glob("*.*")).rename(later / "Dolphin" / "cow" / "moved.jpg")
    evaluation = hybrid.evaluate(later, model)
    assert len(evaluation.ood_cases) == 5
    assert evaluation.error_rate.count == hybrid.evaluate(dataset_directory / "new", model).error_rate.count
    assert hybrid.audit(later, model).photos == 29

    (later / "horse").rename(later / "hrose")
    with pytest.raises(hybrid.HybridError, match=r"^[^\n]*'hrose' is no class.*did you mean horse\?$"):
        hybrid.evaluate(later, model)
    (tmp_path / "other.csv").write_text("file,label\na.jpg,oak\nb.jpg,Oak\nc.jpg,elm\n")
    with pytest.raises(hybrid.HybridError, match=r"other.csv:2: 'oak' is no class.*\n.*other.csv:4: 'elm'"):
        hybrid.evaluate(tmp_path / "other.csv", model)
