import pytest
import torch

from hybrid.training.logistic import WEIGHT_DECAY, LogisticObjective, minimize_objective


def make_objective(image_count=60, feature_count=8, widths=(3, 2, 4)):
    """Return an objective with some set-valued labels and one unlabelled image."""
    torch.manual_seed(0)
    features = 7 * torch.randn(image_count, feature_count, dtype=torch.float64)
    blocks = [torch.eye(width, dtype=torch.bool)[torch.randint(width, (image_count,))] for width in widths]
    allowed = torch.cat(blocks, dim=1) | (torch.rand(image_count, sum(widths)) < 0.1)
    weights = torch.rand(image_count, len(widths), dtype=torch.float64)
    allowed[0], weights[0] = False, 0
    return LogisticObjective(features - features.mean(0), allowed, weights / weights.sum(0), widths)


def compute_reference_loss(objective, parameters):
    logits = objective.features @ parameters[:, :-1].T / objective.scale + parameters[:, -1]
    loss = WEIGHT_DECAY / 2 * parameters.square().sum()
    blocks = (part.split(objective.widths, dim=1) for part in (logits, objective.allowed))
    for block, allowed, weights in zip(*blocks, objective.weights.T, strict=True):
        for index in weights.nonzero()[:, 0]:
            loss = loss - weights[index] * block[index].softmax(0)[allowed[index]].sum().log()
    return loss


def test_loss_and_gradient_match_reference_implementation():
    objective = make_objective()
    parameters = torch.randn_like(objective.make_initial_parameters()).requires_grad_()
    expected = compute_reference_loss(objective, parameters)
    torch.testing.assert_close(objective(parameters), (expected, *torch.autograd.grad(expected, parameters)))


@pytest.mark.parametrize(("image_count", "feature_count"), [(200, 8), (6, 100)])
def test_minimization_converges_and_is_deterministic(image_count, feature_count):
    objective = make_objective(image_count, feature_count)
    weight, bias = minimize_objective(objective)
    parameters = torch.cat([weight * objective.scale, bias[None]]).T.requires_grad_()
    assert (
        torch.autograd.grad(compute_reference_loss(objective, parameters), parameters)[0].abs().max() < 1e-5
    )
    assert weight.dtype == torch.float64
    assert torch.equal(weight, minimize_objective(objective)[0])


def test_bias_matches_class_frequencies_for_constant_features():
    allowed = torch.eye(2, dtype=torch.bool)[[0, 0, 0, 1]]
    zeros = torch.zeros(4, 5, dtype=torch.float64)
    weight, bias = minimize_objective(LogisticObjective(zeros, allowed, zeros[:, :1] + 0.25, [2]))
    assert not weight.any()
    assert bias.softmax(0).tolist() == pytest.approx([0.75, 0.25], abs=1e-3)


def test_objective_without_heads_returns_empty_parameters():
    features = torch.eye(3, dtype=torch.float64)
    weight, bias = minimize_objective(
        LogisticObjective(features, features[:, :0].bool(), features[:, :0], [])
    )
    assert (weight.shape, bias.shape) == ((3, 0), (0,))
