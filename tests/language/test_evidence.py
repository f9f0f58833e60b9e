import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hybrid import parse_rules
from hybrid.language.evidence import EvidenceError, override_evidence, read_cases, read_evidence

RULES = parse_rules("""
classes animal { equid { horse, zebra }, cat }
trait hooves
trait size in {small, medium, large}
trait toes in {0, 1, 4}
context region in {eu, na}
context night
""")


def get_likelihoods(evidence, variable, case_index=0):
    log_likelihoods = (
        evidence.log_class if variable == "class" else evidence.log_trait[:, RULES.trait_slices[variable]]
    )
    return np.exp(log_likelihoods[case_index])


@pytest.mark.parametrize(
    ("facts", "variable", "expected"),
    [
        ({"hooves": True}, "hooves", [0, 1]),
        ({" HOOVES ": "No"}, "hooves", [1, 0]),
        ({"hooves": np.float32(0.25)}, "hooves", [0.75, 0.25]),
        ({"hooves": "0,9"}, "hooves", [0.1, 0.9]),
        ({"hooves": "90%"}, "hooves", [0.1, 0.9]),
        ({"hooves": ""}, "hooves", [1, 1]),
        ({"hooves": "NA"}, "hooves", [1, 1]),
        ({"size": "Small"}, "size", [1, 0, 0]),
        ({"size.small": 0.7}, "size", [0.7, 0.15, 0.15]),
        ({"size.small": "false"}, "size", [0, 0.5, 0.5]),
        ({"size.small": 0.7, "size.large": 0.31}, "size", [0.7, 0, 0.31]),
        ({"size.small": 0.18, "size.large": 0.82}, "size", [0.18, 0, 0.82]),
        ({"size.small": 2, "size.medium": 6, "size.large": 12}, "size", [2, 6, 12]),
        ({"toes": 1}, "toes", [0, 1, 0]),
        ({"toes": "4.0"}, "toes", [0, 0, 1]),
        ({"equid": 0.9, "horse": False}, "class", [0, 0.9, 0.1]),
        ({"class.horse": 0.6}, "class", [0.6, 0.2, 0.2]),
        ({"class": "cat"}, "class", [0, 0, 1]),
    ],
)
def test_each_fact_form_gives_expected_likelihoods(facts, variable, expected):
    assert_allclose(get_likelihoods(read_evidence(RULES, facts), variable), expected)


@pytest.mark.parametrize(
    ("facts", "name", "message"),
    [
        ({"hoofs": True}, "hoofs", "did you mean hooves"),
        ({"class.equid": 0.5}, "class.equid", "class.equid"),
        ({"hooves": 1.5}, "hooves", "from 0 to 1"),
        ({"hooves": math.nan}, "hooves", "from 0 to 1"),
        ({"size.small": -0.1}, "size.small", "from 0 to 1"),
        ({"size.small": "inf"}, "size.small", "from 0 to 1"),
        ({"size": "smal"}, "size", "did you mean small"),
        ({"size": True}, "size", "one of small, medium, large"),
        ({"toes": True}, "toes", "one of 0, 1, 4"),
        ({"size.small": 0.5, "size.large": 0.52}, "size.large", "add up to 1.02"),
        ({"night": 0.9}, "night", "a context is certain"),
        ({"hooves": True, "Hooves": False}, "Hooves", "given twice"),
    ],
)
def test_invalid_fact_error_names_the_evidence(facts, name, message):
    with pytest.raises(EvidenceError, match=message) as exc_info:
        read_evidence(RULES, facts)
    assert exc_info.value.name == name


def test_cases_may_use_different_names():
    evidence = read_cases(
        RULES, [{"hooves": 0.9, "Region": "NA"}, {"Hooves": 0.2, "night": "0"}, {"size.small": 1}]
    )
    assert_allclose(
        np.exp(evidence.log_trait[:, :5]), [[0.1, 0.9, 1, 1, 1], [0.8, 0.2, 1, 1, 1], [1, 1, 1, 0, 0]]
    )
    assert evidence.contexts == [{"region": "na"}, {"night": False}, {}]


def test_override_replaces_trait_and_multiplies_class_likelihoods():
    evidence = read_cases(RULES, [{"hooves": True, "size.small": 0.7, "class.horse": 0.6, "night": True}] * 2)
    facts = {"hooves": 0.2, "cat": False, "region": "eu"}
    for corrected in (
        override_evidence(RULES, evidence, facts),
        override_evidence(RULES, evidence, [{}, facts]),
    ):
        assert_allclose(get_likelihoods(corrected, "hooves", 1), [0.8, 0.2])
        assert_allclose(get_likelihoods(corrected, "size", 1), [0.7, 0.15, 0.15])
        assert_allclose(get_likelihoods(corrected, "class", 1), [0.6, 0.2, 0])
        assert corrected.contexts[1] == {"night": True, "region": "eu"}
    assert_allclose(get_likelihoods(corrected, "hooves", 0), [0, 1])
