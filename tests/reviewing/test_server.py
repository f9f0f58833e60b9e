import csv
import json
import os
import shlex
import shutil
from collections import Counter
from threading import Event

import numpy as np
import pytest
from PIL import Image

import hybrid
from hybrid.datasets.labels import read_labels
from hybrid.errors import HybridError
from hybrid.language import RuleError
from hybrid.reporting.records import write_verdicts
from hybrid.reviewing import clustering, corrections, format_refit_command
from hybrid.reviewing.app import create_app
from hybrid.reviewing.results import ResultSet
from hybrid.reviewing.session import ReviewSession


@pytest.fixture
def session(results_path, model):
    return ReviewSession(results_path, model)


@pytest.fixture
def client(session):
    return create_app(session, "secret").test_client()


def write_results(path, *records):
    path.write_text("".join(json.dumps({"status": "unknown"} | record) + "\n" for record in records))
    return path


def read_fit_labels(session):
    return read_labels(session.corrections.path, session.rule_editor.rules)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_origins_and_hosts_are_refused(client, session, headers):
    decision = {"images": [0], "label": "cat"}
    assert client.get("/secret/images/0/small", headers=headers).status_code in (400, 403)
    assert client.post("/secret/decide", json=decision, headers=headers).status_code in (400, 403)
    assert not session.corrections.path.exists()
    assert (
        client.post("/secret/decide", json=decision, headers={"Origin": "http://localhost"}).status_code
        == 200
    )


def test_only_images_in_the_results_are_served(client, session):
    corrupt_index = len(session.results.rows) - 1
    assert client.get("/secret/images/0/large").mimetype == "image/jpeg"
    for path in (
        "/",
        "/wrong/images/0/large",
        f"/secret/images/{corrupt_index}/full",
        "/secret/images/99/large",
    ):
        assert client.get(path).status_code == 404
    assert client.get("/secret/static/../app.py").status_code == 404


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        ({"images": [-1], "label": "cat"}, 400, "$.images[0]"),
        ({"images": [99], "label": "cat"}, 404, "no such page"),
        ({"images": [17], "label": "cat"}, 400, "could not be read"),
        ([], 400, "Expected `object`"),
    ],
)
def test_invalid_decision_is_rejected_and_not_saved(client, session, body, expected_status, expected_message):
    response = client.post("/secret/decide", json=body)
    assert response.status_code == expected_status
    assert expected_message in response.json["error"]
    assert not session.corrections.path.exists()


def test_editor_rejects_include_of_a_new_file(client, session, tmp_path):
    (tmp_path / "private.rules").write_text("private content")
    response = client.post("/secret/rules/parse", json={"text": f'include "{tmp_path / "private.rules"}"'})
    assert "cannot read" in response.text
    assert "private content" not in response.text


def test_rows_are_sorted_by_descending_uncertainty(tmp_path, example_directory):
    def make_record(index, status, probability=None, code="ambiguous"):
        shutil.copy(example_directory / "cat.jpg", tmp_path / f"{index}.jpg")
        reasons = [{"code": code, "message": ""}]
        return {"input": f"{index}.jpg", "status": status, "probability": probability, "reasons": reasons}

    records = [
        make_record(6, "error"),
        make_record(5, "unknown", code="nothing_detected"),
        make_record(4, "known", 0.99),
        make_record(3, "known", 0.9),
        make_record(2, "partial", 0.99),
        make_record(1, "unknown"),
        make_record(0, "unknown", code="rule_conflict"),
    ]
    results = ResultSet(write_results(tmp_path / "r.jsonl", *records))
    assert [row.input for row in results.rows] == [f"{index}.jpg" for index in range(7)]
    assert len(results.uncertain_indices) == 3


def test_invalid_results_raise_specific_errors(results_path, model, example_directory, tmp_path, monkeypatch):
    (tmp_path / "truncated.jsonl").write_bytes(results_path.read_bytes()[:-20])
    assert len(ResultSet(tmp_path / "truncated.jsonl").rows) == 17
    (tmp_path / "r.csv").write_text("input,status\n")
    with pytest.raises(HybridError, match=r"r\.csv:1: there is no column named 'answer'"):
        ResultSet(tmp_path / "r.csv")
    relative_results_path = write_results(
        tmp_path / "r.jsonl", {"input": "cat.jpg", "status": "known", "answer": "zebra"}
    )
    with pytest.raises(HybridError, match="--photos"):
        ResultSet(relative_results_path)
    with pytest.raises(HybridError, match=r"'zebra'.*--model"):
        ReviewSession(relative_results_path, model, image_root=example_directory)
    shutil.copy(example_directory / "rocket.jpg", tmp_path / "cat.jpg")
    monkeypatch.chdir(example_directory)
    with pytest.raises(HybridError, match="fit both"):
        ResultSet(relative_results_path)


def test_fit_reads_saved_decisions(model, example_directory, tmp_path):
    names = ["=1+1.jpg", 'a,"b"; é.jpg', "unsure.jpg"]
    for name in names:
        shutil.copy(example_directory / "cat.jpg", tmp_path / name)
    session = ReviewSession(write_results(tmp_path / "r.jsonl", *({"input": name} for name in names)), model)
    session.save_decision([0], "CAT", {0: {"whiskers": "true"}})
    session.save_decision([1], "some animal", {})
    session.save_decision([2], "", {})
    assert [(image.path, image.label, image.traits) for image in read_fit_labels(session)] == [
        (str(tmp_path / names[0]), "cat", {"whiskers": "true"}),
        (str(tmp_path / names[1]), "animal", {}),
    ]
    assert "'=1+1.jpg" in session.corrections.path.read_text(encoding="utf-8")
    assert all(map(ReviewSession(tmp_path / "r.jsonl", model).get_decision, range(3)))


def test_each_box_of_an_image_gets_its_own_label(model, example_directory, tmp_path):
    boxes = ({"input": str(example_directory / "cat.jpg"), "box": [left, 0, 0.5, 1]} for left in (0, 0.5))
    session = ReviewSession(write_results(tmp_path / "r.jsonl", *boxes), model)
    session.save_decision([0], "cat", {})
    session.save_decision([1], "coffee", {})
    assert [image.label for image in read_fit_labels(session)] == ["cat", "coffee"]
    assert Image.open(read_fit_labels(session)[0].path).width == pytest.approx(
        Image.open(example_directory / "cat.jpg").width / 2, abs=1
    )


def test_edits_from_a_spreadsheet_are_kept(session):
    session.save_decision([0, 1], "cat", {})
    path, names = session.corrections.path, [session.get_decision(index)["file"] for index in (0, 1)]
    path.write_text(f"Label;File;Notes\ncoffee;{names[0]};steam\n\ncat;{names[1]};blurred\n")
    session.save_decision([1], "coffee", {})
    assert [session.get_decision(index)["Notes"] for index in (0, 1)] == ["steam", "blurred"]
    session.undo_decision()
    assert [image.label for image in read_fit_labels(session)] == ["coffee", "cat"]


def test_a_failed_save_changes_nothing(session, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, os.strerror(28))

    session.save_decision([0], "cat", {})
    with monkeypatch.context() as patched, pytest.raises(HybridError, match="No space"):
        patched.setattr(corrections.os, "fsync", raise_disk_full)
        session.save_decision([0], "coffee", {})
    assert session.get_decision(0)["label"] == read_fit_labels(session)[0].label == "cat"
    assert session.undo_decision() == [0]
    assert (session.get_decision(0), session.undo_decision()) == (None, [])


def test_saving_rules_preserves_external_edits_and_model_rules(
    results_path, model, fitted_directory, tmp_path
):
    user_rules_path = shutil.copy(fitted_directory / "things.rules", tmp_path)
    editor = ReviewSession(results_path, model, rules=tmp_path / "things.rules").rule_editor
    edited = editor.text + "prior cat 2\n"
    editor.save_text(edited)
    with pytest.raises(RuleError):
        editor.save_text("rule (")
    assert editor.path.read_text() == edited
    shutil.copy(fitted_directory / "things.rules", user_rules_path)
    with pytest.raises(HybridError, match="another program"):
        editor.save_text(edited)

    ReviewSession(results_path, model).rule_editor.save_text(edited)
    assert ReviewSession(results_path, model).rule_editor.text == edited
    assert "prior cat" not in (fitted_directory / "model" / "rules" / "things.rules").read_text()


def test_edited_rules_change_the_verdict(session):
    cat = session.results.by_answer["cat"][0]
    session.rule_editor.apply_text(session.rule_editor.text + "guard answer(cat) -> seen(whiskers) < 0.1\n")
    assert "guard" in [reason.code for reason in session.explain_image(cat, {}).verdict.reasons]


def test_clustering_uses_journaled_features(shared_results_path, model, monkeypatch):
    monkeypatch.setattr(model.backbone, "extract_image_features", None)
    session = ReviewSession(shared_results_path, model)
    session.find_clusters(Event())
    assert [len(cluster) for cluster in session.clusters] == [14]


def test_clusters_span_batches(monkeypatch):
    random = np.random.default_rng(0)
    true_clusters = random.permutation(np.repeat(np.arange(25), [200, 60, 30, 10, 4, *[1] * 20]))
    features = (
        random.normal(size=(25, 256))[true_clusters] + 0.6 * random.normal(size=(len(true_clusters), 256))
    ).astype("f4")
    monkeypatch.setattr(clustering, "_BATCH_SIZE", 50)
    clusters = clustering.cluster_features(features, np.zeros(256, "f4"))
    assert list(map(sorted, clusters)) == [
        np.flatnonzero(true_clusters == cluster_id).tolist() for cluster_id in range(5)
    ]


def test_ood_samples_are_clustered_by_species(data_directory):
    model, directory = hybrid.load(), data_directory / "photos" / "strangers" / "fit" / "mammal"
    labels = ("red_panda", "wildebeest", "manatee")
    files = [file for label in labels for file in sorted((directory / label).iterdir())[:8]]
    features = np.array([entry.features for entry in model.extract_features(files, cache=True)])
    clusters = clustering.cluster_features(features, model.learned.head_parameters.center)
    assert sorted([*{files[index].parent.name for index in cluster}] for cluster in clusters) == sorted(
        [label] for label in labels
    )


@pytest.mark.parametrize("is_user_file", [True, False])
def test_rules_with_an_include_can_be_saved_and_read_again(
    results_path, model, fitted_directory, tmp_path, is_user_file
):
    (tmp_path / "parts").mkdir()
    shutil.copy(fitted_directory / "things.rules", tmp_path / "parts")
    (main := tmp_path / "main.rules").write_text('include "parts/things.rules"\nprior cat 3\n')
    editor = (
        ReviewSession(results_path, model, rules=main)
        if is_user_file
        else ReviewSession(results_path, model.with_rules(main))
    ).rule_editor
    editor.save_text(editor.text + "prior coffee 2\n")
    assert [prior.subject for prior in hybrid.read_rules(editor.fit_rules_path).priors] == ["cat", "coffee"]
    assert ("coffee" in main.read_text()) == is_user_file


def test_results_in_csv_are_reviewed_like_json_lines(example_directory, tmp_path):
    model = hybrid.load()
    verdicts = model.classify(
        [example_directory, tmp_path / "=gone.jpg"], given={"region": "europe", "tusks": False}
    )
    verdicts += model.classify(example_directory / "cat.jpg", given={"hooves": True})
    verdicts[-1].box = [0.1, 0.2, 0.5, 0.25]
    for name in "jsonl", "csv":
        with (tmp_path / f"card.{name}").open("w", encoding="utf-8", newline="") as file:
            write_verdicts(verdicts, name, file, model.rules)
    with (
        (tmp_path / "card.csv").open(encoding="utf-8-sig") as source,
        (tmp_path / "saved.CSV").open("w", encoding="utf-8-sig") as destination,
    ):
        rows = ([*row[:3], row[3].replace(".", ","), *row[4:]] for row in csv.reader(source))
        csv.writer(destination, delimiter=";").writerows(rows)

    def read_rows(name):
        rows = ResultSet(tmp_path / name).rows
        return [(row.input, row.rank, row.answer, row.probability, row.box) for row in rows]

    assert read_rows("card.csv") == read_rows("saved.CSV") == read_rows("card.jsonl")
    session = ReviewSession(tmp_path / "card.csv", model)
    assert session.results.rows[-2].given == {"region": "europe", "tusks": "false"}
    assert session.explain_image(0, {}).verdict.reasons[0].code == "rule_conflict"


def test_refit_command_keeps_original_fit_options(results_path, model, tmp_path):
    corrections_path = tmp_path / "my card.csv"
    arguments = shlex.split(
        format_refit_command(
            ReviewSession(results_path, model, corrections=corrections_path, fixed_camera=True), model
        )
    )
    assert arguments[4:] == [
        str(corrections_path),
        "--fixed-camera",
        "--risk",
        "0.05",
        "--output",
        "NEW_MODEL",
    ]
    assert "--fixed-camera" not in format_refit_command(ReviewSession(results_path, model), model)


def test_the_download_has_one_spelling_for_each_label(session):
    for index, label in enumerate(["Camel", "camel", "sea lion", "coffee", "cat"]):
        session.save_decision([index], label, {})
    path = session.corrections.path
    path.write_bytes(path.read_bytes().replace(b",coffee,", b",Sea-Lion,").replace(b",cat,", b",CAT,"))

    def count_labels():
        rows = csv.DictReader(session.export_labels_csv().decode("utf-8-sig").splitlines())
        return Counter(row["label"] for row in rows if row["label"])

    assert count_labels() == {"Camel": 2, "sea_lion": 2, "cat": 4}
    assert session.get_new_labels() == ["Camel", "sea_lion"]
    session.rule_editor.save_text(session.rule_editor.text.replace("coffee,", "coffee, camel,"))
    session.save_decision([5], "CAMEL", {})
    assert count_labels() == {"camel": 3, "sea_lion": 2, "cat": 4}
