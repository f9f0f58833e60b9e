from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hybrid
from hybrid.language.acceptance import Thresholds
from hybrid.language.evidence import read_evidence
from hybrid.supervision.engine import DecisionEngine
from hybrid.supervision.supervisor import Supervisor

ZOO = """
classes animal { ungulate { equid { horse, zebra }, deer, ... }, cat }
trait hooves
context night
rule hooves -> ungulate
"""


def compute_verdict(extra_rules="", **probabilities):
    facts = {
        name if name in ("night", "hooves") else f"class.{name}": probability
        for name, probability in probabilities.items()
    }
    return hybrid.reason(hybrid.parse_rules(ZOO + extra_rules), facts)


def get_reason_codes(verdict):
    return [reason.code for reason in verdict.reasons]


@pytest.mark.parametrize(
    ("probabilities", "status", "answer"),
    [
        ({"horse": 0.9, "zebra": 0.1}, "known", "horse"),
        ({"horse": 0.5, "zebra": 0.4, "cat": 0.1}, "partial", "equid"),
        ({"horse": 0.5, "deer": 0.4, "cat": 0.1}, "partial", "ungulate"),
        ({"other_ungulate": 1}, "partial", "ungulate"),
        ({"horse": 0.5, "cat": 0.5}, "unknown", None),
    ],
)
def test_answer_is_deepest_node_above_confidence_threshold(probabilities, status, answer):
    verdict = compute_verdict(**probabilities)
    assert (verdict.status, verdict.answer) == (status, answer)
    assert get_reason_codes(verdict) == ([] if status == "known" else ["ambiguous"])


def test_group_answer_need_not_contain_top_class():
    assert compute_verdict("confidence 0.6", cat=0.3, horse=0.25, zebra=0.2, deer=0.25).answer == "ungulate"


@pytest.mark.parametrize(
    ("facts", "answer"), [({"night": False}, "horse"), ({"night": True}, "equid"), ({}, "equid")]
)
def test_guard_is_quantified_over_unset_context(facts, answer):
    verdict = compute_verdict("guard answer(horse) -> not night", horse=1, **facts)
    assert verdict.answer == answer
    assert get_reason_codes(verdict) == ([] if answer == "horse" else ["guard"])


def test_group_guard_applies_to_its_members():
    verdict = compute_verdict("guard answer(equid) -> seen(hooves) > 0.6", horse=1)
    assert (verdict.answer, get_reason_codes(verdict)) == ("ungulate", ["guard"])


def test_false_claim_does_not_change_verdict():
    assert compute_verdict("prove not answer(horse)", horse=1).answer == "horse"


def test_proved_claim_about_a_context_does_not_reject_when_it_is_not_given():
    verdict = compute_verdict("rule night -> not zebra\nprove night -> not answer(zebra)", zebra=0.99)
    assert (verdict.answer, get_reason_codes(verdict)) == ("zebra", [])


@pytest.mark.parametrize("keyword", ["prove", "guard"])
def test_rounded_group_probability_is_not_below_that_of_a_trait_that_implies_it(keyword):
    rules = hybrid.parse_rules(ZOO + f"{keyword} answer(ungulate) -> p(hooves) <= p(ungulate)")
    # Each leaf rounds down, so the rounded leaves sum to 0.899999.
    leaves = {"horse": 0.3000004, "zebra": 0.3000004, "deer": 0.2999994, "cat": 0.0999998}
    evidence = read_evidence(rules, {"hooves": 1 - 2**-40})
    log_class = np.full_like(evidence.log_class, -np.inf)
    for name, probability in leaves.items():
        log_class[0, rules.taxonomy.leaves.index(name)] = np.log(
            probability * (2**39 if name == "cat" else 1)
        )
    [verdict] = DecisionEngine(rules).compute_verdicts(
        replace(evidence, log_class=log_class), [""], full_precision=False
    )
    assert (verdict.answer, verdict.probability, verdict.traits["hooves"]["p"]) == ("ungulate", 0.9, 0.9)


def test_supervision_does_not_import_verification():
    for path in Path(hybrid.supervision.__file__).parent.glob("*.py"):
        assert "hybrid.verification" not in path.read_text(encoding="utf-8"), path


def test_novel_class_falls_back_to_deepest_group_below_novelty_threshold():
    rules = hybrid.parse_rules(ZOO)
    posterior = DecisionEngine(rules).infer_posterior(read_evidence(rules, {"horse": True}))
    novelty = {None: np.array([0.99]), "equid": np.array([0.95]), "ungulate": np.array([0.1])}
    [verdict] = Supervisor(rules, Thresholds(novelty=0.97, group_novelty=0.9)).decide_answers(
        replace(posterior, novelty=novelty)
    )
    assert verdict.answer == "ungulate"
    assert [(reason.code, reason.value, reason.limit) for reason in verdict.reasons] == [
        ("outside_known_region", 0.99, 0.97)
    ]
