"""The OOD score and the group fallback, on synthetic features."""

import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from torch.nn.functional import normalize, one_hot

from hybrid import parse_rules
from hybrid.perception.group_fallback import GroupFallback
from hybrid.perception.heads import Heads, to_tensors
from hybrid.perception.label_schema import LabelSchema
from hybrid.perception.observation_model import ObservationModel
from hybrid.perception.ood import (
    compute_in_distribution_logits,
    compute_novelty,
    compute_pairwise_cosine,
    fit_novelty_quantiles,
)
from hybrid.perception.parameters import CalibrationParameters
from hybrid.training.heads import TrainingSet, train_heads

RULES = parse_rules("classes root { left { inner { a, b, ... }, c, ... }, right { d, ... }, ... }")
PARAMETERS = to_tensors(CalibrationParameters([0, 10, -2, 1], [1, 0.3], [-2, 2.5], 0.1, [], 0.5, 40, 3, 2, 3))
DIMENSION = 24


def sample_features(count):
    """Four classes, of which the first three share a direction."""
    labels, means = torch.arange(count) % 4, 8 * torch.eye(4, DIMENSION, dtype=torch.float64)
    means[:3, 4] = 6
    return means[labels] + torch.randn(count, DIMENSION, dtype=torch.float64), labels


@pytest.fixture(scope="module")
def training_set():
    torch.manual_seed(0)
    features, labels = sample_features(400)
    allowed = one_hot(labels).bool()
    return TrainingSet(features, labels, torch.arange(400), allowed, allowed[:, :0], [])


@pytest.fixture(scope="module")
def heads(training_set):
    return Heads(train_heads(training_set, torch.tensor([0.0] * DIMENSION + [-20.0], dtype=torch.float64)))


def test_distance_matches_scipy_mahalanobis(heads, training_set):
    unit = normalize(training_set.features).numpy()
    means = np.stack([unit[training_set.label == index].mean(0) for index in range(4)])
    covariance = np.cov((unit - means[training_set.label]).T, bias=True)
    precision = np.linalg.inv(covariance + 0.2 * covariance.diagonal().mean() * np.eye(DIMENSION))
    expected = [[mahalanobis(row, mean, precision) for mean in means] for row in unit[:5]]
    actual = heads.compute_outputs(training_set.features[:5]).log_distance.exp()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_pairwise_cosine_matches_the_mean_over_pairs():
    unit = normalize(torch.randn(7, 5, dtype=torch.float64) + 2)
    expected = np.mean([first @ second for first, second in itertools.combinations(unit, 2)])
    actual = compute_pairwise_cosine(unit.mean(0, keepdim=True), torch.tensor([1 / 7], dtype=torch.float64))
    assert actual.item() == pytest.approx(expected)


def test_new_images_of_a_class_have_projection_and_similarity_near_one(heads):
    features, labels = sample_features(400)
    outputs, rows = heads.compute_outputs(features), torch.arange(400)
    assert outputs.normalized_projection[rows, labels].median() == pytest.approx(1, abs=0.05)
    assert outputs.prototype_similarity[rows, labels].mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("field", "value", "expected_change"),
    [("prototype_similarity", 0.6, 0), ("prototype_similarity", 0.4, -4), ("corruption_logit", 50, -2)],
)
def test_penalties_apply_only_past_their_thresholds(heads, field, value, expected_change):
    outputs = heads.compute_outputs(sample_features(1)[0])
    changed = outputs._replace(**{field: torch.full_like(getattr(outputs, field), value)})
    before, after = (compute_in_distribution_logits(each, PARAMETERS)[0, 0] for each in (outputs, changed))
    assert after - before == pytest.approx(expected_change, abs=1e-6)


def test_novelty_threshold_has_its_coverage_and_rejects_an_unrelated_class(heads):
    features, labels = sample_features(4000)
    quantiles = fit_novelty_quantiles(heads.compute_outputs(features), PARAMETERS, labels)

    def compute_rejected_fraction(features):
        logits = compute_in_distribution_logits(heads.compute_outputs(features), PARAMETERS).amax(1)
        return (compute_novelty(logits.numpy(), quantiles) > 0.97).mean()

    assert compute_rejected_fraction(sample_features(4000)[0]) == pytest.approx(0.03, abs=0.012)
    assert compute_rejected_fraction(torch.randn(500, DIMENSION).double() + 10 * torch.eye(DIMENSION)[9]) == 1


def test_novelty_quantiles_do_not_depend_on_the_size_of_a_class(heads):
    features, labels = sample_features(400)
    rows = torch.cat([torch.arange(400), (labels == 3).nonzero()[:, 0].repeat(9)])
    balanced, imbalanced = (
        fit_novelty_quantiles(heads.compute_outputs(features[each]), PARAMETERS, labels[each])
        for each in (torch.arange(400), rows)
    )
    np.testing.assert_allclose(imbalanced[15:-15], balanced[15:-15], atol=0.1)


def test_region_excludes_logits_at_which_an_ood_sample_is_more_probable(heads):
    features, labels = sample_features(100)
    parameters = PARAMETERS._replace(ood_weights=PARAMETERS.ood_weights - torch.tensor([9, 0, 0, 0]))
    outputs = heads.compute_outputs(features)
    assert (compute_in_distribution_logits(outputs, parameters)[torch.arange(100), labels] < 0).sum() > 10
    assert compute_novelty(np.array([-0.1]), fit_novelty_quantiles(outputs, parameters, labels)) == 1


@pytest.mark.parametrize(
    ("shared_axis", "related", "unrelated"), [(4, "left", "right"), (3, "right", "left")]
)
def test_unseen_class_is_more_probable_in_the_group_that_it_resembles(heads, shared_axis, related, unrelated):
    model = ObservationModel(RULES, LabelSchema(list("abcd"), {}, {}))
    features = torch.randn(200, DIMENSION).double() + 8 * torch.eye(DIMENSION)[[shared_axis, 9]].sum(0)
    log_class = model.compute_log_likelihoods(heads.compute_outputs(features), PARAMETERS).log_class
    columns = [RULES.taxonomy.leaves.index(f"other_{group}") for group in (related, unrelated)]
    assert (log_class[:, columns[0]] > log_class[:, columns[1]] + 1).double().mean() > 0.9


def test_subgroup_penalty_moves_probability_only_within_a_branch():
    leaves = torch.tensor([RULES.taxonomy.leaves.index(name) for name in "abcd"])
    fallback, coefficients = GroupFallback(RULES.taxonomy, leaves), torch.randn(50, 4, dtype=torch.float64)
    penalized, unpenalized = (
        fallback.compute_log_probabilities(coefficients, torch.ones(50, 4, dtype=torch.bool), each).exp()
        for each in (PARAMETERS, PARAMETERS._replace(subgroup_penalty=torch.tensor(0.0)))
    )
    left, inner = map(RULES.taxonomy.groups.index, ("left", "inner"))
    torch.testing.assert_close(penalized.sum(1), torch.ones(50, dtype=torch.float64))
    torch.testing.assert_close(penalized[:, [left, inner]].sum(1), unpenalized[:, [left, inner]].sum(1))
    assert (penalized[:, inner] < unpenalized[:, inner]).all()
