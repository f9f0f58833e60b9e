"""The decisions that keyboard input saves, tested in headless Chromium."""

import csv
import mimetypes
import shutil
from contextlib import ExitStack
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

import hybrid
from hybrid.batch.run import Run
from hybrid.reviewing.app import create_app
from hybrid.reviewing.session import ReviewSession

expect.set_options(timeout=30_000)


@pytest.fixture
def session(results_path, model):
    return ReviewSession(results_path, model)


@pytest.fixture
def open_review(page):
    """Serves a session from this process, where torch is loaded already, and opens it in `page`."""

    def serve_session(session):
        session.clusters = []
        server = make_server("127.0.0.1", 0, create_app(session, "secret"), threaded=True)
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        page.goto(f"http://127.0.0.1:{server.port}/secret/")
        expect(page.locator("#progress")).to_contain_text(" of ")

    with ExitStack() as cleanup:
        yield serve_session


def read_column(session, name="label"):
    with session.corrections.path.open(encoding="utf-8-sig") as file:
        return [row.get(name, "") for row in csv.DictReader(file)]


def wait_until_saved(page, count):
    expect(page.locator("#save-status")).to_contain_text(f"{count} saved")


def wait_for_image_number(page, image_number):
    expect(page.locator("#progress")).to_contain_text(f"{image_number} of")


def open_cat_queue(page):
    page.locator("nav [value='answer:cat']").click()
    expect(page.locator("#answer")).to_have_text("cat")


def select_trait(page, button_id):
    page.keyboard.press("t")
    page.locator(f"#traits:not([inert]) [id='{button_id}']").click()


def open_editor(page):
    page.keyboard.press("r")
    expect(page.locator("#rule-status")).to_contain_text("In use")
    return page.locator("#source")


def open_second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    wait_for_image_number(tab, 1)
    return tab


def test_accept_keeps_the_users_label(page, open_review, session):
    open_review(session)
    page.keyboard.type("ccoffee\npa")  # the verdict has no answer
    wait_for_image_number(page, 2)
    open_cat_queue(page)
    page.keyboard.type("xp\nx")
    wait_until_saved(page, 3)
    assert read_column(session) == ["coffee", "none of these", "none of these"]


def test_enter_saves_the_typed_name_and_tab_completes_it(
    page, open_review, results_path, model, fitted_directory, tmp_path
):
    rules = tmp_path / "own.rules"
    rules.write_text(
        (fitted_directory / "things.rules").read_text().replace("cat,", "cat, arctic_fox, cattle_egret,")
    )
    open_review(session := ReviewSession(results_path, model, rules))
    page.keyboard.type("cfox\nccattle\nccof")
    page.keyboard.press("Tab")
    page.keyboard.type("\ncarc")
    page.keyboard.press("ArrowDown")
    page.keyboard.type("\nslFox\n")
    wait_until_saved(page, 14)
    assert read_column(session) == ["fox", "cattle", "coffee", "arctic_fox", *["fox"] * 10]


@pytest.mark.parametrize("undecided_count", [1, 3])
def test_grid_labelling_saves_each_image_with_its_own_traits(page, open_review, session, undecided_count):
    session.save_decision(range(undecided_count, 14), "coffee", {})
    open_review(session)
    select_trait(page, "whiskers=true")
    page.keyboard.type("n" * undecided_count)
    wait_for_image_number(page, undecided_count + 1)
    select_trait(page, "whiskers=false")  # on an image that has its label already
    page.keyboard.type("slcat\n")
    wait_until_saved(page, 14)
    traits = [session.get_decision(index).get("whiskers", "") for index in range(14)]
    assert traits == ["true", *[""] * (undecided_count - 1), "false", *[""] * (13 - undecided_count)]


def test_selected_traits_persist_across_navigation_and_are_cleared_by_undo(page, open_review, session):
    open_review(session)
    select_trait(page, "whiskers=true")
    page.keyboard.type("nppccat\n")
    wait_until_saved(page, 1)
    assert read_column(session, "whiskers") == ["true"]
    page.keyboard.type("ux")
    wait_for_image_number(page, 2)
    page.keyboard.type("x")
    wait_until_saved(page, 2)
    assert read_column(session, "whiskers") == ["", ""]


def test_accept_waits_for_the_verdict_under_edited_rules(page, open_review, session):
    open_review(session)
    open_cat_queue(page)
    source = open_editor(page)
    source.fill(source.input_value() + "guard answer(cat) -> seen(whiskers) < 0.1\n")
    page.keyboard.press("Escape")
    page.keyboard.type("aaccoffee\n")  # before the edit has even been checked
    wait_until_saved(page, 3)
    cats = session.results.by_answer["cat"]
    expected = [session.explain_image(index, {}).verdict.answer or "" for index in cats[:2]]
    assert "cat" not in expected
    assert read_column(session) == [*expected, "coffee"]


def test_rules_that_fail_a_proof_are_not_saved(page, open_review, session):
    open_review(session)
    source = open_editor(page)
    source.fill(source.input_value() + "prove whiskers -> cat\n")
    page.keyboard.press("Control+s")
    expect(page.locator("#rule-status.error")).to_contain_text("Not saved")
    expect(page.locator("#diagnostics .error")).to_contain_text("prove line 8")
    assert not session.rule_editor.path.exists()


def test_each_tab_undoes_its_own_decisions(page, open_review, session):
    open_review(session)
    second_tab = open_second_tab(page)
    page.keyboard.type("ccat\n")
    wait_until_saved(page, 1)
    second_tab.keyboard.type("nccoffee\n")
    wait_until_saved(second_tab, 2)
    page.reload()
    wait_until_saved(page, 2)
    page.keyboard.type("uu")
    expect(page.locator("#notification")).to_contain_text("nothing to undo")
    assert read_column(session) == ["coffee"]


@pytest.mark.parametrize("keys", ["a", "slcoffee\n"])
def test_a_stale_tab_does_not_overwrite_a_decision(page, open_review, session, keys):
    open_review(session)
    second_tab = open_second_tab(page)
    page.keyboard.type("ccat\n")
    wait_until_saved(page, 1)
    second_tab.keyboard.type(keys)
    expect(second_tab.locator("#notification")).to_contain_text("another tab")
    expect(second_tab.locator("#thumbnails button").first).to_contain_text("✓ cat")
    assert read_column(session) == ["cat"]


def test_page_loads_with_wrong_system_mime_types(page, open_review, session, monkeypatch):
    mimetypes.init()
    for suffix in (".js", ".css"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    assert mimetypes.guess_type("review.js")[0] == "text/plain"
    open_review(session)
    expect(page.locator("body")).to_have_css("display", "grid")
    assert page.evaluate("getComputedStyle(document.body).getPropertyValue('--accent')")


def test_format_1_decisions_are_confirmed_with_one_click(page, open_review, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parent.parent / "fixtures" / "format1", tmp_path / "old")
    )
    Run(model := hybrid.load("model"), "card").save("later.jsonl")
    open_review(
        session := ReviewSession(Path("later.jsonl"), model, corrections=Path("results-corrections.csv"))
    )
    page.locator("nav [value='answer:coffee']").click()
    expect(page.locator("#decision")).to_contain_text("Unconfirmed")
    page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_navigation():
        page.get_by_text("Confirm older decisions (3)").click()
    page.locator("nav [value='answer:coffee']").click()
    expect(page.locator("#decision")).to_have_text("You said: none of my classes")
    assert all(read_column(session, "sha256"))
