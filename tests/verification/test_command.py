import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest

from hybrid.io.paths import get_bundled_path
from hybrid.language import RuleError, parse_rules, unparse
from hybrid.pipeline.model import load
from hybrid.pipeline.verify import verify

SEALS = """classes mammal { cat, seal, dog }
trait whiskers, tail
rule whiskered: whiskers -> cat
rule seal -> whiskers
rule cat -> tail @ 0.9
prove tails: cat -> tail
"""


@pytest.fixture
def failing_path(tmp_path):
    path = tmp_path / "[bold]a&b.rules"
    path.write_text(SEALS)
    return path


@pytest.fixture
def passing_path(tmp_path):
    path = tmp_path / "good.rules"
    path.write_text("classes r { a, b }\ntrait t\nrule a -> t @ 0.9\nrule a -> t @ 0.5\npossible a and t")
    return path


def test_table_cites_lines_and_shows_effective_probabilities(run_cli, failing_path):
    result = run_cli("verify", failing_path)
    assert result.exit_code == 1
    assert f"{failing_path}:3: rule whiskered: whiskers -> cat" in result.stdout
    assert f"{failing_path}:4: rule seal -> whiskers" in result.stdout
    assert "90.0%      90.0%  line 5: cat -> tail" in result.stdout
    assert result.stdout.endswith("7 passed, 2 failed, 1 warning\n")


def test_warnings_exit_with_status_0(run_cli, passing_path):
    result = run_cli("verify", passing_path)
    assert result.exit_code == 0 and "warning" in result.stdout


def test_json_contains_checks_of_every_file(run_cli, passing_path, failing_path):
    report = json.loads(run_cli("verify", passing_path, failing_path, "--format", "json").stdout)
    assert report["ok"] is False
    assert all(
        check.keys() >= {"name", "kind", "status", "message", "lines", "example"}
        for check in report["checks"]
    )
    assert {check["file"] for check in report["checks"]} == {str(passing_path), str(failing_path)}
    seal, tails = (check for check in report["checks"] if check["status"] == "failed")
    assert (seal["name"], seal["kind"], seal["lines"]) == ("seal", "reachable", [3, 4])
    assert (tails["lines"], tails["example"]["class"], tails["example"]["tail"]) == ([6], "cat", False)


def test_junit_counts_failures_and_undecided_checks(run_cli, failing_path, tmp_path, pigeonhole_rules):
    intractable_path = tmp_path / "hard.rules"
    intractable_path.write_text(pigeonhole_rules + "prove not crowded")
    result = run_cli("verify", failing_path, intractable_path, "--format", "junit", "--timeout", 2)
    first_suite, second_suite = ElementTree.fromstring(result.stdout)
    assert (result.exit_code, first_suite.get("name"), first_suite.get("failures")) == (
        1,
        str(failing_path),
        "2",
    )
    assert [case.get("name") for case in first_suite if case.find("failure") is not None] == ["seal", "tails"]
    assert int(second_suite.get("errors")) == len(second_suite.findall("testcase/error")) > 0


def test_table_truncates_warnings_and_json_lists_all(run_cli, tmp_path):
    path = tmp_path / "same.rules"
    path.write_text("trait a\n" + "rule a\n" * 100)
    assert "and 80 more" in run_cli("verify", path).stdout
    assert run_cli("verify", path, "--format", "json").stdout.count('"redundant"') == 100


def test_export_replaces_only_earlier_obligations(run_cli, passing_path, failing_path, tmp_path):
    directory = tmp_path / "smt"
    run_cli("verify", failing_path, "--smtlib", directory)
    (directory / "mine.smt2").write_text("kept")
    run_cli("verify", passing_path, "--smtlib", directory)
    names = sorted(path.stem for path in directory.iterdir())
    assert names[-2:] == ["0006-possible-line_5", "mine"] and len(names) == 7


@pytest.mark.parametrize(
    ("name", "exit_code"), [("0099-prove-mine.smt2", 0), ("0001-consistent-consistent.smt2", 2)]
)
def test_export_preserves_user_file_named_like_an_obligation(
    run_cli, passing_path, tmp_path, name, exit_code
):
    user_path = tmp_path / name
    user_path.write_text("(check-sat)")
    result = run_cli("verify", passing_path, "--smtlib", tmp_path)
    assert (result.exit_code, user_path.read_text()) == (exit_code, "(check-sat)")
    assert ("was not written by hybrid verify" in result.stderr) == bool(exit_code)


@pytest.mark.parametrize("arguments", [[], ["missing.rules"], ["x.rules", "--timeout", "0"]])
def test_usage_error_exits_with_status_2(run_cli, arguments):
    assert run_cli("verify", *arguments).exit_code == 2


@pytest.mark.parametrize("text", ["", "\ufeff \r\n", "# rule a\n", "confidence 0.9", 'include "blank.rules"'])
def test_empty_rule_file_is_rejected(run_cli, tmp_path, text):
    (tmp_path / "blank.rules").touch()
    path = tmp_path / "empty.rules"
    path.write_text(text, encoding="utf-8")
    for command in "verify", "reason":
        result = run_cli(command, path)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "empty.rules: the rule file is empty" in result.stderr
    with pytest.raises(RuleError, match="is empty"):
        verify(parse_rules(text, path))


def test_workbook_passed_as_rule_file_is_identified(run_cli, tmp_path):
    with ZipFile(tmp_path / "traits.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    result = run_cli("verify", tmp_path / "traits.xlsx")
    assert result.exit_code == 2 and "this is a workbook" in result.stderr


def test_diagnostics_of_all_files_are_reported_together(run_cli, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.rules").write_text(f"rule {name}")
    result = run_cli("verify", tmp_path / "a.rules", tmp_path / "b.rules")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "a.rules:1:6" in result.stderr and "b.rules:1:6" in result.stderr


def test_model_is_verified_with_its_rules_and_thresholds(run_cli):
    result = run_cli("verify", "--model", get_bundled_path("models", "mammals"), "--format", "json")
    statuses = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert (result.exit_code, statuses["known regions"], statuses["cats_stay_soft"]) == (
        0,
        "passed",
        "passed",
    )


def test_guard_on_trait_without_head_fails_with_model(run_cli, tmp_path):
    directory, edited_path = get_bundled_path("models", "mammals"), tmp_path / "edited.rules"
    extra_text = "trait collar\nguard answer(wolf) -> seen(collar) < 0.9\n"
    edited_path.write_text(unparse(replace(load(directory).rules, tests=())) + extra_text, encoding="utf-8")
    assert run_cli("verify", edited_path).exit_code == 0
    result = run_cli("verify", edited_path, "--model", directory)
    assert result.exit_code == 1 and "a guard on wolf reads collar" in result.stdout


def test_torch_is_not_imported_without_tests(passing_path):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", "verify", passing_path]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "z3" in imported and "torch" not in imported
