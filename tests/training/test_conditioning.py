import json

import pytest
import torch

from hybrid import parse_rules
from hybrid.pipeline.confusable_classes import describe_conditioning, suggest_disambiguation
from hybrid.training.conditioning import (
    compute_pair_curvature,
    compute_top_eigenpair,
    find_confusable_pairs,
    measure_conditioning,
)
from hybrid.training.cross_validation import run_cross_validation
from hybrid.training.heads import TrainingSet, train_heads
from hybrid.training.logistic import WEIGHT_DECAY, minimize_objective

CLASSES = ["a", "b", "c", "d", "e"]


def sample_clusters(close_pair):
    """Five classes far apart, but for `close_pair`."""
    torch.manual_seed(0)
    label, centres = torch.arange(150) % 5, 8 * torch.eye(5, 12, dtype=torch.float64)
    if close_pair:
        centres[close_pair[0]] = 0.9 * centres[close_pair[1]] + 0.1 * centres[close_pair[0]]
    features, allowed = centres[label] + torch.randn(150, 12), torch.eye(5, dtype=torch.bool)[label]
    return TrainingSet(features, label, torch.arange(150), allowed, allowed[:, :0], [])


def compute_conditioning(training_set):
    corruption_weight = torch.zeros(13).double()
    predictions = run_cross_validation(training_set, training_set.features[:0], corruption_weight)
    return measure_conditioning(
        training_set, train_heads(training_set, corruption_weight), predictions, training_set.label, CLASSES
    )


def test_eigenvalues_match_the_dense_hessian():
    objective = sample_clusters((1, 3)).make_class_objective()
    weight, bias = minimize_objective(objective)
    best = torch.cat([weight * objective.scale, bias[None]]).T
    hessian = torch.autograd.functional.hessian(lambda point: objective(point)[0], best).reshape(65, 65)
    values, (largest, direction) = torch.linalg.eigvalsh(hessian), compute_top_eigenpair(objective, best)
    assert (WEIGHT_DECAY, largest) == pytest.approx(values[[0, -1]].tolist(), rel=1e-3)
    by_pair = compute_pair_curvature(objective, best, direction).triu(1)
    assert WEIGHT_DECAY + float(by_pair.sum()) == pytest.approx(largest, rel=1e-3)


@pytest.mark.parametrize("close_pair", [(1, 3), (0, 4)])
def test_near_duplicate_classes_raise_condition_number_and_are_reported(close_pair):
    apart, close = (
        compute_conditioning(sample_clusters(None)),
        json.loads(json.dumps(compute_conditioning(sample_clusters(close_pair)))),
    )
    assert apart["alike"] == []
    assert close["condition_number"] > 5 * apart["condition_number"]
    [pair] = close["alike"]
    assert pair["classes"] == [CLASSES[index] for index in close_pair]
    assert pair["curvature"] > 0.9

    taxonomy = parse_rules("classes root {a, b, c, d, e}").taxonomy
    assert "no two classes" in "".join(describe_conditioning(apart, taxonomy, {}))
    assert "Nearly redundant: {} and {}".format(*pair["classes"]) in "".join(
        describe_conditioning(close, taxonomy, {})
    )


def test_untrained_class_is_not_reported_as_confusable():
    logit = torch.tensor([[0.0, -torch.inf]]).repeat(40, 1)
    assert find_confusable_pairs(logit, torch.arange(40) % 2) == {}
    assert find_confusable_pairs(logit.clamp(min=-1), torch.arange(40) % 2) == {(0, 1): 0.5}


def test_disambiguation_advice_matches_the_taxonomy():
    taxonomy = parse_rules("classes root { pinniped {seal, sea_lion, ...}, cat, dog, fox }").taxonomy
    ears = {"ears": {"seal": [False], "sea_lion": [True], "cat": [True], "dog": [False, True]}}
    assert "their group, pinniped. The rules tell them apart by ears" in suggest_disambiguation(
        "seal", "sea_lion", taxonomy, ears
    )
    assert "`cat_or_dog { cat, dog }` would be an answer in doubt. Add a trait" in suggest_disambiguation(
        "cat", "dog", taxonomy, ears
    )
    assert "share no group" in suggest_disambiguation("seal", "fox", taxonomy, ears)
