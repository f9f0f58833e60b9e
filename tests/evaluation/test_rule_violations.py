import numpy as np
import pytest

from hybrid import parse_rules
from hybrid.evaluation.rule_violations import TraitObservations, find_violated_rules

DECLARATIONS = "classes animal {zebra, horse}\ntrait stripes, mane\ncontext night\n"


def find_violations(text, striped_fraction, *, labelled, images_per_class=200, sample_group_size=1):
    """Tests `text` on zebras, of which `striped_fraction` have stripes, and unstriped horses.

    The trait `mane` is never observed.
    """
    leaf, missing = np.arange(2 * images_per_class) // images_per_class, np.full(2 * images_per_class, -1)
    stripes = (np.arange(2 * images_per_class) < striped_fraction * images_per_class).astype(int)
    labels, predictions = (stripes, 1 - leaf) if labelled else (missing, stripes)
    observations = TraitObservations(
        list(map(str, range(2 * images_per_class))),
        leaf,
        np.arange(2 * images_per_class) // sample_group_size,
        {"stripes": labels, "mane": missing},
        {"stripes": predictions, "mane": missing},
    )
    return find_violated_rules(parse_rules(DECLARATIONS + text), observations)


@pytest.mark.parametrize("weight", ["", "@ 0.95"])
@pytest.mark.parametrize("labelled", [True, False])
def test_suggested_weight_of_single_rule_equals_satisfied_fraction(weight, labelled):
    [violated], _ = find_violations(f"rule zebra -> stripes {weight}", 0.6, labelled=labelled)
    [violation] = violated.violations
    assert (violation.label, violation.broken.count, violation.by_labels, violation.example) == (
        "zebra",
        80,
        labelled,
        "120",
    )
    assert (violation.allowed, violated.suggested_weight) == pytest.approx((0.05 if weight else 0, 0.6))


def test_suggested_weight_accounts_for_other_rules():
    other_rule = "rule not stripes @ 0.9\n"
    [violated], _ = find_violations(other_rule + "rule zebra -> stripes @ 0.999", 0.75, labelled=True)
    assert violated.suggested_weight == pytest.approx(27 / 28, abs=1e-3)  # odds of 3, against odds of 1 to 9
    assert (
        find_violations(
            f"{other_rule}rule zebra -> stripes @ {violated.suggested_weight}", 0.75, labelled=True
        )[0]
        == []
    )


def test_hard_rule_is_violated_by_one_label_but_not_by_few_predictions():
    assert find_violations("rule zebra -> stripes", 0.995, labelled=True)[0][0].suggested_weight == 0.995
    assert find_violations("rule zebra -> stripes", 0.9, labelled=False)[0] == []


def test_soft_rule_tolerates_expected_rate_and_single_sample_group():
    assert find_violations("rule zebra -> stripes @ 0.8", 0.8, labelled=True)[0] == []
    assert find_violations("rule zebra -> stripes @ 0.9", 0.5, labelled=True, sample_group_size=100)[0] == []


def test_rules_without_observations_are_reported_as_untested():
    violated, untested = find_violations(
        "rule a: horse -> mane\nrule b: night -> not stripes", 1, labelled=True
    )
    assert (violated, [rule.name for rule in untested]) == ([], ["a", "b"])
