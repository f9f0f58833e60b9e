import numpy as np
import pytest
from scipy.stats import binomtest

from hybrid.evaluation.intervals import Share


@pytest.mark.parametrize("count", [0, 1, 17, 40])
def test_independent_images_get_exact_binomial_interval(count):
    estimate = Share.from_samples(np.arange(40) < count, np.arange(40))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(binomtest(count, 40).proportion_ci()))


def test_duplicate_images_do_not_narrow_interval():
    hits, sample_groups = np.arange(20) < 3, np.arange(20)
    original, duplicated = (
        Share.from_samples(hits, sample_groups),
        Share.from_samples(hits.repeat(10), sample_groups.repeat(10)),
    )
    assert (duplicated.count, duplicated.low, duplicated.high) == pytest.approx(
        (30, original.low, original.high)
    )


@pytest.mark.parametrize("rate", [0.03, 0.3])
def test_interval_covers_rate_under_group_correlated_errors(rate):
    random, miss_count, naive_miss_count = np.random.default_rng(0), 0, 0
    for _ in range(500):
        sample_groups = np.arange(40).repeat(random.geometric(0.05, 40))
        hits = (random.random(40) < rate)[sample_groups]
        estimate, naive = (
            Share.from_samples(hits, sample_groups),
            Share.from_samples(hits, np.arange(len(hits))),
        )
        miss_count += not estimate.low <= rate <= estimate.high
        naive_miss_count += not naive.low <= rate <= naive.high
    assert miss_count <= 25 < 200 < naive_miss_count
