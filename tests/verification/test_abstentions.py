"""A claim about signals covers every verdict, abstentions included."""

import shutil
from pathlib import Path

import pytest

import hybrid
from hybrid.errors import HybridError
from hybrid.language.acceptance import Thresholds

FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "format1"
BIRDS = "classes bird { raptor { hawk, owl }, gull }\ntrait talons\nguard seen(talons) <= 0.9\n"


def extract_rewrite(message):
    return message.partition("write: ")[2].splitlines()[0]


@pytest.mark.parametrize("thresholds", [None, Thresholds(confidence=0.9)])
@pytest.mark.parametrize(
    "formula",
    [
        "p(gull) >= 0.99 -> answer(gull)",
        "answer(raptor) or answer(gull)",
        "answer(bird)",
        "seen(talons) <= 0.9",
        "p(raptor) >= 0.8 <-> answer(raptor)",
    ],
)
def test_abstention_refutes_claim_and_suggested_rewrite_passes(run_checks, formula, thresholds):
    check = run_checks(f"{BIRDS}prove x: {formula}", thresholds)["prove x"]
    assert (check.status, check.example["answer"]) == ("failed", None)
    assert extract_rewrite(check.message) == f"prove x: answer(bird) -> ({formula})"
    assert run_checks(BIRDS + extract_rewrite(check.message), thresholds)["prove x"].status == "passed"


def test_certain_class_can_be_withheld_without_any_guard(run_checks):
    check = run_checks("classes bird { hawk, gull }\nprove x: p(hawk) = 1 -> answer(hawk)")["prove x"]
    assert (check.status, check.example) == ("failed", {"answer": None, "p(hawk)": 1})


def test_fallback_to_a_group_refutes_claim_about_answers(run_checks):
    check = run_checks(BIRDS + "prove x: answer(bird) -> (p(hawk) = 1 -> answer(hawk))")["prove x"]
    assert (check.status, check.example["answer"]) == ("failed", "raptor")
    assert "write:" not in check.message


def test_abstention_is_a_witness_of_possible(run_checks):
    checks = run_checks(BIRDS + "possible x: seen(talons) = 1\npossible y: answer(bird) and seen(talons) = 1")
    assert (checks["possible x"].status, checks["possible x"].example["answer"]) == ("passed", None)
    assert (checks["possible y"].status, checks["possible y"].lines) == ("failed", [3])


def test_rewritten_claim_with_an_impossible_premise_is_vacuous(run_checks):
    checks = run_checks(BIRDS + "prove x: answer(bird) -> (seen(talons) = 1 -> answer(gull))")
    assert (checks["prove x"].status, checks["vacuous x"].status) == ("passed", "warning")


def test_format_1_model_with_an_outdated_claim_opens_and_runs_after_the_suggested_rewrite(tmp_path):
    model_directory = shutil.copytree(FORMAT_1_DIRECTORY / "model", tmp_path / "model")
    rules_path = model_directory / "rules" / "things.rules"
    original_text = rules_path.read_text(encoding="utf-8")
    rules_path.write_text(f"{original_text}\nprove p(made) >= 0.99 -> seen(furry) <= 0.9\n", encoding="utf-8")
    model = hybrid.load(model_directory)
    with pytest.raises(HybridError, match="fails for an abstention") as error_info:
        model.verify_rules()
    assert str(rules_path) in str(error_info.value)
    rules_path.write_text(f"{original_text}\n{extract_rewrite(str(error_info.value))}\n", encoding="utf-8")
    hybrid.load(model_directory).verify_rules()
