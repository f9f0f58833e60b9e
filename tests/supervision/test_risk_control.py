import numpy as np
import pytest
from scipy.stats import binom

from hybrid.supervision.risk_control import (
    DELTA,
    ErrorCounts,
    certify_threshold,
    compute_certified_risk,
    estimate_growth_factor,
    estimate_threshold,
)

# Few distinct scores, so that most images are tied, and each threshold falls exactly on a tie.
THRESHOLDS = np.array([0.8, 0.85, 0.9, 0.95, 0.99])
FRACTIONS = np.array([0.1, 0.1, 0.1, 0.2, 0.5])
FIT_COUNT = 400


def compute_true_risk(error_rates, index):
    return np.average(error_rates[index:], weights=FRACTIONS[index:])


def simulate_fit(seed, error_rates, group_count, max_size, is_correlated=True):
    """The images of a group share their score. If correlated, they are also right or wrong together."""
    random = np.random.default_rng(seed)
    level, size = (
        random.choice(len(THRESHOLDS), group_count, p=FRACTIONS),
        random.integers(1, max_size + 1, group_count),
    )
    rates = np.array(error_rates)[level]
    wrong = size * random.binomial(1, rates) if is_correlated else random.binomial(size, rates)
    return [
        [ErrorCounts(size * (level >= index), wrong * (level >= index))] for index in range(len(THRESHOLDS))
    ]


def is_certified(counts):
    return certify_threshold([0.8], [[counts]], 0.05) is not None


@pytest.mark.parametrize(("max_size", "is_correlated"), [(1, True), (8, True), (8, False)])
@pytest.mark.parametrize(
    "error_rates", [[0.3, 0.15, 0.14, 0.1, 0.015], [0.052] * 5], ids=["graded", "all just over"]
)
def test_false_certificates_are_at_most_delta(error_rates, max_size, is_correlated):
    fits = (simulate_fit(seed, error_rates, 600, max_size, is_correlated) for seed in range(FIT_COUNT))
    indices = [certify_threshold(THRESHOLDS, counts, 0.05) for counts in fits]
    false_count = sum(index is not None and compute_true_risk(error_rates, index) > 0.05 for index in indices)
    assert false_count <= binom.ppf(0.999, FIT_COUNT, DELTA)


@pytest.mark.parametrize("max_size", [1, 8])
def test_accurate_classifier_is_certified_with_high_coverage(max_size):
    fits = (simulate_fit(seed, [0.4, 0.05, 0.02, 0.01, 0.005], 1500, max_size) for seed in range(50))
    indices = [index for counts in fits if (index := certify_threshold(THRESHOLDS, counts, 0.05)) is not None]
    assert len(indices) > 45
    assert np.mean([FRACTIONS[index:].sum() for index in indices]) > 0.85


@pytest.mark.parametrize("largest_group", [1, 2, 200])
@pytest.mark.parametrize(("group_count", "expected"), [(58, False), (59, True)])
def test_five_per_cent_needs_59_error_free_groups_of_any_size(group_count, largest_group, expected):
    answered = np.append(np.ones(group_count - 1), largest_group)
    assert is_certified(ErrorCounts(answered, np.zeros(group_count))) == expected


def test_uneven_groups_with_few_errors_certify_a_useful_risk():
    answered = np.random.default_rng(0).geometric(0.1, 106).astype(float)
    counts = ErrorCounts(answered, np.where(np.arange(106) % 53 == 0, answered, 0))
    assert compute_certified_risk(counts, 9) <= 0.11


def test_small_correct_groups_do_not_hide_a_large_wrong_group():
    assert not is_certified(ErrorCounts(np.append(np.ones(999), 200), np.append(np.zeros(999), 200)))


def test_growth_factor_extrapolates_only_an_error_rate_below_the_risk():
    assert 59 <= 55 * estimate_growth_factor(ErrorCounts(np.full(55, 200.0), np.zeros(55)), 0.05) < 80
    assert estimate_growth_factor(ErrorCounts(np.ones(100), np.arange(100) < 8), 0.05) is None


def test_estimate_does_not_trade_most_answers_for_a_few_confident_errors():
    level = np.repeat([0, 1, 2, 3, 4], [2, 4, 8, 26, 30])
    wrong = np.isin(np.arange(70), [20, 21, 22])
    counts = [[ErrorCounts(1.0 * (level >= index), 1.0 * wrong * (level >= index))] for index in range(5)]
    assert estimate_threshold(counts, 0.05) == 0


@pytest.mark.parametrize("error_rates", [[0.1] * 5, [0.02] * 5], ids=["label noise", "accurate"])
def test_estimate_keeps_coverage_where_errors_do_not_depend_on_the_score(error_rates):
    indices = [estimate_threshold(simulate_fit(seed, error_rates, 200, 1), 0.05) for seed in range(200)]
    assert np.mean([FRACTIONS[index:].sum() for index in indices]) > 0.85


def test_estimate_usually_keeps_the_risk_where_a_threshold_can():
    error_rates = [0.4, 0.25, 0.1, 0.03, 0.005]
    indices = [estimate_threshold(simulate_fit(seed, error_rates, 200, 1), 0.05) for seed in range(200)]
    assert np.mean([compute_true_risk(error_rates, index) <= 0.05 for index in indices]) > 0.9
