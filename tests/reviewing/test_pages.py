"""The review page and the HTML report, tested in headless Chromium."""

import csv
import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import hybrid
from benchmarks.browser_support import run_review_server
from hybrid.reporting import html_report
from hybrid.reporting.records import format_json_line

expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=document.title='run'>&amp;"


def read_saved_labels(directory):
    with (directory / "results-corrections.csv").open(encoding="utf-8-sig") as file:
        return {row["file"].rpartition("/")[2]: row["label"] for row in csv.DictReader(file)}


def test_new_class_is_clustered_labelled_and_fitted(
    page, run_cli, fitted_directory, model, results_path, write_image_variants, tmp_path
):
    held_out_directory = write_image_variants("rocket", tmp_path / "later", 4, seed=2)
    assert all(verdict.status != "known" for verdict in model.classify(held_out_directory))

    with run_review_server(results_path, "--model", fitted_directory / "model") as url:
        page.goto(url)
        expect(page.locator("#file-name")).to_contain_text("rocket")
        page.get_by_label("14 look-alikes").click()
        expect(page.locator("#thumbnails button")).to_have_count(14)
        page.keyboard.press("l")
        page.keyboard.type("rocket\n")
        expect(page.locator("#save-status")).to_contain_text("14 saved")
        expect(page.locator("#notification")).to_contain_text("add rocket")

        page.keyboard.press("r")
        source, rule_status = page.locator("#source"), page.locator("#rule-status")
        expect(rule_status).to_contain_text("In use")
        text = source.input_value()
        source.fill(text + "rule rocket -> not whiskers\n")
        expect(page.locator("#diagnostics")).to_contain_text("line 8")
        source.fill(text + "prove whiskers -> cat\n")
        expect(rule_status).to_contain_text("A check fails")
        expect(page.locator("#diagnostics .error")).to_contain_text("prove line 8")
        source.fill(text.replace("coffee,", "coffee, rocket,"))
        expect(rule_status).to_contain_text("In use")
        assert not (tmp_path / "results-rules").exists()
        page.keyboard.press("Control+s")
        expect(rule_status).to_contain_text("Saved")
        expect(page.locator("#notification")).to_be_hidden()

    rules, corrections = tmp_path / "results-rules" / "things.rules", tmp_path / "results-corrections.csv"
    assert (
        run_cli(
            "fit", rules, fitted_directory / "labels.csv", corrections, "--output", tmp_path / "second"
        ).exit_code
        == 0
    )
    answers = [verdict.answer for verdict in hybrid.load(tmp_path / "second").classify(held_out_directory)]
    assert answers.count("rocket") >= 3


def test_keyboard_decisions_persist_after_server_is_killed(page, fitted_directory, results_path, tmp_path):
    with run_review_server(results_path, "--model", fitted_directory / "model") as url:
        page.goto(url)
        expect(page.locator("#progress")).to_contain_text("1 of")
        page.keyboard.type("ccoffee\nxnxu")
        expect(page.locator("#progress")).to_contain_text("4 of")
        expect(page.locator("#save-status")).to_contain_text("2 saved")
        assert list(read_saved_labels(tmp_path).values()) == ["coffee", "none of these"]

        page.get_by_role("navigation").get_by_role("button", name=re.compile("^cat")).click()
        expect(page.locator("#answer")).to_have_text("cat")
        page.keyboard.press("h")
        expect(page.locator("#legend")).to_have_text("Where it saw: cat")
        page.keyboard.press("t")
        page.keyboard.press("Tab")
        page.keyboard.press("Space")  # no whiskers
        expect(page.locator("#answer")).not_to_have_text("cat")
        page.keyboard.type("ccat\n")
        expect(page.locator("#notification")).to_contain_text("impossible under `cat -> whiskers`")
        page.locator("[id='whiskers=false']").click()
        expect(page.locator("#answer")).to_have_text("cat")
        page.keyboard.press("Enter")
        expect(page.locator("#save-status")).to_contain_text("3 saved")

    page.keyboard.press("x")
    expect(page.locator("#notification")).to_contain_text("Not saved")
    assert list(read_saved_labels(tmp_path).values()) == ["coffee", "none of these", "cat"]

    with run_review_server(results_path, "--model", fitted_directory / "model") as url:
        page.goto(url)
        expect(page.locator("#progress")).to_contain_text("3 of")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#decision")).to_have_text("You said: none of my classes")
        page.keyboard.press("Delete")
        expect(page.locator("#save-status")).to_contain_text("2 saved")

        with page.expect_download() as download:
            page.get_by_text("Download all labels").click()
        assert download.value.suggested_filename == "results-labels.csv"
        rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert len(rows) == 18
    assert [row["label"] for row in rows if row["checked"] == "yes"] == ["cat", "coffee"]
    assert [row["label"] for row in rows if row["checked"] == "no" and row["answer"]] == ["cat", "cat"]


def test_markup_is_escaped_and_long_queues_are_paginated(
    page, fitted_directory, model, example_directory, tmp_path
):
    [verdict] = model.classify(example_directory / "rocket.jpg")
    with (tmp_path / "results.jsonl").open("w") as file:
        for index in range(70):
            shutil.copy(example_directory / "rocket.jpg", image_path := tmp_path / f"{MARKUP}{index}.jpg")
            file.write(format_json_line(replace(verdict, input=str(image_path)).record()))
    rules = tmp_path / "own.rules"
    rules.write_text(f"# </textarea>{MARKUP}\n{(fitted_directory / 'things.rules').read_text()}")

    with run_review_server(
        tmp_path / "results.jsonl", "--model", fitted_directory / "model", "--rules", rules
    ) as url:
        page.goto(url)
        expect(page.locator("#file-name")).to_contain_text(f"{MARKUP}0.jpg")
        page.keyboard.type("n" * 65 + "x")
        expect(page.locator("#save-status")).to_contain_text("1 saved")
        page.keyboard.press("r")
        expect(page.locator("#source")).to_have_value(rules.read_text())
        page.locator("#source").fill(f"rule {MARKUP}")
        expect(page.locator("#diagnostics code").first).to_contain_text(MARKUP)
    assert page.title() != "run"
    assert read_saved_labels(tmp_path) == {f"{MARKUP}65.jpg": "none of these"}


def test_report_is_self_contained(
    page, run_cli, fitted_directory, write_image_variants, example_directory, tmp_path
):
    image_directory = write_image_variants("cat", tmp_path / "card", 2)
    shutil.copy(example_directory / "rocket.jpg", image_directory / f"{MARKUP}.jpg")
    (image_directory / "corrupt.jpg").write_text("not an image")
    assert (
        run_cli(
            "classify",
            image_directory,
            "--model",
            fitted_directory / "model",
            "--report",
            tmp_path / "out.html",
        ).exit_code
        == 1
    )
    shutil.rmtree(image_directory)

    page.goto((tmp_path / "out.html").as_uri())
    expect(page.locator("h1")).to_have_text("4 verdicts")
    expect(page.locator(".tiles .known b")).to_have_text("2")
    expect(page.locator("section.error")).to_contain_text("Not an image")
    expect(page.locator("figure", has_text=MARKUP)).to_contain_text("seen in fitting")
    heatmap = page.locator("section.known .heatmap").first
    expect(heatmap).to_be_hidden()
    page.get_by_text("Where it looked").click()
    heatmap.scroll_into_view_if_needed()
    expect(heatmap).to_be_visible()
    expect(heatmap).to_have_js_property("naturalWidth", 42)
    assert page.title() != "run"


def test_truncated_report_counts_all_verdicts_and_displays_rare_answers(
    model, write_image_variants, example_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(html_report, "MAX_DISPLAYED_IMAGES", 20)
    monkeypatch.setattr(html_report, "MAX_HEATMAPS", 4)
    cat, rocket = model.classify(
        [write_image_variants("cat", tmp_path / "card", 1), example_directory / "rocket.jpg"]
    )
    assert (cat.status, rocket.status) == ("known", "unknown")
    html_report.write_report(model, [cat] * 1500 + [rocket], tmp_path / "out.html")
    text = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert (text.count("<figure"), text.count('class="heatmap"')) == (20, 4)
    assert all(part in text for part in ("1,501 verdicts", "rocket.jpg", "Another 1,481"))


@pytest.mark.parametrize("name", ["notes.html", "notes.jsonl"])
def test_report_does_not_overwrite_unrelated_file(run_cli, example_directory, tmp_path, name):
    (tmp_path / name).write_text("user data")
    result = run_cli("classify", example_directory, "--report", tmp_path / name)
    assert (result.exit_code, result.stdout, (tmp_path / name).read_text()) == (2, "", "user data")
