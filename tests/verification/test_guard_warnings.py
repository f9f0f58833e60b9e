import pytest

from hybrid.language.acceptance import Thresholds

BIRDS = """classes bird { raptor { hawk, owl, ... }, gull }
trait talons
context night
rule talons -> raptor
"""


@pytest.mark.parametrize(
    "formula",
    [
        "answer(hawk) -> seen(talons) >= 0",
        "answer(hawk) and answer(owl) -> seen(talons) < 0.5",
        "answer(other_raptor) -> false",
        "answer(hawk) -> p(hawk) > 0.5",
        "answer(gull) -> p(talons) <= 0.2",
        "p(talons) <= p(raptor)",
        "night or not night",
        "answer(bird)",
    ],
)
def test_guard_that_cannot_fire_is_vacuous(run_checks, formula):
    check = run_checks(f"{BIRDS}guard x: {formula}")["vacuous x"]
    assert (check.status, check.lines) == ("warning", [5])


@pytest.mark.parametrize(
    "guards",
    [
        "guard answer(hawk) -> seen(talons) > 0",
        "guard answer(gull) -> p(talons) < 0.2",
        "guard answer(raptor) -> answer(hawk) or answer(owl)",
        "guard answer(owl) -> night\nguard answer(owl) -> night",
        "rule night -> not gull\nguard night -> not answer(gull)",  # fires while `night` is not given
    ],
)
def test_guard_that_can_fire_is_not_vacuous(run_checks, guards):
    assert run_checks(BIRDS + guards)["vacuous"].status == "passed"


def test_fitted_thresholds_can_make_guard_vacuous(run_checks):
    text = BIRDS + "guard x: answer(gull) -> p(gull) >= 0.9"
    assert "vacuous x" not in run_checks(text)
    assert run_checks(text, Thresholds(confidence=0.95))["vacuous x"].status == "warning"


def test_guard_in_a_file_without_classes_is_vacuous(run_checks):
    assert "without classes" in run_checks("trait a\nguard x: seen(a) > 0.5")["vacuous x"].message
