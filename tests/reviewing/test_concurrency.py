"""Concurrent tabs and servers that write the same files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest

from benchmarks.browser_support import run_review_server
from hybrid.datasets.labels import read_labels
from hybrid.errors import HybridError
from hybrid.reviewing.app import create_app
from hybrid.reviewing.session import ReviewSession


def test_two_servers_lose_no_decision(fitted_directory, model, example_directory, tmp_path):
    image_count = 120
    with (results := tmp_path / "results.jsonl").open("w") as file:
        for index in range(image_count):
            shutil.copyfile(example_directory / "cat.jpg", tmp_path / f"{index}.jpg")
            print(json.dumps({"input": f"{index}.jpg", "status": "unknown"}), file=file)

    def post_decision(index):
        body = json.dumps({"images": [index], "label": "cat"}).encode()
        urlopen(Request(f"{urls[index % 2]}decide", body, {"Content-Type": "application/json"})).close()

    arguments = results, "--model", fitted_directory / "model"
    with (
        run_review_server(*arguments) as left,
        run_review_server(*arguments) as right,
        ThreadPoolExecutor(4) as pool,
    ):
        urls = left, right
        list(pool.map(post_decision, range(image_count)))
    assert len(read_labels(tmp_path / "results-corrections.csv", model.rules)) == image_count


def test_undo_preserves_later_decisions_of_another_server(results_path, model):
    left, right = ReviewSession(results_path, model), ReviewSession(results_path, model)
    left.save_decision([0], "cat", {})
    left.save_decision([1, 2], "cat", {})
    right.save_decision([0, 1], "coffee", {})
    left.undo_decision()
    with pytest.raises(HybridError, match="Not undone"):
        left.undo_decision()
    assert [image.label for image in read_labels(left.corrections.path, model.rules)] == ["coffee", "coffee"]


def test_undo_preserves_identical_label_from_another_tab(results_path, model):
    session = ReviewSession(results_path, model)
    session.save_decision([0], "cat", {}, tab="left")
    session.save_decision([0], "cat", {}, tab="right")
    with pytest.raises(HybridError, match="Not undone"):
        session.undo_decision("left")
    assert session.get_decision(0)["label"] == "cat"


def test_a_stale_tab_does_not_overwrite_saved_rules(results_path, model):
    session = ReviewSession(results_path, model)
    client, text = create_app(session, "secret").test_client(), session.rule_editor.text
    responses = [
        client.post("/secret/rules/save", json={"text": text + line, "base_text": text})
        for line in ("prior cat 2\n", "prior coffee 2\n")
    ]
    assert [response.status_code for response in responses] == [200, 400]
    assert session.rule_editor.path.read_text() == text + "prior cat 2\n"
    assert [prior.subject for prior in session.rule_editor.rules.priors] == ["cat"]
